//! Framed bytes on their way into TCP.

use std::io::{self, IoSlice};

use iwarp_mpa::{Encoder, Framing};

use crate::Transport;

/// Whatever TCP does not take at once is copied here. So nothing of the user's stays borrowed after a
/// call, and the bytes that leave are those that the CRC covered.
pub(super) struct Outbox {
    pub(super) encoder: Encoder,
    backlog: Vec<u8>,
    start: usize,
    written: u64,
    error: Option<io::Error>,
}

impl Outbox {
    pub(super) fn new(framing: Framing) -> Self {
        Self { encoder: Encoder::new(framing), backlog: Vec::new(), start: 0, written: 0, error: None }
    }

    /// Whether more may be framed.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.backlog.is_empty() && self.error.is_none()
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        self.written
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        self.error.take()
    }

    /// Writes `pieces`, keeping what does not go. The outbox must be clear.
    #[inline]
    pub(super) fn write(&mut self, transport: &mut impl Transport, mut pieces: &mut [IoSlice<'_>]) {
        let result = transport.write(pieces);
        IoSlice::advance_slices(&mut pieces, self.taken(result));
        if self.error.is_none() && !pieces.is_empty() {
            let len: usize = pieces.iter().map(|piece| piece.len()).sum();
            // Doubling would turn the longest write's megabyte into two.
            self.backlog.reserve_exact(len.next_power_of_two().min(len.next_multiple_of(1 << 16)));
            pieces.iter().for_each(|piece| self.backlog.extend_from_slice(piece));
        }
    }

    /// Writes and empties `batch`.
    #[inline]
    pub(super) fn write_batch(&mut self, transport: &mut impl Transport, batch: &mut Vec<u8>) {
        if !batch.is_empty() {
            self.write(transport, &mut [IoSlice::new(batch)]);
            batch.clear();
        }
    }

    /// Tries again with what was kept.
    #[inline]
    pub(super) fn retry(&mut self, transport: &mut impl Transport) {
        if !self.backlog.is_empty() {
            let result = transport.write(&[IoSlice::new(&self.backlog[self.start..])]);
            self.start += self.taken(result);
            if self.start == self.backlog.len() || self.error.is_some() {
                self.backlog.clear();
                self.start = 0;
            }
        }
    }

    #[inline]
    fn taken(&mut self, result: io::Result<usize>) -> usize {
        let len = result.unwrap_or_else(|error| {
            self.error = Some(error).filter(|error| !is_transient(error));
            0
        });
        self.written += len as u64;
        len
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.backlog.capacity()
    }

    pub(super) fn trim(&mut self) {
        self.backlog.shrink_to_fit();
    }
}

#[inline]
pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
