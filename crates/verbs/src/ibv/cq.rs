//! Completion queues and completion channels.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};

use rnic_sim::{Cause, Completion, CompletionKind, CompletionQueue, Error, Notify};

use super::device::Registration;
use super::idle::Spinner;
use super::{Users, extended};
use crate::abi::*;
use crate::channel::{Channel, Source};
use crate::ffi::{
    Convention, Handle, INVALID, In, Object, Out, Result, Status, lock, put, require, unsupported,
};
use crate::process::process;

/// An event is the address of its queue's face.
pub(crate) type CompChannel = Object<ibv_comp_channel, (Arc<Channel<usize>>, Users)>;
pub(crate) type Cq = Object<ibv_cq_ex, CqState>;

pub(crate) struct CqState {
    pub(super) cq: CompletionQueue,
    /// Completions that have left the queue, and that the program has yet to see.
    taken: Mutex<(Vec<Completion>, Spinner)>,
    /// What the extended interface is looking at.
    pub(super) current: Mutex<ibv_wc>,
    events: Arc<Source<usize>>,
    waker: std::sync::OnceLock<Waker>,
    pub(super) registration: Registration,
    pub(super) users: Users,
    _channel: Option<Users>,
}

struct Notifier(Arc<Source<usize>>, usize);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.raise(|| self.1);
    }
}

impl CqState {
    #[inline]
    pub(super) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let (taken, spinner) = &mut *lock(&self.taken);
        if taken.is_empty() {
            spinner.after_poll(self.cq.poll_into(taken, out.len()));
        }
        let count = taken.len().min(out.len());
        out.iter_mut()
            .zip(taken.drain(..count))
            .for_each(|(out, completion)| _ = out.write(translate(&completion)));
        count
    }

    /// Drops the completions of a queue pair that has been destroyed, whose ids may be dangling pointers.
    pub(super) fn forget(&self, qp: u64) {
        let (taken, _) = &mut *lock(&self.taken);
        self.cq.poll_into(taken, usize::MAX);
        taken.retain(|completion| completion.qp != qp);
    }
}

#[inline]
fn translate(completion: &Completion) -> ibv_wc {
    let opcode = match completion.kind {
        CompletionKind::Write => IBV_WC_RDMA_WRITE,
        CompletionKind::Read => IBV_WC_RDMA_READ,
        CompletionKind::FetchAdd => IBV_WC_FETCH_ADD,
        CompletionKind::CompareSwap => IBV_WC_COMP_SWAP,
        CompletionKind::LocalInvalidate => IBV_WC_LOCAL_INV,
        CompletionKind::Bind => IBV_WC_BIND_MW,
        CompletionKind::Recv => IBV_WC_RECV,
        CompletionKind::RecvImmediate => IBV_WC_RECV_RDMA_WITH_IMM,
        _ => IBV_WC_SEND,
    };
    let (wc_flags, imm_data) = match (completion.immediate, completion.invalidated) {
        // Verbs has 32 of the 64 bits. No RFC says which, so both halves are sent, and either is taken.
        (Some(data), _) => {
            (IBV_WC_WITH_IMM, if data as u32 != 0 { data as u32 } else { (data >> 32) as u32 }.to_be())
        }
        (_, Some(stag)) if opcode == IBV_WC_RECV => (IBV_WC_WITH_INV, stag.0),
        _ => (0, 0),
    };
    let (status, vendor_err) =
        completion.result.as_ref().map_or_else(|error| failure(completion, error), |()| (IBV_WC_SUCCESS, 0));
    let (wr_id, byte_len, qp_num) = (completion.id, completion.len as u32, completion.qp as u32);
    ibv_wc { wr_id, status, opcode, vendor_err, byte_len, imm_data, qp_num, wc_flags, ..Default::default() }
}

/// The status, and as the vendor's error the layer, type and code of any Terminate.
#[cold]
fn failure(completion: &Completion, error: &Error) -> (u32, u32) {
    let (layer, error_type, code) = error.cause().map_or((0, 0, 0), Cause::numbers);
    let status = match error {
        _ if completion.flushed => IBV_WC_WR_FLUSH_ERR,
        _ if completion.kind == CompletionKind::Bind => IBV_WC_MW_BIND_ERR,
        Error::LocalProtection => IBV_WC_LOC_PROT_ERR,
        Error::Terminated(_) if error_type == 1 => IBV_WC_REM_ACCESS_ERR,
        Error::Terminated(_) => IBV_WC_REM_INV_REQ_ERR,
        _ if error.cause() == Some(Cause::TOO_LONG) => IBV_WC_LOC_LEN_ERR,
        _ if completion.kind == CompletionKind::Recv => IBV_WC_LOC_QP_OP_ERR,
        _ => IBV_WC_BAD_RESP_ERR,
    };
    (status, u32::from_be_bytes([0, 0, layer << 4 | error_type, code]))
}

/// Rounded up, as devices do, and as some programs rely on.
fn capacity(asked: i32) -> Result<usize> {
    usize::try_from(asked)
        .ok()
        .filter(|asked| *asked > 0)
        .map(|asked| asked.next_power_of_two().max(64))
        .ok_or(INVALID)
}

