//! Completion queues, and the three ways to wait on them.

mod ring;
mod sleeper;
mod slots;

use std::borrow::Borrow;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use self::ring::{Ring, Room};
use self::sleeper::Sleeper;
pub(crate) use self::slots::Slots;
use crate::device::{LIMITS, next_id};
use crate::reactor::Reactor;
use crate::{Completion, Device, Error, Event, Pending};

/// Which completions end a wait for notification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Any.
    Any,
    /// Receives that the sender marked as solicited, and every error.
    Solicited,
}

/// Where work requests end up. Any number of queue pairs can share one, and clones share it.
///
/// Taking from an empty queue also moves the bytes of its queue pairs, on the caller's thread, at a cost
/// that depends only on those that are active.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Shared>);

struct Shared {
    id: u64,
    device: Device,
    ring: Ring,
    reactors: Reactors,
}

/// The reactors of a queue's queue pairs: a list that only grows, and nearly always has one entry.
#[derive(Default)]
struct Reactors(OnceLock<(Arc<Reactor>, Box<Reactors>)>);

impl Reactors {
    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Arc<Reactor>> {
        std::iter::successors(self.0.get(), |(_, rest)| rest.0.get()).map(|(reactor, _)| reactor)
    }

    fn insert(&self, reactor: &Arc<Reactor>) {
        let mut list = self;
        while let (first, rest) = list.0.get_or_init(|| (reactor.clone(), Box::default()))
            && !Arc::ptr_eq(first, reactor)
        {
            list = rest;
        }
    }
}

impl CompletionQueue {
    pub(crate) fn new(device: Device, capacity: usize) -> Result<Self, Error> {
        let cq = Self(Arc::new(Shared {
            id: next_id(),
            device,
            ring: Ring::default(),
            reactors: Reactors::default(),
        }));
        cq.resize(capacity).map(|()| cq)
    }

    /// The number by which events name it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// How many successful completions fit; failures always do. One more stops the queue pair that it
    /// belongs to, with [`Error::CqOverrun`]. No completion is lost.
    pub fn capacity(&self) -> usize {
        self.0.ring.capacity()
    }

    /// Changes the capacity.
    pub fn resize(&self, capacity: usize) -> Result<(), Error> {
        if !(1..=LIMITS.cq_capacity).contains(&capacity) {
            return Err(Error::InvalidArgument("a completion queue holds 1 to 16,777,216 entries"));
        }
        let fits = self.0.ring.resize(capacity);
        fits.then_some(()).ok_or(Error::InvalidArgument("the completion queue holds more entries than that"))
    }

