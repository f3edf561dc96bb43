//! What a verified segment means: its checks, its placement, and the delivery of its message.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::{mem, slice};

use iwarp_ddp::{Header, Stag, TaggedBuffer, Target, UntaggedQueue};
use iwarp_mpa::{Role, Rtr};
use tracing::trace;

use super::send_queue::State;
use super::transmit::execute;
use super::{Origin, Response, Stream};
use crate::host::{Buffer, Ending, Host, Received};
use crate::{AtomicRequest, AtomicResponse, Cause, Opcode, Queue, ReadRequest, RemoteAddress, Terminate};

/// The longest Terminate that RFC 5040 describes has 52 bytes. Peers may append more.
const MAX_TERMINATE_LEN: usize = 1024;
/// How far holes may run ahead of data. Otherwise a few bytes could have whole buffers zeroed.
const MAX_UNFILLED: usize = 16 << 20;

/// A segment that has passed its checks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Incoming {
    pub(super) header: Header,
    /// The length of the payload.
    pub(super) len: usize,
    pub(super) opcode: Opcode,
    origin: Origin,
    sink: Sink,
}

/// Where a segment's payload goes.
#[derive(Clone, Copy, Debug)]
enum Sink {
    /// A tagged buffer, which the host checks at each loan.
    Tagged(RemoteAddress),
    /// The oldest outstanding Read, from this offset on.
    Read(usize),
    Receive(usize),
    Assembly(Queue, usize),
    /// The segment is an RTR or the answer to one, which the application never sees.
    Rtr,
}

impl<W: Buffer> Stream<W> {
    /// Runs the checks of RFC 5041 7.1 and RFC 5040 7.2. `None` means that a Send waits for a receive.
    #[inline]
    pub(super) fn admit(
        &mut self,
        host: &mut impl Host<Work = W>,
        origin: Origin,
    ) -> Result<Option<Incoming>, Ending> {
        let header = origin.header.decode();
        let len = usize::from(origin.ulpdu_len) - header.wire_len();
        trace!(target: "iwarp::ddp", connection = self.config.id, ?header, len, "segment");
        let checked = opcode_of(&header).and_then(|opcode| {
            let sink = match header.target {
                Target::Tagged { stag, offset } if opcode == Opcode::Write => {
                    Some(Sink::Tagged(RemoteAddress::new(stag, offset)))
                }
                Target::Tagged { stag, offset } => {
                    Some(self.admit_response(RemoteAddress::new(stag, offset), len)?)
                }
                Target::Untagged { msn, offset, .. } => {
                    self.admit_untagged(host, opcode, msn, offset, len)?
                }
            };
            Ok(sink.map(|sink| Incoming { header, len, origin, opcode, sink }))
        });
        let segment = checked.map_err(|cause| origin.fault(cause))?;
        if let Some(segment) = &segment {
            self.clear_hole(host, segment)?;
        }
        Ok(segment)
    }

    /// Segments may come in any order, so a message may have holes. Those are zeroed, or the buffer's
    /// old contents, perhaps another peer's, would pass for part of the message (RFC 5042 6.3.2).
    #[inline]
    fn clear_hole(&mut self, host: &mut impl Host<Work = W>, segment: &Incoming) -> Result<(), Ending> {
        let (reach, start, from_zero) = match segment.sink {
            Sink::Receive(start) => (&mut self.reach.0, start, Sink::Receive(0)),
            Sink::Read(start) => (&mut self.reach.1, start, Sink::Read(0)),
            _ => return Ok(()),
        };
        let hole = *reach..start;
        *reach = hole.start.max(start + segment.len);
        let outside = if segment.opcode.is_send() { Cause::INVALID_OFFSET } else { Cause::BOUNDS };
        self.unfilled = self.unfilled.saturating_sub(segment.len) + hole.len();
        if self.unfilled > MAX_UNFILLED {
            return Err(segment.origin.fault(outside));
        }
        self.place(host, &Incoming { sink: from_zero, ..*segment }, hole, |_, sink| sink.fill(0))
    }

