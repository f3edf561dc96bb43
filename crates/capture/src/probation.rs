//! Decides when a framing that was found by searching is sure enough to blame a sender by.
//!
//! Payload can look like a header: many floating-point numbers do. It can even hold whole FPDUs with good
//! CRCs, as when a capture is being copied.

use iwarp_mpa::{CRC_LEN, Fpdu, Framing, MARKER_INTERVAL};

/// More than any one FPDU can hold, so that a run of this length is not another FPDU's payload.
const LONGER_THAN_AN_FPDU: usize = 67_000;
/// Without CRCs or markers, this many FPDUs in a row must each show a sign of being real.
const WITNESSES: u32 = 4;

/// The evidence for a framing since it was found.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Probation {
    /// The use of CRCs and the places of markers are known, so only the FPDU boundary is in doubt.
    pub(crate) known: bool,
    bytes: usize,
    markers: usize,
    /// The latest FPDUs that each ended a TCP segment.
    aligned: Streak,
    /// The latest FPDUs that each had a CRC field of zero.
    zeroed: Streak,
}

#[derive(Clone, Copy, Debug, Default)]
struct Streak {
    fpdus: u32,
    /// The first FPDU is left out, since only its end is borne out.
    bytes: usize,
}

impl Streak {
    /// Extends or ends the streak, and returns whether it is long enough.
    fn count(&mut self, holds: bool, len: usize, known: bool) -> bool {
        let bytes = if self.fpdus == 0 { 0 } else { self.bytes + len };
        *self = if holds { Self { fpdus: self.fpdus + 1, bytes } } else { Self::default() };
        // A guess that there are no markers is tested only by crossing a marker's place.
        self.fpdus >= WITNESSES && (known || self.bytes > MARKER_INTERVAL)
    }
}

impl Probation {
    pub(crate) fn new(known: bool) -> Self {
        Self { known, ..Self::default() }
    }

    /// Whether good CRCs have left no doubt about the places of markers.
    pub(crate) fn knows_markers(&self) -> bool {
        self.known || self.bytes > MARKER_INTERVAL
    }

    /// Counts an FPDU whose CRC and markers are right, and returns whether the framing is now sure.
    /// `ends_segment` says that a TCP segment ends with it.
    pub(crate) fn passes(&mut self, fpdu: &Fpdu<'_>, framing: Framing, ends_segment: bool) -> bool {
        let len = fpdu.wire().len();
        self.bytes += len;
        // Under a guessed framing, any four zeros could be taken for a marker that points nowhere.
        self.markers += fpdu.markers().filter(|(_, marker)| self.known || *marker != 0).count();
        let aligned = self.aligned.count(ends_segment, len, self.known);
        let zeroed = self.zeroed.count(fpdu.wire().ends_with(&[0; CRC_LEN]), len, self.known);
        match framing {
            Framing { markers: true, .. } => self.markers >= if self.known { 1 } else { 2 },
            Framing { crc: true, .. } => self.bytes > LONGER_THAN_AN_FPDU,
            _ => aligned || zeroed && self.bytes > LONGER_THAN_AN_FPDU,
        }
    }
}
