//! Listening, connecting, accepting and disconnecting.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rnic_sim::{
    Cause, ConnectRequest, ConnectionInfo, ConnectionOptions, Error, PeerInfo, Pending, QueuePair,
};

use super::address::to_c;
use super::{Event, Id, IdState, call, event};
use crate::abi::*;
use crate::channel::Source;
use crate::ffi::{
    Convention, Errno, Handle, INVALID, In, Object, Out, Result, Status, array, guard, hint, lock, put,
    require,
};
use crate::objects::qp::Qp;
use crate::process::process;
use crate::strict;

/// What "as many as the device has" comes to: the most that every adapter takes.
pub(super) const DEFAULT_DEPTH: u16 = 32;
pub(super) const MAX_DEPTH: u16 = 128;
/// What one receiver-not-ready retry is worth: InfiniBand's default timer. Seven retries mean for ever.
const RNR_TIMER: Duration = Duration::from_micros(655_360);
const RNR_FOR_EVER: u8 = 7;

/// The queue pair and the options that a program's parameters come to.
///
/// # Safety
/// The private data of `param` is readable.
unsafe fn prepare(
    id: &Id,
    param: In<'_, rdma_conn_param>,
) -> Result<(Arc<QueuePair>, Handle<Qp>, ConnectionOptions)> {
    let (responder_resources, initiator_depth) = (RDMA_MAX_RESP_RES, RDMA_MAX_INIT_DEPTH);
    let default = rdma_conn_param {
        responder_resources,
        initiator_depth,
        rnr_retry_count: RNR_FOR_EVER,
        ..Default::default()
    };
    let param = param.unwrap_or(&default);
    let number = linked!(Qp, id, qp).get().map_or(param.qp_num, |qp| field!(qp, qp_base.qp_num));
    let entry = lock(&process()?.objects).get(&number).cloned().ok_or(INVALID)?;
    let qp = entry.qp.upgrade().ok_or(INVALID)?;
    let depth = |asked: u8| if asked == u8::MAX { DEFAULT_DEPTH } else { asked.into() };
    require(depth(param.responder_resources).max(depth(param.initiator_depth)) <= MAX_DEPTH)?;
    let wait = if strict::is_on() {
        Duration::ZERO
    } else if param.rnr_retry_count >= RNR_FOR_EVER {
        Duration::MAX
    } else {
        RNR_TIMER * param.rnr_retry_count.into()
    };
    // SAFETY: the caller's promise.
    let private_data = unsafe { array(param.private_data, param.private_data_len.into()) };
    let options = process()?.options.clone().private_data(private_data).receive_wait(wait);
    Ok((
        qp,
        // SAFETY: by the C contract the queue pair is not destroyed during the call.
        unsafe { Handle::from_face(entry.face as *mut ibv_qp) },
        options.read_depths(depth(param.responder_resources), depth(param.initiator_depth)),
    ))
}

/// Raises an identifier's events from its task. It touches the identifier only while that is alive.
struct Reporter(Arc<Source<Handle<Event>>>, Handle<Id>);

impl Reporter {
    fn new(id: &Id) -> Self {
        Self(id.inner.events.clone(), id.handle())
    }

    fn established(&self, info: Option<ConnectionInfo>, peer: Option<&PeerInfo>) {
        self.0.raise(|| {
            if let (Ok(id), Some(info)) = (self.1.get(), info) {
                field!(id, source = to_c(info.local_addr));
            }
            event(self.1, RDMA_CM_EVENT_ESTABLISHED, 0, peer)
        });
    }

    fn failed(&self, error: Error) {
        let (kind, peer) = match &error {
            Error::Rejected(peer) => (RDMA_CM_EVENT_REJECTED, Some(&**peer)),
            Error::ConnectionRefused | Error::HungUp => (RDMA_CM_EVENT_REJECTED, None),
            Error::TimedOut(_) => (RDMA_CM_EVENT_UNREACHABLE, None),
            _ => (RDMA_CM_EVENT_CONNECT_ERROR, None),
        };
        self.0.raise(|| event(self.1, kind, -Errno::from(error.clone()).0, peer));
    }

