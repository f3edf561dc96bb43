//! The count that keeps a work queue within its depth.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::afterwards::Afterwards;
use crate::sync::locks::AtomicUsize;
use crate::sync::signal::{Signal, Urgency};
use crate::types::error::Error;

/// The requests of one work queue that are posted, or wait to be taken from a completion queue.
#[derive(Clone, Default)]
pub(crate) struct Slots(Arc<Counts>);

/// Both counts wrap around.
#[derive(Default)]
struct Counts {
    /// It changes only under the work queue's lock, and so needs no atomic addition.
    claimed: AtomicUsize,
    freed: AtomicUsize,
    /// The `sends_ended` of the last completion that was taken. It changes only under the completion queue's lock.
    reported: AtomicUsize,
    on_free: Signal,
}

impl Slots {
    #[inline]
    pub(crate) fn used(&self) -> usize {
        // Reading `freed` first means that every slot it counts is among the claimed.
        let freed = self.0.freed.load(SeqCst);
        self.0.claimed.load(Relaxed).wrapping_sub(freed)
    }

    /// How many requests have been posted after the one whose completion was taken last.
    #[inline]
    pub(crate) fn unreported(&self) -> usize {
        let reported = self.0.reported.load(Acquire);
        (self.0.claimed.load(Relaxed) as u32).wrapping_sub(reported as u32) as usize
    }

    #[inline]
    pub(super) fn report(&self, sends_ended: u32) {
        self.0.reported.store(sends_ended as usize, Release);
    }

    /// Takes a slot. The caller holds the work queue's lock.
    #[inline]
    pub(crate) fn claim(&self, depth: usize) -> Result<(), Error> {
        if self.used() >= depth {
            return Err(Error::QueueFull);
        }
        self.0.claimed.store(self.0.claimed.load(Relaxed).wrapping_add(1), Relaxed);
        Ok(())
    }

    #[inline]
    pub(crate) fn free(&self, count: usize, afterwards: &mut Afterwards) {
        self.0.freed.fetch_add(count, SeqCst);
        if self.0.on_free.is_awaited() {
            self.0.on_free.notify(Urgency::Normal, afterwards);
        }
    }

    /// Notified whenever slots are freed.
    pub(crate) fn on_free(&self) -> &Signal {
        &self.0.on_free
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
