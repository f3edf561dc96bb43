//! Correct behaviour for a [`Peer`], and what it can demand of the far end.

use std::fmt::Display;
use std::time::Duration;

use iwarp_ddp::{Header, Stag, Target};
use iwarp_mpa::{Config, Negotiated, Role, Rtr, StartupFrame};
use iwarp_rdmap::{Cause, Opcode, ReadRequest, RemoteAddress, Terminate};

use crate::{Event, Frame, Peer};

/// The longest message that is put together.
const MAX_MESSAGE: usize = 64 << 20;
const SINK: RemoteAddress = RemoteAddress::new(Stag(0x5111_c001), 0x2000);
/// The Sends that invalidate nothing.
pub(crate) const SENDS: [Opcode; 2] = [Opcode::Send, Opcode::SendSolicited];
/// An address for empty messages, which no peer may check.
pub(crate) const NOWHERE: RemoteAddress = RemoteAddress::new(Stag(1), 0);
/// What an initiator expects after its Request.
pub(crate) const A_REPLY: &str = "an MPA Reply";

/// The far end did not do what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}, but received {received}")]
#[non_exhaustive]
pub struct Mismatch {
    /// What would have been right.
    pub expected: String,
    /// What happened.
    pub received: String,
}

impl Mismatch {
    /// A mismatch in these words.
    pub fn new(expected: impl Display, received: impl Display) -> Self {
        Self { expected: expected.to_string(), received: received.to_string() }
    }

    /// Fails unless `holds`.
    pub fn unless(holds: bool, expected: impl Display, received: impl Display) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(expected, received)) }
    }
}

/// A whole message from the far end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Its type.
    pub opcode: Opcode,
    /// The header of its first segment.
    pub header: Header,
    /// The payload of all its segments.
    pub payload: Vec<u8>,
    /// The length of its longest ULPDU.
    pub longest_ulpdu: usize,
}

impl Message {
    /// Where a tagged message starts.
    pub fn address(&self) -> Option<RemoteAddress> {
        let Target::Tagged { stag, offset } = self.header.target else { return None };
        Some(RemoteAddress::new(stag, offset))
    }
}

impl Peer {
    /// Starts MPA as a correct initiator, RTR included. Returns the Reply.
    pub fn initiate(&mut self, config: &Config, private_data: &[u8]) -> Result<StartupFrame, Mismatch> {
        let request =
            config.request(private_data).map_err(|error| Mismatch::new("a usable configuration", error))?;
        self.send_startup(&request);
        let reply = self.expect_startup()?;
        let settled = config
            .conclude(&request, &reply)
            .map_err(|error| Mismatch::new("an MPA Reply that accepts", format_args!("{reply}: {error}")))?;
        self.enter(&settled)?;
        Ok(reply)
    }

    /// Starts MPA as a correct responder, and takes the RTR. Returns the Request.
    pub fn respond(&mut self, config: &Config, private_data: &[u8]) -> Result<StartupFrame, Mismatch> {
        let request = self.expect_startup()?;
        let (reply, settled) = config
            .accept(&request, private_data)
            .map_err(|error| Mismatch::new("a usable MPA Request", error))?;
        self.send_startup(&reply);
        self.enter(&settled)?;
        Ok(request)
    }

    /// Enters full operation, and does this side's part of the RTR exchange.
    pub fn enter(&mut self, settled: &Negotiated) -> Result<(), Mismatch> {
        self.set_framing(settled.send, settled.receive);
        self.nudge = settled.role == Role::Initiator;
        match (settled.role, settled.rtr) {
            (_, None) => {}
            (Role::Initiator, Some(Rtr::Read)) => self.first_read()?,
            (Role::Initiator, Some(Rtr::Write)) => drop(self.send(Frame::write(NOWHERE, []))),
            (Role::Initiator, Some(Rtr::Send)) => drop(self.send(Frame::send([]))),
            (Role::Responder, Some(rtr)) => self.expect_rtr(rtr)?,
        }
        Ok(())
    }

