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
    Snapped(u64),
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
        if run.data.is_empty() && run.snapped == 0 && !run.fin {
            return;
        }
        self.start(seq);
        let (next, at) = self.unwrap(seq);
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

    /// The receiver has everything before `ack`, so a hole before that is the capture's. Returns
    /// whether it has bytes that have not been passed on.
    pub(crate) fn acknowledged(&mut self, ack: u32, out: &mut impl FnMut(Piece<'_>)) -> bool {
        if self.next.is_none() || self.finished {
            return false;
        }
        let (_, ack) = self.unwrap(ack);
        self.release(ack, out);
        // A FIN takes one number.
        self.next.is_some_and(|next| ack > next + 1)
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
        if let Some(fresh @ [_, ..]) = run.data.get((*next - at) as usize..) {
            out(Piece::Data(fresh));
            *next += fresh.len() as i64;
        }
        let end = at + (run.data.len() + run.snapped) as i64;
        if end > *next {
            out(Piece::Snapped((end - *next) as u64));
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
