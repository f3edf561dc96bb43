//! What a thread brings to the queue pairs that it serves.

use std::cell::Cell;

use iwarp_rdmap::Scratch;

use crate::policy::turn::Streak;

/// This is kept for each thread, so an idle connection has no staging buffer and a busy thread's stays in its cache.
#[derive(Default)]
pub(super) struct PerThread {
    pub(super) scratch: Scratch,
    pub(super) streak: Streak,
}

#[inline(always)]
pub(super) fn with<R>(f: impl FnOnce(&mut PerThread) -> R) -> R {
    thread_local!(static CURRENT: Cell<Option<Box<PerThread>>> = const { Cell::new(None) });
    // A handle may be dropped by another thread-local's destructor, after this one's.
    let mut local = CURRENT.try_with(Cell::take).ok().flatten().unwrap_or_default();
    let result = f(&mut local);
    let _ = CURRENT.try_with(|slot| slot.replace(Some(local)));
    result
}
