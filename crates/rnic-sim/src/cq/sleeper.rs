//! Puts a thread to sleep until a socket or another thread has something for it.

use std::cell::OnceCell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::reactor::Reactor;

/// Without a descriptor to be woken by, a sleeper looks up this often.
const BLIND_NAP: Duration = Duration::from_millis(1);

/// A thread's means of being woken: an eventfd, if the process had a descriptor to spare.
#[derive(Clone)]
pub(super) struct Sleeper(Option<Arc<Bell>>);

struct Bell(OwnedFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // It fails only when the counter is full, and so already rings.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Sleeper {
    pub(super) fn current() -> Self {
        thread_local!(static BELL: OnceCell<Arc<Bell>> = const { OnceCell::new() });
        let bell = BELL.try_with(|bell| {
            if bell.get().is_none() {
                let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
                bell.get_or_init(|| Arc::new(Bell(fd)));
            }
            bell.get().cloned()
        });
        Self(bell.ok().flatten())
    }

    pub(super) fn waker(&self) -> Waker {
        self.0.clone().map_or_else(|| Waker::noop().clone(), Waker::from)
    }

    /// Returns when the waker or a socket of `reactor` is ready, after `timeout`, or for no reason.
    pub(super) fn sleep(&self, reactor: Option<&Reactor>, timeout: Duration) {
        let Some(bell) = &self.0 else { return std::thread::sleep(timeout.min(BLIND_NAP)) };
        let timeout = Timespec::try_from(timeout).ok();
        let ring = PollFd::new(&bell.0, PollFlags::IN);
        let mut fds = [ring.clone(), reactor.map_or(ring, |reactor| PollFd::new(reactor, PollFlags::IN))];
        if poll(&mut fds, timeout.as_ref()).is_ok() && !fds[0].revents().is_empty() {
            let _ = rustix::io::read(&bell.0, &mut [0; 8]);
        }
    }
}
