//! A shortcut that places a run of short segments of one message as if they were one segment. Each loan of
//! memory takes a lock, which at Ethernet's MTU costs as much as the copy.

use iwarp_ddp::{Header, Target};
use iwarp_mpa::Decoder;
use iwarp_span::SpanMut;

use crate::Opcode;
use crate::host::{Ending, Host};
use crate::stream::context::{Context, Stop};
use crate::stream::origin::Origin;
use crate::stream::placer::{Incoming, Placer};
use crate::stream::trace;

/// A run of this many bytes stays in the first-level cache between its CRCs and its copy.
const MAX_RUN_LEN: usize = 24 * 1024;
const MAX_SEGMENTS: usize = 16;

/// Places the FPDUs at the start of `bytes` that carry on from `previous`, and returns their length on the
/// wire. The run stops before anything unusual, so a fault is always found one FPDU at a time.
pub(super) fn place_run<H: Host>(
    cx: &mut Context<'_, H>,
    placer: &mut Placer<H::Work>,
    mut decoder: Decoder,
    previous: &Incoming,
    bytes: &[u8],
) -> Result<usize, Stop> {
    let (len, header_len) = (previous.len, previous.header.wire_len());
    let room = match previous.opcode {
        Opcode::ReadResponse => cx.requests.send_queue.unread().min(MAX_RUN_LEN),
        _ => MAX_RUN_LEN,
    };
    let most = room.checked_div(len).unwrap_or(0).min(MAX_SEGMENTS);
    if most < 2 {
        return Ok(0);
    }
    // The header that segment number `n` of the run must have.
    let header_of = |n: usize| further(previous.header, (n + 1) * len);
    let mut payloads: [&[u8]; MAX_SEGMENTS] = Default::default();
    let (mut wire_len, mut count) = (0, 0);
    while count < most
        && let Some(fpdu) = decoder.peek(&bytes[wire_len..])
        && let Some(ulpdu) = fpdu.contiguous().filter(|ulpdu| ulpdu.len() == header_len + len)
        && Header::parse(ulpdu).is_some_and(|header| Some(header) == header_of(count))
        && fpdu.verify().is_ok()
    {
        payloads[count] = &ulpdu[header_len..];
        decoder.advance(fpdu.wire().len());
        (wire_len, count) = (wire_len + fpdu.wire().len(), count + 1);
    }
    let Some(header) = header_of(0).filter(|_| count > 0) else { return Ok(0) };
    let origin = Origin { header: header.encode(), ulpdu_len: (header_len + count * len) as u16 };
    let Ok(run) = placer.admit(cx, origin) else { return Ok(0) };
    let copy = |from: usize, mut sink: SpanMut<'_>| {
        let (mut index, mut skip, mut filled) = (from / len, from % len, 0);
        while filled < sink.len() {
            let piece = &payloads[index][skip..][..(len - skip).min(sink.len() - filled)];
            sink.slice(filled..filled + piece.len()).copy_from(piece);
            (index, skip, filled) = (index + 1, 0, filled + piece.len());
        }
    };
    match placer.place(cx, &run, 0..run.len, copy) {
        Err(Stop::Busy | Stop::End(Ending::Violation(_))) => return Ok(0),
        outcome => outcome?,
    }
    (0..count).filter_map(header_of).for_each(|header| trace::segment(cx.config.id, &header, len));
    placer.deliver(cx, &run, count as u64)?;
    Ok(wire_len)
}

/// The header of the segment that starts `by` bytes further into the same message.
#[inline]
fn further(mut header: Header, by: usize) -> Option<Header> {
    match &mut header.target {
        Target::Tagged { offset, .. } => *offset = offset.checked_add(by as u64)?,
        Target::Untagged { offset, .. } => *offset = offset.checked_add(by as u32)?,
    }
    Some(header)
}
