//! The queue pairs, and their completion queues, that an identifier makes for the program.

use std::ptr;

use super::address::from_c;
use super::{Id, Template, create_id, destroy_id, shared};
use crate::abi::*;
use crate::ffi::{Handle, INVALID, In, Out, Result, lock, put, require};
use crate::ibv::{cq, qp, srq};
use crate::objects::context::ContextHandle;
use crate::objects::cq::{CompChannel, Cq};
use crate::objects::memory::Pd;
use crate::objects::qp::Qp;
use crate::objects::srq::Srq;

impl Template {
    pub(super) fn apply(mut self, id: &Id) -> Result<()> {
        // SAFETY: by the C contract the queues given to `rdma_create_ep` outlive its listener.
        unsafe { id.create_qp(self.0, &mut self.1) }
    }
}

impl Id {
    fn domain(&self, given: Handle<Pd>) -> Result<Handle<Pd>> {
        require(!field!(self, verbs).is_null())?;
        let pd =
            [given, linked!(Pd, self, pd)].into_iter().find(|pd| pd.get().is_ok()).map_or_else(shared, Ok)?;
        field!(self, pd = pd.face());
        Ok(pd)
    }

    /// A completion queue with a channel. `rdma_verbs.h` expects its context to be the identifier.
    fn own_cq(&self, depth: u32) -> Result<(*mut ibv_cq, *mut ibv_comp_channel)> {
        let verbs = field!(self, verbs);
        // SAFETY: an identifier names the shared context, which stays open, or none.
        let context = unsafe { ContextHandle::from_face(verbs) };
        let channel = cq::create_channel(context)?;
        let cq = cq::create(context, depth.max(1) as i32, self.raw().cast(), channel);
        cq.map(|cq| (cq, channel.face())).inspect_err(|_| _ = cq::destroy_channel(channel))
    }

    fn need_recv_cq(&self, depth: u32) -> Result<*mut ibv_cq> {
        if field!(self, recv_cq).is_null() {
            let (cq, channel) = self.own_cq(depth)?;
            field!(self, recv_cq = cq);
            field!(self, recv_cq_channel = channel);
        }
        Ok(field!(self, recv_cq))
    }

    /// # Safety
    /// Each queue that `attr` names is null or alive.
    unsafe fn create_qp(&self, pd: Handle<Pd>, attr: &mut ibv_qp_init_attr) -> Result<()> {
        require(field!(self, qp).is_null())?;
        let (pd, mut full) = (self.domain(pd)?, *attr);
        let mut create = || {
            if full.srq.is_null() {
                full.srq = field!(self, srq);
            }
            if full.recv_cq.is_null() {
                // SAFETY: the caller's promise.
                let shared_depth = unsafe { Handle::<Srq>::from_face(full.srq) }
                    .get()
                    .map_or(0, |srq| srq.inner.attr.max_wr);
                full.recv_cq = self.need_recv_cq(full.cap.max_recv_wr.max(shared_depth))?;
            }
            if full.send_cq.is_null() {
                let (cq, channel) = self.own_cq(full.cap.max_send_wr)?;
                field!(self, send_cq = cq);
                field!(self, send_cq_channel = channel);
                full.send_cq = cq;
            }
            // SAFETY: the caller's promise.
            unsafe { qp::create(pd, &mut full) }
        };
        let face = create().inspect_err(|_| self.destroy_qp())?;
        field!(self, qp = face);
        field!(linked!(Qp, self, qp).get()?, qp_base.state = IBV_QPS_INIT);
        attr.cap = full.cap;
        Ok(())
    }

    /// Each step fails harmlessly if there is nothing to destroy.
    fn destroy_qp(&self) {
        let _ = qp::destroy(linked!(Qp, self, qp));
        for (cq, channel) in [
            (linked!(Cq, self, send_cq), linked!(CompChannel, self, send_cq_channel)),
            (linked!(Cq, self, recv_cq), linked!(CompChannel, self, recv_cq_channel)),
        ] {
            // A program may have put a queue of its own there, which then has no channel of ours.
            if channel.get().is_ok() {
                let _ = cq::destroy(cq).and_then(|()| cq::destroy_channel(channel));
            }
        }
        field!(self, qp = ptr::null_mut());
        field!(self, send_cq = ptr::null_mut());
        field!(self, send_cq_channel = ptr::null_mut());
        field!(self, recv_cq = ptr::null_mut());
        field!(self, recv_cq_channel = ptr::null_mut());
    }

