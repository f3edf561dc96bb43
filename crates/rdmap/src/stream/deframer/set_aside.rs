//! The segments that wait behind a Send without a receive, while responses pass them.

use std::collections::VecDeque;

use iwarp_mpa::{Fpdu, LENGTH_LEN};

/// The most bytes of the peer's messages that a [`Stream`](crate::Stream) holds while a Send waits for a
/// receive and the stream reads ahead for the responses to its own Reads and atomics.
pub const MAX_READ_AHEAD: usize = 32 << 20;
const MAX_RECORD_LEN: usize = LENGTH_LEN + u16::MAX as usize;

/// A queue of verified ULPDUs, without their markers. Each record is a length and that many bytes.
#[derive(Default)]
pub(super) struct SetAside {
    records: VecDeque<u8>,
}

impl SetAside {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Whether the longest ULPDU might not fit.
    pub(super) fn is_full(&self) -> bool {
        self.records.len() + MAX_RECORD_LEN > MAX_READ_AHEAD
    }

    /// Adds the FPDU's ULPDU. The queue must not be full.
    pub(super) fn push(&mut self, fpdu: &Fpdu<'_>) {
        // The limit is a power of two, so growing to powers of two never allocates past it.
        let len = self.records.len();
        self.records.reserve_exact((len + LENGTH_LEN + fpdu.ulpdu_len()).next_power_of_two() - len);
        self.records.extend((fpdu.ulpdu_len() as u16).to_be_bytes());
        fpdu.pieces(0..fpdu.ulpdu_len()).for_each(|piece| self.records.extend(piece));
    }

    /// Copies the oldest ULPDU into `buffer`, since it may wrap round the end of the queue's memory.
    pub(super) fn front<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let record = &mut buffer[..self.front_record_len()?];
        let (first, second) = self.records.as_slices();
        let (head, tail) = record.split_at_mut(first.len().min(record.len()));
        head.copy_from_slice(&first[..head.len()]);
        tail.copy_from_slice(&second[..tail.len()]);
        Some(&record[LENGTH_LEN..])
    }

    pub(super) fn pop(&mut self) {
        self.records.drain(..self.front_record_len().unwrap_or(0));
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.records.capacity()
    }

    pub(super) fn trim(&mut self) {
        self.records.shrink_to_fit();
    }

    fn front_record_len(&self) -> Option<usize> {
        Some(LENGTH_LEN + usize::from(u16::from_be_bytes([*self.records.front()?, *self.records.get(1)?])))
    }
}

#[cfg(test)]
mod tests {
    use iwarp_mpa::{Decoder, Encoder, Framing};

    use super::*;

    fn push(queue: &mut SetAside, ulpdu: &[u8], markers: bool) {
        let (framing, mut wire) = (Framing { crc: false, markers }, Vec::new());
        Encoder::new(framing).encode(ulpdu, &mut wire);
        queue.push(&Decoder::new(framing).peek(&wire).unwrap());
    }

    #[test]
    fn ulpdus_come_back_in_order_without_markers_wherever_the_queue_wraps() {
        let ulpdu = |n: usize| Vec::from_iter((0..n * 37 % 1500).map(|i| (i + n) as u8));
        let (mut queue, mut buffer) = (SetAside::default(), [0; 2000]);
        (0..3).for_each(|n| push(&mut queue, &ulpdu(n), true));
        for n in 0..500 {
            push(&mut queue, &ulpdu(n + 3), true);
            assert_eq!(queue.front(&mut buffer).unwrap(), ulpdu(n));
            queue.pop();
        }
        assert!(queue.capacity() <= 8192);
    }

    #[test]
    fn a_full_queue_stays_within_the_limit() {
        let mut queue = SetAside::default();
        while !queue.is_full() {
            push(&mut queue, &[0; u16::MAX as usize], false);
        }
        assert_eq!(queue.capacity(), MAX_READ_AHEAD);
    }
}
