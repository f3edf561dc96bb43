//! The two DDP headers (RFC 5041 4).

use std::fmt;
use std::ops::Deref;

use nom::Parser;
use nom::number::complete::{be_u8, be_u32, be_u64};

use crate::Error;

/// The DDP version of RFC 5041.
pub const VERSION: u8 = 1;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION_MASK: u8 = 0x03;

/// A steering tag: the name by which a peer addresses a tagged buffer.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Stag(pub u32);

impl fmt::Display for Stag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

impl fmt::Debug for Stag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stag({self})")
    }
}

/// Where a segment's payload goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Into a buffer that the data sink advertised (RFC 5041 4.2).
    Tagged {
        /// The buffer.
        stag: Stag,
        /// The tagged offset (TO) of the first payload byte.
        offset: u64,
    },
    /// Into the next buffer of a queue (RFC 5041 4.3).
    Untagged {
        /// The last four bytes of RsvdULP, which DDP carries for the layer above.
        ulp_word: u32,
        /// The queue number (QN).
        queue: u32,
        /// The message sequence number (MSN).
        msn: u32,
        /// The message offset (MO) of the first payload byte.
        offset: u32,
    },
}

/// The header of a DDP segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Flag L: this segment ends its message.
    pub last: bool,
    /// The DDP version, in two bits.
    pub version: u8,
    /// The first byte of RsvdULP, which DDP carries for the layer above.
    pub ulp_control: u8,
    /// Where the payload goes.
    pub target: Target,
}

impl Header {
    /// Bytes in a tagged header.
    pub const TAGGED_LEN: usize = 14;
    /// Bytes in an untagged header.
    pub const UNTAGGED_LEN: usize = 18;

    /// The header of a message that fits one segment.
    #[inline]
    pub fn new(ulp_control: u8, target: Target) -> Self {
        Self { last: true, version: VERSION, ulp_control, target }
    }

    /// Parses the start of a segment, or gives `None` if it is too short. Reserved bits are ignored
    /// (RFC 5041 4.1).
    #[inline(always)]
    pub fn parse(segment: &[u8]) -> Option<Self> {
        let (rest, (control, ulp_control, word)) = (be_u8::<_, ()>, be_u8, be_u32).parse(segment).ok()?;
        let target = if control & TAGGED != 0 {
            Target::Tagged { stag: Stag(word), offset: be_u64::<_, ()>(rest).ok()?.1 }
        } else {
            let (_, (queue, msn, offset)) = (be_u32::<_, ()>, be_u32, be_u32).parse(rest).ok()?;
            Target::Untagged { ulp_word: word, queue, msn, offset }
        };
        Some(Self { last: control & LAST != 0, version: control & VERSION_MASK, ulp_control, target })
    }

    /// Whether the segment targets a tagged buffer.
    #[inline]
    pub fn is_tagged(&self) -> bool {
        matches!(self.target, Target::Tagged { .. })
    }

    /// The header's length on the wire.
    #[inline]
    pub fn wire_len(&self) -> usize {
        if self.is_tagged() { Self::TAGGED_LEN } else { Self::UNTAGGED_LEN }
    }

    /// Fails unless the version is [`VERSION`].
    #[inline]
    pub fn check_version(&self) -> Result<(), Error> {
        match (self.version, self.is_tagged()) {
            (VERSION, _) => Ok(()),
            (_, true) => Err(Error::TaggedVersion),
            (_, false) => Err(Error::UntaggedVersion),
        }
    }

    /// The header's bytes.
    #[inline]
    pub fn encode(&self) -> EncodedHeader {
        let mut bytes = [0; Self::UNTAGGED_LEN];
        bytes[0] = self.version & VERSION_MASK | if self.last { LAST } else { 0 };
        bytes[1] = self.ulp_control;
        match self.target {
            Target::Tagged { stag, offset } => {
                bytes[0] |= TAGGED;
                bytes[2..6].copy_from_slice(&stag.0.to_be_bytes());
                bytes[6..14].copy_from_slice(&offset.to_be_bytes());
            }
            Target::Untagged { ulp_word, queue, msn, offset } => {
                bytes[2..]
                    .copy_from_slice([ulp_word, queue, msn, offset].map(u32::to_be_bytes).as_flattened());
            }
        }
        EncodedHeader(bytes)
    }
}

/// A header as it stands on the wire, reserved bits included. Dereferences to its 14 or 18 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EncodedHeader([u8; Header::UNTAGGED_LEN]);

impl EncodedHeader {
    /// Copies the header at the start of `segment`, if it is whole.
    #[inline]
    pub fn copy_from(segment: &[u8]) -> Option<Self> {
        let mut bytes = [0; Header::UNTAGGED_LEN];
        match segment.first()? & TAGGED {
            0 => bytes = *segment.first_chunk()?,
            _ => bytes[..Header::TAGGED_LEN].copy_from_slice(segment.get(..Header::TAGGED_LEN)?),
        }
        Some(Self(bytes))
    }

    /// The fields.
    #[inline]
    pub fn decode(&self) -> Header {
        Header::parse(&self.0).expect("the array holds the longer header")
    }
}

impl Deref for EncodedHeader {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0[..if self.0[0] & TAGGED != 0 { Header::TAGGED_LEN } else { Header::UNTAGGED_LEN }]
    }
}
