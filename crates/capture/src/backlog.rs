//! Holds one direction's packets while they are ahead of the other direction.
//!
//! Each direction of a link may be captured with a clock of its own, so a merged file can show an answer
//! before its question. TCP's acknowledgments give the true order: a packet was sent after every byte that
//! it acknowledges.

use std::collections::VecDeque;
use std::time::Duration;

use crate::reassembly::Run;
use crate::record::Place;

/// The other direction is taken to be missing when this many bytes have waited for it,
const MAX_BYTES: usize = 64 * 1024 * 1024;
/// or when the packets that wait span this long, so that a live capture of one direction is still shown.
const MAX_SPAN: Duration = Duration::from_secs(10);
/// What holding a packet costs beyond its bytes.
const OVERHEAD: usize = 128;

/// A TCP segment, and where the capture has it.
#[derive(Clone, Copy)]
pub(crate) struct Segment<D> {
    pub(crate) place: Place,
    /// The number of the first byte, which is after any SYN.
    pub(crate) seq: u32,
    pub(crate) ack: Option<u32>,
    pub(crate) rst: bool,
    pub(crate) run: Run<D>,
}

impl<D> Segment<D> {
    pub(crate) fn with<E>(&self, data: E) -> Segment<E> {
        let Self { place, seq, ack, rst, run: Run { snapped, fin, .. } } = *self;
        Segment { place, seq, ack, rst, run: Run { data, snapped, fin } }
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    segments: VecDeque<Segment<Vec<u8>>>,
    bytes: usize,
}

impl Backlog {
    pub(crate) fn push(&mut self, segment: &Segment<&[u8]>) {
        self.bytes += segment.run.data.len() + OVERHEAD;
        self.segments.push_back(segment.with(segment.run.data.to_vec()));
    }

    pub(crate) fn first(&self) -> Option<&Segment<Vec<u8>>> {
        self.segments.front()
    }

    pub(crate) fn pop(&mut self) -> Option<Segment<Vec<u8>>> {
        let segment = self.segments.pop_front()?;
        self.bytes -= segment.run.data.len() + OVERHEAD;
        if self.segments.is_empty() {
            self.segments.shrink_to_fit();
        }
        Some(segment)
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_full(&self) -> bool {
        let ends = self.segments.front().zip(self.segments.back());
        self.bytes > MAX_BYTES
            || ends.is_some_and(|(first, last)| last.place.time.saturating_sub(first.place.time) > MAX_SPAN)
    }
}
