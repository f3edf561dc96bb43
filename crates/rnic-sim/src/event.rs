//! Asynchronous events: news that belongs to no work request.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use tokio::sync::{Mutex, broadcast};

use crate::{Error, Pending};

/// How many events wait for a slow subscriber.
pub(crate) const BACKLOG: usize = 16_384;

/// Something that happened on a device. Objects are named by their `id`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A queue pair's connection was closed in good order, and all its work has completed.
    #[non_exhaustive]
    QpClosed {
        /// The queue pair.
        qp: u32,
    },
    /// A queue pair entered the error state, and all its work has completed.
    #[non_exhaustive]
    QpFailed {
        /// The queue pair.
        qp: u32,
        /// Why.
        error: Error,
    },
    /// A shared receive queue fell below its [low-water mark](crate::SharedReceiveQueue::set_low_water).
    #[non_exhaustive]
    SrqLowWater {
        /// The shared receive queue.
        srq: u32,
    },
    /// A completion queue went over its capacity.
    #[non_exhaustive]
    CqOverrun {
        /// The completion queue.
        cq: u32,
    },
    /// Someone connected to a listener and did not send a usable MPA Request.
    #[non_exhaustive]
    HandshakeFailed {
        /// Who.
        peer: SocketAddr,
        /// What went wrong.
        error: Error,
    },
    /// The subscriber fell too far behind.
    #[non_exhaustive]
    Missed {
        /// How many events it missed.
        count: u64,
    },
}

/// A subscription to a device's events, from [`Device::events`](crate::Device::events).
#[derive(Debug)]
pub struct Events(Arc<Mutex<broadcast::Receiver<Event>>>);

impl Events {
    /// The next event, or `None` once the device and all made from it are gone. Dropping the result
    /// loses nothing.
    pub fn next(&self) -> Pending<Option<Event>> {
        let receiver = self.0.clone();
        Pending::new(async move {
            match receiver.lock().await.recv().await {
                Ok(event) => Some(event),
                Err(broadcast::error::RecvError::Lagged(count)) => Some(Event::Missed { count }),
                Err(broadcast::error::RecvError::Closed) => None,
            }
        })
    }
}

/// Costs nothing until someone subscribes.
#[derive(Debug, Default)]
pub(crate) struct EventSource(OnceLock<broadcast::Sender<Event>>);

impl EventSource {
    pub(crate) fn subscribe(&self) -> Events {
        Events(Arc::new(Mutex::new(self.0.get_or_init(|| broadcast::Sender::new(BACKLOG)).subscribe())))
    }

    pub(crate) fn raise(&self, event: Event) {
        if let Some(sender) = self.0.get() {
            // It fails only when nobody listens.
            let _ = sender.send(event);
        }
    }
}
