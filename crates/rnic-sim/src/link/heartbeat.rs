//! Recognizes the empty Write by which a peer that is not reading shows that it is alive.
//!
//! A link looks at raw input for this, because it must go on doing so after its stream has ended. A payload
//! that happens to look the same does no harm, since the peer could as well have sent a heartbeat.

use iwarp_rdmap::{Span, SpanMut};

/// The FPDU of an empty Write: a length, a tagged header and a CRC.
const FPDU_LEN: usize = 20;
/// A ULPDU of 14 bytes; tagged, last and DDP version 1; RDMAP version 1 and Write.
const START: [u8; 4] = [0, 14, 0xc1, 0x40];
/// Where the tagged offset is. The peer puts there how many messages it has taken.
const PROGRESS_AT: usize = 8;

/// The peer's count of progress, if a read of `len` bytes ended with a heartbeat.
#[inline]
pub(super) fn at_end_of(read: &[SpanMut<'_>], mut len: usize) -> Option<u64> {
    for span in read {
        if len <= span.len() {
            return progress(span.as_span().slice(len.checked_sub(FPDU_LEN)?..len));
        }
        len -= span.len();
    }
    None
}

#[inline]
fn progress(fpdu: Span<'_>) -> Option<u64> {
    (fpdu.array(0) == START).then(|| u64::from_be_bytes(fpdu.array(PROGRESS_AT)))
}
