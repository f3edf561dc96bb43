//! Event channels: a descriptor that is readable exactly while an event is queued.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::ReadWriteFlags;

use crate::ffi::{Errno, Result, guard, lock};
use crate::strict::census;

unsafe extern "C-unwind" {
    /// It may unwind, since a thread can be cancelled while it waits.
    fn read(fd: RawFd, into: *mut u64, len: usize) -> isize;
}

pub(crate) struct Channel<T> {
    /// A semaphore that counts the queue.
    fd: OwnedFd,
    queue: Mutex<VecDeque<(Arc<Source<T>>, T)>>,
}

impl<T> Channel<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE).map_err(io::Error::from)?;
        Ok(Arc::new(Self { fd, queue: Mutex::default() }))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// Takes the next event, which then awaits [`Source::acknowledge`]. It waits in a bare `read`, so that
    /// O_NONBLOCK, signals and cancellation work as programs expect. Do not call it under [`guard`].
    pub(crate) fn next(&self) -> Result<(Arc<Source<T>>, T)> {
        loop {
            // SAFETY: the descriptor is open, and the buffer has 8 bytes.
            if unsafe { read(self.fd(), &mut 0, size_of::<u64>()) } < 0 {
                return Err(Errno::from(io::Error::last_os_error()));
            }
            let taken = guard(|| {
                let mut queue = lock(&self.queue);
                Ok(queue.pop_front().inspect(|(source, _)| *lock(&source.unacknowledged) += 1))
            });
            if let Some(event) = taken? {
                census::count_events(1);
                return Ok(event);
            }
        }
    }

    fn push(&self, source: &Arc<Source<T>>, event: T) {
        let mut queue = lock(&self.queue);
        queue.push_back((source.clone(), event));
        let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
    }

    fn withdraw(&self, source: &Source<T>) -> Vec<T> {
        let mut queue = lock(&self.queue);
        let (theirs, others): (VecDeque<_>, _) =
            queue.drain(..).partition(|(from, _)| std::ptr::eq(&**from, source));
        *queue = others;
        for _ in &theirs {
            // If a reader has taken the count already, it finds nothing and reads again.
            let _ = rustix::io::preadv2(
                &self.fd,
                &mut [IoSliceMut::new(&mut [0; 8])],
                u64::MAX,
                ReadWriteFlags::NOWAIT,
            );
        }
        theirs.into_iter().map(|(_, event)| event).collect()
    }
}

/// One object's way into a channel. An event names its object by pointer, so the object must outlive the
/// events that the program holds.
pub(crate) struct Source<T> {
    channel: Mutex<Option<Arc<Channel<T>>>>,
    unacknowledged: Mutex<usize>,
    acknowledged: Condvar,
}

impl<T> Source<T> {
    pub(crate) fn new(channel: Option<Arc<Channel<T>>>) -> Arc<Self> {
        Arc::new(Self {
            channel: Mutex::new(channel),
            unacknowledged: Mutex::new(0),
            acknowledged: Condvar::new(),
        })
    }

    pub(crate) fn channel(&self) -> Option<Arc<Channel<T>>> {
        lock(&self.channel).clone()
    }

    /// Queues what `event` makes, unless the source is closed. The object stays alive meanwhile.
    pub(crate) fn raise(self: &Arc<Self>, event: impl FnOnce() -> T) {
        self.raise_with(|_| Some(event()));
    }

    /// Like [`raise`](Self::raise), for an event that depends on the channel, and may come to nothing.
    pub(crate) fn raise_with(self: &Arc<Self>, event: impl FnOnce(&Arc<Channel<T>>) -> Option<T>) {
        if let Some(channel) = &*lock(&self.channel)
            && let Some(event) = event(channel)
        {
            channel.push(self, event);
        }
    }

    pub(crate) fn acknowledge(&self, count: usize) {
        let mut unacknowledged = lock(&self.unacknowledged);
        census::count_events(-(count.min(*unacknowledged) as isize));
        *unacknowledged = unacknowledged.saturating_sub(count);
        self.acknowledged.notify_all();
    }

    /// Moves the source and its queued events.
    pub(crate) fn migrate(self: &Arc<Self>, to: Arc<Channel<T>>) {
        let mut channel = lock(&self.channel);
        channel.iter().flat_map(|old| old.withdraw(self)).for_each(|event| to.push(self, event));
        *channel = Some(to);
    }

    /// Takes back the queued events, and waits until the program has acknowledged the others.
    pub(crate) fn close(&self) -> Vec<T> {
        let channel = lock(&self.channel).take();
        let queued = channel.map_or(Vec::new(), |channel| channel.withdraw(self));
        let waited = self.acknowledged.wait_while(lock(&self.unacknowledged), |count| *count > 0);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        queued
    }
}
