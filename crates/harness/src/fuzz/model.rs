//! What the RFCs demand of a far end that receives some frames. Where they leave room, so does this.

use std::collections::VecDeque;
use std::ops::Range;

use iwarp_capture::Level;
use iwarp_ddp::{Header, Target};
use iwarp_rdmap::{AtomicRequest, Queue, Segment};

use super::demand::{Demand, Flaw};
use super::memory::{Assembly, Buffer, Memory, Reach, Right};
use super::script::BufferName;
use super::service::{Program, Service, Stage};
use super::words::{Operation, WORD, Words};
use crate::lawful::BadFrame::{self, *};
use crate::{Opcode, ReadRequest, RemoteAddress, Stag};

/// An address that no peer has handed out.
pub(super) const UNKNOWN: RemoteAddress = RemoteAddress::new(Stag(0x7ead_be01), 0x4000);
/// No receive queue is this deep, so an MSN that far ahead has no buffer anywhere.
const BEYOND_QUEUES: u32 = 1 << 20;
/// The longest ULPDU that a sender may make (RFC 5044 3).
const MAX_ULPDU: usize = 64_768;
/// The model keeps the bytes that each Read should return, so it follows only this many beyond the IRD.
const MAX_EXCESS_READS: usize = 64;

/// What is wrong with an FPDU's MPA fields.
#[derive(Clone, Copy)]
pub(super) struct Framing {
    pub(super) length: bool,
    pub(super) crc: bool,
    pub(super) marker: bool,
}

/// An answer that the far end's RDMAP layer owes.
pub(super) enum Answer {
    /// `level` says how firmly the RFCs prescribe the bytes.
    Read { sink: RemoteAddress, source: Option<(BufferName, usize)>, bytes: Vec<Option<u8>>, level: Level },
    /// There is no `operation` to judge if a Write may have come between.
    Atomic { id: u32, operation: Option<Operation> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Write,
    Response,
    Read,
    Atomic,
}

pub(super) struct Model {
    pub(super) demand: Demand,
    pub(super) memory: Memory,
    pub(super) words: Words,
    pub(super) service: Service,
    pub(super) answers: VecDeque<Answer>,
    /// How many Reads and atomics the far end serves at once.
    pub(super) ird: usize,
    /// Whether this side serves Reads.
    serves_reads: bool,
    msn: [u32; 4],
    /// The messages under way on the queues for Sends and for requests.
    assemblies: [Assembly; 2],
    /// The opcode and STag of a message whose last segment is still to come.
    unfinished: Option<(Opcode, u32)>,
    /// Whether the latest message has had any payload so far.
    has_payload: bool,
}

impl Model {
    pub(super) fn new(
        service: Service,
        memory: Memory,
        msn: [u32; 4],
        ird: usize,
        serves_reads: bool,
    ) -> Self {
        let (demand, words, answers, assemblies, unfinished, has_payload) = Default::default();
        Self {
            demand,
            memory,
            words,
            service,
            answers,
            ird,
            serves_reads,
            msn,
            assemblies,
            unfinished,
            has_payload,
        }
    }

    /// The MSN that the far end expects on its next Read Request.
    pub(super) fn read_msn(&self) -> u32 {
        self.msn[Queue::Request as usize]
    }

    pub(super) fn is_owed(&self) -> bool {
        self.service.owes() || !self.answers.is_empty()
    }

    /// Whether plain frames can take the connection further.
    pub(super) fn can_go_on(&self) -> bool {
        !self.demand.is_final() && !self.service.is_lost && self.unfinished.is_none()
    }

    /// The far end has sent all that it owed.
    pub(super) fn settle(&mut self) {
        self.memory.settle();
        if let Some(own) = self.memory.named_mut(BufferName::Own).filter(|own| own.valid == Right::Maybe) {
            own.valid = Right::No;
        }
        if !self.service.is_lost {
            self.demand = Demand::default();
        }
    }

