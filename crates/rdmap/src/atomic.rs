//! Atomic operations and their messages (RFC 7306 5).

use nom::Parser;
use nom::number::complete::{be_u32, be_u64};

use crate::message::{RemoteAddress, address, concat};

const FETCH_ADD: u32 = 0;
const COMPARE_SWAP: u32 = 2;

/// A read-modify-write of 64 bits, done in the byte order of the machine that holds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds to each field of the word (RFC 7306 5.1.1).
    FetchAdd {
        /// What to add.
        add: u64,
        /// The top bit of each field, out of which no carry passes. 0 makes one 64-bit field.
        mask: u64,
    },
    /// Replaces some bits if others match (RFC 7306 5.1.2).
    CompareSwap {
        /// What to compare with.
        compare: u64,
        /// The bits that must match.
        compare_mask: u64,
        /// What to store.
        swap: u64,
        /// The bits to replace.
        swap_mask: u64,
    },
}

impl Atomic {
    /// A plain 64-bit addition.
    pub const fn fetch_add(add: u64) -> Self {
        Self::FetchAdd { add, mask: 0 }
    }

    /// Stores `swap` if the whole word equals `compare`.
    pub const fn compare_swap(compare: u64, swap: u64) -> Self {
        Self::CompareSwap { compare, compare_mask: !0, swap, swap_mask: !0 }
    }

    /// The word after the operation.
    pub const fn apply(self, old: u64) -> u64 {
        match self {
            // With each top bit cleared no carry can leave a field; XOR then adds the top bits.
            Self::FetchAdd { add, mask } => (old & !mask).wrapping_add(add & !mask) ^ ((old ^ add) & mask),
            Self::CompareSwap { compare, compare_mask, .. } if (old ^ compare) & compare_mask != 0 => old,
            Self::CompareSwap { swap, swap_mask, .. } => old & !swap_mask | swap & swap_mask,
        }
    }
}

/// The body of an Atomic Request (RFC 7306 5.2.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicRequest {
    /// Echoed in the Response.
    pub id: u32,
    /// The word, which must be 8-aligned in the responder's memory.
    pub target: RemoteAddress,
    /// What to do to it.
    pub operation: Atomic,
}

impl AtomicRequest {
    /// Bytes on the wire.
    pub const LEN: usize = 52;

    /// Parses the start of `bytes`; `None` if it is too short or the operation code is unknown.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (_, (code, id, target, data, mask, compare, compare_mask)) =
            (be_u32, be_u32, address, be_u64, be_u64, be_u64, be_u64).parse(bytes).ok()?;
        let operation = match code & 0x0f {
            FETCH_ADD => Atomic::FetchAdd { add: data, mask },
            COMPARE_SWAP => Atomic::CompareSwap { compare, compare_mask, swap: data, swap_mask: mask },
            _ => return None,
        };
        Some(Self { id, target, operation })
    }

    /// The bytes on the wire.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let (code, operands) = match self.operation {
            Atomic::FetchAdd { add, mask } => (FETCH_ADD, [add, mask, 0, !0]),
            Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                (COMPARE_SWAP, [swap, swap_mask, compare, compare_mask])
            }
        };
        let operands = operands.map(u64::to_be_bytes);
        concat(&[
            &code.to_be_bytes(),
            &self.id.to_be_bytes(),
            &self.target.to_bytes(),
            operands.as_flattened(),
        ])
    }
}

/// The body of an Atomic Response (RFC 7306 5.2.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicResponse {
    /// The identifier of the Request.
    pub id: u32,
    /// The word before the operation.
    pub original: u64,
}

impl AtomicResponse {
    /// Bytes on the wire. RFC 7306 4 says 32, but its Figure 6 shows these.
    pub const LEN: usize = 12;

    /// Parses the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let fields: nom::IResult<_, _, ()> = (be_u32, be_u64).parse(bytes);
        fields.ok().map(|(_, (id, original))| Self { id, original })
    }

    /// The bytes on the wire.
    pub fn encode(&self) -> [u8; Self::LEN] {
        concat(&[&self.id.to_be_bytes(), &self.original.to_be_bytes()])
    }
}
