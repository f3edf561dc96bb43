//! Memory: protection domains, and what is registered in them.

mod buffer;
mod region;
mod stags;
mod storage;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

pub use buffer::Buffer;
pub use region::{Access, MemoryRegion, RegionOptions};
pub(crate) use stags::{Grant, StagTable};
pub(crate) use window::Binding;
pub use window::MemoryWindow;

use self::storage::Storage;
use crate::{CompletionQueue, Device, Error, QpBuilder, QueuePair, SharedReceiveQueue};

/// A boundary of trust: a peer reaches only the regions of its queue pair's domain. Give peers that do
/// not trust each other a domain each (RFC 5042 6.1.1). Clones share it.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(pub(crate) Arc<Domain>);

#[derive(Debug)]
pub(crate) struct Domain {
    pub(crate) id: u64,
    pub(crate) device: Device,
    pub(crate) queue_pairs: AtomicUsize,
}

impl ProtectionDomain {
    pub(crate) fn new(device: Device) -> Self {
        Self(Arc::new(Domain { id: crate::device::next_id(), device, queue_pairs: AtomicUsize::new(0) }))
    }

    /// The device it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Registers `bytes`, in time that does not depend on their number. Pass an [`Access`], or
    /// [`RegionOptions`] for more. Memory that only this side uses needs no registering.
    pub fn register(&self, bytes: Vec<u8>, options: impl Into<RegionOptions>) -> Result<MemoryRegion, Error> {
        MemoryRegion::new(self, Storage::Owned(bytes), options.into())
    }

    /// A new memory window, bound to nothing.
    pub fn create_window(&self) -> Result<MemoryWindow, Error> {
        MemoryWindow::new(self)
    }

    /// A new shared receive queue that holds up to `depth` receives.
    pub fn create_srq(&self, depth: usize) -> Result<SharedReceiveQueue, Error> {
        SharedReceiveQueue::new(self, depth)
    }

    /// A new queue pair with the defaults of [`qp_builder`](Self::qp_builder).
    pub fn create_qp(&self, cq: &CompletionQueue) -> Result<QueuePair, Error> {
        self.qp_builder(cq).build()
    }

    /// A queue pair with settings. By default both its queues are 256 deep and complete on `cq`.
    pub fn qp_builder(&self, cq: &CompletionQueue) -> QpBuilder {
        QpBuilder::new(self, cq)
    }
}
