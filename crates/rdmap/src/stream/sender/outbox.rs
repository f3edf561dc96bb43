//! Framed bytes on their way into TCP.

use std::io;

use iwarp_span::Span;

use crate::transport::{Transport, is_transient};

/// Whatever TCP does not take at once is copied here. So nothing of the user's stays borrowed after a
/// call, and the bytes that leave are those that the CRC covered.
#[derive(Default)]
pub(super) struct Outbox {
    backlog: Vec<u8>,
    /// How many bytes of the backlog TCP has taken since.
    start: usize,
    written: u64,
    error: Option<io::Error>,
}

impl Outbox {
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
    pub(super) fn write(&mut self, transport: &mut impl Transport, pieces: &[Span<'_>]) {
        let taken = self.taken(transport.write_spans(pieces));
        let refused = pieces.iter().map(|piece| piece.len()).sum::<usize>() - taken;
        if refused > 0 && self.error.is_none() {
            self.keep(pieces, taken, refused);
        }
    }

    /// Copies the `len` bytes that follow the first `skip` of `pieces`.
    fn keep(&mut self, pieces: &[Span<'_>], mut skip: usize, len: usize) {
        // Doubling would turn the longest write's megabyte into two.
        self.backlog.reserve_exact(len.next_power_of_two().min(len.next_multiple_of(1 << 16)));
        for piece in pieces {
            let skipped = skip.min(piece.len());
            piece.slice(skipped..).append_to(&mut self.backlog);
            skip -= skipped;
        }
    }

    /// Writes and empties `batch`.
    #[inline]
    pub(super) fn write_batch(&mut self, transport: &mut impl Transport, batch: &mut Vec<u8>) {
        if !batch.is_empty() {
            self.write(transport, &[batch[..].into()]);
            batch.clear();
        }
    }

    /// Tries again with what was kept.
    #[inline]
    pub(super) fn retry(&mut self, transport: &mut impl Transport) {
        if !self.backlog.is_empty() {
            let result = transport.write_spans(&[self.backlog[self.start..].into()]);
            self.start += self.taken(result);
            if self.start == self.backlog.len() || self.error.is_some() {
                self.backlog.clear();
                self.start = 0;
            }
        }
    }

    /// Records the result of a write, and returns how many bytes TCP took.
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