    /// An empty Read whose Response shows that the far end's startup is over.
    pub(crate) fn first_read(&mut self) -> Result<(), Mismatch> {
        let _ = self.send(Frame::read(SINK, 0, NOWHERE));
        let first = self.receive_by(self.startup_deadline());
        check_response(self.finish_message(first, &[Opcode::ReadResponse])?, SINK, 0).map(drop)
    }

    /// The first FPDU must be this RTR. A Read is answered.
    pub fn expect_rtr(&mut self, rtr: Rtr) -> Result<(), Mismatch> {
        let event = self.receive_within(self.deadline().duration_since(std::time::Instant::now()));
        let payload = event.segment().map(|segment| segment.payload).unwrap_or_default();
        match (rtr, event.opcode(), ReadRequest::parse(payload)) {
            (Rtr::Read, Some(Opcode::ReadRequest), Some(ReadRequest { sink, len: 0, .. })) => {
                drop(self.send(Frame::read_response(sink, [])));
            }
            (Rtr::Write, Some(Opcode::Write), _) if payload.is_empty() => {}
            (Rtr::Send, Some(opcode), _) if opcode.is_send() && payload.is_empty() => {}
            _ => return Err(Mismatch::new(format_args!("an empty {rtr:?} as the RTR"), &event)),
        }
        Ok(())
    }

    /// Reads `len` bytes of the far end's memory.
    pub fn read(&mut self, source: RemoteAddress, len: u32) -> Result<Vec<u8>, Mismatch> {
        let _ = self.send(Frame::read(SINK, len, source));
        self.expect_read_response(SINK, len)
    }

    /// Answers a Read Request with `data`.
    pub fn serve(&mut self, request: &ReadRequest, data: &[u8]) {
        let len = self.segment_len();
        for (index, part) in data.chunks(len).chain(data.is_empty().then_some(data)).enumerate() {
            let frame = Frame::read_response(request.sink + (index * len) as u64, part);
            let _ = self.send(frame.set(crate::Field::Last, ((index + 1) * len >= data.len()).into()));
        }
    }

    /// The far end's startup frame must come.
    pub fn expect_startup(&mut self) -> Result<StartupFrame, Mismatch> {
        match self.receive_startup() {
            Event::Startup(frame) => Ok(frame),
            other => Err(Mismatch::new(
                if self.role() == Role::Initiator { A_REPLY } else { "an MPA Request" },
                other,
            )),
        }
    }

    /// A whole message of one of these types must come next. Its segments may be in any order.
    pub fn expect(&mut self, opcodes: &[Opcode]) -> Result<Message, Mismatch> {
        let first = self.receive();
        self.finish_message(first, opcodes)
    }

    /// Like [`expect`](Self::expect), when the first event has been received already.
    pub(crate) fn finish_message(&mut self, first: Event, opcodes: &[Opcode]) -> Result<Message, Mismatch> {
        let expected = || opcodes.iter().map(|opcode| format!("a {opcode}")).collect::<Vec<_>>().join(" or ");
        let (deadline, mut parts, mut bytes) = (self.deadline(), Vec::new(), 0);
        let mut first = Some(first);
        let opcode = loop {
            let event = first.take().unwrap_or_else(|| self.receive_by(deadline));
            let Some((segment, opcode)) =
                event.segment().zip(event.opcode().filter(|opcode| opcodes.contains(opcode)))
            else {
                return Err(Mismatch::new(expected(), event));
            };
            bytes += segment.header.wire_len() + segment.payload.len();
            Mismatch::unless(bytes <= MAX_MESSAGE, expected(), "a message of over 64 MiB")?;
            parts.push((segment.header, segment.payload.to_vec()));
            if segment.header.last {
                break opcode;
            }
        };
        let offset = |header: &Header| match header.target {
            Target::Tagged { offset, .. } => offset,
            Target::Untagged { offset, .. } => offset.into(),
        };
        parts.sort_by_key(|(header, payload)| (payload.is_empty(), offset(header)));
        let mut message = Message { opcode, header: parts[0].0, payload: Vec::new(), longest_ulpdu: 0 };
        let start = if message.header.is_tagged() { offset(&message.header) } else { 0 };
        for (header, payload) in parts {
            let in_place =
                payload.is_empty() || offset(&header) == start.wrapping_add(message.payload.len() as u64);
            Mismatch::unless(in_place, expected(), "one whose segments leave a hole or overlap")?;
            message.longest_ulpdu = message.longest_ulpdu.max(header.wire_len() + payload.len());
            message.payload.extend(payload);
        }
        Ok(message)
    }

