//! Places many short segments of a message as one. Each loan of memory takes a lock, which at Ethernet's
//! MTU costs as much as the copy.

use iwarp_ddp::{Header, Target};
use tracing::{Level, enabled};

use super::deliver::Incoming;
use super::{Origin, Stream};
use crate::Opcode;
use crate::host::{Buffer, Ending, Host};

/// A run stays in the first-level cache between its CRCs and its copy.
const MAX_RUN_LEN: usize = 24 * 1024;
const MAX_SEGMENTS: usize = 16;

impl<W: Buffer> Stream<W> {
    /// Places the FPDUs that carry on from `placed`, which is the first `start` of `bytes`, and returns their
    /// length. It stops before anything unusual, so a fault is always found one FPDU at a time.
    pub(super) fn place_run(
        &mut self,
        host: &mut impl Host<Work = W>,
        placed: &Incoming,
        bytes: &[u8],
        start: usize,
    ) -> Result<usize, Ending> {
        let (len, header_len) = (placed.len, placed.header.wire_len());
        let room = match placed.opcode {
            Opcode::ReadResponse => self.send_queue.unread().min(MAX_RUN_LEN),
            _ => MAX_RUN_LEN,
        };
        let most = room.checked_div(len).unwrap_or(0).min(MAX_SEGMENTS);
        if most < 2 || enabled!(target: "iwarp::ddp", Level::TRACE) {
            return Ok(0);
        }
        let mut payloads: [&[u8]; MAX_SEGMENTS] = Default::default();
        let (mut decoder, mut end, mut count) = (self.decoder.clone(), start, 0);
        decoder.advance(start);
        while count < most
            && let Some(fpdu) = decoder.peek(&bytes[end..])
            && let Some(ulpdu) = fpdu.contiguous().filter(|ulpdu| ulpdu.len() == header_len + len)
            && Header::parse(ulpdu)
                .is_some_and(|next| Some(next) == further(placed.header, (count + 1) * len))
            && fpdu.verify().is_ok()
        {
            payloads[count] = &ulpdu[header_len..];
            decoder.advance(fpdu.wire().len());
            (end, count) = (end + fpdu.wire().len(), count + 1);
        }
        let Some(header) = further(placed.header, len).filter(|_| count > 0) else { return Ok(0) };
        let origin = Origin { header: header.encode(), ulpdu_len: (header_len + count * len) as u16 };
        let Ok(Some(run)) = self.admit(host, origin) else { return Ok(0) };
        let copy = |from: usize, sink: &mut [u8]| {
            let (first, skip) = (from / len, from % len);
            let (head, rest) = sink.split_at_mut(sink.len().min(len - skip));
            head.copy_from_slice(&payloads[first][skip..][..head.len()]);
            for (sink, payload) in rest.chunks_mut(len).zip(&payloads[first + 1..]) {
                sink.copy_from_slice(&payload[..sink.len()]);
            }
        };
        match self.place(host, &run, 0..run.len, copy) {
            Err(Ending::Violation(_)) => return Ok(0),
            outcome => outcome?,
        }
        self.deliver(host, &run)?;
        self.received.fpdus += count as u64 - 1;
        Ok(end - start)
    }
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
