//! What interrupt moderation is to an adapter: while bulk data flows one way, a poller that has caught up
//! rests for a moment.
//!
//! Reading each packet as it lands costs an ACK each, and contends for the socket with the core that is
//! delivering the next. Requests and replies below 4 MiB, one at a time, never get as far as a rest.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::socket::BULK_LEN;
use crate::sync::{AtomicUsize, Mutex};

/// Data flows one way once this much has come in bulk, with nothing sent that it could be the answer to.
const ONE_WAY: usize = 4 << 20;
const REST: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(crate) struct Moderator {
    /// Counts up to [`ONE_WAY`], which earns a rest. Lost updates do no harm.
    inflow: AtomicUsize,
    until: Mutex<Option<Instant>>,
}

impl Moderator {
    #[inline]
    pub(crate) fn received(&self, len: usize) {
        if len >= BULK_LEN {
            self.inflow.store((self.inflow.load(Relaxed) + len).min(ONE_WAY), Relaxed);
        }
    }

    /// Something was sent that the peer may be waiting for.
    #[inline]
    pub(crate) fn sent(&self) {
        self.inflow.store(0, Relaxed);
    }

    /// Runs a poller's `turn`, which says whether it moved bytes, unless the poller should rest.
    #[inline]
    pub(super) fn moderate(&self, turn: impl FnOnce() -> bool) -> bool {
        if self.is_due() && self.is_resting(Instant::now()) {
            return false;
        }
        let moved = turn();
        if !moved && self.is_due() {
            *self.until.lock() = Some(Instant::now() + REST);
        }
        moved
    }

    #[inline]
    fn is_due(&self) -> bool {
        self.inflow.load(Relaxed) == ONE_WAY
    }

    fn is_resting(&self, now: Instant) -> bool {
        let mut until = self.until.lock();
        if until.take_if(|until| *until <= now).is_some() {
            // The next rest takes another bulk read.
            self.inflow.store(ONE_WAY - BULK_LEN, Relaxed);
        }
        until.is_some()
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;

    /// Whether a poll that finds nothing starts a rest. It is over on return.
    fn rests(moderator: &Moderator) -> bool {
        moderator.moderate(|| false);
        let until = *moderator.until.lock();
        until
            .inspect(|end| assert!(moderator.is_resting(*end - REST) && !moderator.is_resting(*end)))
            .is_some()
    }

    #[test]
    fn each_rest_takes_bulk_data_that_follows_much_more_with_nothing_sent() {
        let moderator = Moderator::default();
        (0..1000).for_each(|_| moderator.received(BULK_LEN - 1));
        moderator.received(ONE_WAY - 1);
        assert!(!rests(&moderator));
        for _ in 0..3 {
            moderator.received(BULK_LEN);
            assert!(rests(&moderator) && !rests(&moderator));
        }
        moderator.sent();
        moderator.received(ONE_WAY - 1);
        assert!(!rests(&moderator));
    }

    #[test]
    fn a_rest_skips_turns_until_something_is_sent() {
        let moderator = Moderator::default();
        moderator.received(ONE_WAY);
        *moderator.until.lock() = Some(Instant::now() + Duration::from_secs(3600));
        assert!(!moderator.moderate(|| true));
        moderator.sent();
        assert!(moderator.moderate(|| true));
    }
}
