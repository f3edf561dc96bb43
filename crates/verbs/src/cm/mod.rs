//! The `rdma_*` functions: identifiers and their events. The submodules take them through their life.

mod address;
mod connect;
mod endpoint;

use std::net::SocketAddr;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use rnic_sim::{ConnectRequest, PeerInfo, QueuePair};
use socket2::Socket;
use tokio::task::AbortHandle;

use crate::abi::*;
use crate::channel::{Channel, Source};
use crate::ffi::{
    Convention, Errno, Handle, INVALID, Object, Out, Result, Status, guard, lock, put, unsupported,
};
use crate::ibv::{context, device, memory};
use crate::objects::memory::Pd;
use crate::strict::census;

type EventChannel = Object<rdma_event_channel, Arc<Channel<Handle<Event>>>>;
type Id = Object<rdma_cm_id, IdState>;
type Event = Object<rdma_cm_event, EventState>;

pub(crate) struct IdState {
    events: Arc<Source<Handle<Event>>>,
    life: Mutex<Life>,
}

#[derive(Default)]
struct Life {
    /// A synchronous identifier has a channel of its own, and each call waits on it.
    own_channel: Option<Handle<EventChannel>>,
    /// Holds the port, from binding until listening or connecting.
    socket: Option<Socket>,
    /// The program chose the local address.
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    ipv6_only: Option<bool>,
    listener: Option<Arc<rnic_sim::Listener>>,
    request: Option<ConnectRequest>,
    /// The connection, until this side disconnects.
    qp: Option<Weak<QueuePair>>,
    /// A connect or an accept has begun.
    used: bool,
    /// Raises the events of a listener or a connection.
    task: Option<AbortHandle>,
    /// The queue pair that `rdma_get_request` gives each new identifier.
    template: Option<Template>,
}

/// The arguments of a passive endpoint's `rdma_create_ep`.
#[derive(Clone, Copy)]
struct Template(Handle<Pd>, ibv_qp_init_attr);

// SAFETY: its pointers are handles, which any thread may use.
unsafe impl Send for Template {}

pub(crate) struct EventState {
    /// The bytes that the face points to.
    _private_data: Vec<u8>,
    /// Waits for this event to be acknowledged.
    source: Mutex<Option<Arc<Source<Handle<Event>>>>>,
}

/// Read depths are given as rdma_get_cm_event(3) has them, from the receiver's point of view.
fn event(id: Handle<Id>, kind: u32, status: i32, peer: Option<&PeerInfo>) -> Handle<Event> {
    let private_data: Vec<u8> =
        peer.iter().flat_map(|peer| peer.private_data.iter().copied().take(u8::MAX.into())).collect();
    let depth = |depth: Option<u16>| {
        depth.map_or(connect::DEFAULT_DEPTH, |depth| depth.min(connect::MAX_DEPTH)) as u8
    };
    let conn = rdma_conn_param {
        private_data: if private_data.is_empty() { ptr::null() } else { private_data.as_ptr() },
        private_data_len: private_data.len() as u8,
        responder_resources: peer.map_or(0, |peer| depth(peer.ord)),
        initiator_depth: peer.map_or(0, |peer| depth(peer.ird)),
        ..Default::default()
    };
    let face = rdma_cm_event { id: id.face(), event: kind, status, conn, ..Default::default() };
    Object::create(face, EventState { _private_data: private_data, source: Mutex::new(None) })
}

fn free_event(event: Handle<Event>) -> Result<()> {
    lock(&event.get()?.inner.source).take().inspect(|source| source.acknowledge(1));
    // SAFETY: an event has one owner, who is done with it.
    drop(unsafe { event.destroy() });
    Ok(())
}

/// The context and protection domain that identifiers share.
fn shared() -> Result<Handle<Pd>> {
    static SHARED: Mutex<Option<(u32, Handle<Pd>)>> = Mutex::new(None);
    let mut shared = lock(&SHARED);
    match *shared {
        Some((pid, pd)) if pid == std::process::id() => Ok(pd),
        _ => Ok(shared
            .insert((std::process::id(), census::uncounted(|| memory::create_pd(context::open()?))?))
            .1),
    }
}

fn create_channel() -> Result<Handle<EventChannel>> {
    let channel = Channel::new()?;
    Ok(Object::create(rdma_event_channel { fd: channel.fd() }, channel))
}

fn destroy_channel(channel: Handle<EventChannel>) {
    if channel.get().is_ok() {
        // SAFETY: its owner is done with it; identifiers hold the queue itself by a count.
        drop(unsafe { channel.destroy() });
    }
}

fn create_id(channel: Handle<EventChannel>, context: Opaque, port_space: u32) -> Result<Handle<Id>> {
    if port_space != RDMA_PS_TCP {
        return unsupported("iWARP has only the port space RDMA_PS_TCP: no datagrams or InfiniBand services");
    }
    let face = rdma_cm_id { context, ps: port_space, qp_type: IBV_QPT_RC, ..Default::default() };
    let id = Object::create(face, IdState { events: Source::new(None), life: Mutex::default() });
    id.get()?.migrate(channel).map(|()| id).inspect_err(|_| _ = destroy_id(id))
}

