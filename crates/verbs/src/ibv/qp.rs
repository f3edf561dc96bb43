//! Queue pairs.

use std::sync::{Arc, Mutex};

use rnic_sim::QpState;

use super::extended;
use crate::abi::*;
use crate::ffi::{Handle, INVALID, In, Object, Out, Result, put, require, unsupported};
use crate::objects::context::Registration;
use crate::objects::cq::Cq;
use crate::objects::memory::Pd;
use crate::objects::qp::{Qp, QpInner};
use crate::objects::srq::Srq;

const MAX_INLINE: u32 = 1024;
pub(crate) const ONLY_RC: &str = "iWARP has reliable connections only: no UD, UC, XRC or raw queue pairs";

/// Writes back the capacities that it grants.
///
/// # Safety
/// Each queue that `attr` names is null or alive.
pub(crate) unsafe fn create(pd: Handle<Pd>, attr: &mut ibv_qp_init_attr) -> Result<*mut ibv_qp> {
    if attr.qp_type != IBV_QPT_RC {
        return unsupported(ONLY_RC);
    }
    let (domain, context) = (&pd.get()?.inner, field!(pd.get()?, context));
    // SAFETY: the caller's promise.
    let (send_cq, recv_cq, srq): (Handle<Cq>, Handle<Cq>, Handle<Srq>) = unsafe {
        (Handle::from_face(attr.send_cq), Handle::from_face(attr.recv_cq), Handle::from_face(attr.srq))
    };
    let (send_cq, recv_cq) = (&send_cq.get()?.inner, &recv_cq.get()?.inner);
    let (limits, cap) = (domain.pd.device().limits(), &mut attr.cap);
    require(
        cap.max_send_sge.max(cap.max_recv_sge) as usize <= limits.sge && cap.max_inline_data <= MAX_INLINE,
    )?;
    cap.max_inline_data = cap.max_inline_data.max(limits.inline as u32);

    let mut builder =
        domain.pd.qp_builder(&send_cq.cq).recv_cq(&recv_cq.cq).send_depth(cap.max_send_wr as usize);
    let mut parents = vec![domain.users.clone(), send_cq.users.clone(), recv_cq.users.clone()];
    builder = match srq.get() {
        Ok(srq) => {
            parents.push(srq.inner.users.clone());
            builder.srq(&srq.inner.srq)
        }
        Err(_) => builder.recv_depth(cap.max_recv_wr as usize),
    };
    let qp = Arc::new(builder.build()?);
    let (id, weak, ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, cap, .. }) =
        (qp.id() as u32, Arc::downgrade(&qp), *attr);
    let base = ibv_qp {
        context,
        qp_context,
        pd: pd.face(),
        send_cq,
        recv_cq,
        srq,
        handle: id,
        qp_num: id,
        qp_type,
        ..Default::default()
    };
    let (keys, signals_all, registration) =
        (domain.keys.clone(), attr.sq_sig_all != 0, Registration::new(domain.context.get()?, id));
    let inner =
        QpInner { qp, keys, cap, signals_all, batch: Mutex::default(), registration, _parents: parents };
    let handle = Object::create(extended::qp_face(base), inner);
    handle.get()?.inner.registration.enter(handle.face(), weak, !srq.is_null())
}

