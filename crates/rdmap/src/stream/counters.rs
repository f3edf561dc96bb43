//! Traffic statistics.

use crate::Opcode;

/// What has crossed a stream in one direction. RTRs count like any other message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes of TCP payload after the startup frame.
    pub bytes: u64,
    /// FPDUs.
    pub fpdus: u64,
    /// Sends of all four kinds, and Immediate Data.
    pub sends: u64,
    /// Writes.
    pub writes: u64,
    /// Read Requests.
    pub reads: u64,
    /// Atomic Requests.
    pub atomics: u64,
}

impl Counters {
    #[inline]
    pub(super) fn count(&mut self, opcode: Opcode) {
        use Opcode::*;
        match opcode {
            Write => self.writes += 1,
            ReadRequest => self.reads += 1,
            AtomicRequest => self.atomics += 1,
            ReadResponse | AtomicResponse | Terminate => {}
            _ => self.sends += 1,
        }
    }
}
