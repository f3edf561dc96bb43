//! The sending half: picks messages, cuts them into FPDUs and hands those to TCP.

use std::io::IoSlice;

use iwarp_ddp::{Header, Segmenter, Stag, Target};
use iwarp_mpa::{MAX_MULPDU, Rtr};
use tracing::{Level, enabled, trace};

use super::outbox::Outbox;
use super::send_queue::State;
use super::{Half, Origin, Response, Scratch, Stream};
use crate::host::{Buffer, Ending, Host, Operation};
use crate::{AtomicRequest, AtomicResponse, Opcode, ReadRequest, RemoteAddress, Transport};

/// Payloads from this size on go from the user's memory. Smaller ones are cheaper copied together.
const LEND_FROM: usize = 16 * 1024;
/// So are whole messages below this size, if they have others to share a system call with. That doubles
/// the rate of 16 KiB messages, and gains nothing at 100 KiB.
const SHARE_BELOW: usize = 96 * 1024;
/// The most payloads in one write: 1 MiB of the largest.
const MAX_LENT: usize = 17;
/// Copied FPDUs are written once they are this many bytes, before they outgrow the cache.
const MAX_BATCH: usize = 512 * 1024;
/// A message up to this size is framed by the MSS last seen, which saves a system call.
const TRUST_MSS_UP_TO: usize = 512;

/// A message with a payload, part of which may have been framed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outgoing {
    segmenter: Segmenter,
    source: Source,
}

impl Outgoing {
    pub(super) fn is_response(&self) -> bool {
        matches!(self.source, Source::Response(..))
    }

    pub(super) fn request_bytes_framed(&self) -> u64 {
        if self.is_response() { 0 } else { self.segmenter.remaining().start as u64 }
    }
}

#[derive(Clone, Copy, Debug)]
enum Source {
    /// The buffer of the send queue's current request.
    Request,
    Response(ReadRequest, Origin),
}

/// What one call to `transmit` works with.
struct Turn<'a, T> {
    transport: &'a mut T,
    /// Framed and not yet written.
    batch: &'a mut Vec<u8>,
    /// The stream offset at which to stop.
    end: u64,
    asked_mss: bool,
    has_lent: bool,
}

impl<W: Buffer> Stream<W> {
    /// Sends what can be sent, and completes what TCP has taken. It stops framing at the first FPDU that
    /// ends `budget` bytes or more from the start. What TCP refuses of those stays in the stream's memory.
    pub fn transmit(
        &mut self,
        host: &mut impl Host<Work = W>,
        transport: &mut impl Transport,
        scratch: &mut Scratch,
        budget: usize,
    ) {
        if self.output == Half::Closed {
            return;
        }
        self.outbox.retry(transport);
        let end = self.outbox.encoder.offset().saturating_add(budget.max(1) as u64);
        let mut turn = Turn { transport, batch: &mut scratch.batch, end, asked_mss: false, has_lent: false };
        while self.outbox.is_clear() && self.outbox.encoder.offset() < turn.end && self.has_message() {
            if let Err(ending) = self.frame(host, &mut turn) {
                self.outbox.write_batch(turn.transport, turn.batch);
                self.end(host, ending);
            }
            if self.config.align_fpdus || turn.batch.len() >= MAX_BATCH {
                self.outbox.write_batch(turn.transport, turn.batch);
            }
        }
        self.outbox.write_batch(turn.transport, turn.batch);
        self.send_queue.retire(host, self.outbox.written());

        if !self.heard && !self.ended && self.nudge_at.is_none() && self.sent.fpdus > 0 {
            self.nudge_at = self.nudges.split_off_first().map(|wait| host.now() + *wait);
        }
        if self.outbox.has_failed() || self.ready_to_shut_down() {
            transport.shutdown();
            self.output = Half::Closed;
            self.settle(host, None);
        }
    }

    #[inline]
    pub(super) fn has_message(&self) -> bool {
        self.may_send()
            && (self.outgoing.is_some()
                || !self.responses.is_empty()
                || self.request_ready()
                || self.rtr_to_send.is_some()
                || self.terminate_to_send.is_some())
    }

    #[inline]
    fn request_ready(&self) -> bool {
        // A Read RTR takes a slot like any other Read.
        self.send_queue
            .has_ready(usize::from(self.negotiated.ord).saturating_sub(self.rtr_read_pending.into()))
    }

