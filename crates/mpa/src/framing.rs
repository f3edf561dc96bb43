//! The arithmetic of FPDUs and markers, shared by both directions.

/// Bytes in the ULPDU_Length field.
pub const LENGTH_LEN: usize = 2;
/// Bytes in the CRC field, which is there even when CRCs are off (RFC 5044 4.1).
pub const CRC_LEN: usize = 4;
/// Bytes in a marker.
pub const MARKER_LEN: usize = 4;
/// A marker starts at every multiple of this many stream bytes (RFC 5044 4.3).
pub const MARKER_INTERVAL: usize = 512;
/// The smallest MULPDU (RFC 5044 3).
pub const MIN_MULPDU: usize = 128;
/// The largest MULPDU (RFC 5044 3).
pub const MAX_MULPDU: usize = 64_768;

/// Bytes of pad after a ULPDU; the length field counts towards the alignment (RFC 5044 4.1).
pub const fn pad_len(ulpdu_len: usize) -> usize {
    (LENGTH_LEN + ulpdu_len).wrapping_neg() % 4
}

/// How one direction of a connection is framed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Framing {
    /// CRCs are generated and checked.
    pub crc: bool,
    /// The stream carries markers.
    pub markers: bool,
}

impl Framing {
    /// The largest ULPDU whose FPDU fits a TCP segment of `emss` bytes (RFC 5044 4.5).
    pub fn mulpdu(self, emss: usize) -> usize {
        let markers = if self.markers { MARKER_LEN * emss.div_ceil(MARKER_INTERVAL) } else { 0 };
        emss.saturating_sub(LENGTH_LEN + CRC_LEN + markers + emss % 4).clamp(MIN_MULPDU, MAX_MULPDU)
    }
}

/// Where the markers fall, seen from the first byte of an FPDU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// Bytes before the first marker; `usize::MAX` without markers.
    first_marker: usize,
}

impl Layout {
    const RUN: usize = MARKER_INTERVAL - MARKER_LEN;

    #[inline]
    pub(crate) fn new(framing: Framing, stream_offset: u64) -> Self {
        let to_next = (stream_offset as usize).wrapping_neg() % MARKER_INTERVAL;
        Self { first_marker: if framing.markers { to_next } else { usize::MAX } }
    }

    /// Where the FPDU's byte number `index`, not counting markers, lies on the wire, and how many
    /// bytes run from there to the next marker.
    #[inline]
    pub(crate) fn locate(self, index: usize) -> (usize, usize) {
        match index.checked_sub(self.first_marker) {
            None => (index, self.first_marker - index),
            Some(past) => (index + MARKER_LEN * (past / Self::RUN + 1), Self::RUN - past % Self::RUN),
        }
    }

    /// A marker right after the CRC belongs to the next FPDU (RFC 5044 4.3), so it is not counted.
    #[inline]
    pub(crate) fn wire_len(self, ulpdu_len: usize) -> usize {
        self.locate(LENGTH_LEN + ulpdu_len + pad_len(ulpdu_len)).0 + CRC_LEN
    }

    /// The wire position of marker number `n`, if the stream has markers.
    #[inline]
    pub(crate) fn marker(self, n: usize) -> usize {
        self.first_marker.saturating_add(n * MARKER_INTERVAL)
    }

    /// FPDUPTR for the marker at `position`: the distance from the length field (RFC 5044 4.2).
    #[inline]
    pub(crate) fn pointer(self, position: usize) -> u16 {
        position.saturating_sub(self.locate(0).0) as u16
    }
}