    async fn see_out(self, qp: Weak<QueuePair>, closed: Pending<std::result::Result<(), Error>>) {
        // Verbs has no room for the reason, and it is what a user needs most.
        let ending = closed.await;
        let found_no_receive =
            matches!(&ending, Err(Error::Terminated(why)) if why.cause() == Cause::NO_BUFFER);
        if let Err(error @ (Error::Violation(_) | Error::Terminated(_))) = ending {
            hint(&error.cause().map_or(String::new(), |cause| match error {
                Error::Violation(_) => format!("sent a Terminate: {cause}"),
                _ => format!("the peer sent a Terminate: {cause}"),
            }));
        }
        let lost_data = found_no_receive || qp.upgrade().is_some_and(|qp| qp.counters().lost_bytes > 0);
        let status = if lost_data { -libc::ETIMEDOUT } else { 0 };
        self.0.raise(|| event(self.1, RDMA_CM_EVENT_DISCONNECTED, status, None));
    }
}

impl Id {
    /// # Safety
    /// As for [`prepare`].
    unsafe fn connect(&self, param: In<'_, rdma_conn_param>) -> Result<()> {
        // SAFETY: the caller's promise.
        let (qp, face, options) = unsafe { prepare(self, param) }?;
        let mut life = lock(&self.inner.life);
        let destination = life.destination.filter(|_| !life.used).ok_or(INVALID)?;
        life.socket = None;
        let (connecting, closed) = (qp.connect(destination, &options.source(life.source)), qp.closed());
        field!(face.get()?, qp_base.state = IBV_QPS_RTS);
        let (reporter, weak) = (Reporter::new(self), Arc::downgrade(&qp));
        (life.used, life.qp) = (true, Some(weak.clone()));
        let task = process()?.runtime.spawn(async move {
            match connecting.await {
                Ok(peer) => {
                    reporter.established(weak.upgrade().and_then(|qp| qp.info()), Some(&peer));
                    reporter.see_out(weak, closed).await;
                }
                Err(error) => reporter.failed(error),
            }
        });
        life.task = Some(task.abort_handle());
        Ok(())
    }

    /// # Safety
    /// As for [`prepare`].
    unsafe fn accept(&self, param: In<'_, rdma_conn_param>) -> Result<()> {
        // SAFETY: the caller's promise.
        let (qp, face, options) = unsafe { prepare(self, param) }?;
        let mut life = lock(&self.inner.life);
        life.request.take().ok_or(INVALID)?.accept_with(&qp, &options)?;
        field!(face.get()?, qp_base.state = IBV_QPS_RTS);
        (life.used, life.qp) = (true, Some(Arc::downgrade(&qp)));
        let reporter = Reporter::new(self);
        reporter.established(None, None);
        life.task =
            Some(process()?.runtime.spawn(reporter.see_out(Arc::downgrade(&qp), qp.closed())).abort_handle());
        Ok(())
    }

