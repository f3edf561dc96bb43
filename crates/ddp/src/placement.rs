//! The checks that come before any byte is placed (RFC 5041 7.1).

use std::ops::Range;

use crate::MAX_MESSAGE_LEN;

/// Why a segment may not be placed (RFC 5041 7.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No buffer that allows placement has this STag.
    #[error("invalid STag")]
    InvalidStag,
    /// The segment reaches outside the tagged buffer.
    #[error("base or bounds violation")]
    Bounds,
    /// The STag belongs to another stream or protection domain.
    #[error("STag not associated with the stream")]
    StagNotAssociated,
    /// The tagged offset plus the length passes 2^64.
    #[error("tagged offset wraps")]
    OffsetWrap,
    /// A tagged segment has the wrong DDP version.
    #[error("invalid DDP version")]
    TaggedVersion,
    /// The stream has no such queue.
    #[error("invalid queue number")]
    InvalidQueue,
    /// The queue has no buffer for this message.
    #[error("no buffer available")]
    NoBuffer,
    /// The message is not the next one of its queue.
    #[error("MSN out of range")]
    MsnRange,
    /// The segment starts outside the untagged buffer.
    #[error("invalid message offset")]
    InvalidOffset,
    /// The segment ends outside the untagged buffer.
    #[error("message too long for the buffer")]
    TooLong,
    /// An untagged segment has the wrong DDP version.
    #[error("invalid DDP version")]
    UntaggedVersion,
}

impl Error {
    /// The error type and code to report.
    pub const fn code(self) -> (u8, u8) {
        match self {
            Self::InvalidStag => (1, 0),
            Self::Bounds => (1, 1),
            Self::StagNotAssociated => (1, 2),
            Self::OffsetWrap => (1, 3),
            Self::TaggedVersion => (1, 4),
            Self::InvalidQueue => (2, 1),
            Self::NoBuffer => (2, 2),
            Self::MsnRange => (2, 3),
            Self::InvalidOffset => (2, 4),
            Self::TooLong => (2, 5),
            Self::UntaggedVersion => (2, 6),
        }
    }
}

/// The tagged offsets that an STag covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaggedBuffer {
    /// The tagged offset of the first byte.
    pub base: u64,
    /// The number of bytes.
    pub len: usize,
}

impl TaggedBuffer {
    /// The bytes of the buffer that `len` bytes at tagged offset `offset` occupy.
    #[inline]
    pub fn locate(&self, offset: u64, len: usize) -> Result<Range<usize>, Error> {
        offset.checked_add(len as u64).ok_or(Error::OffsetWrap)?;
        let start = offset.checked_sub(self.base).and_then(|start| usize::try_from(start).ok());
        match start.and_then(|start| Some(start..start.checked_add(len)?)) {
            Some(range) if range.end <= self.len => Ok(range),
            _ => Err(Error::Bounds),
        }
    }
}

/// The sequence numbers of one queue in one direction.
///
/// TCP keeps order and a data source sends message after message (RFC 5041 5.3), so only one MSN is
/// ever due. Within that message, segments may come in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UntaggedQueue {
    msn: u32,
}

impl Default for UntaggedQueue {
    /// A new stream's queue, whose first MSN is 1 (RFC 5041 4.3).
    fn default() -> Self {
        Self::at(1)
    }
}

impl UntaggedQueue {
    /// A queue whose next message has this MSN.
    pub const fn at(msn: u32) -> Self {
        Self { msn }
    }

    /// The MSN that is due.
    #[inline]
    pub fn msn(&self) -> u32 {
        self.msn
    }

    /// Ends the message that is due, and returns its MSN. After 2^32 - 1 comes 0.
    #[inline]
    pub fn advance(&mut self) -> u32 {
        let msn = self.msn;
        self.msn = msn.wrapping_add(1);
        msn
    }

    /// Fails unless `msn` is due.
    #[inline]
    pub fn check(&self, msn: u32) -> Result<(), Error> {
        if msn == self.msn { Ok(()) } else { Err(Error::MsnRange) }
    }

    /// The bytes of a buffer of `capacity` that `len` bytes at message offset `offset` occupy.
    #[inline]
    pub fn locate(offset: u32, len: usize, capacity: usize) -> Result<Range<usize>, Error> {
        let (start, capacity) = (offset as usize, capacity.min(MAX_MESSAGE_LEN));
        match capacity.checked_sub(start) {
            None => Err(Error::InvalidOffset),
            Some(room) if len > room => Err(Error::TooLong),
            Some(_) => Ok(start..start + len),
        }
    }
}
