//! Puts a thread to sleep until a link or another thread has something for it.

use std::cell::OnceCell;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::sync::locks::{sleep_in_kernel, thread_local};
use crate::sys::wait::Bell;

/// A thread that nothing can wake looks up this often.
pub(super) const BLIND_NAP: Duration = Duration::from_millis(1);

thread_local! {
    static BELL: OnceCell<Arc<Bell>> = const { OnceCell::new() };
}

/// A thread's means of being woken: its bell, if the process had a descriptor to spare.
pub(super) struct Sleeper(Option<Arc<Bell>>);

impl Sleeper {
    pub(super) fn current() -> Self {
        let bell = BELL.try_with(|slot| {
            if slot.get().is_none() {
                let _ = slot.set(Arc::new(Bell::new().ok()?));
            }
            slot.get().cloned()
        });
        Self(bell.ok().flatten())
    }

    pub(super) fn waker(&self) -> Waker {
        self.0.clone().map_or_else(|| Waker::noop().clone(), Waker::from)
    }

    /// Returns when the waker is woken or `reactor` is readable, after `timeout`, or for no reason.
    pub(super) fn sleep(&self, reactor: Option<BorrowedFd<'_>>, timeout: Duration) {
        match &self.0 {
            Some(bell) => sleep_in_kernel(timeout, |timeout| bell.wait(reactor, timeout)),
            None => std::thread::sleep(timeout.min(BLIND_NAP)),
        }
    }
}
