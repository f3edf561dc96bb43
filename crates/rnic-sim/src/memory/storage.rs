//! The bytes behind a region, which may be memory that the device does not own.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};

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
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Owned(bytes) => bytes.len(),
            Self::Raw(Raw(_, len)) => *len,
            Self::Gone => 0,
        }
    }

    /// Only `range` is borrowed, since the rest of raw memory may be in use elsewhere.
    #[inline]
    pub(super) fn bytes(&self, range: Range<usize>) -> Option<&[u8]> {
        match self {
            Self::Owned(bytes) => bytes.get(range),
            // SAFETY: the range is inside memory that the caller of `register_raw` keeps readable until the
            // region is dropped, which replaces `Raw` with `Gone` under the lock that this borrow comes from.
            Self::Raw(raw) => raw.part(range).map(|part| unsafe { &*part }),
            Self::Gone => None,
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        match self {
            Self::Owned(bytes) => bytes.get_mut(range),
            // SAFETY: as in `bytes`. Only placement and the region's own writing methods get here, for
            // which the caller promised writable memory that nothing else refers to.
            Self::Raw(raw) => raw.part(range).map(|part| unsafe { &mut *part }),
            Self::Gone => None,
        }
    }
}

impl Raw {
    #[inline]
    fn part(&self, range: Range<usize>) -> Option<*mut [u8]> {
        let inside = range.start <= range.end && range.end <= self.1;
        inside.then(|| ptr::slice_from_raw_parts_mut(self.0.as_ptr().wrapping_add(range.start), range.len()))
    }
}

/// A region's bytes, behind the lock that placement takes.
pub(crate) struct Memory {
    pub(super) storage: RwLock<Storage>,
    pub(super) pd: u64,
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
    /// - nothing else, not even an overlapping region, touches bytes while the device writes them, or
    ///   changes bytes while it reads them. Other bytes of the region are the caller's to use.
    ///
    /// C programs do break the second rule, as they may under DMA. The device only ever copies and
    /// checksums such bytes, and copies what a peer Reads before it takes the CRC, so what they get in
    /// practice is torn data, or a CRC error if they change a long Send or Write that they have posted. Rust
    /// gives no guarantee for it.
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
