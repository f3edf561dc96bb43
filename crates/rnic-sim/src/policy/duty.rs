//! The duty of the device's task, as a state machine.
//!
//! On duty, the task is woken by every packet. That would double the latency of an application that polls or
//! blocks by itself. So while the application attends, the task stands by, and only looks in on a timer.

use std::time::Duration;

use super::rules::{Policy, SpeedRule};

/// The first and the longest wait between two looks. A peer waits up to two of them for an application that has
/// stopped polling. Each look takes a processor from a poller, which shows in its p99.
const FIRST_WAIT: Duration = Duration::from_millis(1);
pub(crate) const LONGEST_WAIT: Duration = Duration::from_millis(4);
/// This many polls that found no completion, between two looks, mean that a poller attends.
pub(crate) const ATTENDING_POLLS: usize = 8;
/// Having tokio watch directly allocates, so it waits until the task has been woken this often in one spell of
/// duty: soon if the application awaits, and late if it moves bytes itself and is likely to be back.
const DIRECT_AFTER_WAKES: u32 = 64;
const DIRECT_AFTER_WAKES_BESIDE_A_POLLER: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    /// The task serves whatever is ready.
    On,
    /// The task sleeps for this long, or until it is called.
    StandingBy(Duration),
    /// No poller came during that sleep, so the task takes one turn.
    Looking(Duration),
    /// A thread is asleep on the sockets, so the task sleeps without a timer until it is called.
    Parked,
}

/// What the task sees of the application's threads.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Presence {
    pub(crate) poller: bool,
    /// A thread is asleep on the sockets, and will serve them when it wakes.
    pub(crate) sleeper: bool,
    /// A poller has held posts back, and is about to come for them.
    pub(crate) burst: bool,
}

impl Presence {
    pub(crate) fn attends(self) -> bool {
        self.poller || self.sleeper || self.burst
    }
}

impl Duty {
    /// The state that follows once this one's step is done.
    pub(crate) fn next(self, policy: &Policy, seen: Presence) -> Self {
        let longer = |wait: Duration| Self::StandingBy((2 * wait).min(LONGEST_WAIT));
        match self {
            Self::On if seen.attends() && policy.apply(SpeedRule::StandBy) => Self::StandingBy(FIRST_WAIT),
            Self::StandingBy(wait) if seen.poller => longer(wait),
            Self::StandingBy(wait) => Self::Looking(wait),
            Self::Looking(_) if seen.sleeper => Self::Parked,
            Self::Looking(wait) if seen.burst => longer(wait),
            Self::Parked if seen.attends() => Self::StandingBy(FIRST_WAIT),
            Self::On | Self::Looking(_) | Self::Parked => Self::On,
        }
    }
}

/// Whether a task that has been woken `wakes` times in this spell of duty should have tokio watch directly.
pub(crate) fn may_watch_directly(policy: &Policy, wakes: u32, application_awaits: bool) -> bool {
    let enough = if application_awaits { DIRECT_AFTER_WAKES } else { DIRECT_AFTER_WAKES_BESIDE_A_POLLER };
    wakes >= enough && policy.apply(SpeedRule::DirectWatch)
}

#[cfg(test)]
mod tests {
    use super::super::rules::pretend;
    use super::Duty::*;
    use super::*;

    const NOBODY: Presence = Presence { poller: false, sleeper: false, burst: false };
    const POLLER: Presence = Presence { poller: true, ..NOBODY };
    const SLEEPER: Presence = Presence { sleeper: true, ..NOBODY };
    const BURST: Presence = Presence { burst: true, ..NOBODY };

    fn states<const N: usize>(policy: &Policy, seen: [Presence; N]) -> [Duty; N] {
        let mut duty = On;
        seen.map(|seen| {
            duty = duty.next(policy, seen);
            duty
        })
    }

    #[test]
    fn the_task_stands_by_while_the_application_attends_and_no_longer() {
        let (policy, ms) = (&pretend::policy(), Duration::from_millis);
        assert_eq!(
            states(policy, [NOBODY, POLLER, POLLER, POLLER, POLLER, NOBODY, NOBODY]),
            [
                On,
                StandingBy(ms(1)),
                StandingBy(ms(2)),
                StandingBy(ms(4)),
                StandingBy(ms(4)),
                Looking(ms(4)),
                On
            ]
        );
        assert_eq!(
            states(policy, [SLEEPER, SLEEPER, SLEEPER, POLLER, SLEEPER, SLEEPER, NOBODY]),
            [StandingBy(ms(1)), Looking(ms(1)), Parked, StandingBy(ms(1)), Looking(ms(1)), Parked, On]
        );
        assert_eq!(states(policy, [BURST; 3]), [StandingBy(ms(1)), Looking(ms(1)), StandingBy(ms(2))]);
        assert_eq!(states(&pretend::without(SpeedRule::StandBy), [POLLER, SLEEPER, BURST]), [On; 3]);
    }

    #[test]
    fn tokio_watches_directly_only_in_a_long_spell_of_duty() {
        let first = |policy, awaits| (0..20_000).find(|wakes| may_watch_directly(policy, *wakes, awaits));
        let (on, off) = (pretend::policy(), pretend::without(SpeedRule::DirectWatch));
        assert_eq!([first(&on, true), first(&on, false), first(&off, true)], [Some(64), Some(10_000), None]);
    }
}