    /// Takes note of a frame that this side sends.
    pub(super) fn feed(&mut self, ulpdu: &[u8], framing: Framing) {
        if self.demand.is_final() {
            if self.demand.follow() {
                self.go_blind();
            }
            return;
        }
        let (segment, is_first) = (Segment::parse(ulpdu), self.unfinished.is_none());
        if framing.crc {
            self.demand.flaw("bad-crc", &[Crc]);
        }
        self.demand.has_wrong_marker |= framing.marker;
        if ulpdu.len() > MAX_ULPDU {
            self.demand.doubt("an overlong ULPDU");
        }
        match &segment {
            _ if framing.length => self.demand.stall("a wrong length field"),
            None if ulpdu.is_empty() => self.demand.flaw("short-ulpdu", &[EmptyUlpdu]),
            None => self.demand.flaw("short-ulpdu", &[ShortUlpdu]),
            Some(segment) => self.segment(segment),
        }
        self.demand.close_frame(segment, is_first);
        if self.demand.is_unsettled() && self.demand.undeliverable.is_none() {
            self.go_blind();
        }
    }

    /// This side closes, after which the far end may stop wherever it is.
    pub(super) fn abandon(&mut self) {
        if self.unfinished.is_some() && self.demand.is_clear() && !self.is_owed() {
            return self.demand.cut_short();
        }
        self.demand.unsettle("a close");
        self.go_blind();
    }

    /// The far end may have acted on frames whose effects this model has not followed.
    fn go_blind(&mut self) {
        self.service.lose();
        self.memory.spared = None;
        self.disturb(|_, _| true);
    }

    /// The far end may refuse this, and if it does not, its program may do anything.
    fn confuse(&mut self, what: &'static str) {
        self.demand.doubt(what);
        self.service.lose();
    }

    /// A Read or atomic that has not been answered may or may not see a later change (RFC 5040 5.5).
    fn disturb(&mut self, overlaps: impl Fn(BufferName, Range<usize>) -> bool) {
        for answer in &mut self.answers {
            match answer {
                Answer::Read { source, bytes, .. } => {
                    if source.take_if(|(name, start)| overlaps(*name, *start..*start + bytes.len())).is_some()
                    {
                        bytes.fill(None);
                    }
                }
                Answer::Atomic { operation, .. } => {
                    if let Some(lost) =
                        operation.take_if(|it| overlaps(BufferName::Open, it.start..it.start + WORD))
                    {
                        self.words.forget(lost.start..lost.start + WORD);
                    }
                }
            }
        }
    }

