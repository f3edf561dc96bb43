//! Turns ULPDUs into FPDUs.

use iwarp_crc::{append, append_and_copy_span, append_span, crc32c};
use iwarp_span::{MAX_WORD_LEN, Span};

use crate::framing::{CRC_LEN, Framing, LENGTH_LEN, Layout, pad_len};

/// A payload of this size gains from being copied and summed in one pass.
const ONE_PASS_FROM: usize = 256;

/// Frames one direction of a connection.
#[derive(Clone, Debug)]
pub struct Encoder {
    framing: Framing,
    offset: u64,
}

impl Encoder {
    /// An encoder for the first FPDU after the startup frame.
    pub fn new(framing: Framing) -> Self {
        Self::at(framing, 0)
    }

    /// An encoder whose next FPDU starts `offset` bytes, a multiple of 4, after the startup frame.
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

    /// Appends the FPDU of `ulpdu` to `out`.
    ///
    /// # Panics
    /// If `ulpdu` is longer than the length field can say.
    pub fn encode(&mut self, ulpdu: &[u8], out: &mut Vec<u8>) {
        self.encode_parts(&[], ulpdu, out);
    }

    /// Appends the FPDU of `header` followed by `payload` to `out`.
    ///
    /// # Panics
    /// If the ULPDU is longer than the length field can say.
    #[inline]
    pub fn encode_parts(&mut self, header: &[u8], payload: &[u8], out: &mut Vec<u8>) {
        self.encode_span(header, payload.into(), out);
    }

    /// Like [`encode_parts`](Self::encode_parts), for a payload that may change meanwhile. The CRC covers the
    /// bytes that were copied, and a payload of one aligned word is read in one access.
    ///
    /// # Panics
    /// If the ULPDU is longer than the length field can say.
    #[inline(always)]
    pub fn encode_span(&mut self, header: &[u8], payload: Span<'_>, out: &mut Vec<u8>) {
        if self.framing.markers {
            self.encode_marked(header, payload, out);
        } else if self.framing.crc && payload.len() >= ONE_PASS_FROM {
            self.enclose(header, payload.len(), out, |crc, out| append_and_copy_span(crc, payload, out));
        } else {
            let start = open(header, payload.len(), out);
            payload.append_to(out);
            pad(header.len() + payload.len(), out);
            self.seal(start, out);
        }
    }

    #[inline(never)]
    fn encode_marked(&mut self, header: &[u8], payload: Span<'_>, out: &mut Vec<u8>) {
        let mut fpdu = self.begin(header.len() + payload.len(), out);
        fpdu.put(header);
        fpdu.put_span(payload);
        fpdu.finish();
    }

    /// Starts an FPDU at the end of `out`, for a ULPDU that arrives in pieces.
    ///
    /// # Panics
    /// If `ulpdu_len` is more than the length field can say.
    #[inline]
    pub fn begin<'a>(&'a mut self, ulpdu_len: usize, out: &'a mut Vec<u8>) -> FpduWriter<'a> {
        let layout = Layout::new(self.framing, self.offset);
        let (start, next_marker) = (out.len(), layout.marker(0));
        let mut writer = FpduWriter { encoder: self, out, layout, start, next_marker, ulpdu_len };
        writer.put(&length_field(ulpdu_len));
        writer
    }

    /// Frames `header` followed by `payload` without copying `payload`. Appends the rest of the FPDU
    /// to `out`, and returns the position in `out` at which `payload` belongs.
    ///
    /// # Panics
    /// If the stream has markers, or the ULPDU is longer than the length field can say.
    pub fn encode_around(&mut self, header: &[u8], payload: &[u8], out: &mut Vec<u8>) -> usize {
        self.encode_around_span(header, payload.into(), out)
    }

    /// Like [`encode_around`](Self::encode_around), for memory that may be raw. If the payload changes before it
    /// is sent, the CRC will be wrong.
    ///
    /// # Panics
    /// If the stream has markers, or the ULPDU is longer than the length field can say.
    pub fn encode_around_span(&mut self, header: &[u8], payload: Span<'_>, out: &mut Vec<u8>) -> usize {
        assert!(!self.framing.markers, "markers would split the payload");
        let (gap, summed) = (out.len() + LENGTH_LEN + header.len(), self.framing.crc);
        self.enclose(header, payload.len(), out, |crc, _| if summed { append_span(crc, payload) } else { 0 });
        gap
    }

