//! The receiving half, from TCP up to verified segments.

use std::io::{self, IoSliceMut};
use std::mem;

use iwarp_ddp::EncodedHeader;
use iwarp_mpa::{CRC_LEN, Fpdu, Framing, LENGTH_LEN, pad_len};
use tracing::debug;

use super::deliver::Incoming;
use super::outbox::is_transient;
use super::{Half, Origin, Scratch, Stream};
use crate::host::{Buffer, Ending, Host};
use crate::{Cause, Terminate, Transport};

/// The most that one call reads into staging.
pub(super) const STAGING_LEN: usize = 256 * 1024;
/// The start of an FPDU up to this size is moved to the front of staging. A longer one is completed
/// where it is.
const MOVE_UP_TO: usize = 2048;
/// With neither CRCs nor markers, payloads from this size on are read straight into place.
const DIRECT_FROM: usize = 16 * 1024;
/// Staging is kept this short around such payloads, or it would swallow the next one.
const SHORT_STAGING: usize = 1024;

/// A segment that is being read straight into place.
#[derive(Clone, Copy, Debug)]
pub(super) struct Direct {
    segment: Incoming,
    placed: usize,
    /// Bytes of pad and CRC field still to come.
    trailer: usize,
}

impl<W: Buffer> Stream<W> {
    /// Reads once and acts on what came. Returns whether anything did.
    pub fn receive(
        &mut self,
        host: &mut impl Host<Work = W>,
        transport: &mut impl Transport,
        scratch: &mut Scratch,
    ) -> bool {
        if self.input == Half::Closed {
            return false;
        }
        let outcome = match self.stalled {
            Some(_) => self.digest_inbox(host).map(|()| true),
            None => self.read(host, transport, &mut scratch.staging),
        };
        match outcome {
            Ok(false) => return false,
            Ok(true) => self.send_queue.retire(host, self.outbox.written()),
            Err(ending) => self.end(host, ending),
        }
        if self.stalled.is_some() && self.output == Half::Closed {
            self.settle(host, None);
        }
        true
    }

    #[inline]
    fn read(
        &mut self,
        host: &mut impl Host<Work = W>,
        transport: &mut impl Transport,
        staging: &mut [u8],
    ) -> Result<bool, Ending> {
        let staging = if self.expect_large { &mut staging[..MOVE_UP_TO + SHORT_STAGING] } else { staging };
        let kept = self.inbox.bytes().len();
        // The read fills up to `first` bytes elsewhere, and then staging from `moved` on.
        let (mut first, mut moved) = (0, 0);
        let result = match self.direct {
            // A Write's last byte goes through staging, to be placed after the others.
            Some(Direct { segment, placed, .. }) if placed + 1 < segment.len => {
                self.lend_sink(host, &segment, placed, |sink| {
                    first = sink.len().min(segment.len - placed - 1);
                    transport.read(&mut [
                        IoSliceMut::new(&mut sink[..first]),
                        IoSliceMut::new(&mut staging[..SHORT_STAGING]),
                    ])
                })?
            }
            _ if kept > MOVE_UP_TO => {
                first = self.decoder.wanted(self.inbox.bytes()) - kept;
                transport.read(&mut [IoSliceMut::new(self.inbox.room(first)), IoSliceMut::new(staging)])
            }
            _ => {
                moved = kept;
                transport.read(&mut [IoSliceMut::new(&mut staging[moved..])])
            }
        };
        let len = match result {
            Err(error) if is_transient(&error) => return Ok(false),
            Ok(len @ 1..) => len,
            closed => {
                self.on_closed(host, closed.err());
                return Ok(true);
            }
        };
        self.received.bytes += len as u64;
        if self.ended {
            return Ok(true);
        }

        let first = first.min(len);
        if let Some(direct) = &mut self.direct {
            direct.placed += first;
        } else if first > 0 {
            self.inbox.filled(first);
            self.digest_inbox(host)?;
        } else if moved > 0 {
            staging[..moved].copy_from_slice(self.inbox.bytes());
            self.inbox.consume(moved);
        }
        let staged = &staging[..moved + len - first];
        let used = if self.stalled.is_some() { 0 } else { self.digest(host, staged)? };
        self.inbox.keep(&staged[used..]);
        Ok(true)
    }

    /// A FIN ends both directions, as it does on hardware; what is under way is sent first.
    #[cold]
    fn on_closed(&mut self, host: &mut impl Host<Work = W>, error: Option<io::Error>) {
        debug!(target: "iwarp::mpa", connection = self.config.id, ?error, "input closed");
        (self.input, self.rtr_deadline) = (Half::Closed, None);
        let partial = self.mid_message || self.receiving.is_some() || self.direct.is_some();
        if error.is_none() && (partial || !self.inbox.bytes().is_empty()) {
            self.end(host, Ending::Truncated);
        }
        self.close(host);
        self.settle(host, error);
    }

