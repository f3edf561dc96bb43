//! The entries of a completion queue, and who waits for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use crate::sync::{AtomicUsize, Mutex};
use crate::{Completion, Notify};

/// How many requests of one work queue are posted or wait to be taken from the completion queue.
pub(crate) type Slots = Arc<AtomicUsize>;

/// Takes a slot. Only the holder of the work queue's lock adds, so checking first is safe.
#[inline]
pub(crate) fn claim(slots: &Slots, depth: usize) -> Result<(), crate::Error> {
    if slots.load(Relaxed) >= depth {
        return Err(crate::Error::QueueFull);
    }
    slots.fetch_add(1, Relaxed);
    Ok(())
}

#[derive(Default)]
pub(super) struct Ring(Mutex<State>);

#[derive(Default)]
struct State {
    entries: VecDeque<(Completion, Slots)>,
    capacity: usize,
    /// Entries with an error take no room, or one connection's flush could overrun the queue for others.
    failures: usize,
    waiters: Vec<Waiter>,
    tickets: u64,
}

struct Waiter {
    ticket: u64,
    on: Notify,
    waker: Waker,
}

/// What [`Ring::push`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Enough,
    JustOverrun,
    StillOverrun,
}

impl Ring {
    pub(super) fn capacity(&self) -> usize {
        self.0.lock().capacity
    }

    /// Fails if more than `capacity` entries are there.
    pub(super) fn resize(&self, capacity: usize) -> bool {
        let mut state = self.0.lock();
        let fits = state.entries.len() <= capacity;
        if fits {
            state.capacity = capacity;
        }
        fits
    }

    /// Adds an entry even if there is no room, since its buffer must get back to its owner.
    #[inline]
    pub(super) fn push(&self, completion: Completion, slots: &Slots) -> Room {
        let failed = completion.result.is_err();
        let urgent = completion.solicited || failed;
        let mut state = self.0.lock();
        let room = match (state.entries.len() - state.failures).cmp(&state.capacity) {
            _ if failed => Room::Enough,
            std::cmp::Ordering::Less => Room::Enough,
            std::cmp::Ordering::Equal => Room::JustOverrun,
            std::cmp::Ordering::Greater => Room::StillOverrun,
        };
        state.failures += usize::from(failed);
        state.entries.push_back((completion, slots.clone()));
        if !state.waiters.is_empty() {
            let mut woken = state.waiters.extract_if(.., |waiter| urgent || waiter.on == Notify::Any);
            // One waiter is usual, and takes no allocation.
            let (first, others) = (woken.next(), woken.collect::<Vec<_>>());
            // Waking a task of a stopped executor drops it, and with it its place in this list.
            drop(state);
            first.into_iter().chain(others).for_each(|waiter| waiter.waker.wake());
        }
        room
    }

    /// Hands up to `max` entries to `sink`. Returns how many, and whether anyone waits for more.
    #[inline]
    pub(super) fn take(&self, max: usize, mut sink: impl FnMut(Completion)) -> (usize, bool) {
        let mut state = self.0.lock();
        let count = state.entries.len().min(max);
        for _ in 0..count {
            let Some((completion, slots)) = state.entries.pop_front() else { break };
            slots.fetch_sub(1, Relaxed);
            state.failures -= usize::from(completion.result.is_err());
            sink(completion);
        }
        (count, !state.waiters.is_empty())
    }

    /// Wakes `waker` at the next matching entry, once.
    pub(super) fn arm(&self, on: Notify, waker: &Waker) {
        let mut state = self.0.lock();
        match state.waiters.iter_mut().find(|waiter| waiter.ticket == 0 && waiter.waker.will_wake(waker)) {
            Some(waiter) if on == Notify::Any => waiter.on = on,
            Some(_) => {}
            None => state.waiters.push(Waiter { ticket: 0, on, waker: waker.clone() }),
        }
    }

    /// Like [`arm`](Self::arm), with a ticket to withdraw by. With `only_if_empty`, gives `None` if
    /// there are entries.
    pub(super) fn watch(&self, on: Notify, waker: &Waker, only_if_empty: bool) -> Option<u64> {
        let mut state = self.0.lock();
        if only_if_empty && !state.entries.is_empty() {
            return None;
        }
        state.tickets += 1;
        let ticket = state.tickets;
        state.waiters.push(Waiter { ticket, on, waker: waker.clone() });
        Some(ticket)
    }

    /// Changes whom a ticket wakes. Returns false if it has fired.
    pub(super) fn rewatch(&self, ticket: u64, waker: &Waker) -> bool {
        let mut state = self.0.lock();
        let waiter = state.waiters.iter_mut().find(|waiter| waiter.ticket == ticket);
        waiter.map(|waiter| waiter.waker.clone_from(waker)).is_some()
    }

    pub(super) fn unwatch(&self, ticket: u64) {
        self.0.lock().waiters.retain(|waiter| waiter.ticket != ticket);
    }
}
