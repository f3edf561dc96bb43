//! Puts one direction of a TCP connection back in order.

use std::collections::BTreeMap;

/// The most bytes held while an earlier segment is missing: more than a usual receive window.
const MAX_HELD: usize = 64 * 1024 * 1024;
/// What holding a segment costs beyond its bytes.
const OVERHEAD: usize = 128;

/// The stream, in order.
pub(crate) enum Piece<'a> {
    Data(&'a [u8]),
    Gap(u64),
    /// The start of a segment, and how many bytes the snap length cut from its end.
    Snapped(&'a [u8], u64),
    Fin,
}

/// A segment's share of the stream.
#[derive(Clone, Copy)]
pub(crate) struct Run<D> {
    pub(crate) data: D,
    pub(crate) snapped: usize,
    pub(crate) fin: bool,
}

#[derive(Default)]
pub(crate) struct Reassembly {
    /// The sequence number that is due, unwrapped.
    next: Option<i64>,
    /// The highest sequence number that a segment has started at, unwrapped.
    highest: i64,
    held: BTreeMap<i64, Run<Vec<u8>>>,
    held_bytes: usize,
    finished: bool,
}

impl Reassembly {
    /// The stream starts at `seq`, unless it has started already.
    pub(crate) fn start(&mut self, seq: u32) {
        self.next.get_or_insert(seq.into());
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Retransmissions, duplicates and keep-alives lie before what is due, and so come to nothing.
    pub(crate) fn push(&mut self, seq: u32, run: Run<&[u8]>, out: &mut impl FnMut(Piece<'_>)) {
        let empty = run.data.is_empty() && run.snapped == 0 && !run.fin;
        if empty && self.next.is_none() {
            return;
        }
        self.start(seq);
        let (next, at) = self.unwrap(seq);
        self.highest = self.highest.max(at);
        if empty {
            return;
        }
        if at <= next {
            self.emit(at, run, out);
            return self.release(i64::MIN, out);
        }
        if self.held.get(&at).is_none_or(|held| held.data.len() < run.data.len()) {
            let copy = Run { data: run.data.to_vec(), snapped: run.snapped, fin: run.fin };
            self.held_bytes += run.data.len() + OVERHEAD;
            self.held_bytes -= self.held.insert(at, copy).map_or(0, |old| old.data.len() + OVERHEAD);
        }
        if self.held_bytes > MAX_HELD {
            self.flush(out);
        }
    }

    /// The receiver has everything before `ack`, so a hole before that is the capture's.
    pub(crate) fn acknowledged(&mut self, ack: u32, out: &mut impl FnMut(Piece<'_>)) {
        self.release(self.unwrap(ack).1, out);
    }

    /// How many bytes beyond `ack` have been passed on; negative if the receiver has more than that. `None`
    /// before the stream's start and after its end.
    pub(crate) fn lead(&self, ack: u32) -> Option<i64> {
        let (next, ack) = self.unwrap(ack);
        self.next.filter(|_| !self.finished).map(|_| next - ack)
    }

    /// Whether the capture has a segment that starts at `seq` or later.
    pub(crate) fn has_reached(&self, seq: u32) -> bool {
        self.highest >= self.unwrap(seq).1
    }

    /// Stops waiting for what is missing.
    pub(crate) fn flush(&mut self, out: &mut impl FnMut(Piece<'_>)) {
        self.release(i64::MAX, out);
    }

    /// Passes on what is due, and what starts before `limit` even across a hole.
    fn release(&mut self, limit: i64, out: &mut impl FnMut(Piece<'_>)) {
        while let Some(entry) = self.held.first_entry()
            && (*entry.key() < limit || Some(*entry.key()) <= self.next)
        {
            let (at, Run { data, snapped, fin }) = entry.remove_entry();
            self.held_bytes -= data.len() + OVERHEAD;
            self.emit(at, Run { data: &data, snapped, fin }, out);
        }
    }

    fn emit(&mut self, at: i64, run: Run<&[u8]>, out: &mut impl FnMut(Piece<'_>)) {
        let Some(next) = self.next.as_mut().filter(|_| !self.finished) else { return };
        if at > *next {
            out(Piece::Gap((at - *next) as u64));
            *next = at;
        }
        let fresh = run.data.get((*next - at) as usize..).unwrap_or_default();
        let end = at + (run.data.len() + run.snapped) as i64;
        if end > *next {
            let cut = (end - *next) as u64 - fresh.len() as u64;
            out(if cut == 0 { Piece::Data(fresh) } else { Piece::Snapped(fresh, cut) });
            *next = end;
        }
        if run.fin && end == *next {
            self.finished = true;
            out(Piece::Fin);
        }
    }

    /// What is due, and the unwrapped `seq` nearest to it.
    fn unwrap(&self, seq: u32) -> (i64, i64) {
        let next = self.next.unwrap_or_default();
        (next, next + i64::from(seq.wrapping_sub(next as u32) as i32))
    }
}
