//! FPDUs to send, right or wrong.

use std::fmt;

use iwarp_ddp::{Header, Stag};
use iwarp_mpa::{CRC_LEN, Decoder, Encoder, LENGTH_LEN, MARKER_LEN, crc32c, pad_len};
use iwarp_rdmap::{Atomic, AtomicRequest, Cause, Opcode, ReadRequest, RemoteAddress, Segment, Terminate};

use crate::Field;

/// One FPDU. It starts out correct, and is a whole message; [`set`](Self::set) changes anything.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Frame {
    ulpdu: Vec<u8>,
    /// Changes to MPA's fields, which depend on where in the stream the frame goes.
    framing: Vec<(Field, u64)>,
    /// The peer fills in the next MSN of the frame's queue.
    counted: bool,
}

impl Frame {
    /// Any ULPDU, cut to the 65,535 bytes that fit.
    pub fn raw(ulpdu: impl AsRef<[u8]>) -> Self {
        Self {
            ulpdu: ulpdu.as_ref().iter().copied().take(u16::MAX.into()).collect(),
            framing: Vec::new(),
            counted: false,
        }
    }

    /// A message on its opcode's queue, with the next MSN.
    pub fn untagged(opcode: Opcode, payload: impl AsRef<[u8]>) -> Self {
        Self { counted: true, ..Self::new(opcode.untagged(0, None), payload.as_ref()) }
    }

    fn new(header: Header, payload: &[u8]) -> Self {
        Self::raw([&header.encode()[..], payload].concat())
    }

    /// A Send.
    pub fn send(payload: impl AsRef<[u8]>) -> Self {
        Self::untagged(Opcode::Send, payload)
    }

    /// A Send with Invalidate.
    pub fn send_with_invalidate(payload: impl AsRef<[u8]>, stag: Stag) -> Self {
        Self::untagged(Opcode::SendInvalidate, payload).set(Field::Stag, stag.0.into())
    }

    /// A Write.
    pub fn write(to: RemoteAddress, payload: impl AsRef<[u8]>) -> Self {
        Self::new(Opcode::Write.tagged(to), payload.as_ref())
    }

    /// A Read Request.
    pub fn read(sink: RemoteAddress, len: u32, source: RemoteAddress) -> Self {
        Self::untagged(Opcode::ReadRequest, ReadRequest { sink, len, source }.encode())
    }

    /// A Read Response.
    pub fn read_response(sink: RemoteAddress, payload: impl AsRef<[u8]>) -> Self {
        Self::new(Opcode::ReadResponse.tagged(sink), payload.as_ref())
    }

    /// A Terminate with nothing attached.
    pub fn terminate(cause: Cause) -> Self {
        Self::untagged(Opcode::Terminate, Terminate::new(cause).as_bytes())
    }

    /// Immediate Data.
    pub fn immediate(data: u64) -> Self {
        Self::untagged(Opcode::Immediate, data.to_be_bytes())
    }

    /// An Atomic Request.
    pub fn atomic(id: u32, target: RemoteAddress, operation: Atomic) -> Self {
        Self::untagged(Opcode::AtomicRequest, AtomicRequest { id, target, operation }.encode())
    }

    /// Sets a field.
    pub fn set(mut self, field: Field, value: u64) -> Self {
        self.counted &= field != Field::Msn;
        match field.bits() {
            Some(bits) => bits.set(&mut self.ulpdu, value),
            None => self.framing.push((field, value)),
        }
        self
    }

    /// The value of a DDP or RDMAP field if the frame reaches that far, or of an MPA field if it was set.
    pub fn get(&self, field: Field) -> Option<u64> {
        match field.bits() {
            Some(bits) => bits.get(&self.ulpdu),
            None => self.framing.iter().rfind(|(set, _)| *set == field).map(|(_, value)| *value),
        }
    }

    /// Cuts the ULPDU to `len` bytes, or fills it up with zeros.
    pub fn resize(mut self, len: usize) -> Self {
        self.ulpdu.resize(len.min(u16::MAX.into()), 0);
        self
    }

    /// The message as segments of up to `len` bytes of payload each.
    pub fn segments(self, len: usize) -> Vec<Self> {
        let Some(Segment { header, payload: payload @ [_, ..] }) = Segment::parse(&self.ulpdu) else {
            return vec![self];
        };
        let field = if header.is_tagged() { Field::TaggedOffset } else { Field::MessageOffset };
        let first = self.get(field).unwrap_or_default();
        let part = |(index, chunk): (usize, &[u8])| {
            let offset = index * len.max(1);
            Self { ulpdu: [&self.ulpdu[..header.wire_len()], chunk].concat(), ..self.clone() }
                .set(field, first.wrapping_add(offset as u64))
                .set(Field::Last, (header.last && offset + chunk.len() == payload.len()).into())
        };
        payload.chunks(len.max(1)).enumerate().map(part).collect()
    }

    /// The ULPDU. An MSN that the peer will fill in is 0.
    pub fn ulpdu(&self) -> &[u8] {
        &self.ulpdu
    }

    pub(crate) fn is_counted(&self) -> bool {
        self.counted
    }

    /// The FPDU's bytes at the encoder's place in the stream.
    pub fn encode(&self, encoder: &mut Encoder) -> Vec<u8> {
        let (decoder, mut wire) = (Decoder::at(encoder.framing(), encoder.offset()), Vec::new());
        encoder.encode(&self.ulpdu, &mut wire);
        if self.framing.is_empty() {
            return wire;
        }
        let markers: Vec<_> = decoder.peek(&wire).iter().flat_map(|fpdu| fpdu.markers()).collect();
        let crc_at = wire.len() - CRC_LEN;
        let is_marker = |at: usize| markers.iter().any(|(position, _)| *position == at);
        let length_at = if is_marker(0) { MARKER_LEN } else { 0 };
        let pad_end = crc_at - if is_marker(crc_at - MARKER_LEN) { MARKER_LEN } else { 0 };
        if let Some(len) = self.get(Field::UlpduLength) {
            wire[length_at..][..LENGTH_LEN].copy_from_slice(&(len as u16).to_be_bytes());
        }
        wire[pad_end - pad_len(self.ulpdu.len())..pad_end].fill(self.get(Field::Pad).unwrap_or(0) as u8);
        for (at, marker) in &markers {
            let value = self.get(Field::Marker).unwrap_or((*marker).into())
                ^ self.get(Field::MarkerFlip).unwrap_or(0);
            wire[*at..][..MARKER_LEN].copy_from_slice(&(value as u32).to_be_bytes());
        }
        let crc = if encoder.framing().crc { crc32c(&wire[..crc_at]) } else { 0 };
        let crc = self.get(Field::Crc).unwrap_or(crc.into()) ^ self.get(Field::CrcFlip).unwrap_or(0);
        wire[crc_at..].copy_from_slice(&(crc as u32).to_le_bytes());
        wire
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Segment::parse(&self.ulpdu) {
            Some(segment) => segment.fmt(f)?,
            None => write!(f, "a ULPDU of {} bytes", self.ulpdu.len())?,
        }
        let reserved =
            [Field::DdpReserved, Field::RdmapReserved].map(|field| (field, self.get(field).unwrap_or(0)));
        let mut odd = reserved.iter().filter(|(_, value)| *value != 0).chain(&self.framing);
        odd.try_for_each(|(field, value)| write!(f, " {}={value:#x}", field.name()))
    }
}
