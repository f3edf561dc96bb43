//! Completion queues and completion channels.

use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

use rnic_sim::Notify;

use super::poll;
use crate::abi::*;
use crate::channel::{Channel, Source};
use crate::ffi::{Convention, Handle, INVALID, In, Object, Out, Result, Status, put, require, unsupported};
use crate::idle::Spinner;
use crate::objects::context::{ContextHandle, Registration};
use crate::objects::cq::{CompChannel, Cq, CqState};
use crate::objects::users::Users;
use crate::process::process;

struct Notifier(Arc<Source<usize>>, usize);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.raise(|| self.1);
    }
}

/// Rounded up, as devices do, and as some programs rely on.
fn capacity(asked: i32) -> Result<usize> {
    usize::try_from(asked)
        .ok()
        .filter(|asked| *asked > 0)
        .map(|asked| asked.next_power_of_two().max(64))
        .ok_or(INVALID)
}

pub(crate) fn create_channel(context: ContextHandle) -> Result<Handle<CompChannel>> {
    let channel = Channel::new()?;
    Ok(Object::create(
        ibv_comp_channel { context: context.face(), fd: channel.fd(), refcnt: 0 },
        (channel, Users::default()),
    ))
}

pub(crate) fn destroy_channel(channel: Handle<CompChannel>) -> Result<()> {
    channel.get()?.inner.1.check_unused()?;
    // SAFETY: by the C contract the program is done with it, and no queue uses it.
    drop(unsafe { channel.destroy() });
    Ok(())
}

pub(crate) fn create(
    context: ContextHandle,
    cqe: i32,
    cq_context: Opaque,
    channel: Handle<CompChannel>,
) -> Result<*mut ibv_cq> {
    let cq = process()?.device.create_cq(capacity(cqe)?)?;
    let base = ibv_cq {
        context: context.face(),
        channel: channel.face(),
        cq_context,
        handle: cq.id() as u32,
        cqe: cq.capacity() as i32,
        ..Default::default()
    };
    let (queue, users) = channel.get().ok().map(|channel| channel.inner.clone()).unzip();
    let state = CqState {
        registration: Registration::new(context.get()?, cq.id() as u32),
        taken: Mutex::new((Vec::new(), Spinner::new(&process()?.queues, &cq))),
        cq,
        current: Mutex::default(),
        events: Source::new(queue),
        waker: Default::default(),
        users: Users::default(),
        _channel: users,
    };
    let handle = Object::create(poll::cq_face(base), state);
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
    fn ibv_create_comp_channel(context: ContextHandle) as Pointer<ibv_comp_channel> { create_channel(context).map(Handle::face) }
    fn ibv_destroy_comp_channel(channel: Handle<CompChannel>) as Code { destroy_channel(channel) }
}

export! { "IBVERBS_1.1"
    fn ibv_create_cq(context: ContextHandle, cqe: i32, cq_context: Opaque, channel: Handle<CompChannel>, vector: i32) as Pointer<ibv_cq> {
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
            // SAFETY: a queue lives until its events are acknowledged.
            put(context, field!(unsafe { Handle::<Cq>::from_face(face as *mut ibv_cq) }.get()?, _base.cq_context))
        }))
    }
);

export! { table
    fn create_cq_ex(context: ContextHandle, attr: In<'_, ibv_cq_init_attr_ex>) as Pointer<ibv_cq> {
        let attr = attr.ok_or(INVALID)?;
        if attr.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) != 0 {
            return unsupported("completions have the standard fields only: no timestamps, VLANs or tags");
        }
        // SAFETY: by the C contract the channel is null or alive.
        create(context, attr.cqe as i32, attr.cq_context, unsafe { Handle::from_face(attr.channel) })
    }
    fn req_notify_cq(cq: Handle<Cq>, solicited_only: i32) as Code {
        let state = &cq.get()?.inner;
        let waker = state.waker.get_or_init(|| Arc::new(Notifier(state.events.clone(), cq.face::<ibv_cq>() as usize)).into());
        state.cq.arm(if solicited_only == 0 { Notify::Any } else { Notify::Solicited }, waker);
        Ok(())
    }
}
