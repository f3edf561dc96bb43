//! Finds and verifies FPDUs in a byte stream.

use std::ops::Range;

use iwarp_span::SpanMut;

use crate::crc32c;
use crate::framing::{CRC_LEN, Framing, LENGTH_LEN, Layout, MARKER_LEN, pad_len};

/// Follows one direction of a connection. It holds no bytes: the caller shows it the stream from the
/// start of the next FPDU, so how TCP cut the stream cannot matter.
#[derive(Clone, Debug)]
pub struct Decoder {
    framing: Framing,
    offset: u64,
}

impl Decoder {
    /// A decoder for the first FPDU after the startup frame.
    pub fn new(framing: Framing) -> Self {
        Self::at(framing, 0)
    }

    /// A decoder whose next FPDU starts `offset` bytes, a multiple of 4, after the startup frame.
    pub fn at(framing: Framing, offset: u64) -> Self {
        Self { framing, offset }
    }

    /// The framing in use.
    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// The stream offset of the next FPDU.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The next FPDU's length field, once `bytes` reaches that far.
    #[inline]
    pub fn ulpdu_len(&self, bytes: &[u8]) -> Option<usize> {
        let field = bytes.get(self.layout().locate(0).0..)?.first_chunk()?;
        Some(u16::from_be_bytes(*field).into())
    }

    /// How long `bytes` must be to make progress: to the end of the next FPDU if its length field is
    /// there, and otherwise to the end of that field.
    #[inline]
    pub fn wanted(&self, bytes: &[u8]) -> usize {
        match self.ulpdu_len(bytes) {
            Some(len) => self.layout().wire_len(len),
            None => self.layout().locate(0).0 + LENGTH_LEN,
        }
    }

    /// The next FPDU, unverified, if all of it is in `bytes`.
    #[inline]
    pub fn peek<'a>(&self, bytes: &'a [u8]) -> Option<Fpdu<'a>> {
        let (ulpdu_len, layout) = (self.ulpdu_len(bytes)?, self.layout());
        let wire = bytes.get(..layout.wire_len(ulpdu_len))?;
        Some(Fpdu { wire, ulpdu_len, layout, crc: self.framing.crc })
    }

    /// Moves past `len` bytes of whole FPDUs.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.offset += len as u64;
    }

    #[inline]
    fn layout(&self) -> Layout {
        Layout::new(self.framing, self.offset)
    }
}

/// A whole FPDU as it arrived, markers included.
#[derive(Clone, Copy, Debug)]
pub struct Fpdu<'a> {
    wire: &'a [u8],
    ulpdu_len: usize,
    layout: Layout,
    crc: bool,
}

impl<'a> Fpdu<'a> {
    /// The bytes on the wire.
    #[inline]
    pub fn wire(&self) -> &'a [u8] {
        self.wire
    }

    /// The length of the ULPDU inside.
    #[inline]
    pub fn ulpdu_len(&self) -> usize {
        self.ulpdu_len
    }

    /// Checks the CRC, if CRCs are on, and then every marker (RFC 5044 6, 8).
    #[inline]
    pub fn verify(&self) -> Result<(), FpduError> {
        self.verify_crc()?;
        self.verify_markers()
    }

    /// Checks the CRC alone.
    #[inline]
    pub fn verify_crc(&self) -> Result<(), FpduError> {
        if self.crc
            && let Some((covered, field)) = self.wire.split_last_chunk::<CRC_LEN>()
        {
            let (computed, received) = (crc32c(covered), u32::from_le_bytes(*field));
            if computed != received {
                return Err(FpduError::Crc { computed, received });
            }
        }
        Ok(())
    }

    /// Checks the markers alone. Their reserved bits do not count (RFC 5044 4.2).
    #[inline]
    pub fn verify_markers(&self) -> Result<(), FpduError> {
        for (position, marker) in self.markers() {
            let (expected, received) = (self.layout.pointer(position), marker as u16 & !3);
            if expected != received {
                return Err(FpduError::Marker { expected, received });
            }
        }
        Ok(())
    }

    /// Each marker's position in [`wire`](Self::wire), and all its 32 bits.
    #[inline]
    pub fn markers(&self) -> impl Iterator<Item = (usize, u32)> + use<'a> {
        let Self { wire, layout, .. } = *self;
        (0..).map_while(move |n| {
            let position = layout.marker(n);
            Some((position, u32::from_be_bytes(*wire.get(position..)?.first_chunk::<MARKER_LEN>()?)))
        })
    }

    /// The pad bytes, which a sender should have zeroed.
    pub fn pad(&self) -> &'a [u8] {
        &self.wire[self.layout.locate(LENGTH_LEN + self.ulpdu_len).0..][..pad_len(self.ulpdu_len)]
    }

    /// Fills `out` from the ULPDU, starting at its byte number `from` and leaving out markers.
    ///
    /// # Panics
    /// If that reaches past the end of the ULPDU.
    #[inline]
    pub fn copy_to(&self, from: usize, mut out: &mut [u8]) {
        assert!(from + out.len() <= self.ulpdu_len);
        let mut index = LENGTH_LEN + from;
        while !out.is_empty() {
            let (position, run) = self.layout.locate(index);
            let (now, later) = out.split_at_mut(run.min(out.len()));
            now.copy_from_slice(&self.wire[position..][..now.len()]);
            index += now.len();
            out = later;
        }
    }

    /// Like [`copy_to`](Self::copy_to), for memory that may be raw.
    ///
    /// # Panics
    /// If that reaches past the end of the ULPDU.
    #[inline]
    pub fn copy_to_span(&self, from: usize, mut out: SpanMut<'_>) {
        let mut filled = 0;
        for piece in self.pieces(from..from + out.len()) {
            out.slice(filled..filled + piece.len()).copy_from(piece);
            filled += piece.len();
        }
    }

    /// Part of the ULPDU, as the pieces that lie between its markers.
    ///
    /// # Panics
    /// If `range` reaches past the end of the ULPDU.
    #[inline]
    pub fn pieces(&self, mut range: Range<usize>) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        assert!(range.end <= self.ulpdu_len);
        let Self { wire, layout, .. } = *self;
        std::iter::from_fn(move || {
            if range.is_empty() {
                return None;
            }
            let (position, run) = layout.locate(LENGTH_LEN + range.start);
            let piece = &wire[position..][..run.min(range.len())];
            range.start += piece.len();
            Some(piece)
        })
    }

    /// The ULPDU, unless a marker splits it.
    #[inline]
    pub fn contiguous(&self) -> Option<&'a [u8]> {
        let (position, run) = self.layout.locate(LENGTH_LEN);
        (self.ulpdu_len <= run).then(|| &self.wire[position..][..self.ulpdu_len])
    }

    /// A copy of the ULPDU.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut ulpdu = vec![0; self.ulpdu_len];
        self.copy_to(0, &mut ulpdu);
        ulpdu
    }
}

/// Why an FPDU cannot be trusted (RFC 5044 8).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FpduError {
    /// Error code 2.
    #[error("CRC is {received:#010x} but the bytes give {computed:#010x} (RFC 5044 4.4)")]
    Crc {
        /// The CRC of the bytes received.
        computed: u32,
        /// The CRC field.
        received: u32,
    },
    /// Error code 3.
    #[error("a marker points back {received} bytes but its FPDU starts {expected} back (RFC 5044 4.3)")]
    Marker {
        /// FPDUPTR according to the length fields.
        expected: u16,
        /// FPDUPTR in the marker.
        received: u16,
    },
}
