//! A TCP connection that speaks as much iWARP as it is told to.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use iwarp_capture::{Conversation, Recording, Side, Violation, Writer};
use iwarp_ddp::{Header, Stag};
use iwarp_mpa::{Decoder, Encoder, Framing, Role, StartupFrame};
use iwarp_rdmap::{Opcode, RemoteAddress, Segment};

use crate::{Field, Frame};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// Between the pieces of a [`Split`], so that the far end reads them one by one.
const PAUSE: Duration = Duration::from_micros(500);
const NUDGE_AFTER: Duration = Duration::from_millis(300);
/// The payload of the segments that this side sends unasked: within any usual MSS.
const SEGMENT: usize = 1024;
/// The most lines of transcript, and violations, that are kept.
const MAX_LOG: usize = 1000;

/// How the bytes of each call to a `send` method are cut into TCP segments.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// One write.
    #[default]
    Whole,
    /// Pieces of this many bytes.
    Every(usize),
    /// A cut after each of these numbers of bytes.
    At(Vec<usize>),
}

/// What the far end did next.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It sent its MPA Request or Reply.
    Startup(StartupFrame),
    /// It sent an FPDU with this ULPDU.
    Fpdu(Vec<u8>),
    /// It sent something that cannot be parsed or verified, for this reason.
    Malformed(String),
    /// It closed its side.
    Closed,
    /// It reset the connection.
    Reset,
    /// Nothing, within the timeout.
    Silence,
}

impl Event {
    /// The segment in an FPDU.
    pub fn segment(&self) -> Option<Segment<'_>> {
        if let Self::Fpdu(ulpdu) = self { Segment::parse(ulpdu) } else { None }
    }

    pub(crate) fn opcode(&self) -> Option<Opcode> {
        self.segment()?.opcode()
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Startup(frame) => frame.fmt(f),
            Self::Fpdu(ulpdu) => Frame::raw(ulpdu).fmt(f),
            Self::Malformed(reason) => write!(f, "a malformed frame: {reason}"),
            Self::Closed => f.write_str("a TCP close"),
            Self::Reset => f.write_str("a TCP reset"),
            Self::Silence => f.write_str("nothing"),
        }
    }
}

/// Says whether the user wants the run to end.
#[derive(Clone, Default)]
pub(crate) struct Cancel(Option<Arc<AssertUnwindSafe<Box<Predicate>>>>);

type Predicate = dyn Fn() -> bool + Send + Sync;

impl Cancel {
    pub(crate) fn when(cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(AssertUnwindSafe(Box::new(cancelled)))))
    }

    pub(crate) fn has_come(&self) -> bool {
        self.0.as_ref().is_some_and(|cancelled| (cancelled.0)())
    }
}

impl fmt::Debug for Cancel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cancel").field(&self.has_come()).finish()
    }
}

/// One end of a connection, driven by a script.
///
/// Sending never fails: if the far end has gone, the next receive says so. No call waits longer than the
/// [timeout](Self::set_timeout).
#[derive(Debug)]
pub struct Peer {
    stream: TcpStream,
    timeout: Duration,
    /// Each step of startup may take this long, if that is above the timeout.
    pub(crate) startup_patience: Duration,
    split: Split,
    role: Role,
    pub(crate) encoder: Encoder,
    pub(crate) decoder: Decoder,
    input: Vec<u8>,
    /// The next MSN of each queue.
    msn: [u32; 4],
    /// Send an empty Write if the first answer is slow in coming.
    pub(crate) nudge: bool,
    /// Pass over the messages that the far end's upper layer sends of its own accord.
    pub(crate) ignores_upper_layer: bool,
    pub(crate) fpdu_size: Option<usize>,
    pub(crate) align_fpdus: bool,
    /// With `align_fpdus`, where each FPDU ends that has been encoded since the last write.
    fpdu_ends: Vec<usize>,
    pub(crate) cancel: Cancel,
    /// The far end has sent a sound FPDU other than a Terminate.
    pub(crate) has_gone_on: bool,
    transcript: Vec<String>,
    conversation: Conversation,
    violations: Vec<Violation>,
    recordings: Vec<Recording>,
}

