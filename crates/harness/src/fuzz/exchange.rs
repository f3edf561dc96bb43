//! Takes a script's steps on a connection in full operation, and judges what comes back.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use iwarp_ddp::Target;
use iwarp_mpa::Decoder;
use iwarp_rdmap::{AtomicResponse, Queue, Segment};

use super::demand::Verdict;
use super::file::MAX_REPEAT;
use super::frames::{Anchors, frames};
use super::memory::{Assembly, Buffer, Right};
use super::model::{Answer, Framing, Model};
use super::outcome::{Fault, Finding};
use super::script::{BufferName, Connection, Step};
use super::service::{self, MAX_BUFFER, Program, Service, Stage};
use crate::expect::NOWHERE;
use crate::lawful::Reaction;
use crate::{
    Atomic, Event, Field, Frame, Mismatch, Opcode, Peer, ReadRequest, RemoteAddress, Split, Stag, Terminate,
};

/// The sink of the empty Read that asks whether the far end is still there.
const PROBE: RemoteAddress = RemoteAddress::new(Stag(0x9e0b_e5a7), 0x7000);
/// The sink of the Reads that fetch data for a plain ping.
const FETCH: RemoteAddress = RemoteAddress::new(Stag(0x5111_c001), 0x2000);
/// A batch that grows past this is sent in parts.
const MAX_BATCH: usize = 1 << 20;
/// A few lines of a file can ask for terabytes, so a connection's steps send no more than this.
const MAX_SENT: usize = 64 << 20;
/// How much longer to wait once the time is up.
const SECOND_LOOK: Duration = Duration::from_millis(10);
/// How long a far end gets to close first after its Terminate. This side then has no port in TIME-WAIT.
const HEAD_START: Duration = Duration::from_millis(2);

/// `Err` ends the case.
type Flow = Result<(), Verdict>;

