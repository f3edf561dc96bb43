//! What interrupt moderation is to an adapter: while bulk data flows one way, a poller that has caught up
//! rests for a moment.
//!
//! Reading each packet as it lands costs an ACK each, and contends for the socket with the core that is
//! delivering the next. Requests and replies below 4 MiB, one at a time, never get as far as a rest.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::flow::BULK_BYTES;
use super::rules::{Policy, SpeedRule};
use crate::sync::locks::{AtomicUsize, Mutex};

/// Data flows one way once this much has come in bulk, with nothing sent that it could be the answer to.
const ONE_WAY_BYTES: usize = 4 << 20;
const REST: Duration = Duration::from_micros(20);

/// The recent input of the queue pairs that one poller serves.
#[derive(Default)]
pub(crate) struct Moderator {
    /// Counts up to [`ONE_WAY_BYTES`], which earns a rest. Lost updates do no harm.
    inflow: AtomicUsize,
    resting_until: Mutex<Option<Instant>>,
}

impl Moderator {
    #[inline]
    pub(crate) fn received(&self, len: usize) {
        if len >= BULK_BYTES {
            self.inflow.store((self.inflow.load(Relaxed) + len).min(ONE_WAY_BYTES), Relaxed);
        }
    }

    /// Something was sent that the peer may be waiting for.
    #[inline]
    pub(crate) fn sent(&self) {
        self.inflow.store(0, Relaxed);
    }

    /// Runs a poller's `turn`, which says whether it moved bytes, unless the poller should rest.
    #[inline]
    pub(crate) fn moderate(&self, policy: &Policy, turn: impl FnOnce() -> bool) -> bool {
        if self.has_earned_rest() && self.is_resting(policy.now()) {
            return false;
        }
        let moved = turn();
        if !moved && self.has_earned_rest() && policy.apply(SpeedRule::Moderation) {
            *self.resting_until.lock() = Some(policy.now() + REST);
        }
        moved
    }

    #[inline]
    fn has_earned_rest(&self) -> bool {
        self.inflow.load(Relaxed) == ONE_WAY_BYTES
    }

    fn is_resting(&self, now: Instant) -> bool {
        let mut until = self.resting_until.lock();
        if until.take_if(|until| *until <= now).is_some() {
            // The next rest takes another bulk read.
            self.inflow.store(ONE_WAY_BYTES - BULK_BYTES, Relaxed);
        }
        until.is_some()
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::super::rules::pretend;
    use super::*;

    /// Whether a poll that finds nothing starts a rest. The rest is over on return.
    fn rests(moderator: &Moderator, policy: &Policy) -> bool {
        moderator.moderate(policy, || false);
        pretend::pass(REST / 2);
        let rested = !moderator.moderate(policy, || true);
        pretend::pass(REST / 2);
        assert!(moderator.moderate(policy, || true));
        rested
    }

    #[test]
    fn each_rest_takes_bulk_data_that_follows_much_more_with_nothing_sent() {
        let (moderator, policy) = (&Moderator::default(), &pretend::policy());
        (0..1000).for_each(|_| moderator.received(BULK_BYTES - 1));
        moderator.received(ONE_WAY_BYTES - 1);
        assert!(!rests(moderator, policy));
        for _ in 0..3 {
            moderator.received(BULK_BYTES);
            assert!(rests(moderator, policy) && !rests(moderator, policy));
        }
        moderator.sent();
        moderator.received(ONE_WAY_BYTES - 1);
        assert!(!rests(moderator, policy));
        moderator.received(ONE_WAY_BYTES);
        assert!(!rests(moderator, &pretend::without(SpeedRule::Moderation)));
    }

    #[test]
    fn sending_ends_a_rest() {
        let (moderator, policy) = (Moderator::default(), &pretend::policy());
        moderator.received(ONE_WAY_BYTES);
        assert!(!moderator.moderate(policy, || false) && !moderator.moderate(policy, || true));
        moderator.sent();
        assert!(moderator.moderate(policy, || true));
    }
}
