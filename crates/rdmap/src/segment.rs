//! A DDP segment read as RDMAP, for tools that show or judge traffic.

use std::fmt;

use iwarp_ddp::{Header, Stag, Target};

use crate::{Atomic, AtomicRequest, AtomicResponse, Opcode, ReadRequest, Terminate};

/// A view of one ULPDU. Nothing in it has been checked. It displays as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    /// The DDP header.
    pub header: Header,
    /// What follows it.
    pub payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Splits a ULPDU, or gives `None` if it is shorter than its header.
    #[inline]
    pub fn parse(ulpdu: &'a [u8]) -> Option<Self> {
        Header::parse(ulpdu).map(|header| Self { header, payload: &ulpdu[header.wire_len()..] })
    }

    /// The opcode, unless it is a reserved one.
    #[inline]
    pub fn opcode(&self) -> Option<Opcode> {
        Opcode::from_control(self.header.ulp_control)
    }

    /// The RDMAP version.
    #[inline]
    pub fn version(&self) -> u8 {
        self.header.ulp_control >> 6
    }

    /// Whether the segment is a whole untagged message.
    pub fn is_whole(&self) -> bool {
        self.header.last && matches!(self.header.target, Target::Untagged { offset: 0, .. })
    }

    /// The fields of a message that is nothing but an RDMAP header.
    fn fmt_body(&self, f: &mut fmt::Formatter<'_>) -> Option<fmt::Result> {
        let opcode = self.opcode().filter(|_| self.is_whole())?;
        if opcode.fixed_len().is_some_and(|len| len != self.payload.len()) {
            return None;
        }
        Some(match opcode {
            Opcode::ReadRequest => {
                let ReadRequest { sink, len, source } = ReadRequest::parse(self.payload)?;
                write!(f, " len={len} source={source} sink={sink}")
            }
            Opcode::Terminate => write!(f, ": {}", Terminate::from_bytes(self.payload)),
            Opcode::Immediate | Opcode::ImmediateSolicited => {
                write!(f, " data={:#x}", u64::from_be_bytes(*self.payload.first_chunk()?))
            }
            Opcode::AtomicRequest => match AtomicRequest::parse(self.payload)? {
                AtomicRequest { id, target, operation: Atomic::FetchAdd { add, .. } } => {
                    write!(f, " id={id} FetchAdd target={target} add={add:#x}")
                }
                AtomicRequest { id, target, operation: Atomic::CompareSwap { compare, swap, .. } } => {
                    write!(f, " id={id} CmpSwap target={target} compare={compare:#x} swap={swap:#x}")
                }
            },
            Opcode::AtomicResponse => {
                let AtomicResponse { id, original } = AtomicResponse::parse(self.payload)?;
                write!(f, " id={id} original={original:#x}")
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Segment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let opcode = self.opcode();
        match opcode {
            Some(opcode) => write!(f, "{opcode}")?,
            None => write!(f, "opcode {}", self.header.ulp_control & 0x0f)?,
        }
        match self.header.target {
            Target::Tagged { stag, offset } => write!(f, " STag={stag} TO={offset:#x}")?,
            Target::Untagged { ulp_word, queue, msn, offset } => {
                write!(f, " QN={queue} MSN={msn}")?;
                if !self.is_whole() {
                    write!(f, " MO={offset}")?;
                }
                if opcode.is_some_and(Opcode::invalidates) {
                    write!(f, " invalidate={}", Stag(ulp_word))?;
                }
            }
        }
        if (self.header.version, self.version()) != (iwarp_ddp::VERSION, crate::VERSION) {
            write!(f, " DV={} RV={}", self.header.version, self.version())?;
        }
        self.fmt_body(f).unwrap_or_else(|| write!(f, " len={}", self.payload.len()))?;
        f.write_str(if self.header.last { "" } else { " (more)" })
    }
}