    fn segment(&mut self, segment: &Segment<'_>) {
        let Segment { header: Header { target, last, version, .. }, payload } = *segment;
        if version != 1 {
            let tagged = segment.header.is_tagged();
            self.demand.flaw("ddp-version", if tagged { &[TaggedVersion] } else { &[UntaggedVersion] });
        }
        let (queue, word) = match target {
            Target::Tagged { stag, .. } => (None, stag.0),
            Target::Untagged { queue, ulp_word, .. } => (Some(queue), ulp_word),
        };
        let fitting = segment.opcode().filter(|opcode| opcode.queue().map(|queue| queue as u32) == queue);
        let rdmap_flaws = [
            (segment.version() > 1, "rdmap-version", &[RdmapVersion]),
            (segment.opcode().is_none(), "opcode", &[BadFrame::Opcode]),
            (segment.opcode().is_some() && fitting.is_none() && queue < Some(4), "queue", &[Misplaced]),
        ];
        for (_, rule, kinds) in rdmap_flaws.into_iter().filter(|(applies, ..)| *applies) {
            self.demand.flaw(rule, kinds);
            if !last {
                self.demand.unsettle("a flaw that RDMAP need not see before the last segment");
            }
        }
        if segment.version() == 0 {
            self.demand.may_object("RDMAP version 0", &[RdmapVersion]);
        }

        // DDP makes its own checks whatever the opcode is, so the review goes on with one that fits.
        let opcode = match (fitting, queue) {
            (Some(opcode), _) => opcode,
            (_, None) => Opcode::Write,
            (_, Some(0)) => Opcode::Send,
            (_, Some(1)) => Opcode::ReadRequest,
            (_, Some(2 | 3)) => return self.demand.excuse(&[Msn, TooLong]),
            (_, Some(_)) => return self.demand.flaw("queue", &[BadFrame::Queue]),
        };
        let key = (opcode, if queue.is_none() || opcode.invalidates() { word } else { 0 });
        self.has_payload = self.has_payload && self.unfinished.is_some() || !payload.is_empty();
        // An empty message takes exactly one segment (RFC 5041 5.2).
        if last && self.unfinished.is_some() && !self.has_payload {
            self.demand.doubt("an empty message of several segments");
        }
        match self.unfinished {
            Some(open) if open != key => self.confuse("a message inside another"),
            _ => self.unfinished = (!last).then_some(key),
        }
        match target {
            Target::Tagged { stag, offset } if opcode == Opcode::Write => {
                self.write(RemoteAddress::new(stag, offset), payload);
            }
            Target::Tagged { stag, offset } => self.response(RemoteAddress::new(stag, offset), payload, last),
            Target::Untagged { msn, offset, .. } => {
                self.untagged(segment, opcode, msn, offset as usize, Stag(word))
            }
        }
    }

    /// Checks an access to the far end's memory. Returns where it lands, if it may be carried out.
    fn access(
        &mut self,
        access: Access,
        at: RemoteAddress,
        len: usize,
    ) -> Option<(BufferName, Range<usize>)> {
        type Kinds = &'static [BadFrame];
        let is_asked = self.service.response.is_some();
        let (rules, [stag, rights, past_end, wraps]): (_, [Kinds; 4]) = match access {
            Access::Write => (["stag", "write"], [&[BadFrame::Stag], &[Rights], &[Bounds], &[Wrap]]),
            Access::Response if is_asked => (["stag", "response"], [&[Response]; 4]),
            Access::Response => (["stag", "response"], [&[Unsolicited]; 4]),
            Access::Read => {
                (["read-source", "read"], [&[SourceStag], &[SourceRights], &[SourceBounds], &[SourceWrap]])
            }
            Access::Atomic => (
                ["atomic-stag", "atomic"],
                [&[AtomicStag], &[AtomicRights], &[AtomicBounds], &[AtomicBounds, SourceWrap]],
            ),
        };
        let Some(buffer) = self.memory.find(at) else {
            let may_be_unshown = !self.memory.is_complete && self.memory.is_near_known(at.stag);
            if may_be_unshown || self.memory.doubtful.contains(&at.stag) {
                self.demand.unsettle("an STag that may be valid");
            }
            self.demand.flaw(rules[0], stag);
            // A guess may hit a region that was never shown, and fail one of its checks instead.
            if ![UNKNOWN.stag, Stag(0), Stag(!0)].contains(&at.stag) {
                self.demand.excuse(&[rights, past_end, wraps].concat());
            } else if at.offset.checked_add(len as u64).is_none() {
                self.demand.excuse(wraps);
            }
            return None;
        };
        let right = match access {
            Access::Response if is_asked => Right::Yes,
            Access::Write | Access::Response => buffer.write,
            Access::Read => buffer.read,
            Access::Atomic => buffer.atomic,
        };
        let (name, reach, valid) = (buffer.name, buffer.reach(at.offset, len), buffer.valid);
        let overrun = |kinds| Flaw { rule: rules[1], kinds, is_overrun: true };
        match reach {
            Reach::PastEnd => self.demand.add(overrun(past_end)),
            Reach::Wraps => self.demand.add(overrun(wraps)),
            Reach::InMargin => self.demand.unsettle("an address that may be in the buffer's region"),
            Reach::Inside(_) => {}
        }
        if valid == Right::No {
            self.demand.flaw(rules[0], stag);
        }
        if right == Right::No {
            self.demand.flaw("rights", rights);
        }
        // rping may have revoked the STag of a finished Read, or never have opened it to this access.
        if matches!(right, Right::Maybe | Right::Tried) || valid == Right::Maybe {
            self.demand.may_object("an access that may not be granted", &[stag, rights].concat());
        }
        // Other flaws, such as a bad CRC or opcode, may be found only after the payload has been placed.
        if access != Access::Read && (right == Right::No || matches!(reach, Reach::PastEnd | Reach::Wraps)) {
            self.memory.spare(at, len);
        }
        let Reach::Inside(range) = reach else { return None };
        // A server's sink keeps its rights only while its Read is outstanding.
        if is_asked
            && right == Right::Maybe
            && let Some(sink) = self.memory.named_mut(name)
        {
            match access {
                Access::Write => sink.write = Right::Tried,
                Access::Read => sink.read = Right::Tried,
                Access::Response | Access::Atomic => {}
            }
        }
        (!self.demand.is_final()).then_some((name, range))
    }

