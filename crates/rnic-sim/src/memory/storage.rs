//! The bytes behind a region. All of the crate's `unsafe` is in this file.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::slice;

use crate::sync::RwLock;
use crate::{Error, MemoryRegion, ProtectionDomain, RegionOptions};

pub(super) enum Storage {
    Owned(Vec<u8>),
    Raw(Raw),
    /// Deregistered: shares that are still around find nothing.
    Gone,
}

/// Memory that [`ProtectionDomain::register_raw`]'s caller vouches for.
pub(super) struct Raw(NonNull<u8>, usize);

// SAFETY: it is plain bytes that any thread may touch, and the lock in `Memory` orders our accesses.
unsafe impl Send for Raw {}
// SAFETY: as above; a shared reference gives only shared access.
unsafe impl Sync for Raw {}

impl Storage {
    #[inline]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Owned(bytes) => Some(bytes),
            // SAFETY: the caller of `register_raw` keeps the memory readable until the region is dropped,
            // and dropping it replaces `Raw` with `Gone` under the lock that this borrow comes from.
            Self::Raw(Raw(start, len)) => Some(unsafe { slice::from_raw_parts(start.as_ptr(), *len) }),
            Self::Gone => None,
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Owned(bytes) => Some(bytes),
            // SAFETY: as in `bytes`. Only placement and the region's own writing methods get here, for
            // which the caller promised writable memory that nothing else refers to.
            Self::Raw(Raw(start, len)) => Some(unsafe { slice::from_raw_parts_mut(start.as_ptr(), *len) }),
            Self::Gone => None,
        }
    }
}

/// A region's bytes, behind the lock that placement takes.
pub(crate) struct Memory {
    pub(super) storage: RwLock<Storage>,
    pub(super) pd: u32,
    /// The application reaches the bytes without the lock, so they may change at any time.
    pub(super) raw: bool,
}

impl ProtectionDomain {
    /// Registers memory that the device does not own, as `ibv_reg_mr` does.
    ///
    /// # Safety
    ///
    /// Until the region is dropped or deregistered (forgetting it is neither):
    /// - the `len` bytes at `start` stay readable. They also stay writable if a peer may write them, if
    ///   they receive a Send, Read or atomic result, or if the region's writing methods are used;
    /// - no Rust reference to them is in use while the device may be using them. Treat them as memory
    ///   under DMA: go through raw pointers, and expect torn data if both sides touch the same bytes.
    ///
    /// Changing bytes of a posted Send or Write before it completes can cause a CRC error at the peer.
    /// Changing bytes that a peer is Reading cannot.
    pub unsafe fn register_raw(
        &self,
        start: NonNull<u8>,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<MemoryRegion, Error> {
        if isize::try_from(len).is_err() {
            return Err(Error::InvalidArgument("a region is at most isize::MAX bytes"));
        }
        MemoryRegion::new(self, Storage::Raw(Raw(start, len)), options.into())
    }
}