fn destroy_id(handle: Handle<Id>) -> Result<()> {
    let id = handle.get()?;
    id.drop_event();
    for queued in id.inner.events.close() {
        // A request that the program never saw owns its new identifier.
        if field!(queued.get()?, event) == RDMA_CM_EVENT_CONNECT_REQUEST {
            destroy_id(linked!(Id, queued.get()?, id))?;
        }
        free_event(queued)?;
    }
    // SAFETY: the program is done with it, no event names it, and its task looks at it only while raising.
    let IdState { life, .. } = unsafe { handle.destroy() };
    let life = lock(&life);
    life.task.iter().for_each(AbortHandle::abort);
    life.qp.iter().filter_map(Weak::upgrade).for_each(|qp| qp.disconnect());
    life.own_channel.into_iter().for_each(destroy_channel);
    Ok(())
}

impl Id {
    /// Moves to `channel`; none makes the identifier synchronous.
    fn migrate(&self, channel: Handle<EventChannel>) -> Result<()> {
        let own = channel.get().is_err().then(create_channel).transpose()?;
        let channel = own.unwrap_or(channel);
        self.inner.events.migrate(channel.get()?.inner.clone());
        field!(self, channel = channel.face());
        std::mem::replace(&mut lock(&self.inner.life).own_channel, own).into_iter().for_each(destroy_channel);
        Ok(())
    }

    fn attach_to_device(&self) -> Result<()> {
        let pd = shared()?;
        field!(self, verbs = field!(pd.get()?, context));
        field!(self, port_num = 1);
        if field!(self, pd).is_null() {
            field!(self, pd = pd.face());
        }
        Ok(())
    }

    fn raise(&self, kind: u32, status: i32) {
        self.inner.events.raise(|| event(self.handle(), kind, status, None));
    }

    fn drop_event(&self) {
        let _ = free_event(linked!(Event, self, event));
        field!(self, event = ptr::null_mut());
    }

    /// The next event of a synchronous identifier, which nothing waits to have acknowledged.
    fn wait(&self) -> Result<Handle<Event>> {
        let (source, event) = self.inner.events.channel().ok_or(INVALID)?.next()?;
        source.acknowledge(1);
        Ok(event)
    }

    /// On a synchronous identifier, waits for the event that ends a call, and keeps it in the face.
    fn complete(&self) -> Result<()> {
        if lock(&self.inner.life).own_channel.is_none() {
            return Ok(());
        }
        self.drop_event();
        let event = self.wait()?;
        field!(self, event = event.face());
        match field!(event.get()?, status) {
            0 => Ok(()),
            status => Err(Errno(-status)),
        }
    }
}

/// Runs `start` on an identifier, and then waits if it is synchronous. The waiting is outside the guard,
/// so that the thread can be cancelled.
fn call(id: Handle<Id>, start: impl FnOnce(&Id) -> Result<()>) -> i32 {
    Status::convert(guard(|| start(id.get()?)).and_then(|()| id.get()?.complete()))
}

export! { "RDMACM_1.0"
    fn rdma_create_event_channel() as Pointer<rdma_event_channel> { create_channel().map(Handle::face) }
    fn rdma_destroy_event_channel(channel: Handle<EventChannel>) as Value<()> {
        destroy_channel(channel);
        Ok(())
    }
    fn rdma_create_id(channel: Handle<EventChannel>, out: Out<'_, *mut rdma_cm_id>, context: Opaque, port_space: u32) as Status {
        put(Some(out.ok_or(INVALID)?), create_id(channel, context, port_space)?.face())
    }
    fn rdma_destroy_id(id: Handle<Id>) as Status { destroy_id(id) }
    fn rdma_migrate_id(id: Handle<Id>, channel: Handle<EventChannel>) as Status {
        id.get()?.drop_event();
        id.get()?.migrate(channel)
    }
    fn rdma_ack_cm_event(event: Handle<Event>) as Status { free_event(event) }
    fn rdma_get_devices(count: Out<'_, i32>) as Pointer<*mut ibv_context> { Ok(device::list(field!(shared()?.get()?, context), count)) }
    fn rdma_free_devices(list: *mut *mut ibv_context) as Value<()> {
        // SAFETY: by the C contract the list is ours.
        unsafe { device::free_list(list) };
        Ok(())
    }
}

export!(@item "RDMACM_1.0" rdma_get_cm_event
    unsafe extern "C-unwind" fn rdma_get_cm_event(channel: Handle<EventChannel>, out: Out<'_, *mut rdma_cm_event>) -> i32 {
        // Programs destroy a channel under a thread that still waits on it, so this holds the queue.
        let queue = channel.get().map(|channel| channel.inner.clone());
        Status::convert(queue.and_then(|queue| queue.next()).and_then(|(source, event)| {
            *lock(&event.get()?.inner.source) = Some(source);
            put(out, event.face())
        }))
    }
);