    fn store(&mut self, name: BufferName, start: usize, bytes: impl ExactSizeIterator<Item = Option<u8>>) {
        let end = start + bytes.len();
        self.disturb(|read, range| read == name && range.start < end && start < range.end);
        if name == BufferName::Open {
            self.words.forget(start..end);
        }
        if let Some(buffer) = self.memory.named_mut(name) {
            buffer.store(start, bytes);
        }
        // A server may or may not have copied its text elsewhere.
        self.service.held = None;
    }

    fn write(&mut self, at: RemoteAddress, payload: &[u8]) {
        // An empty tagged segment's address is never checked (RFC 5041 5.2).
        if !payload.is_empty()
            && let Some((name, range)) = self.access(Access::Write, at, payload.len())
        {
            self.store(name, range.start, payload.iter().copied().map(Some));
        }
    }

    fn response(&mut self, at: RemoteAddress, payload: &[u8], last: bool) {
        let landing =
            if payload.is_empty() { None } else { self.access(Access::Response, at, payload.len()) };
        if let Some((name, range)) = &landing {
            self.store(*name, range.start, payload.iter().copied().map(Some));
        }
        if self.demand.is_final() {
            return;
        }
        let (Stage::Reading(sink, len), Some(assembly)) = (self.service.stage, &mut self.service.response)
        else {
            return self.confuse("a Read Response that nothing asked for");
        };
        // The sink MAY compare a Response with its Request (RFC 5040 5.2.2).
        let start = at.offset.wrapping_sub(sink.offset).min(u32::MAX.into()) as usize;
        let fits = at.stag == sink.stag && start + payload.len() <= len;
        if fits {
            // A sink that makes this comparison may well expect the segments in order.
            self.demand.is_discouraged |= start != assembly.end();
            assembly.place(start, payload);
        }
        let is_whole = last && assembly.finish().is_some_and(|bytes| bytes.len() == len);
        if !fits || last && !is_whole {
            self.confuse("a Read Response that differs from its Request");
        } else if last {
            let held = self.memory.named(BufferName::Sink).map(|sink| sink.contents(0..len));
            self.service.complete_read(held.unwrap_or_else(|| vec![None]));
        }
        if self.service.response.take_if(|_| last).is_some()
            && let Some(sink) = self.memory.named_mut(BufferName::Sink)
        {
            (sink.read, sink.write) = (Right::Maybe, Right::Maybe);
        }
    }