impl Peer {
    /// Opens a TCP connection, and sends nothing yet.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        Self::new(TcpStream::connect_timeout(&address, DEFAULT_TIMEOUT)?)
            .map(|peer| peer.with_role(Role::Initiator))
    }

    /// Takes over a connection, as the responder.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            timeout: DEFAULT_TIMEOUT,
            startup_patience: Duration::ZERO,
            split: Split::Whole,
            role: Role::Responder,
            encoder: Encoder::new(Framing::default()),
            decoder: Decoder::new(Framing::default()),
            input: Vec::new(),
            msn: [1; 4],
            nudge: false,
            ignores_upper_layer: false,
            fpdu_size: None,
            align_fpdus: false,
            fpdu_ends: Vec::new(),
            cancel: Cancel::default(),
            has_gone_on: false,
            transcript: Vec::new(),
            conversation: Conversation::new(),
            violations: Vec::new(),
            recordings: Vec::new(),
        })
    }

    /// Takes the other role in MPA startup.
    pub fn with_role(mut self, role: Role) -> Self {
        self.role = role;
        self
    }

    /// Its role in MPA startup.
    pub fn role(&self) -> Role {
        self.role
    }

    /// The socket, for its options.
    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// How long a receive waits. The default is 5 s.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
    }

    /// How to cut what is sent from now on.
    pub fn set_split(&mut self, split: Split) {
        self.split = split;
    }

    /// Enters full operation with this framing, after a startup done by hand.
    pub fn set_framing(&mut self, send: Framing, receive: Framing) {
        (self.encoder, self.decoder) = (Encoder::new(send), Decoder::new(receive));
    }

    /// Records the connection from now on.
    pub fn record(&mut self, writer: &Writer) -> io::Result<()> {
        let (local, far) = (self.stream.local_addr()?, self.stream.peer_addr()?);
        let (initiator, responder) = if self.role == Role::Initiator { (local, far) } else { (far, local) };
        self.recordings.push(writer.connection(initiator, responder));
        Ok(())
    }

    /// What was sent and received, a line each; the last 1,000 at most.
    pub fn transcript(&self) -> &[String] {
        &self.transcript
    }

    /// The rules that the far end's frames have broken so far, as `iwarp decode` would name them.
    pub fn violations(&self) -> &[Violation] {
        &self.violations
    }

    /// The MSN that the next message on `queue` will get.
    pub fn next_msn(&self, queue: iwarp_rdmap::Queue) -> u32 {
        self.msn[queue as usize]
    }

    /// The payload of each segment of a long message.
    pub(crate) fn segment_len(&self) -> usize {
        self.fpdu_size.map_or(SEGMENT, |size| self.encoder.framing().mulpdu(size) - Header::UNTAGGED_LEN)
    }

    /// Whether bytes have come that no receive has returned yet.
    pub(crate) fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    /// Sends a startup frame.
    pub fn send_startup(&mut self, frame: &StartupFrame) {
        self.log("sent", frame);
        self.write(&frame.encode());
    }

    /// Sends one FPDU, and returns it as it was sent, with its MSN.
    pub fn send(&mut self, frame: Frame) -> Frame {
        let (frame, wire) = self.encode(frame);
        self.write(&wire);
        frame
    }

    /// Sends several FPDUs in one go.
    pub fn send_all(&mut self, frames: impl IntoIterator<Item = Frame>) {
        let wire: Vec<u8> = frames.into_iter().flat_map(|frame| self.encode(frame).1).collect();
        self.write(&wire);
    }

    /// Sends any bytes. The framing's stream offset does not move.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        let shown = &bytes[..bytes.len().min(32)];
        self.log("sent", format_args!("{} raw bytes: {}", bytes.len(), shown.escape_ascii()));
        self.write(bytes);
    }

    /// Frames an FPDU without sending it. Returns it with its MSN, and its bytes.
    pub fn encode(&mut self, mut frame: Frame) -> (Frame, Vec<u8>) {
        if frame.is_counted() && frame.get(Field::Tagged) == Some(0) {
            let mut unknown_queue = 1;
            let queue = frame.get(Field::Queue).and_then(|queue| self.msn.get_mut(queue as usize));
            let msn = queue.unwrap_or(&mut unknown_queue);
            frame = frame.set(Field::Msn, (*msn).into());
            *msn = msn.wrapping_add(frame.get(Field::Last).unwrap_or(0) as u32);
        }
        self.log("sent", &frame);
        let wire = frame.encode(&mut self.encoder);
        if self.align_fpdus {
            self.fpdu_ends.push(self.fpdu_ends.last().unwrap_or(&0) + wire.len());
        }
        (frame, wire)
    }

    /// Closes the sending side.
    pub fn close(&mut self) {
        self.log("sent", Event::Closed);
        self.observe(self.role, &[]);
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    /// Makes the connection end in a reset when it is dropped.
    pub fn reset_on_drop(&mut self) {
        let _ = socket2::SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
    }

    /// The far end's startup frame, or what came instead.
    pub fn receive_startup(&mut self) -> Event {
        self.next(self.startup_deadline(), |peer| {
            Some(match StartupFrame::parse(&peer.input, peer.role.peer()).transpose()? {
                Ok(frame) => (frame.wire_len(), Event::Startup(frame)),
                Err(error) => (peer.input.len(), Event::Malformed(error.to_string())),
            })
        })
    }

    /// The next FPDU, or what came instead. Empty Writes, which mean nothing, are passed over.
    pub fn receive(&mut self) -> Event {
        self.receive_by(self.deadline())
    }

    /// Like [`receive`](Self::receive), but it waits for at most `wait`, and shows empty Writes too.
    pub fn receive_within(&mut self, wait: Duration) -> Event {
        self.next(Instant::now() + wait, |peer| {
            let fpdu = peer.decoder.peek(&peer.input)?;
            peer.decoder.advance(fpdu.wire().len());
            let event = fpdu
                .verify()
                .map_or_else(|error| Event::Malformed(error.to_string()), |()| Event::Fpdu(fpdu.to_vec()));
            Some((fpdu.wire().len(), event))
        })
    }

    /// Passes over all bytes until the connection ends, or the time is up.
    pub(crate) fn drain(&mut self) -> Event {
        self.next(self.deadline(), |peer| {
            peer.input.clear();
            None
        })
    }

    pub(crate) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    pub(crate) fn startup_deadline(&self) -> Instant {
        Instant::now() + self.timeout.max(self.startup_patience)
    }

    pub(crate) fn receive_by(&mut self, deadline: Instant) -> Event {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let nudging = std::mem::take(&mut self.nudge) && left > NUDGE_AFTER;
            match self.receive_within(if nudging { NUDGE_AFTER } else { left }) {
                // Linux siw sometimes overlooks the first FPDU until another comes.
                Event::Silence if nudging => {
                    drop(self.send(Frame::write(RemoteAddress::new(Stag(1), 0), [])))
                }
                event if event.opcode() == Some(Opcode::Write) && event.segment().is_some_and(is_empty) => {}
                event if self.ignores_upper_layer && event.opcode().is_some_and(is_unprompted) => {}
                event => return event,
            }
        }
    }

    fn next(&mut self, deadline: Instant, parse: impl Fn(&mut Self) -> Option<(usize, Event)>) -> Event {
        let mut buffer = [0; 16 * 1024];
        let event = loop {
            if let Some((len, event)) = parse(self) {
                self.input.drain(..len);
                break event;
            }
            if self.cancel.has_come() {
                return Event::Silence;
            }
            // A timeout of zero is refused, and means that time is up.
            let timed =
                self.stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())));
            match timed.and_then(|()| self.stream.read(&mut buffer)).map_err(|error| error.kind()) {
                Ok(len) => {
                    self.observe(self.role.peer(), &buffer[..len]);
                    self.input.extend(&buffer[..len]);
                    if len == 0 {
                        break Event::Closed;
                    }
                }
                Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::InvalidInput) => {
                    return Event::Silence;
                }
                Err(_) => break Event::Reset,
            }
        };
        self.has_gone_on |= event.opcode().is_some_and(|opcode| opcode != Opcode::Terminate);
        self.log("received", &event);
        event
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) {
        let mut cuts = match &self.split {
            Split::Whole => Vec::new(),
            Split::Every(len) => (0..bytes.len()).step_by((*len).max(1)).collect(),
            Split::At(cuts) => cuts.clone(),
        };
        if !self.fpdu_ends.is_empty() {
            cuts.append(&mut self.fpdu_ends);
            cuts.sort_unstable();
        }
        let _ = self.stream.set_write_timeout(Some(self.timeout));
        let mut sent = 0;
        for cut in cuts.into_iter().chain([bytes.len()]) {
            let Some(piece @ [_, ..]) = bytes.get(sent..cut) else { continue };
            if sent > 0 {
                thread::sleep(PAUSE);
            }
            self.observe(self.role, piece);
            if self.stream.write_all(piece).is_err() {
                return;
            }
            sent = cut;
        }
    }

    fn observe(&mut self, sender: Role, bytes: &[u8]) {
        self.recordings.iter_mut().for_each(|recording| recording.record(sender, bytes));
        let side = |role| if role == Role::Initiator { Side::Client } else { Side::Server };
        self.conversation.feed(side(sender), bytes, |from, _, violations| {
            if from != side(self.role) && self.violations.len() < MAX_LOG {
                self.violations.extend_from_slice(violations);
            }
        });
    }

    fn log(&mut self, verb: &str, what: impl fmt::Display) {
        if self.transcript.len() == MAX_LOG {
            self.transcript.drain(..MAX_LOG / 2);
        }
        self.transcript.push(format!("{verb:8} {what}"));
    }
}

fn is_empty(segment: Segment<'_>) -> bool {
    segment.payload.is_empty()
}

fn is_unprompted(opcode: Opcode) -> bool {
    !matches!(opcode, Opcode::ReadResponse | Opcode::AtomicResponse | Opcode::Terminate)
}