pub(crate) fn create_channel(context: *mut ibv_context) -> Result<Handle<CompChannel>> {
    let channel = Channel::new()?;
    Ok(Object::create(ibv_comp_channel { context, fd: channel.fd(), refcnt: 0 }, (channel, Users::default())))
}

pub(crate) fn destroy_channel(channel: Handle<CompChannel>) -> Result<()> {
    channel.get()?.inner.1.check_unused()?;
    // SAFETY: by the C contract the program is done with it, and no queue uses it.
    drop(unsafe { channel.destroy() });
    Ok(())
}

pub(crate) fn create(
    context: *mut ibv_context,
    cqe: i32,
    cq_context: Opaque,
    channel: Handle<CompChannel>,
) -> Result<*mut ibv_cq> {
    let cq = process()?.device.create_cq(capacity(cqe)?)?;
    let base = ibv_cq {
        context,
        channel: channel.face(),
        cq_context,
        handle: cq.id() as u32,
        cqe: cq.capacity() as i32,
        ..Default::default()
    };
    let (queue, users) = channel.get().ok().map(|channel| channel.inner.clone()).unzip();
    let state = CqState {
        registration: Registration::new(context, cq.id() as u32)?,
        taken: Mutex::new((Vec::new(), Spinner::new(&cq)?)),
        cq,
        current: Mutex::default(),
        events: Source::new(queue),
        waker: Default::default(),
        users: Users::default(),
        _channel: users,
    };
    let handle = Object::create(extended::cq_face(base), state);
    handle.get()?.inner.registration.enter(handle.face(), Weak::new(), false)
}

pub(crate) fn destroy(cq: Handle<Cq>) -> Result<()> {
    let state = &cq.get()?.inner;
    state.users.check_unused()?;
    state.registration.leave()?;
    state.events.close();
    // SAFETY: by the C contract the program is done with it, and no queue pair or event names it.
    drop(unsafe { cq.destroy() });
    Ok(())
}

export! { "IBVERBS_1.0"
    fn ibv_create_comp_channel(context: *mut ibv_context) as Pointer<ibv_comp_channel> { create_channel(context).map(Handle::face) }
    fn ibv_destroy_comp_channel(channel: Handle<CompChannel>) as Code { destroy_channel(channel) }
}

export! { "IBVERBS_1.1"
    fn ibv_create_cq(context: *mut ibv_context, cqe: i32, cq_context: Opaque, channel: Handle<CompChannel>, vector: i32) as Pointer<ibv_cq> {
        require(vector == 0).and_then(|()| create(context, cqe, cq_context, channel))
    }
    fn ibv_resize_cq(cq: Handle<Cq>, cqe: i32) as Code {
        let cq = cq.get()?;
        cq.inner.cq.resize(capacity(cqe)?)?;
        field!(cq, _base.cqe = cq.inner.cq.capacity() as i32);
        Ok(())
    }
    fn ibv_destroy_cq(cq: Handle<Cq>) as Code { destroy(cq) }
    fn ibv_ack_cq_events(cq: Handle<Cq>, count: u32) as Value<()> { cq.get().map(|cq| cq.inner.events.acknowledge(count as usize)) }
}

export!(@item "IBVERBS_1.1" ibv_get_cq_event
    unsafe extern "C-unwind" fn ibv_get_cq_event(channel: Handle<CompChannel>, cq: Out<'_, *mut ibv_cq>, context: Out<'_, Opaque>) -> i32 {
        Status::convert(channel.get().and_then(|channel| channel.inner.0.next()).and_then(|(_, face)| {
            put(cq, face as *mut ibv_cq)?;
            put(context, field!(handle!(Cq, face as *mut ibv_cq).get()?, _base.cq_context))
        }))
    }
);

export! { table
    fn create_cq_ex(context: *mut ibv_context, attr: In<'_, ibv_cq_init_attr_ex>) as Pointer<ibv_cq> {
        let attr = attr.ok_or(INVALID)?;
        if attr.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) != 0 {
            return unsupported("completions have the standard fields only: no timestamps, VLANs or tags");
        }
        create(context, attr.cqe as i32, attr.cq_context, handle!(CompChannel, attr.channel))
    }
    fn poll_cq(cq: Handle<Cq>, room: i32, out: *mut MaybeUninit<ibv_wc>) as Count {
        let room = usize::try_from(room).map_err(|_| INVALID)?;
        // SAFETY: by the C contract `out` has room for that many.
        let out = if room == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(out, room) } };
        Ok(cq.get()?.inner.poll(out))
    }
    fn req_notify_cq(cq: Handle<Cq>, solicited_only: i32) as Code {
        let state = &cq.get()?.inner;
        let waker = state.waker.get_or_init(|| Arc::new(Notifier(state.events.clone(), cq.face::<ibv_cq>() as usize)).into());
        state.cq.arm(if solicited_only == 0 { Notify::Any } else { Notify::Solicited }, waker);
        Ok(())
    }
}