    /// Frames at least one FPDU, runs a local operation or ends the turn. Messages are never interleaved.
    #[inline]
    fn frame(
        &mut self,
        host: &mut impl Host<Work = W>,
        turn: &mut Turn<'_, impl Transport>,
    ) -> Result<(), Ending> {
        if let Some(outgoing) = self.outgoing.take() {
            return self.frame_payload(host, turn, outgoing);
        }
        if let Some(terminate) = self.terminate_to_send.take() {
            self.frame_untagged(turn, Opcode::Terminate, terminate.as_bytes());
        } else if let Some(rtr) = self.rtr_to_send.take() {
            self.frame_rtr(turn, rtr);
        } else if (self.respond_first || !self.request_ready())
            && let Some(response) = self.responses.pop_front()
        {
            self.respond_first = false;
            self.frame_response(host, turn, response)?;
        } else {
            self.respond_first = true;
            self.frame_request(host, turn)?;
        }
        Ok(())
    }

    fn frame_rtr(&mut self, turn: &mut Turn<'_, impl Transport>, rtr: Rtr) {
        let source = presentable(RemoteAddress::default(), 0);
        match rtr {
            Rtr::Send => self.frame_untagged(turn, Opcode::Send, &[]),
            Rtr::Write => self.frame_whole(turn, Opcode::Write, Opcode::Write.tagged(source), &[]),
            Rtr::Read => {
                let request = ReadRequest { sink: self.sink(), len: 0, source };
                self.frame_untagged(turn, Opcode::ReadRequest, &request.encode());
            }
        }
    }

    #[inline]
    fn frame_request(
        &mut self,
        host: &mut impl Host<Work = W>,
        turn: &mut Turn<'_, impl Transport>,
    ) -> Result<(), Ending> {
        let entry = self.send_queue.current();
        let len = entry.work.len() as u32;
        let msn = self.send_msn[crate::Queue::Request as usize].msn();
        let (opcode, header) = match entry.operation {
            Operation::Send { solicited, invalidate } => {
                let opcode = Opcode::send(solicited, invalidate.is_some());
                (opcode, opcode.untagged(self.next_msn(opcode), invalidate))
            }
            Operation::Write(to) | Operation::Immediate { write: Some(to), .. } => {
                (Opcode::Write, Opcode::Write.tagged(presentable(to, len)))
            }
            Operation::Immediate { data, solicited, .. } => {
                let opcode = if solicited { Opcode::ImmediateSolicited } else { Opcode::Immediate };
                self.frame_untagged(turn, opcode, &data.to_be_bytes());
                self.send_queue.advance(State::Framed(self.outbox.encoder.offset()));
                return Ok(());
            }
            Operation::Read(source) => {
                let request = ReadRequest { sink: self.sink(), len, source: presentable(source, len) };
                self.frame_untagged(turn, Opcode::ReadRequest, &request.encode());
                self.send_queue.advance(State::Awaiting { msn, placed: 0 });
                return Ok(());
            }
            Operation::Atomic(target, operation) => {
                let request = AtomicRequest { id: msn, target, operation };
                self.frame_untagged(turn, Opcode::AtomicRequest, &request.encode());
                self.send_queue.advance(State::Awaiting { msn, placed: 0 });
                return Ok(());
            }
            Operation::Local => {
                if !host.run_local(&mut entry.work) {
                    entry.state = State::Failed;
                    return Err(Ending::LocalFailure);
                }
                self.send_queue.advance(State::Answered(None));
                return Ok(());
            }
        };
        self.count(opcode, &header, len as usize);
        if self.frame_short(turn, &header, len as usize) {
            return Ok(());
        }
        self.frame_payload(
            host,
            turn,
            Outgoing { segmenter: Segmenter::new(header, len), source: Source::Request },
        )
    }

    /// Frames the current request if it is short and in one piece, which takes a third of the work.
    #[inline]
    fn frame_short(&mut self, turn: &mut Turn<'_, impl Transport>, header: &Header, len: usize) -> bool {
        if len == 0 || self.needs_mss(len) {
            return false;
        }
        let (encoder, batch) = (&mut self.outbox.encoder, &mut *turn.batch);
        let frame =
            |bytes: &[u8]| bytes.get(..len).map(|bytes| encoder.encode_parts(&header.encode(), bytes, batch));
        let framed = self.send_queue.current().work.read(0, frame).flatten().is_some();
        if framed {
            self.sent.fpdus += 1;
            self.send_queue.end_payload(self.outbox.encoder.offset());
        }
        framed
    }

    #[inline]
    fn needs_mss(&self, len: usize) -> bool {
        len + Header::UNTAGGED_LEN > self.mulpdu.min(TRUST_MSS_UP_TO)
    }