    fn untagged(&mut self, segment: &Segment<'_>, opcode: Opcode, msn: u32, start: usize, stag: Stag) {
        let (payload, last, queue) =
            (segment.payload, segment.header.last, opcode.queue().unwrap_or(Queue::Send));
        let (end, ahead) = (start + payload.len(), msn.wrapping_sub(self.msn[queue as usize]));
        if matches!(opcode, Opcode::Immediate | Opcode::ImmediateSolicited)
            || opcode == Opcode::AtomicRequest
                && self.memory.named(BufferName::Open).is_none_or(lacks_atomics)
        {
            self.demand.may_object("an operation that the far end may lack", &[BadFrame::Opcode, TooLong]);
        }
        match ahead {
            0 if !self.demand.is_final() => self.msn[queue as usize] = msn.wrapping_add(last.into()),
            0 => {}
            // DDP checks only segments with a payload (RFC 5041 7.1).
            _ if payload.is_empty() || queue == Queue::Terminate => {
                self.demand.unsettle("an MSN out of turn")
            }
            BEYOND_QUEUES.. => self.demand.flaw("msn", &[Msn]),
            _ => self.demand.hold_back(),
        }
        let capacity = match queue {
            Queue::Send => self.service.capacity(),
            Queue::Request => AtomicRequest::LEN,
            Queue::Terminate => return self.terminate(segment, start),
            Queue::AtomicResponse if payload.is_empty() => {
                return self.demand.unsettle("an empty Atomic Response");
            }
            Queue::AtomicResponse => return self.demand.flaw("atomic-response", &[Unsolicited]),
        };
        if queue == Queue::Send && self.service.receives == 0 {
            let is_sound = opcode.is_send() && !opcode.invalidates() && start == 0 && end <= capacity;
            self.demand.starve(segment.header, is_sound);
        }
        if queue == Queue::Request && self.answers.len() >= self.ird {
            self.confuse("more Reads at once than the far end's IRD");
        }
        if queue == Queue::Request && self.answers.len() >= self.ird + MAX_EXCESS_READS {
            self.demand.stall("far more Reads at once than the far end's IRD");
        }
        if opcode.fixed_len().is_some_and(|len| if last { end != len } else { end > len }) {
            self.demand
                .flaw("length", if queue == Queue::Send { &[ImmediateLength] } else { &[RequestLength] });
            if !last {
                self.demand.unsettle("a request that outgrows its length before its last segment");
            }
        }
        if end > capacity && payload.is_empty() {
            self.demand.unsettle("an empty segment outside its buffer");
        } else if end > capacity {
            self.demand.flaw("too-long", &[TooLong, Offset]);
        }
        if end > capacity {
            return;
        }
        let assembly = &mut self.assemblies[queue as usize];
        assembly.place(start, payload);
        if !last {
            return;
        }
        let message = assembly.finish().filter(|message| message.len() == end);
        if opcode.invalidates() {
            self.invalidate(stag);
        }
        match message {
            Some(request) if queue == Queue::Request => self.request(opcode, &request),
            _ if self.demand.is_final() => {}
            Some(message) => self.deliver(opcode, message),
            None => self.demand.unsettle("a message whose segments overlap or leave a hole"),
        }
    }

    fn deliver(&mut self, opcode: Opcode, message: Vec<u8>) {
        if self.service.program != Program::Agent {
            self.disturb(|_, _| true);
        }
        let would_read = self.service.program == Program::Server && self.service.stage == Stage::Start;
        if !self.service.deliver(opcode, message, &mut self.memory) {
            self.confuse("a message that the far end's program may not understand");
        } else if would_read && !self.serves_reads {
            self.confuse("a ping on a connection that allows no Read");
        }
    }

    fn invalidate(&mut self, stag: Stag) {
        match self.memory.find(RemoteAddress::new(stag, 0)).map(|buffer| (buffer.name, buffer.valid)) {
            Some((BufferName::Own, Right::Yes)) => {
                self.demand.doubt("an invalidation that the device may not allow");
                self.memory.named_mut(BufferName::Own).into_iter().for_each(|own| own.valid = Right::Maybe);
                // A Read that is not yet answered may now fail, and so end the stream.
                self.disturb(|name, _| name == BufferName::Own);
            }
            Some((BufferName::Foreign, _)) => self.demand.flaw("invalidate", &[Invalidate]),
            None if !self.memory.is_near_known(stag) => self.demand.flaw("invalidate", &[Invalidate]),
            _ => self.demand.unsettle("the invalidation of an STag that may be valid"),
        }
    }

