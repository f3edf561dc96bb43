//! Foreign code that is put off until our locks are released.
//!
//! A waker may run or drop its task, and the owner behind a `Bytes` may do anything when it is dropped. Either
//! may call back into the device, or panic.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use bytes::Bytes;

/// A thread keeps room for this many errands between calls.
const KEPT_ERRANDS: usize = 4096;

thread_local! {
    /// An empty list to reuse, so that the data path does not allocate.
    static SPARE: Cell<Vec<Errand>> = const { Cell::new(Vec::new()) };
}

enum Errand {
    Wake(Waker),
    Drop(Bytes),
}

/// Errands that run, in order, when this is dropped. Declare it before the lock guard that it must outlive.
#[derive(Default)]
pub(crate) struct Afterwards(
    /// The list has memory only while it has errands, so the usual drop is one test.
    ManuallyDrop<Vec<Errand>>,
);

impl Afterwards {
    #[inline]
    pub(crate) fn wake(&mut self, waker: Waker) {
        self.errands().push(Errand::Wake(waker));
    }

    /// Like [`wake`](Self::wake), ahead of the other errands.
    pub(crate) fn wake_first(&mut self, waker: Waker) {
        self.errands().insert(0, Errand::Wake(waker));
    }

    #[inline]
    pub(crate) fn drop_bytes(&mut self, bytes: Bytes) {
        self.errands().push(Errand::Drop(bytes));
    }

    #[inline]
    fn errands(&mut self) -> &mut Vec<Errand> {
        if self.0.capacity() == 0 {
            *self.0 = SPARE.try_with(Cell::take).unwrap_or_default();
        }
        &mut self.0
    }

    #[inline(never)]
    fn run(&mut self) {
        let mut errands = mem::take(&mut *self.0);
        for errand in errands.drain(..) {
            shielded(|| match errand {
                Errand::Wake(waker) => waker.wake(),
                Errand::Drop(bytes) => drop(bytes),
            });
        }
        errands.shrink_to(KEPT_ERRANDS);
        let _ = SPARE.try_with(|spare| spare.set(errands));
    }
}

impl Drop for Afterwards {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.run();
        }
    }
}

/// Runs foreign code. A panic in it is printed by the panic hook, and goes no further: the thread may be
/// serving other connections.
pub(crate) fn shielded<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}