    fn listen(&self) -> Result<()> {
        if lock(&self.inner.life).source.is_none() {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let (process, mut life) = (process()?, lock(&self.inner.life));
        let Some(socket) = life.socket.take() else { return require(life.listener.is_some()) };
        let listener = Arc::new(process.device.listen_on(socket.into(), &process.options)?);
        let (Reporter(events, id), weak) = (Reporter::new(self), Arc::downgrade(&listener));
        let task = process.runtime.spawn(async move {
            while let Some(next) = weak.upgrade().map(|listener| listener.next())
                && let Ok(request) = next.await
            {
                events.raise_with(|channel| offer(id, channel, request).ok());
            }
        });
        (life.listener, life.task) = (Some(listener), Some(task.abort_handle()));
        Ok(())
    }
}

/// A new identifier for `request`, on the listener's channel, and the event that announces it.
fn offer(
    listener: Handle<Id>,
    channel: &Arc<crate::channel::Channel<Handle<Event>>>,
    request: ConnectRequest,
) -> Result<Handle<Event>> {
    let parent = listener.get()?;
    let face = rdma_cm_id {
        channel: field!(parent, channel),
        context: field!(parent, context),
        source: to_c(request.local_addr()),
        destination: to_c(request.peer_addr()),
        ps: RDMA_PS_TCP,
        qp_type: IBV_QPT_RC,
        ..Default::default()
    };
    let handle = Object::create(
        face,
        IdState { events: Source::new(Some(channel.clone())), life: Default::default() },
    );
    let announcement = event(handle, RDMA_CM_EVENT_CONNECT_REQUEST, 0, Some(request.peer()));
    field!(announcement.get()?, listen_id = listener.face());
    lock(&handle.get()?.inner.life).request = Some(request);
    handle.get()?.attach_to_device().map(|()| announcement)
}

export! { "RDMACM_1.0"
    fn rdma_listen(id: Handle<Id>) as Status { id.get()?.listen() }
    fn rdma_reject(id: Handle<Id>, data: *const u8, len: u8) as Status {
        let request = lock(&id.get()?.inner.life).request.take().ok_or(INVALID)?;
        // SAFETY: by the C contract it points to that many bytes.
        Ok(request.reject(unsafe { array(data, len.into()) })?)
    }
    /// TCP has already told both ends that they are connected.
    fn rdma_notify() as Status { Ok(()) }
}

export! { "RDMACM_1.2"
    fn rdma_establish() as Status { Ok(()) }
    fn rdma_init_qp_attr(_id: Opaque, attr: Option<&mut ibv_qp_attr>, mask: Out<'_, u32>) as Status {
        let attr = attr.ok_or(INVALID)?;
        (attr.qp_access_flags, attr.port_num) = (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, 1);
        // On iWARP the connection itself makes a queue pair ready to send.
        put(mask, if attr.qp_state == IBV_QPS_RTS { 0 } else { IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT })
    }
}

export!(@item "RDMACM_1.0" rdma_connect
    unsafe extern "C-unwind" fn rdma_connect(id: Handle<Id>, param: In<'_, rdma_conn_param>) -> i32 {
        // SAFETY: by the C contract the private data is readable.
        call(id, |id| unsafe { id.connect(param) })
    }
);

export!(@item "RDMACM_1.0" rdma_accept
    unsafe extern "C-unwind" fn rdma_accept(id: Handle<Id>, param: In<'_, rdma_conn_param>) -> i32 {
        // SAFETY: by the C contract the private data is readable.
        call(id, |id| unsafe { id.accept(param) })
    }
);

export!(@item "RDMACM_1.0" rdma_disconnect
    /// It can be repeated, and works after the peer has gone.
    unsafe extern "C-unwind" fn rdma_disconnect(id: Handle<Id>) -> i32 {
        let first = guard(|| {
            let mut life = lock(&id.get()?.inner.life);
            require(life.used)?;
            let qp = life.qp.take().as_ref().and_then(Weak::upgrade);
            Ok(qp.inspect(|qp| qp.disconnect()).is_some_and(|qp| qp.info().is_some()))
        });
        Status::convert(first.and_then(|first| if first { id.get()?.complete() } else { Ok(()) }))
    }
);

export!(@item "RDMACM_1.0" rdma_get_request
    unsafe extern "C-unwind" fn rdma_get_request(listener: Handle<Id>, out: Out<'_, *mut rdma_cm_id>) -> i32 {
        let event = listener.get().and_then(|listener| {
            require(matches!(&*lock(&listener.inner.life), super::Life { own_channel: Some(_), listener: Some(_), .. }))?;
            listener.wait()
        });
        Status::convert(guard(|| {
            let (event, template) = (event?, lock(&listener.get()?.inner.life).template);
            let handle = linked!(Id, event.get()?, id);
            let id = handle.get()?;
            field!(id, event = event.face());
            let ready = id.migrate(Handle::NULL);
            let ready = ready.and_then(|()| template.map_or(Ok(()), |template| template.apply(id)));
            ready.and_then(|()| put(out, handle.face())).inspect_err(|_| _ = super::destroy_id(handle))
        }))
    }
);
