//! What is known of the far end's buffers: their bounds, their rights and their contents.

use std::ops::Range;

use super::script::BufferName;
use crate::check::agent::pattern;
use crate::{RemoteAddress, Stag};

/// An STag this close to a known one may well be valid too.
const NEAR: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Right {
    Yes,
    /// Programs differ on whether they grant it.
    Maybe,
    /// An access that needs it is on its way. If the far end goes on, it is granted.
    Tried,
    No,
}

pub(super) struct Buffer {
    pub(super) name: BufferName,
    pub(super) at: RemoteAddress,
    pub(super) len: usize,
    /// The region may reach this far before the buffer, and this far past it.
    pub(super) margins: [u64; 2],
    pub(super) read: Right,
    pub(super) write: Right,
    pub(super) atomic: Right,
    /// Whether this stream may use the STag at all.
    pub(super) valid: Right,
    /// It starts out with the agent's pattern.
    pub(super) patterned: bool,
    /// The bytes from the first one up to the last that was written or seen.
    cells: Vec<Cell>,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<u8>,
    /// It was written since the far end last caught up.
    fresh: bool,
}

/// Where a span lies.
pub(super) enum Reach {
    Inside(Range<usize>),
    InMargin,
    PastEnd,
    /// It starts before the buffer, or its offset wraps.
    Wraps,
}

impl Buffer {
    /// A buffer of unknown rights and contents.
    pub(super) fn new(name: BufferName, at: RemoteAddress, len: usize) -> Self {
        Self {
            name,
            at,
            len,
            margins: [0; 2],
            read: Right::Maybe,
            write: Right::Maybe,
            atomic: Right::Maybe,
            valid: Right::Yes,
            patterned: false,
            cells: Vec::new(),
        }
    }

    pub(super) fn reach(&self, offset: u64, len: usize) -> Reach {
        let start = i128::from(offset) - i128::from(self.at.offset);
        let (end, size, [before, after]) =
            (start + len as i128, self.len as i128, self.margins.map(i128::from));
        match () {
            () if start >= 0 && end <= size => Reach::Inside(start as usize..end as usize),
            () if start < -before || offset.checked_add(len as u64).is_none() => Reach::Wraps,
            () if end > size + after => Reach::PastEnd,
            () => Reach::InMargin,
        }
    }

    /// The bytes in `range`, where they are known.
    pub(super) fn contents(&self, range: Range<usize>) -> Vec<Option<u8>> {
        let mut bytes = match self.patterned {
            true => pattern(range.start as u64..range.end as u64).into_iter().map(Some).collect(),
            false => vec![None; range.len()],
        };
        bytes.iter_mut().zip(self.cells.iter().skip(range.start)).for_each(|(byte, cell)| *byte = cell.value);
        bytes
    }

    /// How far the buffer has been written or seen.
    pub(super) fn touched(&self) -> usize {
        self.cells.len()
    }

    /// Placement has no order (RFC 5041 5.3), so two different bytes on their way to one place leave it unknown.
    pub(super) fn store(&mut self, start: usize, bytes: impl ExactSizeIterator<Item = Option<u8>>) {
        let missing = self.contents(self.cells.len()..self.cells.len().max(start + bytes.len()));
        self.cells.extend(missing.into_iter().map(|value| Cell { value, fresh: false }));
        for (cell, byte) in self.cells[start..].iter_mut().zip(bytes) {
            *cell = Cell { value: byte.filter(|_| !cell.fresh || cell.value == byte), fresh: true };
        }
    }

    /// Whether it has been written since the far end last caught up.
    pub(super) fn is_fresh(&self) -> bool {
        self.cells.iter().any(|cell| cell.fresh)
    }

    pub(super) fn forget(&mut self) {
        (self.patterned, self.cells) = (false, Vec::new());
    }
}

#[derive(Default)]
pub(super) struct Memory {
    buffers: Vec<Buffer>,
    /// STags that are or were valid, for buffers whose bounds are not known.
    pub(super) doubtful: Vec<Stag>,
    /// The far end has shown every buffer that it means its peer to use.
    pub(super) is_complete: bool,
    /// What the frame that the far end must refuse was aimed at.
    pub(super) spared: Option<Spared>,
}

/// Bytes that a refused frame must leave as they are, in a region that another connection can read.
pub(super) struct Spared {
    pub(super) at: RemoteAddress,
    pub(super) bytes: Vec<Option<u8>>,
}

