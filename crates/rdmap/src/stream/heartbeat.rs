//! The empty Write by which a stream that is not reading shows that it is alive.

use iwarp_ddp::{Header, Stag, Target};

use crate::{Opcode, RemoteAddress};

/// No receiver checks an empty Write's STag (RFC 5041 5.2), so this one can mark it as not the application's.
const HEARTBEAT_STAG: Stag = Stag(2);

pub(super) fn address(progress: u64) -> RemoteAddress {
    RemoteAddress::new(HEARTBEAT_STAG, progress)
}

/// Whether a whole message is a heartbeat. Those are not counted, and Immediate Data does not belong to them.
#[inline]
pub(super) fn is_heartbeat(opcode: Opcode, header: &Header, len: usize) -> bool {
    len == 0
        && opcode == Opcode::Write
        && matches!(header.target, Target::Tagged { stag: HEARTBEAT_STAG, .. })
}
