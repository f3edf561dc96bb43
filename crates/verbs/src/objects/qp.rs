//! Queue pairs.

use std::sync::{Arc, Mutex};

use rnic_sim::{Buffer, QueuePair, SendRequest};

use super::context::Registration;
use super::memory::Keys;
use super::users::Users;
use crate::abi::*;
use crate::ffi::{Errno, Object};

pub(crate) type Qp = Object<ibv_qp_ex, QpInner>;

pub(crate) struct QpInner {
    pub(crate) qp: Arc<QueuePair>,
    pub(crate) keys: Keys,
    pub(crate) cap: ibv_qp_cap,
    pub(crate) signals_all: bool,
    /// What `ibv_wr_*` has built so far.
    pub(crate) batch: Mutex<Batch>,
    pub(crate) registration: Registration,
    pub(crate) _parents: Vec<Users>,
}

/// The requests between `ibv_wr_start` and `ibv_wr_complete`.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) requests: Vec<SendRequest>,
    /// The last request, which may still be given its data.
    pub(crate) open: Option<(ibv_send_wr, Buffer)>,
    pub(crate) error: Option<Errno>,
}

// SAFETY: the pointers in `open` are followed only by the thread that holds the queue pair's mutex.
unsafe impl Send for Batch {}
