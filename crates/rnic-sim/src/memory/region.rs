//! Memory regions.

use std::ops::{BitOr, Bound, Range, RangeBounds};
use std::sync::Arc;
use std::{fmt, mem};

use super::stags::{Grant, Lease};
use super::storage::{Memory, Storage};
use crate::sync::RwLock;
use crate::{Buffer, Error, ProtectionDomain, QueuePair, RemoteAddress, Stag};

/// What a peer may do to a region or window. Combine with `|`. No right implies another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// Nothing. This side can always read and write its own regions, and Read into them.
    pub const LOCAL: Self = Self(0);
    /// RDMA Read from it.
    pub const REMOTE_READ: Self = Self(1);
    /// RDMA Write to it.
    pub const REMOTE_WRITE: Self = Self(2);
    /// FetchAdd and CmpSwap on it.
    pub const REMOTE_ATOMIC: Self = Self(4);

    /// Whether all of `other`'s rights are among these.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How a region or window is exposed. An [`Access`] converts into it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RegionOptions {
    pub(super) access: Access,
    pub(super) base: u64,
    /// The queue pair's id, and its domain's.
    pub(super) qp: Option<(u64, u64)>,
    pub(super) key: Option<u8>,
}

impl RegionOptions {
    /// These rights, for every queue pair of the domain, with tagged offsets from 0.
    pub fn new(access: Access) -> Self {
        Self { access, base: 0, qp: None, key: None }
    }

    /// The tagged offset of the first byte.
    pub fn base(mut self, offset: u64) -> Self {
        self.base = offset;
        self
    }

    /// Lets only this queue pair's peer use the STag, and any window on the region.
    ///
    /// A peer cannot invalidate an STag that other connections share (RFC 5040 8.1.1). So a Send with
    /// Invalidate needs this, unless the queue pair is the only one in its domain.
    pub fn only_for(mut self, qp: &QueuePair) -> Self {
        self.qp = Some((qp.id(), qp.pd().0.id));
        self
    }

    /// Chooses the STag's low 8 bits. A window then also keeps the rest of its current STag, as in verbs.
    pub fn key(mut self, key: u8) -> Self {
        self.key = Some(key);
        self
    }

    pub(super) fn keyed(&self, stag: Stag) -> Stag {
        self.key.map_or(stag, |key| Stag(stag.0 & !0xff | u32::from(key)))
    }
}

impl From<Access> for RegionOptions {
    fn from(access: Access) -> Self {
        Self::new(access)
    }
}

/// Memory with an STag. Dropping it revokes the STag.
///
/// A peer may be writing at any moment, so the bytes are reached by copy or through a closure, under
/// the lock that placement takes. Such a closure holds up every connection that uses the region, and
/// must not call into the device.
pub struct MemoryRegion {
    pub(super) grant: Arc<Grant>,
    len: usize,
    _lease: Lease,
}

impl MemoryRegion {
    pub(super) fn new(
        pd: &ProtectionDomain,
        storage: Storage,
        options: RegionOptions,
    ) -> Result<Self, Error> {
        let lease = Lease::new(pd.device(), pd.0.id)?;
        let (len, raw) = (storage.len(), matches!(storage, Storage::Raw(_)));
        let memory = Arc::new(Memory { storage: RwLock::new(storage), pd: pd.0.id, raw });
        let grant = Grant::new(options.keyed(lease.stag), memory, 0..len, &options, None)?;
        lease.set(Some(grant.clone()));
        Ok(Self { grant, len, _lease: lease })
    }

    /// The STag: unpredictable, and never 0.
    pub fn stag(&self) -> Stag {
        self.grant.stag
    }

    /// The address of the first byte, to tell a peer.
    pub fn remote(&self) -> RemoteAddress {
        self.grant.remote()
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A counted share of these bytes, to post.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Buffer, Error> {
        Ok(Buffer::share(self.grant.memory.clone(), self.range(range)?))
    }

    /// Copies bytes out, starting at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let range = self.range(offset..offset.saturating_add(into.len()))?;
        into.copy_from_slice(self.grant.memory.storage.read().bytes(range).ok_or(Error::LocalProtection)?);
        Ok(())
    }

    /// Copies bytes in, starting at `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Error> {
        let range = self.range(offset..offset.saturating_add(from.len()))?;
        self.grant
            .memory
            .storage
            .write()
            .bytes_mut(range)
            .ok_or(Error::LocalProtection)?
            .copy_from_slice(from);
        Ok(())
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        self.with(<[u8]>::to_vec)
    }

    /// Shows the bytes to `f`, while nothing is placed.
    #[inline]
    pub fn with<R>(&self, f: impl FnOnce(&[u8]) -> R) -> R {
        f(self.grant.memory.storage.read().bytes(0..self.len).unwrap_or_default())
    }

    /// Lends the bytes to `f`, while nothing is placed or sent.
    #[inline]
    pub fn with_mut<R>(&self, f: impl FnOnce(&mut [u8]) -> R) -> R {
        f(self.grant.memory.storage.write().bytes_mut(0..self.len).unwrap_or_default())
    }

    /// Whether the STag still works: it has not been revoked or invalidated.
    pub fn is_valid(&self) -> bool {
        self.grant.is_valid()
    }

    /// Ends all remote access, through windows too. Once this returns, no byte lands, even of a segment
    /// under way. This side can still use the bytes, and post them.
    pub fn revoke(&self) {
        self.grant.revoke();
    }

    /// Revokes the STag and gives the bytes back (none for raw memory). A request that still needs a
    /// share of them fails with [`Error::LocalProtection`].
    pub fn deregister(self) -> Vec<u8> {
        match self.take() {
            Storage::Owned(bytes) => bytes,
            _ => Vec::new(),
        }
    }

    fn take(&self) -> Storage {
        mem::replace(&mut self.grant.memory.storage.write(), Storage::Gone)
    }

    #[inline]
    pub(super) fn range(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>, Error> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.len,
        };
        if start <= end && end <= self.len {
            Ok(start..end)
        } else {
            Err(Error::InvalidArgument("the range is outside the region"))
        }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // Owned bytes live on for their shares. Raw memory may be freed next, so its shares lose it.
        if self.grant.memory.raw {
            self.take();
        }
    }
}

impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion").field("remote", &self.remote()).field("len", &self.len).finish()
    }
}