    fn request(&mut self, opcode: Opcode, body: &[u8]) {
        let answer = match (ReadRequest::parse(body), AtomicRequest::parse(body)) {
            (Some(read), _) if opcode == Opcode::ReadRequest => self.read(&read),
            (_, Some(atomic)) => {
                // No MUST has a receiver ignore the fields that the operation does not use (RFC 7306 5.2.1).
                let is_discouraged = atomic.encode()[..] != *body;
                self.demand.is_discouraged |= is_discouraged;
                self.atomic(&atomic, if is_discouraged { Level::Should } else { Level::Must })
            }
            _ if body.len() == AtomicRequest::LEN => return self.demand.flaw("atomic-code", &[AtomicCode]),
            _ => None,
        };
        self.answers.extend(answer.filter(|_| !self.demand.is_final()));
    }

    fn read(&mut self, read: &ReadRequest) -> Option<Answer> {
        let (sink, len, level) = (read.sink, read.len as usize, Level::Must);
        // An empty Read's source is never checked (RFC 5040 5.2.1).
        if len == 0 {
            return Some(Answer::Read { sink, source: None, bytes: Vec::new(), level });
        }
        if sink.offset.checked_add(len as u64).is_none() {
            self.demand.unsettle("a Read whose sink wraps");
        }
        let (name, range) = self.access(Access::Read, read.source, len)?;
        Some(match self.memory.named(name).filter(|_| !self.service.is_lost) {
            Some(buffer) => {
                Answer::Read { sink, source: Some((name, range.start)), bytes: buffer.contents(range), level }
            }
            None => Answer::Read { sink, source: None, bytes: vec![None; len], level },
        })
    }

    fn atomic(&mut self, atomic: &AtomicRequest, level: Level) -> Option<Answer> {
        let landing = self.access(Access::Atomic, atomic.target, WORD);
        // Only the agent's tagged offsets are known to be aligned as its memory is.
        if !atomic.target.offset.is_multiple_of(8) && self.service.program == Program::Agent {
            self.demand.flaw("misaligned", &[Misaligned]);
            self.memory.spare(atomic.target, WORD);
        }
        let ((name, range), id) = (landing.filter(|_| !self.demand.is_final())?, atomic.id);
        if name != BufferName::Open {
            self.store(name, range.start, [None; WORD].into_iter());
            return Some(Answer::Atomic { id, operation: None });
        }
        // A Read should not see an atomic that comes behind it (RFC 7306 7).
        for answer in &mut self.answers {
            if let Answer::Read { source: Some((BufferName::Open, start)), bytes, level, .. } = answer
                && *start < range.end
                && range.start < *start + bytes.len()
            {
                *level = Level::Should;
            }
        }
        self.memory.named_mut(name)?.store(range.start, [None; WORD].into_iter());
        let operation = Some(Operation { start: range.start, atomic: atomic.operation, level });
        Some(Answer::Atomic { id, operation })
    }

    /// A receiver must stop at a Terminate, and not object to it (RFC 5040 5.4).
    fn terminate(&mut self, segment: &Segment<'_>, start: usize) {
        let is_bare = matches!(segment.payload, [_, _, flags, _] if flags & 0xe0 == 0);
        match is_bare && start == 0 && segment.header.last && !self.demand.is_final() {
            true => self.demand.is_terminated = true,
            false => self.demand.unsettle("a damaged Terminate"),
        }
    }
}

fn lacks_atomics(buffer: &Buffer) -> bool {
    buffer.atomic != Right::Yes
}
