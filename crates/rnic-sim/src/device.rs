//! The device: the root of all handles, and the scope of STags and of atomicity.

use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::cm::{self, PortMappers};
use crate::event::EventSource;
use crate::memory::StagTable;
use crate::socket::{Recorder, Tap};
use crate::sync::Mutex;
use crate::{
    CompletionQueue, ConnectRequest, ConnectionOptions, Error, Events, Listener, Pending, ProtectionDomain,
    Role,
};

/// What a device can do. Each limit is enforced, and each can be reached.
///
/// Queue pairs are limited only by the process's file descriptors: one for each connection, and one
/// for each set of completion queues that share queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Requests in a send, receive or shared receive queue.
    pub queue_depth: usize,
    /// Entries in a completion queue.
    pub cq_capacity: usize,
    /// Pieces in a scatter/gather list.
    pub sge: usize,
    /// Bytes that [`Buffer::inline`](crate::Buffer::inline) holds without allocating.
    pub inline: usize,
    /// Bytes in a message.
    pub message_len: usize,
    /// Inbound, and outbound, Reads and atomics outstanding on a connection.
    pub read_depth: u16,
    /// Regions and windows together.
    pub stags: usize,
    /// Bytes of private data in revision 2; revision 1 has 4 more.
    pub private_data: usize,
    /// Events that wait for a slow subscriber.
    pub events: usize,
    /// Whether atomics and Immediate Data (RFC 7306) are supported. MPA cannot say so of the peer.
    pub rfc7306: bool,
}

pub(crate) const LIMITS: Limits = Limits {
    queue_depth: 1 << 20,
    cq_capacity: 1 << 24,
    sge: 32,
    inline: 72,
    message_len: iwarp_ddp::MAX_MESSAGE_LEN,
    read_depth: iwarp_mpa::MAX_READ_DEPTH,
    stags: 1 << 20,
    private_data: iwarp_mpa::MAX_PRIVATE_DATA - iwarp_mpa::Enhanced::LEN,
    events: crate::event::BACKLOG,
    rfc7306: true,
};

/// A software RNIC. Clones share it, and it lives as long as anything made from it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) runtime: Handle,
    pub(crate) stags: StagTable,
    /// Regions over raw memory may overlap, so a region's own lock is not enough (RFC 7306 5.3).
    pub(crate) atomics: Mutex<()>,
    pub(crate) events: EventSource,
    pub(crate) port_mappers: PortMappers,
    pub(crate) tap: Option<Tap>,
    /// Dropping it stops the device's own runtime.
    _stop: Option<oneshot::Sender<()>>,
}

impl Device {
    /// A device that runs in the current tokio runtime, or on a thread of its own if there is none.
    /// The runtime must have I/O and timers enabled.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// A device with settings.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder { own_runtime: false, tap: None }
    }

    /// The device's limits.
    pub fn limits(&self) -> Limits {
        LIMITS
    }

    /// A new protection domain.
    pub fn create_pd(&self) -> ProtectionDomain {
        ProtectionDomain::new(self.clone())
    }

    /// A new completion queue. It cannot overrun if `capacity` is at least the sum of the depths of the
    /// queues that complete on it. Memory is taken only as it fills.
    pub fn create_cq(&self, capacity: usize) -> Result<CompletionQueue, Error> {
        CompletionQueue::new(self.clone(), capacity)
    }

    /// Subscribes to the events from now on.
    pub fn events(&self) -> Events {
        self.0.events.subscribe()
    }

    /// Listens on the first of `address`es that can be bound. `options` apply to what it accepts.
    pub fn listen(
        &self,
        address: impl ToSocketAddrs,
        options: &ConnectionOptions,
    ) -> Result<Listener, Error> {
        self.listen_on(TcpListener::bind(address)?, options)
    }

    /// Listens on a socket that is already bound.
    pub fn listen_on(&self, socket: TcpListener, options: &ConnectionOptions) -> Result<Listener, Error> {
        Listener::new(self, socket, options)
    }

    /// Becomes the MPA responder on a connection that has carried other data so far (RFC 5044 7.1).
    /// The next byte to read must be the peer's Request. Dropping the result closes `stream`.
    ///
    /// To go on using TCP after a rejection, keep a [`TcpStream::try_clone`]. It is left non-blocking.
    pub fn respond_on(
        &self,
        stream: TcpStream,
        options: &ConnectionOptions,
    ) -> Pending<Result<ConnectRequest, Error>> {
        let (device, options) = (self.clone(), Arc::new(options.clone()));
        Pending::spawn(&self.0.runtime, async {
            cm::read_request(device, cm::with_room(stream, options.timeout).await?, options).await
        })
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").finish_non_exhaustive()
    }
}

/// The settings of a [`Device`].
#[must_use]
pub struct DeviceBuilder {
    own_runtime: bool,
    tap: Option<Tap>,
}

impl DeviceBuilder {
    /// Run on a thread of the device's own even inside a tokio runtime, so that the peer is served
    /// while that runtime is blocked.
    pub fn own_runtime(mut self, own: bool) -> Self {
        self.own_runtime = own;
        self
    }

    /// Shows every connection's bytes to an observer, such as a capture writer.
    ///
    /// `open` gets a new connection's initiator and responder addresses. What it returns is then called
    /// with each sender's bytes in stream order, and with none for a FIN. It runs under the queue pair's
    /// lock, so it must not call into the device.
    pub fn tap<R>(mut self, open: impl Fn(SocketAddr, SocketAddr) -> R + Send + Sync + 'static) -> Self
    where
        R: FnMut(Role, &[u8]) + Send + 'static,
    {
        self.tap =
            Some(Box::new(move |initiator, responder| Box::new(open(initiator, responder)) as Recorder));
        self
    }

    /// Creates the device.
    pub fn build(self) -> Result<Device, Error> {
        let (runtime, stop) = match Handle::try_current() {
            Ok(runtime) if !self.own_runtime => (runtime, None),
            _ => {
                let (handle_out, handle) = std::sync::mpsc::channel();
                let (stop, stopped) = oneshot::channel();
                // Built on its thread: a runtime must not be dropped inside another, even on failure.
                thread::Builder::new().name("rnic-sim".into()).spawn(move || {
                    match Builder::new_current_thread().enable_all().build() {
                        Ok(runtime) => {
                            let _ = handle_out.send(Ok(runtime.handle().clone()));
                            let _ = runtime.block_on(stopped);
                        }
                        Err(error) => drop(handle_out.send(Err(error))),
                    }
                })?;
                (handle.recv().map_err(|_| Error::Aborted)??, Some(stop))
            }
        };
        Ok(Device(Arc::new(Shared {
            runtime,
            stags: StagTable::default(),
            atomics: Mutex::default(),
            events: EventSource::default(),
            port_mappers: PortMappers::default(),
            tap: self.tap,
            _stop: stop,
        })))
    }
}

impl fmt::Debug for DeviceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuilder").field("own_runtime", &self.own_runtime).finish_non_exhaustive()
    }
}

/// A number for a new object, unique in the process.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
