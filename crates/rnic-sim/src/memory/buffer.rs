//! The local memory of a work request.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use iwarp_rdmap::{AccessError, Span, SpanMut, Unavailable};

use super::storage::Memory;
use crate::sync::afterwards::Afterwards;
use crate::types::error::Error;
use crate::types::limits::LIMITS;

/// Bytes to send, or room to receive. A request owns its buffer, and the completion gives it back.
///
/// | made from | can receive | notes |
/// |---|---|---|
/// | `Vec<u8>` | yes | its length counts, not its capacity |
/// | [`Bytes`], `String`, `&'static` text or bytes | no | |
/// | [`MemoryRegion::slice`](crate::MemoryRegion::slice) | yes | a counted share of the region |
/// | [`Buffer::inline`] | yes | a copy |
/// | [`Buffer::list`] | if all parts can | scatter or gather |
#[derive(Default)]
pub struct Buffer(Repr);

#[derive(Default)]
enum Repr {
    #[default]
    Empty,
    Inline(u8, [u8; LIMITS.inline]),
    Vec(Vec<u8>),
    Bytes(Bytes),
    Share(Arc<Memory>, Range<usize>),
    /// The parts, none of them a list, and their total length.
    List(Vec<Buffer>, usize),
    Unregistered(usize),
}

impl Buffer {
    /// No bytes.
    pub const fn empty() -> Self {
        Self(Repr::Empty)
    }

    /// A copy of `bytes`, so that the caller keeps its own. Up to 72 bytes live in the request itself.
    #[inline]
    pub fn inline(bytes: &[u8]) -> Self {
        let mut array = [0; LIMITS.inline];
        let Some(start) = array.get_mut(..bytes.len()) else { return bytes.to_vec().into() };
        start.copy_from_slice(bytes);
        Self(Repr::Inline(bytes.len() as u8, array))
    }

    /// Stands for `len` bytes that no region covers, as a bad lkey does in verbs. The request is posted, and fails
    /// with [`Error::LocalProtection`] when the bytes are needed.
    pub const fn unregistered(len: usize) -> Self {
        Self(Repr::Unregistered(len))
    }

    /// A scatter/gather list: `parts` laid end to end.
    pub fn list(parts: impl IntoIterator<Item = Buffer>) -> Self {
        let parts: Vec<_> = parts.into_iter().flat_map(Self::into_parts).collect();
        let len = parts.iter().map(Self::len).fold(0, usize::saturating_add);
        Self(Repr::List(parts, len))
    }