/// The part of `attr` that the plain struct has, which is laid out alike.
pub(crate) fn basic_part(attr: &mut ibv_qp_init_attr_ex) -> Result<&mut ibv_qp_init_attr> {
    let operations =
        if attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS == 0 { 0 } else { attr.send_ops_flags };
    if attr.qp_type != IBV_QPT_RC {
        return unsupported(ONLY_RC);
    }
    if attr.comp_mask & !(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0
        || operations >= IBV_QP_EX_WITH_TSO.into()
    {
        return unsupported(
            "an extended queue pair takes a protection domain and the operations of iWARP, and nothing else",
        );
    }
    // SAFETY: `ibv_qp_init_attr_ex` starts with the same fields, and is longer.
    Ok(unsafe { &mut *std::ptr::from_mut(attr).cast() })
}

pub(crate) fn destroy(handle: Handle<Qp>) -> Result<()> {
    let qp = handle.get()?;
    qp.inner.registration.leave()?;
    // The connection lingers in the background, and at exit, until the peer has all that had completed.
    qp.inner.qp.abort();
    for cq in [linked!(Cq, qp, qp_base.send_cq), linked!(Cq, qp, qp_base.recv_cq)] {
        cq.get()?.inner.forget(qp.inner.qp.id());
    }
    // SAFETY: by the C contract the program is done with it, and no event names it.
    drop(unsafe { handle.destroy() });
    Ok(())
}

/// Until the connection manager has connected it, the state is whatever the program last asked for.
fn state(qp: &Qp) -> u32 {
    match qp.inner.qp.state() {
        QpState::Idle | QpState::Connecting => field!(qp, qp_base.state),
        QpState::ReadyToSend => IBV_QPS_RTS,
        QpState::Closing => IBV_QPS_SQD,
        _ => IBV_QPS_ERR,
    }
}

export! { "IBVERBS_1.1"
    fn ibv_create_qp(pd: Handle<Pd>, attr: Option<&mut ibv_qp_init_attr>) as Pointer<ibv_qp> {
        // SAFETY: by the C contract the queues are alive.
        unsafe { create(pd, attr.ok_or(INVALID)?) }
    }
    fn ibv_destroy_qp(qp: Handle<Qp>) as Code { destroy(qp) }
    /// Timers, retry counts and the like mean nothing over TCP, and are accepted.
    fn ibv_modify_qp(qp: Handle<Qp>, attr: In<'_, ibv_qp_attr>, mask: u32) as Code {
        let (qp, attr) = (qp.get()?, attr.ok_or(INVALID)?);
        if mask & (IBV_QP_AV | IBV_QP_DEST_QPN) != 0 {
            return unsupported("iWARP connects only through the RDMA CM: use rdma_connect (perftest: -R, qperf: -cm1)");
        }
        if mask & IBV_QP_STATE != 0 {
            match attr.qp_state {
                IBV_QPS_ERR => qp.inner.qp.abort(),
                IBV_QPS_SQD => qp.inner.qp.disconnect(),
                IBV_QPS_RESET if qp.inner.qp.state() != QpState::Idle => {
                    return unsupported("a queue pair carries one connection, and cannot be reset: create a new one");
                }
                wanted => require(wanted <= IBV_QPS_RTS && state(qp) <= IBV_QPS_RTS)?,
            }
            field!(qp, qp_base.state = attr.qp_state);
        }
        Ok(())
    }
    fn ibv_query_qp(qp: Handle<Qp>, attr: Out<'_, ibv_qp_attr>, _mask: u32, init: Out<'_, ibv_qp_init_attr>) as Code {
        let qp = qp.get()?;
        let (qp_state, cap) = (state(qp), qp.inner.cap);
        field!(qp, qp_base.state = qp_state);
        let (max_rd_atomic, max_dest_rd_atomic) = qp.inner.qp.info().map_or((0, 0), |info| (info.ord as u8, info.ird as u8));
        put(attr, ibv_qp_attr {
            qp_state,
            cur_qp_state: qp_state,
            path_mtu: IBV_MTU_4096,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
            cap,
            max_rd_atomic,
            max_dest_rd_atomic,
            port_num: 1,
            ..Default::default()
        })?;
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = field!(qp, qp_base);
        let _ = put(init, ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all: qp.inner.signals_all.into() });
        Ok(())
    }
}

export! { "IBVERBS_1.6" fn ibv_qp_to_qp_ex(qp: Handle<Qp>) as Pointer<ibv_qp_ex> { Ok(qp.face()) } }

export! { table
    fn create_qp_ex(_context: Opaque, attr: Option<&mut ibv_qp_init_attr_ex>) as Pointer<ibv_qp> {
        let attr = attr.ok_or(INVALID)?;
        let pd = if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 { std::ptr::null_mut() } else { attr.pd };
        // SAFETY: by the C contract the domain and the queues are alive.
        unsafe { create(Handle::from_face(pd), basic_part(attr)?) }
    }
}