    /// The next completion, if there is one now.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        let mut caught = None;
        self.attend(Some(&mut caught));
        if caught.is_some() { caught } else { self.0.ring.pop() }
    }

    /// Appends up to `max` completions that are there now to `into`, and returns how many. With a `max`
    /// of 0 it only moves bytes.
    #[inline]
    pub fn poll_into(&self, into: &mut Vec<Completion>, max: usize) -> usize {
        let mut caught = None;
        self.attend((max > 0).then_some(&mut caught));
        let count = usize::from(caught.is_some());
        into.extend(caught);
        count + self.0.ring.pop_into(into, max - count)
    }

    /// Blocks until there is a completion.
    pub fn wait(&self) -> Completion {
        loop {
            if let Some(completion) = self.wait_timeout(Duration::MAX) {
                return completion;
            }
        }
    }

    /// Blocks until there is a completion, for at most `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Completion> {
        let mut start = None;
        loop {
            if !self.0.ring.is_filled() {
                self.0.reactors.iter().for_each(|reactor| reactor.turn());
            }
            if let Some(completion) = self.0.ring.pop() {
                return Some(completion);
            }
            let left = timeout.checked_sub(start.get_or_insert_with(Instant::now).elapsed())?;
            let sleeper = Sleeper::current();
            let Some(_watch) = Watch::new(self, Notify::Any, &sleeper.waker(), true) else { continue };
            // This thread watches the first reactor's sockets, and leaves any others to their tasks.
            let mut reactors = self.0.reactors.iter();
            let first = reactors.next();
            reactors.for_each(|reactor| reactor.hand_over());
            let _asleep = first.map(|reactor| reactor.fall_asleep());
            sleeper.sleep(first.map(Arc::as_ref), left);
        }
    }

    /// The next completion. Dropping the future loses nothing. It runs on any executor whose
    /// wakers only schedule: they are called under a queue pair's lock, so must not run or drop the task.
    pub async fn next(&self) -> Completion {
        // A queue that is never empty must not starve the other tasks.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some(completion) = self.0.ring.pop() {
                return completion;
            }
            self.hand_over();
            if let Some(watch) = Watch::new(self, Notify::Any, Waker::noop(), true) {
                watch.await;
            }
        }
    }

    /// Resolves at the first matching completion that is added after this call. It takes none, so call
    /// this, poll until empty, and then wait.
    pub fn notified(&self, on: Notify) -> Pending<()> {
        let watch = Watch::new(self.clone(), on, Waker::noop(), false);
        self.hand_over();
        Pending::new(async {
            if let Some(watch) = watch {
                watch.await;
            }
        })
    }

    /// Wakes `waker`, once, at the first matching completion that is added after this call: the
    /// `ibv_req_notify_cq` of an event loop. The waker runs under the device's locks, so it must not call
    /// into the device.
    pub fn arm(&self, on: Notify, waker: &Waker) {
        self.0.ring.arm(on, waker);
        self.hand_over();
    }

    /// A poller's share of the work. One with `room` for a completion moves bytes only if there is none.
    #[inline]
    fn attend(&self, room: Option<&mut Option<Completion>>) {
        // Whoever armed the queue may stop polling at any moment.
        let (idle, armed) = (room.is_some() && self.0.ring.is_filled(), self.0.ring.is_awaited());
        let mut catcher = room.map(|room| Catcher { cq: self, room });
        for reactor in self.0.reactors.iter() {
            match (idle, armed) {
                (false, false) => reactor.poll(catcher.take()),
                (false, true) => reactor.turn(),
                (true, false) => reactor.note_poller(),
                (true, true) => {}
            }
        }
    }

    fn hand_over(&self) {
        self.0.reactors.iter().for_each(|reactor| reactor.hand_over());
    }

    /// Adds a completion. Returns false if it overran the queue.
    #[inline(always)]
    pub(crate) fn push(&self, completion: Completion, slots: &Slots) -> bool {
        let room = self.0.ring.push(completion, slots);
        if room == Room::JustOverrun {
            self.0.device.0.events.raise(Event::CqOverrun { cq: self.0.id });
        }
        room == Room::Enough
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    /// The reactor for a queue pair that completes on these two queues. Polling either then moves it.
    pub(crate) fn shared_reactor(send: &Self, recv: &Self) -> Result<Arc<Reactor>, Error> {
        let reactor = match recv.0.reactors.iter().chain(send.0.reactors.iter()).next() {
            Some(reactor) => reactor.clone(),
            None => Reactor::new(send.device().0.runtime.clone())?,
        };
        recv.0.reactors.insert(&reactor);
        send.0.reactors.insert(&reactor);
        Ok(reactor)
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("id", &self.0.id).finish_non_exhaustive()
    }
}

/// A poller's room for one completion, which then need not pass through the queue.
pub(crate) struct Catcher<'a> {
    cq: &'a CompletionQueue,
    room: &'a mut Option<Completion>,
}

impl Catcher<'_> {
    /// Whether a completion for `cq` would be the one that the poller takes, and wake nobody.
    #[inline]
    pub(crate) fn is_next(&self, cq: &CompletionQueue) -> bool {
        Arc::ptr_eq(&self.cq.0, &cq.0) && !cq.0.ring.is_filled() && !cq.0.ring.is_awaited()
    }

    #[inline(always)]
    pub(crate) fn catch(self, completion: Completion, slots: &Slots) {
        *self.room = Some(completion);
        slots.free(1);
    }
}

/// A place among a queue's waiters, given up on drop. As a future, it is ready once it has fired.
struct Watch<Q: Borrow<CompletionQueue>> {
    cq: Q,
    ticket: u64,
}

impl<Q: Borrow<CompletionQueue>> Watch<Q> {
    fn new(cq: Q, on: Notify, waker: &Waker, only_if_empty: bool) -> Option<Self> {
        let ticket = cq.borrow().0.ring.watch(on, waker, only_if_empty)?;
        Some(Self { cq, ticket })
    }
}

impl<Q: Borrow<CompletionQueue>> Future for Watch<Q> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.cq.borrow().0.ring.rewatch(self.ticket, cx.waker()) { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl<Q: Borrow<CompletionQueue>> Drop for Watch<Q> {
    fn drop(&mut self) {
        self.cq.borrow().0.ring.unwatch(self.ticket);
    }
}