    /// A Read Response must fit the oldest Read; a peer has no other way into a Read's buffer.
    #[inline]
    fn admit_response(&mut self, at: RemoteAddress, len: usize) -> Result<Sink, Cause> {
        let (sink, capacity) = match self.rtr_read_pending {
            true => (Sink::Rtr, 0),
            false => {
                (Sink::Read(0), self.send_queue.oldest(true).ok_or(Cause::UNEXPECTED_OPCODE)?.work.len())
            }
        };
        // An empty tagged segment's address is never checked (RFC 5041 5.2).
        if len == 0 {
            return Ok(sink);
        }
        if at.stag != self.config.sink_stag {
            return Err(Cause::INVALID_STAG);
        }
        Ok(Sink::Read(TaggedBuffer { base: 0, len: capacity }.locate(at.offset, len)?.start))
    }

    #[inline]
    fn admit_untagged(
        &mut self,
        host: &mut impl Host<Work = W>,
        opcode: Opcode,
        msn: u32,
        offset: u32,
        len: usize,
    ) -> Result<Option<Sink>, Cause> {
        let queue = opcode.queue().ok_or(Cause::UNEXPECTED_OPCODE)?;
        self.receive_msn[queue as usize].check(msn)?;
        let first = self.received.fpdus == 0;
        match queue {
            Queue::Send
                if first && (opcode, offset, len) == (Opcode::Send, 0, 0) && self.awaits(Rtr::Send) =>
            {
                return Ok(Some(Sink::Rtr));
            }
            Queue::Send if self.receiving.is_none() => {
                self.receiving = host.take_receive();
                if self.receiving.is_none() {
                    return self.stall(host).map(|()| None);
                }
                self.stalled = None;
            }
            // Hardware opens with an empty Read even in revision 1, whatever the IRD.
            Queue::Request if self.inbound_reads() >= usize::from(self.negotiated.ird).max(first.into()) => {
                return Err(Cause::NO_BUFFER);
            }
            Queue::AtomicResponse if self.send_queue.oldest(false).is_none() => return Err(Cause::NO_BUFFER),
            _ => {}
        }
        Ok(Some(match &self.receiving {
            Some(work) if opcode.is_send() => {
                Sink::Receive(UntaggedQueue::locate(offset, len, work.len())?.start)
            }
            _ => {
                let range =
                    UntaggedQueue::locate(offset, len, opcode.fixed_len().unwrap_or(MAX_TERMINATE_LEN))?;
                let assembly = &mut self.assembling[queue as usize];
                assembly.resize(assembly.len().max(range.end), 0);
                Sink::Assembly(queue, range.start)
            }
        }))
    }

    fn awaits(&self, rtr: Rtr) -> bool {
        self.negotiated.role == Role::Responder && self.negotiated.rtr == Some(rtr)
    }

    #[inline]
    fn inbound_reads(&self) -> usize {
        self.responses.len() + usize::from(self.outgoing.is_some_and(|outgoing| outgoing.is_response()))
    }

    #[cold]
    fn stall(&mut self, host: &mut impl Host<Work = W>) -> Result<(), Cause> {
        let now = host.now();
        let deadline = *self.stalled.get_or_insert(now.checked_add(self.config.receive_wait));
        if self.closing || deadline.is_some_and(|deadline| deadline <= now) {
            Err(Cause::NO_BUFFER)
        } else {
            Ok(())
        }
    }

    /// Places part of the payload. `copy` fills a slice with the payload from a given offset on.
    #[inline]
    pub(super) fn place(
        &mut self,
        host: &mut impl Host<Work = W>,
        segment: &Incoming,
        mut range: Range<usize>,
        copy: impl Fn(usize, &mut [u8]),
    ) -> Result<(), Ending> {
        let ends_write = segment.header.last && segment.opcode == Opcode::Write && range.end == segment.len;
        while !range.is_empty() {
            range.start += self.lend_sink(host, segment, range.start, |sink| {
                let len = sink.len().min(range.len());
                match ends_write {
                    true => end_write(&mut sink[..len], range.start, &copy),
                    false => copy(range.start, &mut sink[..len]),
                }
                len
            })?;
        }
        Ok(())
    }

