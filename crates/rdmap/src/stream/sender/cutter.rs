//! Cuts the bytes of one message into FPDUs.

use iwarp_ddp::{Header, Segmenter};
use iwarp_mpa::Encoder;
use iwarp_span::{MAX_WORD_LEN, Span};

use super::outbox::Outbox;
use crate::host::{Buffer, Unavailable};
use crate::transport::{MAX_WRITE_SPANS, Transport};

/// A payload of this many bytes goes to TCP straight from the user's memory. Smaller ones are cheaper to
/// copy into the batch.
const ZERO_COPY_FROM: usize = 16 * 1024;
/// The most payloads in one write, which is 1 MiB of the largest. Framing lies before, between and after them.
const MAX_PAYLOADS: usize = (MAX_WRITE_SPANS - 1) / 2;
/// A batch is written once it has this many bytes, before it outgrows the cache.
const MAX_BATCH: usize = 512 * 1024;

/// What one call to `transmit` works with.
pub(in crate::stream) struct Turn<'a, T> {
    pub(super) transport: &'a mut T,
    /// Bytes that are framed and not yet written.
    pub(super) batch: &'a mut Vec<u8>,
    /// The stream offset at which the turn's budget is spent.
    pub(super) end: u64,
    pub(super) has_asked_mss: bool,
    pub(super) has_sent_zero_copy: bool,
}

impl<T> Turn<'_, T> {
    #[inline]
    pub(super) fn is_batch_full(&self) -> bool {
        self.batch.len() >= MAX_BATCH
    }
}

/// Each method that frames returns how many FPDUs it made.
pub(super) struct Cutter<'a, 'b, T> {
    pub(super) encoder: &'a mut Encoder,
    pub(super) outbox: &'a mut Outbox,
    pub(super) turn: &'a mut Turn<'b, T>,
    pub(super) segmenter: &'a mut Segmenter,
    pub(super) mulpdu: usize,
    pub(super) is_write: bool,
    /// Each FPDU gets a write of its own, so the cutter stops after one.
    pub(super) one_fpdu: bool,
}

impl<T: Transport> Cutter<'_, '_, T> {
    /// Frames the segments that lie wholly in `bytes`, which start at the message's first unsent byte.
    #[inline]
    pub(super) fn cut(&mut self, mut bytes: Span<'_>, may_skip_copy: bool) -> u64 {
        let is_large = self.segmenter.next_len(self.mulpdu) >= ZERO_COPY_FROM;
        if may_skip_copy && is_large && !self.encoder.framing().markers {
            return self.write_zero_copy(bytes);
        }
        let mut count = 0;
        while let Some((header, payload)) = self.next_segment(&mut bytes, count) {
            self.encoder.encode_span(&header.encode(), payload, self.turn.batch);
            count += 1;
        }
        count as u64
    }

    /// Frames one segment that spans pieces of a gather list. If that fails, nothing has changed.
    pub(super) fn gather(&mut self, buffer: &impl Buffer) -> Result<u64, Unavailable> {
        let mut segmenter = *self.segmenter;
        let Some((header, mut range)) = segmenter.next(self.next_mulpdu()) else { return Ok(0) };
        let mut fpdu = self.encoder.begin(header.wire_len() + range.len(), self.turn.batch);
        fpdu.put(&header.encode());
        while !range.is_empty() {
            range.start += buffer.lend(range.start, |piece| {
                let piece = piece.slice(..piece.len().min(range.len()));
                fpdu.put_span(piece);
                piece.len()
            })?;
        }
        fpdu.finish();
        *self.segmenter = segmenter;
        Ok(1)
    }

    /// Writes the batch so far and the new FPDUs in one call, with the payloads straight from `bytes`.
    fn write_zero_copy(&mut self, mut bytes: Span<'_>) -> u64 {
        // Each payload, and the position in the batch at which it belongs.
        let mut payloads = [(0, Span::default()); MAX_PAYLOADS];
        let mut count = 0;
        while count < MAX_PAYLOADS
            && let Some((header, payload)) = self.next_segment(&mut bytes, count)
        {
            payloads[count] =
                (self.encoder.encode_around_span(&header.encode(), payload, self.turn.batch), payload);
            count += 1;
        }
        if count > 0 {
            let mut pieces = [Span::default(); MAX_WRITE_SPANS];
            let mut from = 0;
            for (pair, (gap, payload)) in pieces.chunks_exact_mut(2).zip(&payloads[..count]) {
                (pair[0], pair[1]) = (self.turn.batch[from..*gap].into(), *payload);
                from = *gap;
            }
            pieces[2 * count] = self.turn.batch[from..].into();
            self.outbox.write(self.turn.transport, &pieces[..=2 * count]);
            self.turn.batch.clear();
            self.turn.has_sent_zero_copy = true;
        }
        count as u64
    }

    /// Takes the next segment off the front of `bytes`, unless the `framed` before it are enough for now.
    #[inline]
    fn next_segment<'p>(&mut self, bytes: &mut Span<'p>, framed: usize) -> Option<(Header, Span<'p>)> {
        let is_full = self.encoder.offset() >= self.turn.end || self.turn.is_batch_full();
        if framed > 0 && (self.one_fpdu || is_full) {
            return None;
        }
        let mulpdu = self.next_mulpdu();
        let payload = bytes.split_off(self.segmenter.next_len(mulpdu))?;
        self.segmenter.next(mulpdu).map(|(header, _)| (header, payload))
    }

    /// Programs spin on the last word of a Write, and the peer can store that word in one access only if
    /// one segment carries all of it. So the segment before the last is shortened when it would take a part.
    #[inline]
    fn next_mulpdu(&self) -> usize {
        let left_over = self.segmenter.remaining().len() - self.segmenter.next_len(self.mulpdu);
        match self.is_write && (1..MAX_WORD_LEN).contains(&left_over) {
            true => self.mulpdu - MAX_WORD_LEN,
            false => self.mulpdu,
        }
    }
}