    fn frame_response(
        &mut self,
        host: &mut impl Host<Work = W>,
        turn: &mut Turn<'_, impl Transport>,
        response: Response,
    ) -> Result<(), Ending> {
        let done = match response {
            Response::Read(request, origin) => {
                let header = Opcode::ReadResponse.tagged(request.sink);
                self.count(Opcode::ReadResponse, &header, request.len as usize);
                let (segmenter, source) =
                    (Segmenter::new(header, request.len), Source::Response(request, origin));
                return self.frame_payload(host, turn, Outgoing { segmenter, source });
            }
            Response::Atomic(request, origin) => execute(host, &request, &origin)?,
            Response::AtomicDone(done) => done,
        };
        self.frame_untagged(turn, Opcode::AtomicResponse, &done.encode());
        Ok(())
    }

    /// Frames the next FPDUs of `outgoing`, and keeps it if there are more.
    #[inline(never)]
    fn frame_payload(
        &mut self,
        host: &mut impl Host<Work = W>,
        turn: &mut Turn<'_, impl Transport>,
        mut outgoing: Outgoing,
    ) -> Result<(), Ending> {
        let remaining = outgoing.segmenter.remaining();
        let offset = self.outbox.encoder.offset();
        // A message that does not fit waits for the next turn, or each would be cut into two writes.
        if turn.has_lent && remaining.start == 0 && offset + remaining.len() as u64 > turn.end {
            (turn.end, self.outgoing) = (offset, Some(outgoing));
            return Ok(());
        }
        if !turn.asked_mss && self.needs_mss(remaining.len()) {
            turn.asked_mss = true;
            self.mulpdu =
                self.negotiated.send.mulpdu(self.config.fpdu_size.unwrap_or_else(|| turn.transport.mss()));
        }
        let company = !turn.batch.is_empty() || !self.responses.is_empty() || self.send_queue.unsent() > 1;
        let lend = !(company && remaining.end < SHARE_BELOW);
        let (outbox, segmenter) = (&mut self.outbox, &mut outgoing.segmenter);
        let mut cutter =
            Cutter { outbox, turn, segmenter, mulpdu: self.mulpdu, one: self.config.align_fpdus };
        self.sent.fpdus += match outgoing.source {
            // An empty message touches no memory, and its STag is not checked (RFC 5040 5.2.1).
            _ if remaining.is_empty() => cutter.cut(&[], false),
            Source::Request => {
                let entry = self.send_queue.current();
                let framed = match entry.work.read(remaining.start, |bytes| cutter.cut(bytes, lend)) {
                    Some(0) => cutter.gather(&entry.work),
                    framed => framed,
                };
                framed.ok_or_else(|| {
                    entry.state = State::Failed;
                    Ending::LocalFailure
                })?
            }
            // The STag is checked again for every loan, since it may have been revoked meanwhile.
            Source::Response(request, origin) => {
                let (rest, crc) = (request.after(remaining.start as u32), self.negotiated.send.crc);
                host.read_tagged(rest.source, remaining.len(), |bytes, steady| {
                    cutter.cut(bytes, lend && (steady || !crc))
                })
                .map_err(|error| origin.read_fault(error.in_request(), &rest))?
            }
        };

        if !outgoing.segmenter.is_done() {
            self.outgoing = Some(outgoing);
        } else if let Source::Request = outgoing.source {
            self.send_queue.end_payload(self.outbox.encoder.offset());
        }
        Ok(())
    }

    fn frame_untagged(&mut self, turn: &mut Turn<'_, impl Transport>, opcode: Opcode, body: &[u8]) {
        let header = opcode.untagged(self.next_msn(opcode), None);
        self.frame_whole(turn, opcode, header, body);
    }

    /// Frames a message that fits the smallest MULPDU.
    fn frame_whole(
        &mut self,
        turn: &mut Turn<'_, impl Transport>,
        opcode: Opcode,
        header: Header,
        body: &[u8],
    ) {
        self.count(opcode, &header, body.len());
        self.sent.fpdus += 1;
        self.outbox.encoder.encode_parts(&header.encode(), body, turn.batch);
    }

    #[inline(always)]
    fn count(&mut self, opcode: Opcode, header: &Header, len: usize) {
        if enabled!(target: "iwarp::rdmap", Level::TRACE) {
            trace_sending(self.config.id, opcode, header.target, len);
        }
        self.sent.count(opcode);
    }

    #[inline]
    fn next_msn(&mut self, opcode: Opcode) -> u32 {
        opcode.queue().map_or(0, |queue| self.send_msn[queue as usize].advance())
    }