    /// Lends memory for the payload from its byte number `from` on.
    #[inline]
    pub(super) fn lend_sink<R>(
        &mut self,
        host: &mut impl Host<Work = W>,
        segment: &Incoming,
        from: usize,
        f: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R, Ending> {
        let lent = match segment.sink {
            Sink::Tagged(at) => {
                let lent = host.write_tagged(at + from as u64, segment.len - from, f);
                return lent.map_err(|error| segment.origin.fault(error.in_placement()));
            }
            Sink::Read(start) => self.send_queue.oldest(true).and_then(|entry| {
                let lent = entry.work.write(start + from, f);
                if lent.is_none() {
                    entry.state = State::Failed;
                }
                lent
            }),
            Sink::Receive(start) => self.receiving.as_mut().and_then(|work| work.write(start + from, f)),
            Sink::Assembly(queue, start) => Some(f(&mut self.assembling[queue as usize][start + from..])),
            Sink::Rtr => None,
        };
        lent.ok_or(Ending::LocalFailure)
    }

    /// Accounts for a placed segment and, if it is the last of its message, acts on the message.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        host: &mut impl Host<Work = W>,
        segment: &Incoming,
    ) -> Result<(), Ending> {
        let Incoming { header, opcode, origin, sink, len } = *segment;
        if !self.heard {
            (self.heard, self.nudge_at) = (true, None);
            self.rtr_deadline.take_if(|_| !self.rtr_read_pending);
        }
        self.received.fpdus += 1;
        self.mid_message = !header.last;
        match sink {
            Sink::Tagged(_) => self.write_len.0 = self.write_len.0.saturating_add(len as u32),
            Sink::Read(_) => return self.on_read_response(segment),
            _ => {}
        }
        if !header.last {
            return Ok(());
        }
        trace!(target: "iwarp::rdmap", connection = self.config.id, %opcode, "received");
        self.received.count(opcode);
        if let Some(queue) = opcode.queue() {
            self.receive_msn[queue as usize].advance();
        }
        match (sink, header.target) {
            (Sink::Tagged(_), _) => self.write_len = (0, self.write_len.0),
            (Sink::Receive(start), Target::Untagged { ulp_word, .. }) => {
                let invalidated = opcode.invalidates().then_some(Stag(ulp_word));
                if let Some(stag) = invalidated {
                    host.invalidate(stag).map_err(|_| origin.fault(Cause::CANNOT_INVALIDATE))?;
                }
                self.complete_receive(
                    host,
                    opcode,
                    Received { len: (start + len) as u32, invalidated, ..Received::default() },
                );
            }
            (Sink::Assembly(queue, start), _) => {
                let mut body = mem::take(&mut self.assembling[queue as usize]);
                self.on_message(host, opcode, origin, &body[..start + len])?;
                body.clear();
                self.assembling[queue as usize] = body;
            }
            _ => (self.rtr_read_pending, self.rtr_deadline) = (false, None),
        }
        Ok(())
    }

    #[inline]
    fn on_read_response(&mut self, segment: &Incoming) -> Result<(), Ending> {
        self.send_queue.count_read(segment.len);
        let Some(entry) = self.send_queue.oldest(true) else { return Ok(()) };
        let State::Awaiting { placed, .. } = &mut entry.state else { return Ok(()) };
        *placed += segment.len as u64;
        // A Response of the wrong length would pass off old bytes as read (RFC 5040 5.2.2).
        let len = entry.work.len() as u64;
        if *placed > len || segment.header.last && (*placed).min(self.reach.1 as u64) < len {
            entry.state = State::Failed;
            return Err(segment.origin.fault(Cause::OPERATION_UNSPECIFIED));
        }
        if segment.header.last {
            self.send_queue.answer(true, None);
            self.reach.1 = 0;
        }
        Ok(())
    }

    #[inline]
    fn complete_receive(&mut self, host: &mut impl Host<Work = W>, opcode: Opcode, received: Received) {
        (self.write_len.1, self.reach.0) = (0, 0);
        if let Some(work) = self.receiving.take() {
            host.receive_done(work, Ok(Received { solicited: opcode.is_solicited(), ..received }));
        }
    }

