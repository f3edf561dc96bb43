//! The far end's upper layer: rping's server, rping's client, or the agent. It shows what was delivered.

use std::collections::VecDeque;
use std::sync::OnceLock;

use super::memory::{Assembly, Buffer, Memory, Right};
use super::outcome::{Fault, Finding};
use super::script::{BufferName, Connection};
use crate::check::agent::{self, Agent};
use crate::rping::{self, MESSAGE_LEN, TEXT_LEN};
use crate::{Config, Event, Mismatch, Opcode, ReadRequest, RemoteAddress, Role, Stag};

/// This side's buffers, as it advertises them to a server.
const SOURCE: RemoteAddress = RemoteAddress::new(Stag(0x0a0b_0c01), 0x1_0000_1000);
pub(super) const SINK: RemoteAddress = RemoteAddress::new(Stag(0x0a0b_0d02), 0x2_0000_2000);
/// The largest buffer that a client may advertise.
pub(super) const MAX_BUFFER: usize = 1 << 20;
/// The longest text that rping takes. A buffer that holds this much may hold more.
pub(super) const MAX_TEXT: usize = u16::MAX as usize;
const AGENT_RECEIVES: u32 = 16;

/// What is known of a target before any case.
#[derive(Clone, Debug)]
pub(super) struct Profile {
    pub(super) far_end: Role,
    /// A connection that it is known to take.
    pub(super) usual: Connection,
    pub(super) has_agent: bool,
    /// The longest text that a server gets. Its buffer is taken to be as long, until that is in dispute.
    pub(super) size: usize,
    /// The buffer's size as measured after such a dispute.
    pub(super) measured_size: OnceLock<usize>,
    /// Whether a plain ping works behind a Send as the RTR, once that has been in dispute.
    pub(super) takes_send_rtr: OnceLock<bool>,
    /// What follows its Terminate in place of a close, once that has been in dispute.
    pub(super) ungraceful_ending: OnceLock<Option<Event>>,
    /// STags that it has shown, and may use on every connection.
    pub(super) stags: Vec<Stag>,
}