    #[inline]
    fn sink(&self) -> RemoteAddress {
        RemoteAddress::new(self.config.sink_stag, 0)
    }
}

/// Apart, so that its callers stay small enough to be inlined.
#[cold]
fn trace_sending(connection: u64, opcode: Opcode, to: Target, len: usize) {
    trace!(target: "iwarp::rdmap", connection, %opcode, ?to, len, "sending");
}

/// An empty message's STag means nothing, but Chelsio adapters refuse 0 even there.
#[inline]
fn presentable(at: RemoteAddress, len: u32) -> RemoteAddress {
    if len == 0 && at.stag == Stag(0) { RemoteAddress::new(Stag(1), at.offset) } else { at }
}

pub(super) fn execute(
    host: &mut impl Host,
    request: &AtomicRequest,
    origin: &Origin,
) -> Result<AtomicResponse, Ending> {
    let original =
        host.atomic(request.target, request.operation).map_err(|error| origin.fault(error.in_request()))?;
    Ok(AtomicResponse { id: request.id, original })
}

/// Turns lent bytes of one message into FPDUs. Each method returns how many it made.
struct Cutter<'a, 'b, T> {
    outbox: &'a mut Outbox,
    turn: &'a mut Turn<'b, T>,
    segmenter: &'a mut Segmenter,
    mulpdu: usize,
    /// Stop after one FPDU.
    one: bool,
}

impl<T: Transport> Cutter<'_, '_, T> {
    /// Frames the segments that lie wholly in `bytes`, the message from its first unsent byte on.
    #[inline]
    fn cut(&mut self, mut bytes: &[u8], lend: bool) -> u64 {
        let in_one_piece = !self.outbox.encoder.framing().markers;
        if lend && in_one_piece && self.segmenter.next_len(self.mulpdu) >= LEND_FROM {
            return self.lend(bytes);
        }
        let mut count = 0;
        while let Some((header, payload)) = self.take(&mut bytes, count) {
            self.outbox.encoder.encode_parts(&header.encode(), payload, self.turn.batch);
            count += 1;
        }
        count as u64
    }

    /// Writes the batch so far and the new FPDUs in one call, with the payloads straight from `bytes`.
    fn lend(&mut self, mut bytes: &[u8]) -> u64 {
        let mut lent: [(usize, &[u8]); MAX_LENT] = [(0, &[]); MAX_LENT];
        let mut count = 0;
        while count < MAX_LENT
            && let Some((header, payload)) = self.take(&mut bytes, count)
        {
            lent[count] =
                (self.outbox.encoder.encode_around(&header.encode(), payload, self.turn.batch), payload);
            count += 1;
        }
        if count > 0 {
            let mut pieces = [IoSlice::new(&[]); 2 * MAX_LENT + 1];
            let mut from = 0;
            for (pair, (gap, payload)) in pieces.chunks_exact_mut(2).zip(&lent[..count]) {
                (pair[0], pair[1]) = (IoSlice::new(&self.turn.batch[from..*gap]), IoSlice::new(payload));
                from = *gap;
            }
            pieces[2 * count] = IoSlice::new(&self.turn.batch[from..]);
            self.outbox.write(self.turn.transport, &mut pieces[..=2 * count]);
            self.turn.batch.clear();
            self.turn.has_lent = true;
        }
        count as u64
    }

    #[inline]
    fn take<'p>(&mut self, bytes: &mut &'p [u8], taken: usize) -> Option<(Header, &'p [u8])> {
        let full = self.outbox.encoder.offset() >= self.turn.end || self.turn.batch.len() >= MAX_BATCH;
        if taken > 0 && (self.one || full) {
            return None;
        }
        let payload = bytes.split_off(..self.segmenter.next_len(self.mulpdu))?;
        self.segmenter.next(self.mulpdu).map(|(header, _)| (header, payload))
    }

    /// Frames one segment that spans pieces of a gather list.
    fn gather(&mut self, buffer: &impl Buffer) -> Option<u64> {
        let (header, mut range) = self.segmenter.next(self.mulpdu)?;
        debug_assert!(range.len() <= MAX_MULPDU);
        let mut fpdu = self.outbox.encoder.begin(header.wire_len() + range.len(), self.turn.batch);
        fpdu.put(&header.encode());
        while !range.is_empty() {
            range.start += buffer.read(range.start, |run| {
                let run = &run[..run.len().min(range.len())];
                fpdu.put(run);
                run.len()
            })?;
        }
        fpdu.finish();
        Some(1)
    }
}
