//! A bounded queue that one task fills and any number empty: of messages, or of accepted connections.

use std::collections::VecDeque;
use std::mem;
use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rnic_sim::Error;
use tokio::sync::Notify;

use crate::sync::{Mutex, OnDrop};

/// Up to this many takers all wake for an item, so that a future which nobody polls holds up no other. Of a
/// larger crowd only one wakes, so that an item's cost does not grow with the crowd.
const WAKE_ALL_UP_TO: usize = 16;

pub(crate) struct Mailbox<T> {
    state: Mutex<State<T>>,
    waiting_takers: AtomicUsize,
    has_item: Notify,
    has_room: Notify,
}

struct State<T> {
    /// Each with its weight.
    items: VecDeque<(T, usize)>,
    weight: usize,
    /// The filler waits once the items weigh this much.
    capacity: usize,
    /// Why no more items will come.
    ending: Option<Error>,
    /// Nobody is left to take an item.
    abandoned: bool,
}

impl<T> State<T> {
    fn is_full(&self) -> bool {
        self.weight >= self.capacity
    }
}

impl<T> Mailbox<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        let (items, capacity) = (VecDeque::new(), capacity.max(1));
        Self {
            state: Mutex::new(State { items, weight: 0, capacity, ending: None, abandoned: false }),
            waiting_takers: AtomicUsize::new(0),
            has_item: Notify::new(),
            has_room: Notify::new(),
        }
    }

    /// Adds an item at once, and then waits until there is room for another.
    pub(crate) async fn put(&self, item: T, weight: usize) {
        let mut full = {
            let mut state = self.state.lock();
            if state.abandoned {
                return;
            }
            state.items.push_back((item, weight));
            state.weight += weight;
            state.is_full()
        };
        if self.waiting_takers.load(SeqCst) <= WAKE_ALL_UP_TO {
            self.has_item.notify_waiters();
        } else {
            self.has_item.notify_one();
        }
        while full {
            self.has_room.notified().await;
            full = self.state.lock().is_full();
        }
    }

    /// The oldest item or, once all have been taken, the ending. Dropping the future loses nothing.
    pub(crate) async fn take(&self) -> Result<T, Error> {
        // A mailbox that is never empty must not starve the runtime's other tasks.
        tokio::task::coop::consume_budget().await;
        self.waiting_takers.fetch_add(1, SeqCst);
        let _leave = OnDrop(|| _ = self.waiting_takers.fetch_sub(1, SeqCst));
        loop {
            if let Some(taken) = self.try_take() {
                return taken;
            }
            let mut has_item = pin!(self.has_item.notified());
            has_item.as_mut().enable();
            if let Some(taken) = self.try_take() {
                return taken;
            }
            has_item.await;
        }
    }

    fn try_take(&self) -> Option<Result<T, Error>> {
        let mut state = self.state.lock();
        let Some((item, weight)) = state.items.pop_front() else { return state.ending.clone().map(Err) };
        let was_full = state.is_full();
        state.weight -= weight;
        let made_room = was_full && !state.is_full();
        drop(state);
        if made_room {
            self.has_room.notify_one();
        }
        Some(Ok(item))
    }

    /// Raises the capacity to at least this.
    pub(crate) fn widen(&self, capacity: usize) {
        let mut state = self.state.lock();
        state.capacity = state.capacity.max(capacity);
        drop(state);
        self.has_room.notify_one();
    }

    /// Says why no more items will come. The first reason stands.
    pub(crate) fn end(&self, ending: Error) {
        self.state.lock().ending.get_or_insert(ending);
        self.has_item.notify_waiters();
    }

    /// Drops the items, and all that are put later.
    pub(crate) fn abandon(&self) {
        let mut state = self.state.lock();
        (state.abandoned, state.weight) = (true, 0);
        let items = mem::take(&mut state.items);
        drop((state, items));
        self.has_room.notify_one();
    }
}
