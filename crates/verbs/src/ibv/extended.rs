//! The table of an extended queue pair: `ibv_wr_*`.

use rnic_sim::Buffer;

use crate::abi::*;
use crate::ffi::{Errno, Handle, In, Result, array, lock};
use crate::objects::qp::{Batch, Qp, QpInner};

pub(super) fn qp_face(base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base: base,
        wr_atomic_cmp_swp: wr_atomic_cmp_swp as Function,
        wr_atomic_fetch_add: wr_atomic_fetch_add as Function,
        wr_bind_mw: wr_bind_mw as Function,
        wr_local_inv: wr_local_inv as Function,
        wr_rdma_read: wr_rdma_read as Function,
        wr_rdma_write: wr_rdma_write as Function,
        wr_rdma_write_imm: wr_rdma_write_imm as Function,
        wr_send: wr_send as Function,
        wr_send_imm: wr_send_imm as Function,
        wr_send_inv: wr_send_inv as Function,
        wr_send_tso: wr_other as Function,
        wr_set_ud_addr: wr_other as Function,
        wr_set_xrc_srqn: wr_other as Function,
        wr_atomic_write: wr_other as Function,
        wr_set_inline_data: wr_set_inline_data as Function,
        wr_set_inline_data_list: wr_set_inline_data_list as Function,
        wr_set_sge: wr_set_sge as Function,
        wr_set_sge_list: wr_set_sge_list as Function,
        wr_start: wr_start as Function,
        wr_complete: wr_complete as Function,
        wr_abort: wr_abort as Function,
        ..Default::default()
    }
}

/// A batch holds a lock from one call to another, and the face has a mutex for that.
fn hold_qp(qp: &Qp, held: bool) {
    // SAFETY: the queue pair is alive, a zeroed mutex is an unlocked one, and by the C contract each start has one end.
    unsafe {
        let mutex = &raw mut (*qp.raw()).qp_base.mutex;
        if held { libc::pthread_mutex_lock(mutex) } else { libc::pthread_mutex_unlock(mutex) }
    };
}

impl Batch {
    fn close(&mut self, qp: &QpInner) {
        // SAFETY: by the C contract the window and region of a bind live until the batch is posted.
        match self.open.take().map(|(wr, buffer)| unsafe { qp.request(&wr, buffer) }) {
            Some(Err(error)) => self.error = self.error.or(Some(error)),
            request => self.requests.extend(request.and_then(Result::ok)),
        }
    }
}

fn begin(qp: Handle<Qp>, opcode: u32, rest: ibv_send_wr) -> Result<()> {
    let qp = qp.get()?;
    let mut batch = lock(&qp.inner.batch);
    batch.close(&qp.inner);
    batch.open = Some((
        ibv_send_wr { wr_id: field!(qp, wr_id), send_flags: field!(qp, wr_flags), opcode, ..rest },
        Buffer::empty(),
    ));
    Ok(())
}

fn set_data(qp: Handle<Qp>, data: impl FnOnce(&QpInner, &ibv_send_wr) -> Result<Buffer>) -> Result<()> {
    let qp = &qp.get()?.inner;
    let Batch { open, error, .. } = &mut *lock(&qp.batch);
    let set = open
        .as_mut()
        .ok_or(crate::ffi::INVALID)
        .and_then(|(wr, buffer)| data(qp, wr).map(|data| *buffer = data));
    *error = error.or(set.err());
    Ok(())
}

fn remote(rkey: u32, remote_addr: u64) -> ibv_send_wr {
    ibv_send_wr { rkey, remote_addr, ..Default::default() }
}

fn atomic(atomic_rkey: u32, remote_addr: u64, operand: u64, swap: u64) -> ibv_send_wr {
    ibv_send_wr { atomic_rkey, remote_addr, swap, ..Default::default() }.with_compare_add(operand)
}

fn with_word(imm_data: u32) -> ibv_send_wr {
    ibv_send_wr { imm_data, ..Default::default() }
}