    /// Acts on a message that consists of an RDMAP header.
    fn on_message(
        &mut self,
        host: &mut impl Host<Work = W>,
        opcode: Opcode,
        origin: Origin,
        body: &[u8],
    ) -> Result<(), Ending> {
        let malformed = || origin.fault(Cause::OPERATION_UNSPECIFIED);
        if self.closing && opcode.queue() == Some(Queue::Request) {
            // Answering would let the peer put off the close for ever, and our FIN tells it not to wait. But
            // while that FIN waits for the peer's answers, the peer's may be waiting for ours.
            if self.send_queue.is_drained() {
                return Ok(());
            }
            self.serving_late = true;
        }
        match opcode {
            Opcode::Terminate => return Err(Ending::Terminated(Terminate::from_bytes(body))),
            Opcode::ReadRequest => {
                let request = ReadRequest::parse(body).ok_or_else(malformed)?;
                if request.len > 0 {
                    if self.negotiated.ird == 0 {
                        return Err(origin.fault(Cause::NO_BUFFER));
                    }
                    host.read_tagged(request.source, request.len as usize, |_, _| ())
                        .map_err(|error| origin.read_fault(error.in_request(), &request))?;
                }
                self.responses.push_back(Response::Read(request, origin));
            }
            Opcode::AtomicRequest if body.len() < AtomicRequest::LEN => return Err(malformed()),
            Opcode::AtomicRequest if self.negotiated.ird == 0 => return Err(origin.fault(Cause::NO_BUFFER)),
            Opcode::AtomicRequest => {
                let request =
                    AtomicRequest::parse(body).ok_or_else(|| origin.fault(Cause::UNEXPECTED_OPCODE))?;
                let done =
                    self.responses.iter().filter(|response| matches!(response, Response::AtomicDone(_)));
                let response = match done.count() == self.inbound_reads() {
                    true => Response::AtomicDone(execute(host, &request, &origin)?),
                    false => Response::Atomic(request, origin),
                };
                self.responses.push_back(response);
            }
            Opcode::AtomicResponse => {
                let AtomicResponse { id, original } = AtomicResponse::parse(body).ok_or_else(malformed)?;
                let entry = self.send_queue.oldest(false).ok_or_else(malformed)?;
                if entry.state != (State::Awaiting { msn: id, placed: 0 }) {
                    return Err(malformed());
                }
                if store(&mut entry.work, &original.to_ne_bytes()).is_none() {
                    entry.state = State::Failed;
                    return Err(Ending::LocalFailure);
                }
                self.send_queue.answer(false, Some(original));
            }
            _ => {
                let immediate = Some(u64::from_be_bytes(body.try_into().map_err(|_| malformed())?));
                self.complete_receive(
                    host,
                    opcode,
                    Received { len: self.write_len.1, immediate, ..Received::default() },
                );
            }
        }
        Ok(())
    }
}

/// Has `copy` fill `sink` from payload byte `from` on. Programs spin on the last byte of a Write, and then
/// trust the rest.
#[inline]
pub(super) fn end_write(sink: &mut [u8], from: usize, copy: impl Fn(usize, &mut [u8])) {
    if let Some((last, rest)) = sink.split_last_mut() {
        copy(from, rest);
        fence(Ordering::Release);
        copy(from + rest.len(), slice::from_mut(last));
    }
}

/// Checks the fields that need no state: both versions, the queue and the opcode.
#[inline]
fn opcode_of(header: &Header) -> Result<Opcode, Cause> {
    header.check_version()?;
    let queue = match header.target {
        Target::Tagged { .. } => None,
        Target::Untagged { queue, .. } => Some(Queue::from_number(queue).ok_or(Cause::INVALID_QUEUE)?),
    };
    if header.ulp_control >> 6 != crate::VERSION {
        return Err(Cause::RDMAP_VERSION);
    }
    Opcode::from_control(header.ulp_control)
        .filter(|opcode| opcode.queue() == queue)
        .ok_or(Cause::UNEXPECTED_OPCODE)
}

/// Puts `bytes` at the start of `buffer`, if they fit.
fn store(buffer: &mut impl Buffer, bytes: &[u8]) -> Option<()> {
    let mut stored = 0;
    while stored < bytes.len() && buffer.len() >= bytes.len() {
        stored += buffer.write(stored, |run| {
            run.iter_mut().zip(&bytes[stored..]).map(|(to, from)| *to = *from).count()
        })?;
    }
    Some(())
}
