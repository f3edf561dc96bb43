//! The interfaces that go through a table in the object: `ibv_start_poll` and `ibv_wr_*`.

use std::mem::MaybeUninit;

use rnic_sim::{Buffer, SendRequest};

use super::cq::Cq;
use super::qp::{Qp, QpInner};
use crate::abi::*;
use crate::ffi::{Errno, Handle, In, Result, array, lock};

pub(super) fn cq_face(base: ibv_cq) -> ibv_cq_ex {
    ibv_cq_ex {
        _base: base,
        start_poll: start_poll as Function,
        next_poll: next_poll as Function,
        end_poll: end_poll as Function,
        read_opcode: read_opcode as Function,
        read_vendor_err: read_vendor_err as Function,
        read_byte_len: read_byte_len as Function,
        read_imm_data: read_imm_data as Function,
        read_qp_num: read_qp_num as Function,
        read_wc_flags: read_wc_flags as Function,
        read_src_qp: read_zero as Function,
        read_slid: read_zero as Function,
        read_sl: read_zero as Function,
        read_dlid_path_bits: read_zero as Function,
        ..Default::default()
    }
}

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

/// Both interfaces hold a lock from one call to another, and the face has a mutex for that.
fn hold(face: *mut u8, offset: usize, held: bool) {
    let mutex = face.wrapping_add(offset).cast();
    // SAFETY: a zeroed mutex is an unlocked one, and by the C contract each start has one end.
    unsafe { if held { libc::pthread_mutex_lock(mutex) } else { libc::pthread_mutex_unlock(mutex) } };
}

fn hold_cq(cq: &Cq, held: bool) {
    hold(cq.raw().cast(), std::mem::offset_of!(ibv_cq, mutex), held);
}

fn hold_qp(qp: &Qp, held: bool) {
    hold(qp.raw().cast(), std::mem::offset_of!(ibv_qp, mutex), held);
}

fn advance(cq: &Cq) -> Result<()> {
    let mut wc = [MaybeUninit::new(ibv_wc::default())];
    if cq.inner.poll(&mut wc) == 0 {
        return Err(Errno(libc::ENOENT));
    }
    // SAFETY: it was initialized above.
    let wc = unsafe { wc[0].assume_init() };
    *lock(&cq.inner.current) = wc;
    field!(cq, status = wc.status);
    field!(cq, wr_id = wc.wr_id);
    Ok(())
}

fn current(cq: Handle<Cq>) -> Result<ibv_wc> {
    Ok(*lock(&cq.get()?.inner.current))
}

export! { table
    fn start_poll(cq: Handle<Cq>) as Code {
        let cq = cq.get()?;
        hold_cq(cq, true);
        advance(cq).inspect_err(|_| hold_cq(cq, false))
    }
    fn next_poll(cq: Handle<Cq>) as Code { advance(cq.get()?) }
    fn end_poll(cq: Handle<Cq>) as Value<()> { cq.get().map(|cq| hold_cq(cq, false)) }
    fn read_opcode(cq: Handle<Cq>) as Value<u32> { Ok(current(cq)?.opcode) }
    fn read_vendor_err(cq: Handle<Cq>) as Value<u32> { Ok(current(cq)?.vendor_err) }
    fn read_byte_len(cq: Handle<Cq>) as Value<u32> { Ok(current(cq)?.byte_len) }
    fn read_imm_data(cq: Handle<Cq>) as Value<u32> { Ok(current(cq)?.imm_data) }
    fn read_qp_num(cq: Handle<Cq>) as Value<u32> { Ok(current(cq)?.qp_num) }
    fn read_wc_flags(cq: Handle<Cq>) as Value<u32> { Ok(current(cq)?.wc_flags) }
    /// For the fields of InfiniBand's paths.
    fn read_zero() as Value<u32> { Ok(0) }
}

/// The requests between `ibv_wr_start` and `ibv_wr_complete`.
#[derive(Default)]
pub(crate) struct Batch {
    requests: Vec<SendRequest>,
    /// The last request, which may still be given its data.
    open: Option<(ibv_send_wr, Buffer)>,
    error: Option<Errno>,
}

// SAFETY: the pointers in `open` are followed only by the thread that holds the queue pair's mutex.
unsafe impl Send for Batch {}

impl Batch {
    fn close(&mut self, qp: &QpInner) {
        match self.open.take().map(|(wr, buffer)| qp.request(&wr, buffer)) {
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
        set_data(qp, |qp, wr| qp.buffer(wr, &[ibv_sge { addr, length, lkey }]))
    }
    fn wr_set_sge_list(qp: Handle<Qp>, count: usize, list: *const ibv_sge) as Value<()> {
        // SAFETY: by the C contract the list has that many entries.
        set_data(qp, |qp, wr| qp.buffer(wr, unsafe { array(list, count) }))
    }
    fn wr_set_inline_data(qp: Handle<Qp>, address: Opaque, len: usize) as Value<()> {
        set_data(qp, |qp, _| qp.inline([(address as u64, len)].into_iter()))
    }
    fn wr_set_inline_data_list(qp: Handle<Qp>, count: usize, list: *const ibv_data_buf) as Value<()> {
        // SAFETY: by the C contract the list has that many entries.
        let list = unsafe { array(list, count) };
        set_data(qp, |qp, _| qp.inline(list.iter().map(|part| (part.addr as u64, part.length))))
    }
}