    /// A Send, solicited or not, must come next. Returns its payload.
    pub fn expect_send(&mut self) -> Result<Vec<u8>, Mismatch> {
        self.expect(&SENDS).map(|message| message.payload)
    }

    /// A Read Request must come next.
    pub fn expect_read_request(&mut self) -> Result<ReadRequest, Mismatch> {
        let body = self.expect(&[Opcode::ReadRequest])?.payload;
        let request = ReadRequest::parse(&body).filter(|_| body.len() == ReadRequest::LEN);
        request
            .ok_or_else(|| Mismatch::new("a Read Request of 28 bytes", format_args!("one of {}", body.len())))
    }

    /// A Read Response of `len` bytes to `sink` must come next. Returns its payload.
    pub fn expect_read_response(&mut self, sink: RemoteAddress, len: u32) -> Result<Vec<u8>, Mismatch> {
        check_response(self.expect(&[Opcode::ReadResponse])?, sink, len)
    }

    /// A Terminate with one of these causes, or with any if none is given, must come next. An adapter's
    /// 2/3/code counts as 2/0/code.
    pub fn expect_terminate(&mut self, causes: &[Cause]) -> Result<Terminate, Mismatch> {
        let named: Vec<_> = causes.iter().map(|cause| format!(" for {cause}")).collect();
        let expected = format!("a Terminate{}", named.join(", or"));
        let message = self
            .expect(&[Opcode::Terminate])
            .map_err(|mismatch| Mismatch::new(&expected, mismatch.received))?;
        let terminate = Terminate::from_bytes(&message.payload);
        let fits = causes.is_empty()
            || [terminate.cause(), terminate.cause().canonical()].iter().any(|cause| causes.contains(cause));
        Mismatch::unless(fits, expected, format_args!("a Terminate for {terminate}")).map(|()| terminate)
    }

    /// The far end must give up the connection next: by a Terminate, a close or a reset.
    pub fn expect_refusal(&mut self) -> Result<(), Mismatch> {
        let event = self.receive();
        let refused =
            matches!(event, Event::Closed | Event::Reset) || event.opcode() == Some(Opcode::Terminate);
        Mismatch::unless(refused, "a Terminate, a close or a reset", event)
    }

    /// A close or a reset must come next.
    pub fn expect_close(&mut self) -> Result<(), Mismatch> {
        let event = self.receive();
        Mismatch::unless(matches!(event, Event::Closed | Event::Reset), "a close or a reset", event)
    }

    /// Nothing must come for this long.
    pub fn expect_silence(&mut self, wait: Duration) -> Result<(), Mismatch> {
        let event = self.receive_within(wait);
        Mismatch::unless(event == Event::Silence, Event::Silence, event)
    }
}

fn check_response(response: Message, sink: RemoteAddress, len: u32) -> Result<Vec<u8>, Mismatch> {
    let (to, got) = (response.address().unwrap_or_default(), response.payload.len());
    let expected = format_args!("a Read Response of {len} bytes to {sink}");
    Mismatch::unless(
        (to, got) == (sink, len as usize),
        expected,
        format_args!("one of {got} bytes to {to}"),
    )?;
    Ok(response.payload)
}