    /// Appends what surrounds a payload of `len` bytes. `payload` extends the CRC over it.
    #[inline]
    fn enclose(
        &mut self,
        header: &[u8],
        len: usize,
        out: &mut Vec<u8>,
        payload: impl FnOnce(u32, &mut Vec<u8>) -> u32,
    ) {
        let (start, ulpdu_len) = (open(header, len, out), header.len() + len);
        let sum =
            |crc, bytes: &[u8]| if self.framing.crc && !bytes.is_empty() { append(crc, bytes) } else { crc };
        let crc = payload(sum(0, &out[start..]), out);
        let crc = sum(crc, pad(ulpdu_len, out));
        out.extend_from_slice(&crc.to_le_bytes());
        self.offset += (LENGTH_LEN + ulpdu_len + pad_len(ulpdu_len) + CRC_LEN) as u64;
    }

    /// Ends the FPDU that fills `out` from `start` on.
    #[inline]
    fn seal(&mut self, start: usize, out: &mut Vec<u8>) {
        let crc = if self.framing.crc { crc32c(&out[start..]) } else { 0 };
        out.extend_from_slice(&crc.to_le_bytes());
        self.offset += (out.len() - start) as u64;
    }
}

/// Appends what comes before a payload of `len` bytes, and returns where that starts.
#[inline]
fn open(header: &[u8], len: usize, out: &mut Vec<u8>) -> usize {
    let start = out.len();
    out.extend_from_slice(&length_field(header.len() + len));
    out.extend_from_slice(header);
    start
}

/// Appends the pad, and returns it.
#[inline]
fn pad(ulpdu_len: usize, out: &mut Vec<u8>) -> &'static [u8] {
    let pad = &[0; 3][..pad_len(ulpdu_len)];
    if !pad.is_empty() {
        out.extend_from_slice(pad);
    }
    pad
}

#[inline]
fn length_field(ulpdu_len: usize) -> [u8; 2] {
    u16::try_from(ulpdu_len).expect("a ULPDU is at most 65,535 bytes").to_be_bytes()
}

/// An FPDU under construction. Dropped unfinished, it leaves no trace.
#[derive(Debug)]
pub struct FpduWriter<'a> {
    encoder: &'a mut Encoder,
    out: &'a mut Vec<u8>,
    layout: Layout,
    start: usize,
    next_marker: usize,
    ulpdu_len: usize,
}

impl FpduWriter<'_> {
    /// Appends the next piece of the ULPDU.
    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.put_between_markers(bytes.into());
    }

    /// Like [`put`](Self::put), for memory that may be raw. One aligned word is read in one access, even if a
    /// marker splits it on the wire.
    #[inline]
    pub fn put_span(&mut self, bytes: Span<'_>) {
        match [0; MAX_WORD_LEN].get_mut(..bytes.len()) {
            Some(word) => {
                bytes.copy_to(word);
                self.put(word);
            }
            None => self.put_between_markers(bytes),
        }
    }

    #[inline]
    fn put_between_markers(&mut self, mut bytes: Span<'_>) {
        while bytes.len() > self.room()
            && let Some(run) = bytes.split_off(self.room())
        {
            run.append_to(self.out);
            self.put_marker();
        }
        bytes.append_to(self.out);
    }

    /// Appends the pad and the CRC, once the whole ULPDU has been put.
    #[inline]
    pub fn finish(mut self) {
        self.put(&[0; 3][..pad_len(self.ulpdu_len)]);
        // A marker between pad and CRC is part of this FPDU (RFC 5044 4.4).
        if self.room() == 0 {
            self.put_marker();
        }
        self.encoder.seal(self.start, self.out);
        debug_assert_eq!(self.out.len() - self.start, self.layout.wire_len(self.ulpdu_len));
        self.start = self.out.len();
    }

    #[inline]
    fn room(&self) -> usize {
        self.next_marker - (self.out.len() - self.start)
    }

    fn put_marker(&mut self) {
        self.out.extend_from_slice(&u32::from(self.layout.pointer(self.next_marker)).to_be_bytes());
        self.next_marker += crate::MARKER_INTERVAL;
    }
}

impl Drop for FpduWriter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.out.truncate(self.start);
    }
}
