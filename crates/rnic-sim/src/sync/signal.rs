//! A list of wakers. They are foreign code, so none is cloned, woken or dropped under a lock.

use std::future::poll_fn;
use std::mem;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};

use super::afterwards::Afterwards;
use super::locks::{AtomicBool, Mutex};

/// How much an event matters. A waiter is woken by events at least as urgent as it asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    Normal,
    Urgent,
}

/// Those who wait for something to happen. Each is woken once.
#[derive(Default)]
pub(crate) struct Signal {
    /// Whether the list has entries. It changes under the list's lock.
    awaited: AtomicBool,
    list: Mutex<List>,
}

#[derive(Default)]
struct List {
    waiters: Vec<Waiter>,
    last_ticket: u64,
}

struct Waiter {
    /// A [`Registration`] finds its entry by this. An armed waker has none.
    ticket: Option<u64>,
    wants: Urgency,
    waker: Waker,
}

impl Signal {
    /// Lets a hot path skip [`notify`](Self::notify). To miss no waiter, the caller must have made its change
    /// with `SeqCst`, or under a lock that a waiter takes after joining the list.
    #[inline]
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited.load(SeqCst)
    }

    #[inline(never)]
    pub(crate) fn notify(&self, urgency: Urgency, afterwards: &mut Afterwards) {
        let mut list = self.list.lock();
        list.waiters
            .extract_if(.., |waiter| waiter.wants <= urgency)
            .for_each(|waiter| afterwards.wake(waiter.waker));
        self.awaited.store(!list.waiters.is_empty(), SeqCst);
    }

    /// Adds a waker for good. Arming the same waker again wakes it only once.
    pub(crate) fn arm(&self, wants: Urgency, waker: &Waker) {
        let waker = waker.clone();
        let mut list = self.list.lock();
        match list.waiters.iter_mut().find(|waiter| waiter.ticket.is_none() && waiter.waker.will_wake(&waker))
        {
            Some(waiter) => waiter.wants = waiter.wants.min(wants),
            None => list.waiters.push(Waiter { ticket: None, wants, waker }),
        }
        self.awaited.store(true, SeqCst);
    }

    /// Calls `check` now and after each notification, until it gives something.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut registration = None;
        poll_fn(|cx| {
            let found = check().or_else(|| {
                registration = Some(Registration::new(self, Urgency::Normal, cx.waker()));
                check()
            });
            found.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// An entry in a signal's list, which is given up on drop.
pub(crate) struct Registration<S: Deref<Target = Signal>> {
    signal: S,
    ticket: Option<u64>,
}

impl<S: Deref<Target = Signal>> Registration<S> {
    pub(crate) fn new(signal: S, wants: Urgency, waker: &Waker) -> Self {
        let waker = waker.clone();
        let mut list = signal.list.lock();
        list.last_ticket += 1;
        let ticket = Some(list.last_ticket);
        list.waiters.push(Waiter { ticket, wants, waker });
        signal.awaited.store(true, SeqCst);
        drop(list);
        Self { signal, ticket }
    }

    /// Is ready if the signal has been notified. Otherwise `waker` replaces the entry's.
    pub(crate) fn poll(&self, waker: &Waker) -> Poll<()> {
        let mut waker = waker.clone();
        let mut list = self.signal.list.lock();
        let waiter = list.waiters.iter_mut().find(|waiter| waiter.ticket == self.ticket);
        waiter.map_or(Poll::Ready(()), |waiter| {
            mem::swap(&mut waiter.waker, &mut waker);
            Poll::Pending
        })
    }
}

impl<S: Deref<Target = Signal>> Drop for Registration<S> {
    fn drop(&mut self) {
        if self.signal.is_awaited() {
            let mut list = self.signal.list.lock();
            let index = list.waiters.iter().position(|waiter| waiter.ticket == self.ticket);
            let waiter = index.map(|index| list.waiters.remove(index));
            self.signal.awaited.store(!list.waiters.is_empty(), SeqCst);
            drop(list);
            drop(waiter);
        }
    }
}
