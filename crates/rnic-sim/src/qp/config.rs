//! What a queue pair is made of.

use std::task::Waker;

use crate::context::{Context, ProtectionDomain};
use crate::cq::queue::CompletionQueue;
use crate::srq::SharedReceiveQueue;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) pd: ProtectionDomain,
    pub(crate) send_cq: CompletionQueue,
    pub(crate) recv_cq: CompletionQueue,
    pub(crate) srq: Option<SharedReceiveQueue>,
    pub(crate) send_depth: usize,
    pub(crate) recv_depth: usize,
    pub(crate) number: Option<u32>,
    pub(crate) on_missing_receive: Option<Waker>,
}

impl Config {
    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.pd.device.0
    }
}