impl Memory {
    pub(super) fn add(&mut self, mut buffer: Buffer) {
        self.retire(buffer.name);
        // Two buffers in one region say nothing of the region's bounds.
        for other in self.buffers.iter_mut().filter(|other| other.at.stag == buffer.at.stag) {
            (other.margins, buffer.margins) = ([u64::MAX; 2], [u64::MAX; 2]);
        }
        self.buffers.push(buffer);
    }

    /// The far end may now move or revoke this buffer.
    pub(super) fn retire(&mut self, name: BufferName) {
        for old in self.buffers.extract_if(.., |buffer| buffer.name == name) {
            if !self.doubtful.contains(&old.at.stag) {
                self.doubtful.push(old.at.stag);
            }
        }
    }

    pub(super) fn named(&self, name: BufferName) -> Option<&Buffer> {
        self.buffers.iter().find(|buffer| buffer.name == name)
    }

    pub(super) fn named_mut(&mut self, name: BufferName) -> Option<&mut Buffer> {
        self.buffers.iter_mut().find(|buffer| buffer.name == name)
    }

    /// The buffer that an address is meant for.
    pub(super) fn find(&self, at: RemoteAddress) -> Option<&Buffer> {
        let same_stag = self.buffers.iter().filter(|buffer| buffer.at.stag == at.stag);
        same_stag.min_by_key(|buffer| at.offset.wrapping_sub(buffer.at.offset))
    }

    /// A segment is checked before any of it is placed (RFC 5041 7.1), and so is an atomic (RFC 7306 5.1.1).
    pub(super) fn spare(&mut self, at: RemoteAddress, len: usize) {
        let outlives = |buffer: &&Buffer| matches!(buffer.name, BufferName::Open | BufferName::ReadOnly);
        let Some(buffer) = self.find(at).filter(outlives) else { return };
        let from = i128::from(at.offset.wrapping_sub(buffer.at.offset) as i64);
        let [start, end] = [from, from + len as i128].map(|edge| edge.clamp(0, buffer.len as i128) as usize);
        let mut bytes = buffer.contents(start..end);
        // The error may overtake a Write that came just before it.
        let cells = bytes.iter_mut().zip(buffer.cells.iter().skip(start));
        cells.filter(|(_, cell)| cell.fresh).for_each(|(byte, _)| *byte = None);
        self.spared =
            bytes.iter().any(Option::is_some).then(|| Spared { at: buffer.at + start as u64, bytes });
    }

    pub(super) fn is_near_known(&self, stag: Stag) -> bool {
        self.stags().any(|known| known.0.abs_diff(stag.0) < NEAR)
    }

    pub(super) fn stags(&self) -> impl Iterator<Item = Stag> {
        self.buffers.iter().map(|buffer| buffer.at.stag).chain(self.doubtful.iter().copied())
    }

    /// The far end has caught up with all that was sent.
    pub(super) fn settle(&mut self) {
        for buffer in &mut self.buffers {
            buffer.cells.iter_mut().for_each(|cell| cell.fresh = false);
            let rights = [&mut buffer.read, &mut buffer.write].into_iter();
            rights.filter(|right| **right == Right::Tried).for_each(|right| *right = Right::Yes);
        }
    }
}

/// A message whose segments are coming together.
#[derive(Default)]
pub(super) struct Assembly {
    bytes: Vec<Option<u8>>,
    overlaps: bool,
}

impl Assembly {
    /// The caller bounds `start`.
    pub(super) fn place(&mut self, start: usize, payload: &[u8]) {
        if payload.is_empty() {
            return;
        }
        self.bytes.resize(self.bytes.len().max(start + payload.len()), None);
        for (place, byte) in self.bytes[start..].iter_mut().zip(payload) {
            self.overlaps |= place.replace(*byte).is_some();
        }
    }

    /// Where a segment that comes in order starts.
    pub(super) fn end(&self) -> usize {
        self.bytes.len()
    }

    /// The message, unless its segments overlap or leave a hole. The assembly is empty afterwards.
    pub(super) fn finish(&mut self) -> Option<Vec<u8>> {
        let Self { bytes, overlaps } = std::mem::take(self);
        bytes.into_iter().collect::<Option<_>>().filter(|_| !overlaps)
    }
}
