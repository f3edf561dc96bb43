//! Taking completions: `ibv_poll_cq`, and the table of an extended queue.

use std::mem::MaybeUninit;

use crate::abi::*;
use crate::ffi::{Errno, Handle, INVALID, Result, lock};
use crate::objects::cq::Cq;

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

/// The extended interface holds a lock from one call to another, and the face has a mutex for that.
fn hold_cq(cq: &Cq, held: bool) {
    // SAFETY: the queue is alive, a zeroed mutex is an unlocked one, and by the C contract each start has one end.
    unsafe {
        let mutex = &raw mut (*cq.raw())._base.mutex;
        if held { libc::pthread_mutex_lock(mutex) } else { libc::pthread_mutex_unlock(mutex) }
    };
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
    fn poll_cq(cq: Handle<Cq>, room: i32, out: *mut MaybeUninit<ibv_wc>) as Count {
        let room = usize::try_from(room).map_err(|_| INVALID)?;
        // SAFETY: by the C contract `out` has room for that many.
        let out = if room == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(out, room) } };
        Ok(cq.get()?.inner.poll(out))
    }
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
