//! The entries of a completion queue, and who waits for them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::Slots;
use crate::sync::{AtomicBool, Mutex, MutexGuard};
use crate::{Completion, Notify};

#[derive(Default)]
pub(super) struct Ring {
    state: Mutex<State>,
    /// Whether there are entries and waiters. They change under the lock, and spare an empty poll from it.
    filled: AtomicBool,
    awaited: AtomicBool,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Completion>,
    /// Whose slots the entries hold: a work queue's for each run of them.
    runs: VecDeque<(Slots, usize)>,
    capacity: usize,
    /// Entries with an error take no room, or one connection's flush could overrun the queue for others.
    failures: usize,
    waiters: Vec<Waiter>,
    tickets: u64,
}

impl State {
    /// Frees the slots of the first `count` entries, which are about to be taken.
    #[inline(always)]
    fn release(&mut self, mut count: usize) {
        if self.failures > 0 {
            self.failures -= self.entries.range(..count).filter(|entry| entry.result.is_err()).count();
        }
        while count > 0
            && let Some((slots, run)) = self.runs.front_mut()
        {
            let freed = count.min(*run);
            slots.free(freed);
            (count, *run) = (count - freed, *run - freed);
            if *run == 0 {
                self.runs.pop_front();
            }
        }
    }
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
        self.state.lock().capacity
    }

    /// Fails if more than `capacity` entries are there.
    pub(super) fn resize(&self, capacity: usize) -> bool {
        let mut state = self.state.lock();
        let fits = state.entries.len() <= capacity;
        if fits {
            state.capacity = capacity;
        }
        fits
    }

    /// Adds an entry even if there is no room, since its buffer must get back to its owner.
    #[inline(always)]
    pub(super) fn push(&self, completion: Completion, slots: &Slots) -> Room {
        let failed = completion.result.is_err();
        let urgent = completion.solicited || failed;
        let mut state = self.state.lock();
        let room = match (state.entries.len() - state.failures).cmp(&state.capacity) {
            _ if failed => Room::Enough,
            std::cmp::Ordering::Less => Room::Enough,
            std::cmp::Ordering::Equal => Room::JustOverrun,
            std::cmp::Ordering::Greater => Room::StillOverrun,
        };
        state.failures += usize::from(failed);
        state.entries.push_back(completion);
        self.filled.store(true, Relaxed);
        match state.runs.back_mut() {
            Some((last, run)) if last.is(slots) => *run += 1,
            _ => state.runs.push_back((slots.clone(), 1)),
        }
        if !state.waiters.is_empty() {
            self.wake(state, urgent);
        }
        room
    }

    #[inline(never)]
    fn wake(&self, mut state: MutexGuard<'_, State>, urgent: bool) {
        let mut woken = state.waiters.extract_if(.., |waiter| urgent || waiter.on == Notify::Any);
        // One waiter is usual, and takes no allocation.
        let (first, others) = (woken.next(), woken.collect::<Vec<_>>());
        self.awaited.store(!state.waiters.is_empty(), Relaxed);
        // Waking a task of a stopped executor drops it, and with it its place in this list.
        drop(state);
        first.into_iter().chain(others).for_each(|waiter| waiter.waker.wake());
    }

    /// Takes the first entry, if there is one.
    #[inline]
    pub(super) fn pop(&self) -> Option<Completion> {
        let mut state = self.is_filled().then(|| self.state.lock())?;
        state.entries.front()?;
        state.release(1);
        self.filled.store(state.entries.len() > 1, Relaxed);
        state.entries.pop_front()
    }

    /// Appends up to `max` entries to `into`, and returns how many.
    #[inline]
    pub(super) fn pop_into(&self, into: &mut Vec<Completion>, max: usize) -> usize {
        let Some(mut state) = self.is_filled().then(|| self.state.lock()) else { return 0 };
        let count = state.entries.len().min(max);
        into.reserve(count);
        state.release(count);
        self.filled.store(state.entries.len() > count, Relaxed);
        into.extend(state.entries.drain(..count));
        count
    }

    #[inline]
    pub(super) fn is_filled(&self) -> bool {
        self.filled.load(Relaxed)
    }

    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        self.awaited.load(Relaxed)
    }

    /// Wakes `waker` at the next matching entry, once.
    pub(super) fn arm(&self, on: Notify, waker: &Waker) {
        let mut state = self.state.lock();
        match state.waiters.iter_mut().find(|waiter| waiter.ticket == 0 && waiter.waker.will_wake(waker)) {
            Some(waiter) if on == Notify::Any => waiter.on = on,
            Some(_) => {}
            None => state.waiters.push(Waiter { ticket: 0, on, waker: waker.clone() }),
        }
        self.awaited.store(true, Relaxed);
    }

    /// Like [`arm`](Self::arm), with a ticket to withdraw by. With `only_if_empty`, gives `None` if
    /// there are entries.
    pub(super) fn watch(&self, on: Notify, waker: &Waker, only_if_empty: bool) -> Option<u64> {
        let mut state = self.state.lock();
        if only_if_empty && !state.entries.is_empty() {
            return None;
        }
        state.tickets += 1;
        let ticket = state.tickets;
        state.waiters.push(Waiter { ticket, on, waker: waker.clone() });
        self.awaited.store(true, Relaxed);
        Some(ticket)
    }

    /// Changes whom a ticket wakes. Returns false if it has fired.
    pub(super) fn rewatch(&self, ticket: u64, waker: &Waker) -> bool {
        let mut state = self.state.lock();
        let waiter = state.waiters.iter_mut().find(|waiter| waiter.ticket == ticket);
        waiter.map(|waiter| waiter.waker.clone_from(waker)).is_some()
    }

    pub(super) fn unwatch(&self, ticket: u64) {
        let mut state = self.state.lock();
        state.waiters.retain(|waiter| waiter.ticket != ticket);
        self.awaited.store(!state.waiters.is_empty(), Relaxed);
    }
}