    fn destroy_srq(&self) {
        let _ = srq::destroy(linked!(Srq, self, srq));
        field!(self, srq = ptr::null_mut());
    }

    /// Binds or resolves at once: neither has anything to wait for.
    ///
    /// # Safety
    /// The addresses in `info` and the queues in `attr` are null or alive.
    unsafe fn set_up(
        &self,
        info: &rdma_addrinfo,
        pd: Handle<Pd>,
        mut attr: Option<&mut ibv_qp_init_attr>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let (source, destination) = unsafe { (from_c(info.ai_src_addr)?, from_c(info.ai_dst_addr)?) };
        if let Some(attr) = &mut attr {
            attr.qp_type = info.ai_qp_type;
        }
        if info.ai_flags & RAI_PASSIVE != 0 {
            lock(&self.inner.life).template = attr.map(|attr| Template(pd, *attr));
            self.bind(source.ok_or(INVALID)?)?;
            if pd.get().is_ok() {
                field!(self, pd = pd.face());
            }
            return Ok(());
        }
        self.resolve_address(source, destination).and_then(|()| self.complete())?;
        self.resolve_route().and_then(|()| self.complete())?;
        // SAFETY: the caller's promise.
        attr.map_or(Ok(()), |attr| unsafe { self.create_qp(pd, attr) })
    }
}

export! { "RDMACM_1.0"
    fn rdma_create_qp(id: Handle<Id>, pd: Handle<Pd>, attr: Option<&mut ibv_qp_init_attr>) as Status {
        // SAFETY: by the C contract all that the arguments point to is alive.
        unsafe { id.get()?.create_qp(pd, attr.ok_or(INVALID)?) }
    }
    fn rdma_create_qp_ex(id: Handle<Id>, attr: Option<&mut ibv_qp_init_attr_ex>) as Status {
        let attr = attr.ok_or(INVALID)?;
        let pd = if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 { ptr::null_mut() } else { attr.pd };
        // SAFETY: by the C contract all that the arguments point to is alive.
        unsafe { id.get()?.create_qp(Handle::from_face(pd), qp::basic_part(attr)?) }?;
        qp::extend(linked!(Qp, id.get()?, qp), attr)
    }
    fn rdma_destroy_qp(id: Handle<Id>) as Value<()> { id.get().map(Id::destroy_qp) }
    fn rdma_create_srq(id: Handle<Id>, pd: Handle<Pd>, init: In<'_, ibv_srq_init_attr>) as Status {
        let (id, init) = (id.get()?, init.ok_or(INVALID)?);
        field!(id, srq = srq::create(id.domain(pd)?, init.srq_context, init.attr)?);
        Ok(())
    }
    fn rdma_create_srq_ex(id: Handle<Id>, attr: In<'_, ibv_srq_init_attr_ex>) as Status {
        let (id, mut attr) = (id.get()?, *attr.ok_or(INVALID)?);
        // SAFETY: by the C contract all that the arguments point to is alive.
        attr.pd = id.domain(if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { Handle::NULL } else { unsafe { Handle::from_face(attr.pd) } })?.face();
        attr.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        // SAFETY: the domain is the one just found.
        field!(id, srq = unsafe { srq::create_extended(&attr) }?);
        Ok(())
    }
    fn rdma_destroy_srq(id: Handle<Id>) as Value<()> { id.get().map(Id::destroy_srq) }
    fn rdma_create_ep(out: Out<'_, *mut rdma_cm_id>, info: In<'_, rdma_addrinfo>, pd: Handle<Pd>, attr: Option<&mut ibv_qp_init_attr>) as Status {
        let (out, info) = (out.ok_or(INVALID)?, info.ok_or(INVALID)?);
        let id = create_id(Handle::NULL, ptr::null_mut(), info.ai_port_space)?;
        // SAFETY: by the C contract all that the arguments point to is alive.
        unsafe { id.get()?.set_up(info, pd, attr) }.and_then(|()| put(Some(out), id.face())).inspect_err(|_| _ = destroy_id(id))
    }
    fn rdma_destroy_ep(id: Handle<Id>) as Value<()> {
        id.get()?.destroy_qp();
        id.get()?.destroy_srq();
        destroy_id(id)
    }
}