pub(super) struct Exchange<'a> {
    peer: &'a mut Peer,
    pub(super) model: Model,
    /// How long to wait for a far end that may lawfully say nothing.
    glance: Duration,
    batch: Vec<u8>,
    /// The bytes of all batches so far.
    sent: usize,
    /// The far end's messages under way: its RDMAP layer's, and its program's.
    incoming: [Assembly; 2],
    /// The states that the far end's responses have shown, in order.
    pub(super) states: Vec<u64>,
    /// Whether all that was sent was legal.
    pub(super) was_legal: bool,
    /// Something was sent that the far end was free to refuse, and no data has been read back since.
    unproven: Option<&'static str>,
    pub(super) timed_out: bool,
    pub(super) was_stopped: bool,
    /// A reset or silence followed the far end's Terminate.
    pub(super) is_ungraceful: bool,
    has_closed: bool,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(peer: &'a mut Peer, model: Model, glance: Duration) -> Self {
        let (batch, incoming, states) = Default::default();
        Self {
            peer,
            model,
            glance,
            batch,
            sent: 0,
            incoming,
            states,
            was_legal: true,
            unproven: None,
            timed_out: false,
            was_stopped: false,
            is_ungraceful: false,
            has_closed: false,
        }
    }

    pub(super) fn play(&mut self, connection: &Connection) -> Verdict {
        let flow = self.prepare(connection).and_then(|()| self.steps(connection)).and_then(|()| self.end());
        flow.err().unwrap_or(self.unproven.map_or(Verdict::Passed, Verdict::Unjudged))
    }

    fn prepare(&mut self, connection: &Connection) -> Flow {
        self.wait()?;
        if connection.warm_up > 0 {
            self.model.service.text_len = connection.warm_up;
            self.ping()?;
        }
        if connection.reading && self.model.service.program == Program::Server {
            self.half_ping()?;
        }
        self.peer.set_split(Split::At(vec![connection.split]));
        Ok(())
    }

    fn steps(&mut self, connection: &Connection) -> Flow {
        for step in &connection.steps {
            match step {
                Step::Frame(recipe) => {
                    let anchors = Anchors::of(recipe, &self.model);
                    for _ in 0..recipe.repeat.map_or(1, |count| anchors.count(count, 1, MAX_REPEAT)) {
                        frames(recipe, &self.model, self.peer).into_iter().for_each(|frame| self.send(frame));
                        if self.sent > MAX_SENT || self.peer.cancel.has_come() {
                            return Err(Verdict::Unjudged("more than 64 MiB of frames on one connection"));
                        }
                    }
                }
                Step::Text(len) => {
                    let (anchors, service) = (Anchors::of_text(&self.model), &mut self.model.service);
                    service.text_len = anchors.count(*len, service.text_len, service.size() as u64).max(1);
                    service.salt += 1;
                }
                Step::Wait => self.wait()?,
                Step::HalfPing => self.half_ping()?,
                Step::Ping => self.ping().map(|()| self.model.service.salt += 1)?,
                Step::Close if !self.model.demand.is_final() => return Err(self.close()),
                Step::Close => break,
                Step::Reset => {
                    self.flush();
                    return Err(Verdict::Unjudged("a reset"));
                }
            }
        }
        Ok(())
    }

    /// Asks whether the far end is still there, and then reads back what the steps have placed.
    fn end(&mut self) -> Flow {
        self.probe()?;
        self.read_words_back()?;
        let is_under_way = match self.model.service.program {
            Program::Server => self.model.service.stage == Stage::End,
            Program::Client => {
                self.model.memory.named(BufferName::Sink).is_some_and(|sink| sink.touched() > 0)
            }
            Program::Agent => self.model.memory.named(BufferName::Own).is_some_and(|own| own.touched() > 0),
        };
        if is_under_way && self.model.can_go_on() { self.ping() } else { Ok(()) }
    }

    /// Adding 0 shows what the last atomic has left in each word.
    fn read_words_back(&mut self) -> Flow {
        let open = self.model.memory.named(BufferName::Open).filter(|_| self.model.can_go_on());
        let Some(at) = open.map(|open| open.at) else { return Ok(()) };
        self.model.words.offsets().into_iter().try_for_each(|offset| {
            let frame = Frame::atomic(1, at + offset as u64, Atomic::fetch_add(0));
            self.send(self.in_turn(frame));
            self.collect()
        })
    }

    /// Gives a request the MSN that the far end expects, should a script have set MSNs of its own.
    fn in_turn(&self, request: Frame) -> Frame {
        let msn = self.model.read_msn();
        if msn == self.peer.next_msn(Queue::Request) { request } else { request.set(Field::Msn, msn.into()) }
    }

    fn send(&mut self, frame: Frame) {
        let decoder = Decoder::at(self.peer.encoder.framing(), self.peer.encoder.offset());
        let (frame, bytes) = self.peer.encode(frame);
        let fpdu = decoder.peek(&bytes);
        let framing = Framing {
            length: frame.get(Field::UlpduLength).is_some_and(|len| len as u16 != frame.ulpdu().len() as u16),
            crc: fpdu.as_ref().is_some_and(|fpdu| fpdu.verify_crc().is_err()),
            marker: fpdu.is_some_and(|fpdu| fpdu.verify_markers().is_err()),
        };
        self.model.feed(frame.ulpdu(), framing);
        self.was_legal &= self.model.demand.is_clear();
        self.batch.extend(bytes);
        if self.batch.len() > MAX_BATCH {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if !self.batch.is_empty() {
            self.peer.write(&self.batch);
            self.sent += self.batch.len();
            self.batch.clear();
        }
    }

    /// Waits for all that the far end owes. If plain frames cannot go on from there, the case ends.
    fn wait(&mut self) -> Flow {
        // What a later connection is to find in the shared region must be known to have arrived.
        let needs_proof = self.model.memory.named(BufferName::Open).is_some_and(Buffer::is_fresh);
        if self.model.demand.is_clear() && !needs_proof {
            self.collect()?
        } else {
            self.probe()?
        }
        match self.model.service.is_lost {
            true => Err(Verdict::Unjudged(self.model.demand.reason())),
            false => Ok(()),
        }
    }

    /// Sends an empty Read. Its answer shows that the far end has taken all that came before it.
    fn probe(&mut self) -> Flow {
        let model = &self.model;
        if !model.demand.is_final() && model.answers.len() == model.ird && model.ird > 0 {
            self.flush();
            self.listen(|model| model.answers.len() == model.ird)?;
        }
        let probe = self.in_turn(Frame::read(PROBE, 0, NOWHERE));
        if self.model.demand.is_final() {
            self.model.demand.follow_with_probe(self.model.ird.saturating_sub(self.model.answers.len()));
            self.batch.extend(self.peer.encode(probe).1);
        } else {
            self.send(probe);
        }
        if self.model.demand.is_unsettled() || self.model.demand.is_terminated {
            self.hang_up();
        }
        self.collect()
    }

    fn hang_up(&mut self) {
        self.flush();
        self.peer.close();
        self.has_closed = true;
    }

    /// Closes behind the batch. The far end may then stop wherever it is, but it must stop.
    fn close(&mut self) -> Verdict {
        self.model.abandon();
        self.hang_up();
        match self.collect() {
            Err(Verdict::Found(finding)) => Verdict::Found(finding),
            _ => Verdict::Passed,
        }
    }

    /// Sends the batch, and takes what is owed for it.
    fn collect(&mut self) -> Flow {
        self.flush();
        let (stage, reason) = (std::mem::discriminant(&self.model.service.stage), self.model.demand.reason());
        let owed = (self.model.service.owes(), self.model.answers.len().min(3));
        if !self.model.demand.is_clear() {
            self.unproven = Some(reason);
        }
        self.note((stage, reason, owed));
        self.listen(|model| model.is_owed() || model.demand.is_final())?;
        self.model.settle();
        Ok(())
    }

    fn note(&mut self, state: impl Hash) {
        let mut hasher = DefaultHasher::new();
        state.hash(&mut hasher);
        self.states.push(hasher.finish());
    }

    fn listen(&mut self, while_: impl Fn(&Model) -> bool) -> Flow {
        let is_excused = self.model.demand.allows_silence();
        let mut deadline = if is_excused { Instant::now() + self.glance } else { self.peer.deadline() };
        // If this process was suspended, the far end's answer may be there when the time is up.
        let mut second_look = Some(SECOND_LOOK);
        while while_(&self.model) {
            let event = self.peer.receive_by(deadline);
            match (Reaction::of(&event), event.segment()) {
                (Reaction::WentOn, Some(segment)) => self.hear(&segment)?,
                (Reaction::WentOn, None) => {
                    return Err(Verdict::Found(Finding::new(Fault::Malformed, "fpdu", &event)));
                }
                (Reaction::Silence, _) if second_look.is_some() => {
                    deadline = Instant::now() + second_look.take().unwrap_or_default();
                }
                (reaction, segment) => {
                    self.timed_out |= reaction == Reaction::Silence && !is_excused;
                    let terminate = segment.map(|segment| Terminate::from_bytes(segment.payload));
                    return Err(match self.stopped(reaction, terminate.as_ref(), &event) {
                        found @ Verdict::Found(_) => found,
                        verdict if segment.is_some_and(|it| it.header.last) => {
                            self.read_on().unwrap_or(verdict)
                        }
                        verdict => verdict,
                    });
                }
            }
        }
        Ok(())
    }

    /// The far end must send nothing after its Terminate, even if it is asked to (RFC 5040 5.4).
    fn read_on(&mut self) -> Option<Verdict> {
        let mut event = self.peer.receive_by(Instant::now() + HEAD_START);
        if event == Event::Silence {
            if !self.has_closed {
                let _ = self.peer.send(Frame::read(PROBE, 0, NOWHERE));
                self.hang_up();
            }
            event = self.peer.receive_by(Instant::now() + self.glance);
        }
        self.is_ungraceful = matches!(event, Event::Reset | Event::Silence);
        (!self.is_ungraceful && event != Event::Closed).then(|| {
            let mismatch = Mismatch::new("nothing after its Terminate", event);
            Verdict::Found(Finding::new(Fault::Malformed, "after-terminate", mismatch))
        })
    }

    fn stopped(&mut self, reaction: Reaction, terminate: Option<&Terminate>, event: &Event) -> Verdict {
        self.was_stopped = true;
        // Which of several endings comes first is a race once the far end's program is lost.
        if !self.model.service.is_lost {
            let cause = terminate.map(|terminate| terminate.cause().numbers());
            self.note((self.model.demand.reason(), cause));
        }
        let has_left = matches!(reaction, Reaction::Closed | Reaction::Reset);
        if has_left && self.model.demand.is_clear() && self.model.service.is_validating() {
            let detail = "the client ended after a ping, as rping -V does when its text comes back changed";
            return Verdict::Found(Finding::new(Fault::Corrupted, "echo", detail));
        }
        self.model.demand.stopped(reaction, terminate, &event.to_string())
    }

    fn hear(&mut self, segment: &Segment<'_>) -> Flow {
        let Some(opcode) = segment.opcode() else { return Ok(()) };
        let is_answer = matches!(opcode, Opcode::ReadResponse | Opcode::AtomicResponse);
        let empty_read = ReadRequest::parse(segment.payload).filter(|read| read.len == 0);
        if let Some(read) =
            empty_read.filter(|_| opcode == Opcode::ReadRequest && self.model.service.pings == 0)
            && self.model.service.program == Program::Client
        {
            // Adapters open with an empty Read even in revision 1.
            let _ = self.peer.send(Frame::read_response(read.sink, []));
            return Ok(());
        }
        let start = match (is_answer, self.model.answers.front()) {
            (false, _) if self.model.service.is_lost => return Ok(()),
            (false, _) if self.model.service.owes() => service::SINK,
            (true, Some(Answer::Read { sink, .. })) => *sink,
            (true, Some(Answer::Atomic { .. })) => NOWHERE,
            _ => return self.unasked(segment),
        };
        let offset = match segment.header.target {
            Target::Tagged { stag, offset } => {
                Some(offset.wrapping_sub(start.offset)).filter(|_| stag == start.stag)
            }
            Target::Untagged { offset, .. } => Some(offset.into()),
        };
        let malformed = |expected: &dyn std::fmt::Display| {
            let rule = if is_answer { "read-response" } else { "ping" };
            Verdict::Found(Finding::new(Fault::Malformed, rule, Mismatch::new(expected, segment)))
        };
        let Some(offset) = offset.filter(|offset| *offset <= MAX_BUFFER as u64) else {
            return Err(match is_answer || !segment.header.is_tagged() {
                true => malformed(&format_args!("a segment for {start}")),
                // A server has the address of its Write from a Send of this side's.
                false => {
                    Verdict::Found(Finding::new(Fault::Corrupted, "send", Mismatch::new(start, segment)))
                }
            });
        };
        let assembly = &mut self.incoming[usize::from(is_answer)];
        assembly.place(offset as usize, segment.payload);
        if !segment.header.last {
            return Ok(());
        }
        let message = assembly.finish().ok_or_else(|| malformed(&"segments with no hole or overlap"))?;
        let Model { service, memory, words, answers, .. } = &mut self.model;
        match is_answer.then(|| answers.pop_front()).flatten() {
            None => service.hear(opcode, &message, memory).map_err(Verdict::Found),
            Some(Answer::Read { source, bytes, level, .. }) if opcode == Opcode::ReadResponse => {
                let compared = service::compare("read", bytes.into_iter(), &message);
                compared.map_err(|finding| Verdict::Found(finding.at(level)))?;
                // Only a Read tells what a client's text is.
                if let (Some((BufferName::Source, start)), Some(buffer)) =
                    (source, memory.named_mut(BufferName::Source))
                {
                    buffer.store(start, message.into_iter().map(Some));
                }
                Ok(())
            }
            Some(Answer::Atomic { id, operation }) => {
                let answer = AtomicResponse::parse(&message).filter(|answer| answer.id == id);
                let original = answer.ok_or_else(|| malformed(&"the answer to the oldest request"))?.original;
                operation
                    .map_or(Ok(()), |operation| words.answer(operation, original))
                    .map_err(Verdict::Found)
            }
            Some(_) => Err(malformed(&"the answer to the oldest request")),
        }
    }

    /// The far end has sent something that no frame so far entitles it to.
    fn unasked(&mut self, segment: &Segment<'_>) -> Flow {
        let is_probe = segment.header.target == Opcode::ReadResponse.tagged(PROBE).target;
        let demand = &self.model.demand;
        Err(match demand.undeliverable {
            _ if is_probe && demand.is_final() => demand.went_on("it answered a Read"),
            Some((rule, message)) => {
                let detail = format_args!("it acted on {message}, and sent {segment}");
                Verdict::Found(Finding::new(Fault::Accepted, rule, detail))
            }
            None if demand.is_unsettled() => return Ok(()),
            None if demand.is_final() => demand.went_on(&format!("it sent {segment}")),
            None => Verdict::Found(Finding::new(Fault::Malformed, "ping", Mismatch::new("nothing", segment))),
        })
    }

    /// Catches up, and ends the case if plain frames cannot go on.
    fn catch_up(&mut self) -> Flow {
        if self.model.can_go_on() {
            return self.wait();
        }
        self.probe().and(Err(Verdict::Unjudged(self.model.demand.reason())))
    }

    fn send_message(&mut self) -> Flow {
        self.send(Frame::send(self.model.service.message()));
        self.wait()
    }

    /// Goes on until a server has a Read outstanding, or a client has shown its sink and had its text read.
    fn half_ping(&mut self) -> Flow {
        self.catch_up()?;
        match (self.model.service.program, self.model.service.stage) {
            (Program::Agent, _) | (_, Stage::Reading(..)) => return Ok(()),
            (Program::Server, Stage::End) => self.send_message().and_then(|()| self.send_message())?,
            (_, Stage::Start) => self.send_message()?,
            (Program::Client, Stage::End) => {}
        }
        if let Some(source) = self.model.memory.named(BufferName::Source)
            && Service::source_text(&self.model.memory).is_none()
        {
            self.send(Frame::read(FETCH, source.len as u32, source.at));
            self.wait()?;
        }
        Ok(())
    }

    /// Goes on to the end of a ping, which reads data back through the far end's program.
    fn ping(&mut self) -> Flow {
        self.catch_up()?;
        if self.model.service.program != Program::Server || self.model.service.stage != Stage::End {
            self.half_ping()?;
        }
        let (Model { service, memory, .. }, segment_len) = (&self.model, self.peer.segment_len());
        let own = memory.named(BufferName::Own).filter(|own| own.valid == Right::Yes && own.touched() > 0);
        match (service.stage, memory.named(BufferName::Sink), own) {
            (Stage::Reading(sink, len), ..) => {
                let text = service.text(len);
                for (index, part) in text.chunks(segment_len).enumerate() {
                    let frame = Frame::read_response(sink + (index * segment_len) as u64, part);
                    self.send(frame.set(Field::Last, ((index + 1) * segment_len >= len).into()));
                }
                self.wait()?;
            }
            (_, Some(sink), _) if service.program == Program::Client && !service.echo_is_placed(memory) => {
                let (at, text) = (sink.at, Service::source_text(memory).unwrap_or_default());
                for (index, part) in text.chunks(segment_len).enumerate() {
                    self.send(Frame::write(at + (index * segment_len) as u64, part));
                }
            }
            // The bytes just past those that were written must be unchanged too.
            (_, _, Some(own)) => {
                self.send(Frame::read(FETCH, own.len.min(own.touched() + 64) as u32, own.at))
            }
            _ => {}
        }
        let is_checked = self.model.service.program != Program::Server || self.model.service.held.is_some();
        self.send_message()?;
        self.unproven.take_if(|_| is_checked);
        Ok(())
    }
}
