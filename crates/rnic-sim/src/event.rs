//! Asynchronous events: news that belongs to no work request.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, watch};

use crate::pending::take_when;
use crate::sync::Mutex;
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
    /// The subscriber fell too far behind.
    #[non_exhaustive]
    Missed {
        /// How many events it missed.
        count: u64,
    },
}

/// A subscription to a device's events, from [`Device::events`](crate::Device::events).
#[derive(Debug)]
pub struct Events {
    receiver: Arc<Mutex<broadcast::Receiver<Event>>>,
    bell: watch::Receiver<()>,
}

impl Events {
    /// The next event, or `None` once the device and all made from it are gone. Dropping the result
    /// loses nothing.
    pub fn next(&self) -> Pending<Option<Event>> {
        let receiver = self.receiver.clone();
        Pending::new(take_when(self.bell.clone(), move || match receiver.lock().try_recv() {
            Err(TryRecvError::Lagged(count)) => Some(Event::Missed { count }),
            result => result.ok(),
        }))
    }
}

/// Costs nothing until someone subscribes.
#[derive(Debug, Default)]
pub(crate) struct EventSource(OnceLock<(broadcast::Sender<Event>, watch::Sender<()>)>);

impl EventSource {
    pub(crate) fn subscribe(&self) -> Events {
        let (sender, ring) = self.0.get_or_init(|| (broadcast::Sender::new(BACKLOG), watch::Sender::new(())));
        Events { receiver: Arc::new(Mutex::new(sender.subscribe())), bell: ring.subscribe() }
    }

    pub(crate) fn raise(&self, event: Event) {
        if let Some((sender, ring)) = self.0.get() {
            // It fails only when nobody listens.
            let _ = sender.send(event);
            ring.send_replace(());
        }
    }
}
