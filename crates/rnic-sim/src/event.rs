//! Asynchronous events: news that belongs to no work request.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use crate::executor::Executor;
use crate::pending::Pending;
use crate::sync::afterwards::Afterwards;
use crate::sync::locks::Mutex;
use crate::sync::signal::{Signal, Urgency};
use crate::types::error::Error;
use crate::types::limits::LIMITS;

/// Any stranger can fail a handshake, so these events get only a small share of a subscriber's queue.
const MAX_FAILED_HANDSHAKES: usize = 16_384;
/// A queue that has been emptied keeps room for this many events.
const KEPT_ROOM: usize = 64;

/// Something that happened on a device. Objects are named by their `id`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A queue pair's connection was closed in good order, and all its work has completed.
    #[non_exhaustive]
    QpClosed {
        /// The queue pair.
        qp: u64,
    },
    /// A queue pair entered the error state, and all its work has completed.
    #[non_exhaustive]
    QpFailed {
        /// The queue pair.
        qp: u64,
        /// Why.
        error: Error,
    },
    /// A shared receive queue fell below its [low-water mark](crate::SharedReceiveQueue::set_low_water).
    #[non_exhaustive]
    SrqLowWater {
        /// The shared receive queue.
        srq: u64,
    },
    /// A completion queue went over its capacity.
    #[non_exhaustive]
    CqOverrun {
        /// The completion queue.
        cq: u64,
    },
    /// Someone connected to a listener and did not send a usable MPA Request.
    #[non_exhaustive]
    HandshakeFailed {
        /// Who.
        peer: SocketAddr,
        /// What went wrong.
        error: Error,
    },
    /// A close timed out before the peer had taken all that was sent, so some completed requests never arrived.
    /// It is raised even if the queue pair has been dropped.
    #[non_exhaustive]
    DataLost {
        /// The queue pair.
        qp: u64,
        /// The bytes that TCP still held.
        bytes: u64,
    },
    /// The subscriber fell behind by more than [`Limits::events`](crate::Limits::events).
    #[non_exhaustive]
    Missed {
        /// How many events it missed.
        count: u64,
    },
}

/// A subscription to a device's events, from [`Device::events`](crate::Device::events).
pub struct Events {
    subscriber: Arc<Subscriber>,
    executor: Executor,
}

impl Events {
    /// The next event, or `None` once the device, its queues and its listeners are gone. Dropping the result
    /// loses nothing.
    pub fn next(&self) -> Pending<Option<Event>> {
        let subscriber = self.subscriber.clone();
        Pending::new(&self.executor, async move {
            let take = || {
                let mut queue = subscriber.queue.lock();
                queue.pop().map(Some).or(queue.is_closed.then_some(None))
            };
            subscriber.changed.until(take).await
        })
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Subscriber {
    queue: Mutex<Queue>,
    changed: Signal,
}

/// The events that one subscriber has yet to take. Memory is taken only as they come.
#[derive(Default)]
struct Queue {
    events: VecDeque<Event>,
    failed_handshakes: usize,
    missed: u64,
    is_closed: bool,
}

impl Queue {
    fn push(&mut self, event: &Event) {
        let is_handshake = matches!(event, Event::HandshakeFailed { .. });
        if self.events.len() == LIMITS.events
            || is_handshake && self.failed_handshakes == MAX_FAILED_HANDSHAKES
        {
            self.missed += 1;
        } else {
            self.failed_handshakes += usize::from(is_handshake);
            self.events.push_back(event.clone());
        }
    }

    fn pop(&mut self) -> Option<Event> {
        if self.missed > 0 {
            return Some(Event::Missed { count: mem::take(&mut self.missed) });
        }
        let event = self.events.pop_front()?;
        self.failed_handshakes -= usize::from(matches!(event, Event::HandshakeFailed { .. }));
        if self.events.is_empty() {
            self.events.shrink_to(KEPT_ROOM);
        }
        Some(event)
    }
}

/// A device's subscribers.
#[derive(Default)]
pub(crate) struct EventSource(Mutex<Vec<Weak<Subscriber>>>);

impl EventSource {
    pub(crate) fn subscribe(&self, executor: &Executor) -> Events {
        let subscriber = Arc::default();
        let mut subscribers = self.0.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&subscriber));
        Events { subscriber, executor: executor.clone() }
    }

    pub(crate) fn raise(&self, event: &Event, afterwards: &mut Afterwards) {
        self.change_queues(|queue| queue.push(event), afterwards);
    }

    fn change_queues(&self, change: impl Fn(&mut Queue), afterwards: &mut Afterwards) {
        for subscriber in self.0.lock().iter().filter_map(Weak::upgrade) {
            change(&mut subscriber.queue.lock());
            subscriber.changed.notify(Urgency::Normal, afterwards);
        }
    }
}

impl Drop for EventSource {
    fn drop(&mut self) {
        self.change_queues(|queue| queue.is_closed = true, &mut Afterwards::default());
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;

    #[test]
    fn strangers_cannot_crowd_out_other_events_and_what_is_missed_is_counted() {
        let mut queue = Queue::default();
        let stranger = Event::HandshakeFailed { peer: ([127, 0, 0, 1], 1).into(), error: Error::HungUp };
        (0..MAX_FAILED_HANDSHAKES + 5).for_each(|_| queue.push(&stranger));
        let others = (LIMITS.events - MAX_FAILED_HANDSHAKES) as u64;
        (0..others + 2).for_each(|qp| queue.push(&Event::QpClosed { qp }));
        assert!(matches!(queue.pop(), Some(Event::Missed { count: 7 })));
        let last = std::iter::from_fn(|| queue.pop()).enumerate().last();
        assert!(
            matches!(last, Some((index, Event::QpClosed { qp })) if index + 1 == LIMITS.events && qp + 1 == others)
        );
        queue.push(&stranger);
        assert!(matches!(queue.pop(), Some(Event::HandshakeFailed { .. })));
    }
}
