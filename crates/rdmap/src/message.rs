//! Remote addresses and the Read Request header.

use std::fmt;
use std::ops::Add;

use iwarp_ddp::Stag;
use nom::Parser;
use nom::number::complete::{be_u32, be_u64};

/// Bytes in an Immediate Data message (RFC 7306 6.2).
pub const IMMEDIATE_LEN: usize = 8;

/// A byte of memory as a peer names it. Add a number to move within the buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// The buffer: `rkey` in verbs.
    pub stag: Stag,
    /// The tagged offset: `remote_addr` in verbs.
    pub offset: u64,
}

impl RemoteAddress {
    /// Bytes in the encoded form.
    pub const LEN: usize = 12;

    /// The byte at tagged offset `offset` of buffer `stag`.
    pub const fn new(stag: Stag, offset: u64) -> Self {
        Self { stag, offset }
    }

    /// The STag and then the offset, big-endian: a form in which to advertise a buffer.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        concat(&[&self.stag.0.to_be_bytes(), &self.offset.to_be_bytes()])
    }

    /// Reads the form of [`to_bytes`](Self::to_bytes) from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        address(bytes).ok().map(|(_, address)| address)
    }
}

impl Add<u64> for RemoteAddress {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

impl fmt::Display for RemoteAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{:#x}", self.stag, self.offset)
    }
}

/// The body of an RDMA Read Request (RFC 5040 4.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    /// Where the Response goes. The data source copies it without looking.
    pub sink: RemoteAddress,
    /// How many bytes to read.
    pub len: u32,
    /// Where to read them.
    pub source: RemoteAddress,
}

impl ReadRequest {
    /// Bytes on the wire.
    pub const LEN: usize = 28;

    /// Parses the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (_, (sink, len, source)) = (address, be_u32, address).parse(bytes).ok()?;
        Some(Self { sink, len, source })
    }

    /// The bytes on the wire.
    pub fn encode(&self) -> [u8; Self::LEN] {
        concat(&[&self.sink.to_bytes(), &self.len.to_be_bytes(), &self.source.to_bytes()])
    }

    /// What is left of the request once `sent` bytes have been served (RFC 5040 4.8).
    pub(crate) fn after(&self, sent: u32) -> Self {
        Self { sink: self.sink + sent.into(), len: self.len - sent, source: self.source + sent.into() }
    }
}

pub(crate) fn address(bytes: &[u8]) -> nom::IResult<&[u8], RemoteAddress, ()> {
    (be_u32, be_u64).map(|(stag, offset)| RemoteAddress::new(Stag(stag), offset)).parse(bytes)
}

#[inline]
pub(crate) fn concat<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let mut out = [0; N];
    let end = fields.iter().fold(0, |at, field| {
        out[at..][..field.len()].copy_from_slice(field);
        at + field.len()
    });
    debug_assert_eq!(end, N);
    out
}