    #[inline]
    pub(super) fn share(memory: Arc<Memory>, range: Range<usize>) -> Self {
        Self(Repr::Share(memory, range))
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Repr::Empty => 0,
            Repr::Inline(len, _) => usize::from(*len),
            Repr::Vec(bytes) => bytes.len(),
            Repr::Bytes(bytes) => bytes.len(),
            Repr::Share(_, range) => range.len(),
            Repr::List(_, len) | Repr::Unregistered(len) => *len,
        }
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if the buffer owns them in one piece: it is not a share of a region, or a list.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match &self.0 {
            Repr::Empty => Some(&[]),
            Repr::Inline(len, bytes) => Some(&bytes[..usize::from(*len)]),
            Repr::Vec(bytes) => Some(bytes),
            Repr::Bytes(bytes) => Some(bytes),
            Repr::Share(..) | Repr::List(..) | Repr::Unregistered(_) => None,
        }
    }

    /// The `Vec` that the buffer was made from, or else a copy of its bytes. The copy stops at a share
    /// of a deregistered region.
    pub fn into_vec(self) -> Vec<u8> {
        self.into_prefix(usize::MAX)
    }

    /// The parts of a list; any other buffer is its own only part.
    pub fn into_parts(self) -> Vec<Buffer> {
        match self.0 {
            Repr::List(parts, _) => parts,
            other => vec![Self(other)],
        }
    }

    pub(crate) fn into_prefix(self, len: usize) -> Vec<u8> {
        let len = len.min(self.len());
        if let Repr::Vec(mut bytes) = self.0 {
            bytes.truncate(len);
            return bytes;
        }
        let (mut copy, mut filled) = (vec![0; len], 0);
        for part in self.parts() {
            let room = &mut copy[filled..][..part.len().min(len - filled)];
            let copied = match &part.0 {
                Repr::Share(memory, range) => memory.copy_to(range.start, room),
                _ => part.as_slice().map(|bytes| room.copy_from_slice(&bytes[..room.len()])),
            };
            if copied.is_none() {
                break;
            }
            filled += room.len();
        }
        copy.truncate(filled);
        copy
    }

    fn parts(&self) -> &[Buffer] {
        match &self.0 {
            Repr::List(parts, _) => parts,
            _ => std::slice::from_ref(self),
        }
    }

    /// Drops the buffer under a lock. The owner behind a `Bytes` is foreign code, so that is dropped later.
    #[inline]
    pub(crate) fn retire(self, afterwards: &mut Afterwards) {
        match self.0 {
            Repr::Bytes(bytes) => afterwards.drop_bytes(bytes),
            Repr::List(parts, _) => retire_list(parts, afterwards),
            _ => {}
        }
    }

    /// Whether a queue of domain `pd` may take the buffer.
    #[inline]
    pub(crate) fn check(&self, pd: u64, receives: bool) -> Result<(), Error> {
        match &self.0 {
            Repr::Bytes(bytes) if receives && !bytes.is_empty() => Err(Error::InvalidArgument(
                "the buffer is read-only: receive into a Vec or a slice of a region",
            )),
            Repr::Share(memory, _) if memory.pd != pd => {
                Err(Error::InvalidArgument("the buffer's region is in another protection domain"))
            }
            Repr::List(parts, _) => check_list(parts, pd, receives),
            _ => Ok(()),
        }
    }

    /// Shows the queue pair `qp` the contiguous run that starts at `offset`.
    #[inline]
    pub(crate) fn lend<R>(
        &self,
        qp: u64,
        offset: usize,
        f: impl FnOnce(Span<'_>) -> R,
    ) -> Result<R, Unavailable> {
        let (part, offset) = match &self.0 {
            Repr::List(parts, _) => find(parts, offset).map(|(index, offset)| (&parts[index], offset))?,
            _ => (self, offset),
        };
        match &part.0 {
            Repr::Share(memory, range) => {
                memory.read(qp, || Ok(range.start + offset..range.end), f).map_err(unavailable)
            }
            _ => Ok(f(part.as_slice().ok_or(Unavailable::Gone)?[offset..].into())),
        }
    }

    /// Like [`lend`](Self::lend), to fill the run.
    #[inline]
    pub(crate) fn lend_mut<R>(
        &mut self,
        qp: u64,
        offset: usize,
        f: impl FnOnce(SpanMut<'_>) -> R,
    ) -> Result<R, Unavailable> {
        let (part, offset) = match &mut self.0 {
            Repr::List(parts, _) => {
                find(parts, offset).map(|(index, offset)| (&mut parts[index].0, offset))?
            }
            whole => (whole, offset),
        };
        match part {
            Repr::Inline(len, bytes) => Ok(f((&mut bytes[offset..usize::from(*len)]).into())),
            Repr::Vec(bytes) => Ok(f((&mut bytes[offset..]).into())),
            Repr::Share(memory, range) => {
                memory.write(qp, false, || Ok(range.start + offset..range.end), f).map_err(unavailable)
            }
            _ => Err(Unavailable::Gone),
        }
    }
}

fn unavailable(error: AccessError) -> Unavailable {
    if error == AccessError::Busy { Unavailable::Busy } else { Unavailable::Gone }
}

#[inline(never)]
fn retire_list(parts: Vec<Buffer>, afterwards: &mut Afterwards) {
    parts.into_iter().for_each(|part| part.retire(afterwards));
}

#[inline(never)]
fn check_list(parts: &[Buffer], pd: u64, receives: bool) -> Result<(), Error> {
    if parts.len() > LIMITS.sge {
        return Err(Error::InvalidArgument("a scatter/gather list has at most 32 parts"));
    }
    parts.iter().try_for_each(|part| part.check(pd, receives))
}

/// The part that holds byte number `offset`, and the offset within it.
fn find(parts: &[Buffer], mut offset: usize) -> Result<(usize, usize), Unavailable> {
    for (index, part) in parts.iter().enumerate() {
        match offset.checked_sub(part.len()) {
            Some(later) => offset = later,
            None => return Ok((index, offset)),
        }
    }
    Err(Unavailable::Gone)
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self(Repr::Vec(bytes))
    }
}

impl From<Bytes> for Buffer {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        Self(Repr::Bytes(bytes))
    }
}

impl From<String> for Buffer {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<&'static str> for Buffer {
    fn from(text: &'static str) -> Self {
        text.as_bytes().into()
    }
}

impl From<&'static [u8]> for Buffer {
    fn from(bytes: &'static [u8]) -> Self {
        Bytes::from_static(bytes).into()
    }
}

impl<const N: usize> From<&'static [u8; N]> for Buffer {
    fn from(bytes: &'static [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