    fn digest_inbox(&mut self, host: &mut impl Host<Work = W>) -> Result<(), Ending> {
        let mut inbox = mem::take(&mut self.inbox);
        inbox.consume(self.digest(host, inbox.bytes())?);
        self.inbox = inbox;
        Ok(())
    }

    /// Acts on as much of `bytes` as it can, and returns how much that was.
    #[inline]
    fn digest(&mut self, host: &mut impl Host<Work = W>, bytes: &[u8]) -> Result<usize, Ending> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let used = if let Some(direct) = self.direct.take() {
                self.continue_direct(host, direct, rest)?
            } else if let Some(fpdu) = self.decoder.peek(rest) {
                self.on_fpdu(host, &fpdu, rest)?
            } else {
                self.begin_direct(host, rest)?
            };
            if used == 0 {
                break;
            }
            self.decoder.advance(used);
            rest = &rest[used..];
        }
        Ok(bytes.len() - rest.len())
    }

    /// Verifies, checks and places one FPDU, in that order (RFC 5044 6, RFC 5041 7.1). Others of
    /// its message that follow it in `bytes` may go with it.
    #[inline]
    fn on_fpdu(
        &mut self,
        host: &mut impl Host<Work = W>,
        fpdu: &Fpdu<'_>,
        bytes: &[u8],
    ) -> Result<usize, Ending> {
        fpdu.verify().map_err(|error| {
            debug!(target: "iwarp::mpa", connection = self.config.id, %error, "bad FPDU");
            Ending::Violation(Terminate::new(error.into()))
        })?;
        if fpdu.contiguous().is_some_and(|segment| self.receive_short(host, segment)) {
            self.expect_large = false;
            return Ok(fpdu.wire().len());
        }
        self.on_segment(host, fpdu, bytes)
    }

    #[inline(never)]
    fn on_segment(
        &mut self,
        host: &mut impl Host<Work = W>,
        fpdu: &Fpdu<'_>,
        bytes: &[u8],
    ) -> Result<usize, Ending> {
        // No code is assigned to a segment shorter than its header.
        let origin = Origin::of(fpdu)
            .ok_or_else(|| Ending::Violation(Terminate::new(Cause::OPERATION_UNSPECIFIED)))?;
        let Some(segment) = self.admit(host, origin)? else { return Ok(0) };
        self.expect_large &= !segment.header.last && segment.len >= DIRECT_FROM;
        self.place(host, &segment, 0..segment.len, |from, sink| {
            fpdu.copy_to(origin.header.len() + from, sink)
        })?;
        self.deliver(host, &segment)?;
        let used = fpdu.wire().len();
        Ok(if segment.header.last { used } else { used + self.place_run(host, &segment, bytes, used)? })
    }

    /// With no CRC to wait for, a large segment may be placed as it arrives.
    #[inline]
    fn begin_direct(&mut self, host: &mut impl Host<Work = W>, bytes: &[u8]) -> Result<usize, Ending> {
        if self.decoder.framing() != Framing::default() {
            return Ok(0);
        }
        let Some(ulpdu_len @ DIRECT_FROM..) = self.decoder.ulpdu_len(bytes) else { return Ok(0) };
        let Some(header) = EncodedHeader::copy_from(&bytes[LENGTH_LEN..]) else { return Ok(0) };
        let Some(segment) = self.admit(host, Origin { header, ulpdu_len: ulpdu_len as u16 })? else {
            return Ok(0);
        };
        self.direct = Some(Direct { segment, placed: 0, trailer: pad_len(ulpdu_len) + CRC_LEN });
        self.expect_large = true;
        Ok(LENGTH_LEN + header.len())
    }

    fn continue_direct(
        &mut self,
        host: &mut impl Host<Work = W>,
        Direct { segment, placed, trailer }: Direct,
        bytes: &[u8],
    ) -> Result<usize, Ending> {
        let payload = bytes.len().min(segment.len - placed);
        let copy = |from: usize, sink: &mut [u8]| sink.copy_from_slice(&bytes[from - placed..][..sink.len()]);
        self.place(host, &segment, placed..placed + payload, copy)?;
        let skipped = trailer.min(bytes.len() - payload);
        match trailer - skipped {
            0 => self.deliver(host, &segment)?,
            trailer => self.direct = Some(Direct { segment, placed: placed + payload, trailer }),
        }
        Ok(payload + skipped)
    }
}