impl Profile {
    pub(super) fn new(far_end: Role, config: &Config) -> Self {
        Self {
            far_end,
            usual: Connection::usual(config),
            has_agent: false,
            size: TEXT_LEN,
            measured_size: OnceLock::new(),
            takes_send_rtr: OnceLock::new(),
            ungraceful_ending: OnceLock::new(),
            stags: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Program {
    Server,
    Client,
    Agent,
}

/// What the program waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// The Send that starts a ping.
    Start,
    /// The Response to its Read, which a server wants here.
    Reading(RemoteAddress, usize),
    /// The Send that ends a ping: a server's has the sink, and a client's says that the sink is filled.
    End,
}

/// A message that the program owes.
#[derive(Debug)]
enum Owed {
    Read(usize),
    /// A server's Send, after which it is at this stage.
    GoAhead(Stage),
    /// A server's Write of the text, if that is known.
    Echo(Option<Vec<u8>>),
    Advert(BufferName),
    /// The agent's report of a message.
    Report(Opcode, Vec<u8>),
}

pub(super) struct Service {
    pub(super) program: Program,
    /// As this side last saw it.
    pub(super) stage: Stage,
    /// The receives that are surely posted.
    pub(super) receives: u32,
    /// The program has had something that it may make anything of, so its messages prove nothing.
    pub(super) is_lost: bool,
    /// The pings that have ended.
    pub(super) pings: u32,
    pub(super) text_len: usize,
    /// Makes each text differ from the one before, so that stale bytes show. 0 gives rping's usual text.
    pub(super) salt: u64,
    /// The text that a server holds, if that is known.
    pub(super) held: Option<Vec<u8>>,
    /// The Response to a server's Read, until its last segment.
    pub(super) response: Option<Assembly>,
    size: usize,
    /// The bounds of a server's buffer: its length, and its margins.
    bounds: (usize, [u64; 2]),
    owed: VecDeque<Owed>,
}

impl Service {
    /// `size` is the script's own word on the longest text.
    pub(super) fn rping(profile: &Profile, size: usize) -> Self {
        let (is_server, size) = (profile.far_end == Role::Responder, size.max(profile.size));
        let sink_len = profile.measured_size.get().map_or(size, |measured| size.max(*measured));
        // The agent keeps its text in one region with other buffers.
        let (before, after) = (profile.has_agent, profile.has_agent || sink_len == MAX_TEXT);
        Self {
            program: if is_server { Program::Server } else { Program::Client },
            stage: Stage::Start,
            receives: is_server.into(),
            is_lost: false,
            pings: 0,
            text_len: TEXT_LEN,
            salt: 0,
            held: None,
            response: None,
            size,
            bounds: (sink_len, [before, after].map(|is_open| if is_open { MAX_BUFFER as u64 } else { 0 })),
            owed: (!is_server).then_some(Owed::Advert(BufferName::Source)).into_iter().collect(),
        }
    }

    pub(super) fn agent(profile: &Profile, agent: &Agent<'_>, memory: &mut Memory) -> Self {
        use {BufferName::*, Right::*};
        let (own, atomic) = (agent.window.unwrap_or(agent.own), if agent.has_atomics { Yes } else { No });
        for (name, at, read, write, atomic) in [
            (Own, own, Yes, Yes, No),
            (Open, agent.open, Yes, Yes, atomic),
            (ReadOnly, agent.read_only, Yes, No, No),
            (WriteOnly, agent.write_only, No, Yes, No),
            (Foreign, agent.foreign, No, No, No),
        ] {
            let mut buffer = Buffer::new(name, at, agent::REGION as usize);
            (buffer.read, buffer.write, buffer.atomic) = (read, write, atomic);
            buffer.patterned = matches!(name, Own | ReadOnly);
            buffer.valid = if name == Foreign { No } else { Yes };
            memory.add(buffer);
        }
        memory.doubtful.push(agent.own.stag);
        memory.is_complete = true;
        Self {
            program: Program::Agent,
            receives: AGENT_RECEIVES,
            size: agent::MESSAGE,
            ..Self::rping(profile, TEXT_LEN)
        }
    }

    /// The size of a receive buffer.
    pub(super) fn capacity(&self) -> usize {
        if self.program == Program::Agent { agent::MESSAGE } else { MESSAGE_LEN }
    }

    /// The longest text that the program takes.
    pub(super) fn size(&self) -> usize {
        self.size
    }

    pub(super) fn owes(&self) -> bool {
        !self.owed.is_empty()
    }

    /// A client that checks its data closes at this point if the text came back changed.
    pub(super) fn is_validating(&self) -> bool {
        self.stage == Stage::End && matches!(self.owed.front(), Some(Owed::Advert(BufferName::Source)))
    }

    pub(super) fn lose(&mut self) {
        self.is_lost = true;
        self.owed.clear();
    }

    /// Letters and a NUL.
    pub(super) fn text(&self, len: usize) -> Vec<u8> {
        let mut text = rping::text(len.max(1));
        if self.salt != 0 {
            let mut letters = fastrand::Rng::with_seed(self.salt);
            text.iter_mut().rev().skip(1).for_each(|letter| *letter = letters.u8(b'A'..=b'z'));
        }
        text
    }

    /// The payload of the Send that the program waits for.
    pub(super) fn message(&self) -> Vec<u8> {
        let at = match (self.program, self.stage) {
            (Program::Agent, _) => return self.text(self.text_len),
            (Program::Server, Stage::End) => SINK,
            _ => SOURCE,
        };
        let len = self.held.as_ref().filter(|_| at == SINK).map_or(0, Vec::len).max(self.text_len) as u32;
        [&at.offset.to_be_bytes()[..], &at.stag.0.to_be_bytes(), &len.to_be_bytes()].concat()
    }

    /// The program gets a Send or Immediate Data. Returns whether the program is bound to go on.
    pub(super) fn deliver(&mut self, opcode: Opcode, message: Vec<u8>, memory: &mut Memory) -> bool {
        self.receives -= 1;
        let is_plain = opcode.is_send() && message == self.message();
        let owed = match (self.program, self.stage) {
            // A message that starts with "!" may be a command.
            (Program::Agent, _) if opcode.is_send() && message.starts_with(b"!") => None,
            (Program::Agent, _) => Some(vec![Owed::Report(opcode, message)]),
            (Program::Server, Stage::End) => {
                memory.named_mut(BufferName::Sink).into_iter().for_each(Buffer::forget);
                is_plain.then(|| vec![Owed::Echo(self.held.take()), Owed::GoAhead(Stage::Start)])
            }
            (Program::Server, _) => {
                memory.retire(BufferName::Sink);
                is_plain.then(|| vec![Owed::Read(self.text_len)])
            }
            (Program::Client, Stage::End) => {
                let is_echoed = self.echo_is_placed(memory);
                [BufferName::Source, BufferName::Sink].into_iter().for_each(|name| memory.retire(name));
                memory.is_complete = false;
                (is_plain && is_echoed).then(|| vec![Owed::Advert(BufferName::Source)])
            }
            (Program::Client, _) => is_plain.then(|| vec![Owed::Advert(BufferName::Sink)]),
        };
        match owed.filter(|_| !self.is_lost) {
            Some(owed) => self.owed.extend(owed),
            None => self.lose(),
        }
        !self.is_lost
    }

    /// A client's text, once it has been read.
    pub(super) fn source_text(memory: &Memory) -> Option<Vec<u8>> {
        let source = memory.named(BufferName::Source)?;
        source.contents(0..source.len).into_iter().collect()
    }

    /// Whether a client's sink surely holds its text.
    pub(super) fn echo_is_placed(&self, memory: &Memory) -> bool {
        let sink =
            memory.named(BufferName::Sink).and_then(|sink| sink.contents(0..sink.len).into_iter().collect());
        sink.is_some() && sink == Self::source_text(memory)
    }

    /// A server's Read has been answered in full, and its buffer holds these bytes.
    pub(super) fn complete_read(&mut self, bytes: Vec<Option<u8>>) {
        let is_text = |bytes: &Vec<u8>| bytes.iter().position(|byte| *byte == 0) == Some(bytes.len() - 1);
        self.held = bytes.into_iter().collect::<Option<_>>().filter(is_text);
        self.owed.extend((!self.is_lost).then_some(Owed::GoAhead(Stage::End)));
    }

    /// Takes the message that the program owes next, or what came in its place.
    pub(super) fn hear(
        &mut self,
        opcode: Opcode,
        message: &[u8],
        memory: &mut Memory,
    ) -> Result<(), Finding> {
        let wrong = |expected: &dyn std::fmt::Display| {
            let received = format_args!("a {opcode} of {} bytes", message.len());
            Err(Finding::new(Fault::Malformed, "ping", Mismatch::new(expected, received)))
        };
        match self.owed.pop_front() {
            Some(Owed::Read(len)) => {
                let Some(read) = ReadRequest::parse(message).filter(|_| opcode == Opcode::ReadRequest) else {
                    return wrong(&"a Read Request");
                };
                if (read.source, read.len as usize) != (SOURCE, len) {
                    let asked = format_args!("a Read of {} bytes from {}", read.len, read.source);
                    let mismatch = Mismatch::new(format_args!("a Read of {len} bytes from {SOURCE}"), asked);
                    return Err(Finding::new(Fault::Corrupted, "send", mismatch));
                }
                let mut sink = Buffer::new(BufferName::Sink, read.sink, self.bounds.0);
                sink.margins = self.bounds.1;
                memory.add(sink);
                memory.is_complete = true;
                (self.stage, self.response) = (Stage::Reading(read.sink, len), Some(Assembly::default()));
                return Ok(());
            }
            Some(Owed::Echo(text)) if opcode == Opcode::Write => {
                return text.map_or(Ok(()), |text| compare("echo", text.into_iter().map(Some), message));
            }
            Some(Owed::Echo(_)) => return wrong(&"a Write of the text"),
            _ if !matches!(opcode, Opcode::Send | Opcode::SendSolicited) => return wrong(&"a Send"),
            Some(Owed::GoAhead(stage)) => self.stage = stage,
            Some(Owed::Advert(name)) => {
                let fields = message.try_into().map(u128::from_be_bytes).unwrap_or(0);
                let at = RemoteAddress::new(Stag((fields >> 32) as u32), (fields >> 64) as u64);
                if !(1..=MAX_BUFFER).contains(&(fields as u32 as usize)) {
                    return wrong(&"rping's Send of 16 bytes, for a buffer of up to 1 MiB");
                }
                let mut buffer = Buffer::new(name, at, fields as u32 as usize);
                *if name == BufferName::Sink { &mut buffer.write } else { &mut buffer.read } = Right::Yes;
                memory.add(buffer);
                memory.is_complete = name == BufferName::Sink;
                self.stage = if name == BufferName::Sink { Stage::End } else { Stage::Start };
            }
            Some(Owed::Report(opcode, sent)) => check_report(opcode, sent, message)?,
            None => {}
        }
        self.receives += 1;
        self.pings += u32::from(self.stage == Stage::Start);
        Ok(())
    }
}

/// The agent's report must show what was sent. It need not name an invalidated STag.
fn check_report(opcode: Opcode, sent: Vec<u8>, report: &[u8]) -> Result<(), Finding> {
    let report =
        agent::parse_report(report.to_vec()).map_err(|why| Finding::new(Fault::Malformed, "ping", why))?;
    let wrong = |rule| {
        let (immediate, invalidated) = (report.immediate, report.invalidated);
        let detail =
            format_args!("a {opcode} completed with immediate {immediate:x?} and STag {invalidated:x?}");
        Err(Finding::new(Fault::Corrupted, rule, detail))
    };
    if !opcode.is_send() {
        // Verbs shows 32 of the 64 bits, and devices differ on which.
        let is_shown =
            report.immediate.is_some_and(|value| sent.chunks(4).any(|half| half == value.to_be_bytes()));
        return if is_shown { Ok(()) } else { wrong("immediate") };
    }
    if report.immediate.is_some() || report.invalidated.is_some() && !opcode.invalidates() {
        return wrong("send");
    }
    compare("send", sent.into_iter().map(Some), &report.data)
}

/// The far end must have sent back these bytes, where they are known.
pub(super) fn compare(
    rule: &'static str,
    expected: impl ExactSizeIterator<Item = Option<u8>>,
    received: &[u8],
) -> Result<(), Finding> {
    let len = expected.len();
    let first =
        expected.zip(received).enumerate().find(|(_, (due, came))| due.is_some_and(|due| due != **came));
    let detail = match first {
        Some((at, (Some(due), came))) => {
            format!("byte {at} of {len} came back as {came:#04x}, not {due:#04x}")
        }
        _ if len != received.len() => format!("{len} bytes came back as {}", received.len()),
        _ => return Ok(()),
    };
    Err(Finding::new(Fault::Corrupted, rule, detail))
}
