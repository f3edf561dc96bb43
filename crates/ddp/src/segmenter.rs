//! Cuts a message into segments (RFC 5041 5.2).

use std::ops::Range;

use crate::header::{Header, Target};

/// The longest DDP message (RFC 5041 5.2).
pub const MAX_MESSAGE_LEN: usize = u32::MAX as usize;

/// The segments of one message that are still to be sent.
#[derive(Clone, Copy, Debug)]
pub struct Segmenter {
    first: Header,
    len: u32,
    sent: u32,
    done: bool,
}

impl Segmenter {
    /// Starts a message of `len` bytes, whose first byte goes where `header` says.
    #[inline]
    pub fn new(header: Header, len: u32) -> Self {
        Self { first: header, len, sent: 0, done: false }
    }

    /// The part of the message not yet in a segment.
    #[inline]
    pub fn remaining(&self) -> Range<usize> {
        self.sent as usize..self.len as usize
    }

    /// Whether the last segment has been taken.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// The payload of the next segment, if ULPDUs are at most `mulpdu` bytes.
    #[inline]
    pub fn next_len(&self, mulpdu: usize) -> usize {
        self.remaining().len().min(mulpdu.saturating_sub(self.first.wire_len()).max(1))
    }

    /// The next segment's header, and which bytes of the message it carries. `mulpdu` may change from
    /// call to call. An empty message has exactly one segment.
    #[inline]
    pub fn next(&mut self, mulpdu: usize) -> Option<(Header, Range<usize>)> {
        if self.done {
            return None;
        }
        let start = self.sent;
        self.sent += self.next_len(mulpdu) as u32;
        self.done = self.sent == self.len;
        let mut header = Header { last: self.done, ..self.first };
        match &mut header.target {
            // A wrap is for the data sink to refuse.
            Target::Tagged { offset, .. } => *offset = offset.wrapping_add(start.into()),
            Target::Untagged { offset, .. } => *offset = start,
        }
        Some((header, start as usize..self.sent as usize))
    }
}