export! { table
    fn wr_start(qp: Handle<Qp>) as Value<()> { qp.get().map(|qp| hold_qp(qp, true)) }
    fn wr_abort(qp: Handle<Qp>) as Value<()> {
        *lock(&qp.get()?.inner.batch) = Batch::default();
        qp.get().map(|qp| hold_qp(qp, false))
    }
    /// Nothing is posted unless all the requests are good and fit.
    fn wr_complete(qp: Handle<Qp>) as Code {
        let (object, qp) = (qp.get()?, &qp.get()?.inner);
        let mut batch = lock(&qp.batch);
        batch.close(qp);
        let fits = batch.requests.len() <= qp.qp.send_room();
        let result = match batch.error.take().or((!fits).then_some(Errno(libc::ENOMEM))) {
            Some(error) => Err(error),
            None => qp.qp.post_send_list(batch.requests.drain(..)).map_err(|refused| refused.error.into()),
        };
        batch.requests.clear();
        drop(batch);
        hold_qp(object, false);
        result
    }
    fn wr_send(qp: Handle<Qp>) as Value<()> { begin(qp, IBV_WR_SEND, with_word(0)) }
    fn wr_send_imm(qp: Handle<Qp>) as Value<()> { begin(qp, IBV_WR_SEND_WITH_IMM, with_word(0)) }
    fn wr_other(qp: Handle<Qp>) as Value<()> { begin(qp, IBV_WR_TSO, with_word(0)) }
    fn wr_send_inv(qp: Handle<Qp>, rkey: u32) as Value<()> { begin(qp, IBV_WR_SEND_WITH_INV, with_word(rkey)) }
    fn wr_local_inv(qp: Handle<Qp>, rkey: u32) as Value<()> { begin(qp, IBV_WR_LOCAL_INV, with_word(rkey)) }
    fn wr_rdma_read(qp: Handle<Qp>, rkey: u32, address: u64) as Value<()> { begin(qp, IBV_WR_RDMA_READ, remote(rkey, address)) }
    fn wr_rdma_write(qp: Handle<Qp>, rkey: u32, address: u64) as Value<()> { begin(qp, IBV_WR_RDMA_WRITE, remote(rkey, address)) }
    fn wr_rdma_write_imm(qp: Handle<Qp>, rkey: u32, address: u64, imm_data: u32) as Value<()> {
        begin(qp, IBV_WR_RDMA_WRITE_WITH_IMM, ibv_send_wr { imm_data, ..remote(rkey, address) })
    }
    fn wr_atomic_fetch_add(qp: Handle<Qp>, rkey: u32, address: u64, add: u64) as Value<()> {
        begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(rkey, address, add, 0))
    }
    fn wr_atomic_cmp_swp(qp: Handle<Qp>, rkey: u32, address: u64, compare: u64, swap: u64) as Value<()> {
        begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP, atomic(rkey, address, compare, swap))
    }
    fn wr_bind_mw(qp: Handle<Qp>, mw: *mut ibv_mw, mw_rkey: u32, info: In<'_, ibv_mw_bind_info>) as Value<()> {
        begin(qp, IBV_WR_BIND_MW, ibv_send_wr { mw, mw_rkey, bind_info: info.copied().unwrap_or_default(), ..Default::default() })
    }
    fn wr_set_sge(qp: Handle<Qp>, lkey: u32, addr: u64, length: u32) as Value<()> {
        // SAFETY: by the C contract inline data is readable.
        set_data(qp, |qp, wr| unsafe { qp.buffer(wr, &[ibv_sge { addr, length, lkey }]) })
    }
    fn wr_set_sge_list(qp: Handle<Qp>, count: usize, list: *const ibv_sge) as Value<()> {
        // SAFETY: by the C contract the list has that many entries.
        set_data(qp, |qp, wr| unsafe { qp.buffer(wr, array(list, count)) })
    }
    fn wr_set_inline_data(qp: Handle<Qp>, address: Opaque, len: usize) as Value<()> {
        // SAFETY: by the C contract the bytes are readable.
        set_data(qp, |qp, _| unsafe { qp.inline([(address as u64, len)].into_iter()) })
    }
    fn wr_set_inline_data_list(qp: Handle<Qp>, count: usize, list: *const ibv_data_buf) as Value<()> {
        // SAFETY: by the C contract the list has that many entries.
        let list = unsafe { array(list, count) };
        // SAFETY: by the C contract each entry is readable.
        set_data(qp, |qp, _| unsafe { qp.inline(list.iter().map(|part| (part.addr as u64, part.length))) })
    }
}
