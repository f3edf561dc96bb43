//! Puts a thread to sleep until a link or another thread has something for it.

use std::cell::RefCell;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::sync::locks::{sleep_in_kernel, thread_local};
use crate::sys::wait::Bell;

/// A thread that nothing can wake looks up this often.
pub(super) const BLIND_NAP: Duration = Duration::from_millis(1);

thread_local! {
    /// The bell, and the process that made it. A forked child that shared it would swallow its parent's wake-ups.
    static BELL: RefCell<Option<(u32, Arc<Bell>)>> = const { RefCell::new(None) };
}

/// A thread's means of being woken: its bell, if the process had a descriptor to spare.
pub(super) struct Sleeper(Option<Arc<Bell>>);

impl Sleeper {
    pub(super) fn current() -> Self {
        Self::in_process(std::process::id())
    }

    fn in_process(pid: u32) -> Self {
        let bell = BELL.try_with(|slot| {
            let mut slot = slot.borrow_mut();
            if slot.as_ref().is_none_or(|(maker, _)| *maker != pid) {
                *slot = Some((pid, Arc::new(Bell::new().ok()?)));
            }
            slot.as_ref().map(|(_, bell)| bell.clone())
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

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;

    #[test]
    fn a_thread_keeps_its_bell_until_it_finds_itself_in_a_forked_child() {
        let [first, again, in_child] = [1, 1, 2].map(|pid| Sleeper::in_process(pid).0.unwrap());
        assert!(Arc::ptr_eq(&first, &again) && !Arc::ptr_eq(&first, &in_child));
    }
}
