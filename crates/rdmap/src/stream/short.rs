//! A shortcut for a Send or Write that arrives as one segment, where bookkeeping would be most of the cost.
//!
//! It takes only the plainest case, and does just what [`deliver`](super::deliver) would. All else, and every
//! fault, is left to that.

use iwarp_ddp::{Header, Target};
use tracing::{Level, enabled};

use super::Stream;
use super::deliver::end_write;
use crate::host::{Buffer, Host, Received};
use crate::{Opcode, Queue, RemoteAddress};

impl<W: Buffer> Stream<W> {
    /// Places and delivers a verified segment that is a whole Send or Write. Returns whether it did.
    #[inline]
    pub(super) fn receive_short(&mut self, host: &mut impl Host<Work = W>, segment: &[u8]) -> bool {
        let traced =
            enabled!(target: "iwarp::ddp", Level::TRACE) || enabled!(target: "iwarp::rdmap", Level::TRACE);
        let Some(header) = Header::parse(segment).filter(|_| self.heard && !self.mid_message && !traced)
        else {
            return false;
        };
        let payload = &segment[header.wire_len()..];
        let placed = !payload.is_empty()
            && match header.target {
                Target::Tagged { stag, offset } => {
                    let at = RemoteAddress::new(stag, offset);
                    header == Opcode::Write.tagged(at) && self.short_write(host, at, payload)
                }
                Target::Untagged { .. } => {
                    let msn = self.receive_msn[Queue::Send as usize].msn();
                    header == Opcode::Send.untagged(msn, None) && self.short_send(host, payload)
                }
            };
        self.received.fpdus += u64::from(placed);
        placed
    }

    #[inline]
    fn short_write(&mut self, host: &mut impl Host<Work = W>, at: RemoteAddress, payload: &[u8]) -> bool {
        let copy = |from: usize, sink: &mut [u8]| sink.copy_from_slice(&payload[from..][..sink.len()]);
        let place = |sink: &mut [u8]| sink.get_mut(..payload.len()).map(|sink| end_write(sink, 0, copy));
        if host.write_tagged(at, payload.len(), place) != Ok(Some(())) {
            return false;
        }
        self.write_len = (0, self.write_len.0.saturating_add(payload.len() as u32));
        self.received.count(Opcode::Write);
        true
    }

    #[inline]
    fn short_send(&mut self, host: &mut impl Host<Work = W>, payload: &[u8]) -> bool {
        if self.receiving.is_some() || self.stalled.is_some() {
            return false;
        }
        let Some(mut work) = host.take_receive() else { return false };
        let place = |sink: &mut [u8]| sink.get_mut(..payload.len()).map(|sink| sink.copy_from_slice(payload));
        if work.len() < payload.len() || work.write(0, place).flatten().is_none() {
            self.receiving = Some(work);
            return false;
        }
        self.unfilled = self.unfilled.saturating_sub(payload.len());
        self.write_len.1 = 0;
        self.receive_msn[Queue::Send as usize].advance();
        self.received.count(Opcode::Send);
        host.receive_done(work, Ok(Received { len: payload.len() as u32, ..Received::default() }));
        true
    }
}
