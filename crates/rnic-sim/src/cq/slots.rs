//! The count that keeps a work queue within its depth.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::Error;
use crate::sync::AtomicUsize;

/// The requests of one work queue that are posted, or wait to be taken from a completion queue.
#[derive(Clone, Default)]
pub(crate) struct Slots(Arc<Counts>);

/// Both wrap around.
#[derive(Default)]
struct Counts {
    /// It changes only under the work queue's lock, and so needs no atomic addition.
    claimed: AtomicUsize,
    freed: AtomicUsize,
}

impl Slots {
    #[inline]
    pub(crate) fn used(&self) -> usize {
        // Outside the lock, a free may be seen before its claim.
        let used = self.0.claimed.load(Relaxed).wrapping_sub(self.0.freed.load(Relaxed));
        used.cast_signed().max(0).cast_unsigned()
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
    pub(crate) fn free(&self, count: usize) {
        self.0.freed.fetch_add(count, Relaxed);
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
