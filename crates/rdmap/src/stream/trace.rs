//! TRACE events. The data path runs the same code whether they are enabled or not. Each event is built in a
//! cold function, so that its callers stay small enough to be inlined.

use iwarp_ddp::{Header, Target};
use tracing::{Level, enabled, trace};

use crate::Opcode;

/// A segment with `len` bytes of payload has arrived.
#[inline(always)]
pub(super) fn segment(connection: u64, header: &Header, len: usize) {
    #[cold]
    fn emit(connection: u64, header: Header, len: usize) {
        trace!(target: "iwarp::ddp", connection, ?header, len, "segment");
    }
    if enabled!(target: "iwarp::ddp", Level::TRACE) {
        emit(connection, *header, len);
    }
}

/// A message has arrived whole.
#[inline(always)]
pub(super) fn received(connection: u64, opcode: Opcode) {
    #[cold]
    fn emit(connection: u64, opcode: Opcode) {
        trace!(target: "iwarp::rdmap", connection, %opcode, "received");
    }
    if enabled!(target: "iwarp::rdmap", Level::TRACE) {
        emit(connection, opcode);
    }
}

/// A message of `len` bytes is about to be framed.
#[inline(always)]
pub(super) fn sending(connection: u64, opcode: Opcode, header: &Header, len: usize) {
    #[cold]
    fn emit(connection: u64, opcode: Opcode, to: Target, len: usize) {
        trace!(target: "iwarp::rdmap", connection, %opcode, ?to, len, "sending");
    }
    if enabled!(target: "iwarp::rdmap", Level::TRACE) {
        emit(connection, opcode, header.target, len);
    }
}
