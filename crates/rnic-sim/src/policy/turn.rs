//! How much a queue pair sends before others get their turn.

use super::rules::{Policy, SpeedRule};

/// The bytes of an ordinary turn.
pub(crate) const SEND_BUDGET: usize = 256 * 1024;
/// The bytes of a turn for a queue pair that has the thread to itself. Linux handles the ACKs that arrive
/// during a write all at once, so a longer write is cheaper.
const SOLO_SEND_BUDGET: usize = 1024 * 1024;
/// A queue pair has the thread to itself after this many turns in a row.
const SOLO_AFTER_TURNS: u32 = 8;
/// A read of more than this many bytes brought data, and not only requests for data.
const MAX_REQUEST_BYTES: u64 = 8 * 1024;

/// How long one queue pair's sending has been all that a thread did.
#[derive(Default)]
pub(crate) struct Streak {
    qp: u64,
    turns: u32,
}

impl Streak {
    /// Socket reads are capped at 256 KiB, so 1 MiB send turns end once bulk data arrives.
    #[inline]
    pub(crate) fn received(&mut self, qp: u64, bytes: u64) {
        if qp != self.qp || bytes > MAX_REQUEST_BYTES {
            self.turns = 0;
        }
    }

    /// The budget of a turn. What a full socket refuses has to be copied, so one that `is_blocked` gets no
    /// long turn.
    #[inline]
    pub(crate) fn next_budget(&mut self, policy: &Policy, qp: u64, is_blocked: bool) -> usize {
        let turns = if qp == self.qp && !is_blocked { self.turns.saturating_add(1) } else { 0 };
        *self = Self { qp, turns };
        // The counter is shared between threads, so it counts only the first turn of a streak.
        let is_long = match turns {
            ..SOLO_AFTER_TURNS => false,
            SOLO_AFTER_TURNS => policy.apply(SpeedRule::LongTurns),
            _ => policy.allows(SpeedRule::LongTurns),
        };
        if is_long { SOLO_SEND_BUDGET } else { SEND_BUDGET }
    }
}

#[cfg(test)]
mod tests {
    use super::super::rules::pretend;
    use super::*;

    fn budget_after(policy: &Policy, event: impl FnOnce(&mut Streak)) -> usize {
        let mut streak = Streak::default();
        (0..SOLO_AFTER_TURNS).for_each(|_| assert_eq!(streak.next_budget(policy, 1, false), SEND_BUDGET));
        streak.next_budget(policy, 1, false);
        event(&mut streak);
        streak.next_budget(policy, 1, false)
    }

    #[test]
    fn turns_are_long_only_while_nothing_else_needs_the_thread() {
        let policy = &pretend::policy();
        assert_eq!(budget_after(policy, |streak| streak.received(1, MAX_REQUEST_BYTES)), SOLO_SEND_BUDGET);
        assert_eq!(policy.uses_of(SpeedRule::LongTurns), 1);
        assert_eq!(budget_after(policy, |streak| streak.received(1, MAX_REQUEST_BYTES + 1)), SEND_BUDGET);
        assert_eq!(budget_after(policy, |streak| streak.received(2, 52)), SEND_BUDGET);
        assert_eq!(budget_after(policy, |streak| _ = streak.next_budget(policy, 2, false)), SEND_BUDGET);
        assert_eq!(budget_after(policy, |streak| _ = streak.next_budget(policy, 1, true)), SEND_BUDGET);
        assert_eq!(budget_after(&pretend::without(SpeedRule::LongTurns), |_| ()), SEND_BUDGET);
    }
}
