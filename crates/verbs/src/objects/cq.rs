//! Completion queues and completion channels.

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use rnic_sim::{Cause, Completion, CompletionKind, CompletionQueue, Error};

use super::context::Registration;
use super::ledger;
use super::users::Users;
use crate::abi::*;
use crate::channel::{Channel, Source};
use crate::ffi::{Object, lock};
use crate::idle::Spinner;

/// An event is the address of its queue's face.
pub(crate) type CompChannel = Object<ibv_comp_channel, (Arc<Channel<usize>>, Users)>;
pub(crate) type Cq = Object<ibv_cq_ex, CqState>;

pub(crate) struct CqState {
    pub(crate) cq: CompletionQueue,
    /// Completions that have left the queue, and that the program has yet to see.
    pub(crate) taken: Mutex<(Vec<Completion>, Spinner)>,
    /// What the extended interface is looking at.
    pub(crate) current: Mutex<ibv_wc>,
    pub(crate) events: Arc<Source<usize>>,
    pub(crate) waker: OnceLock<Waker>,
    pub(crate) registration: Registration,
    pub(crate) users: Users,
    pub(crate) _channel: Option<Users>,
}

impl CqState {
    #[inline]
    pub(crate) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let (taken, spinner) = &mut *lock(&self.taken);
        if taken.is_empty() {
            spinner.after_poll(self.cq.poll_into(taken, out.len()));
        }
        let count = taken.len().min(out.len());
        ledger::settle(&taken[..count]);
        out.iter_mut()
            .zip(taken.drain(..count))
            .for_each(|(out, completion)| _ = out.write(translate(&completion)));
        count
    }

    /// Drops the completions of a queue pair that has been destroyed, whose ids may be dangling pointers.
    pub(crate) fn forget(&self, qp: u64) {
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
