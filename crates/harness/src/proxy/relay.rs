//! Follows one connection through MPA startup, and turns each end's bytes into actions for the other's
//! socket. It has no socket or clock.

use std::collections::VecDeque;
use std::mem;

use iwarp_capture::Side;
use iwarp_mpa::{Negotiated, Role, StartupFrame};

use super::Plan;
use super::event::{Event, Observer};
use super::forwarder::{Action, Forwarder};

/// The most that an end may send between its startup frame and the peer's. More passes as it is.
const MAX_EARLY: usize = 256 * 1024;
/// Where a startup frame has its flags, and flags M and C (RFC 5044 7.1.1).
const FLAGS_AT: usize = 16;
const MARKERS_AND_CRC: u8 = 0xc0;

pub(super) struct Relay<'a> {
    plan: &'a Plan,
    /// Each direction forks its own, so that timing between the two changes no choice.
    rng: fastrand::Rng,
    observe: Observer<'a>,
    /// By sender.
    streams: [Stream<'a>; 2],
}

#[derive(Default)]
struct Stream<'a> {
    phase: Phase<'a>,
    pending: Vec<u8>,
    actions: VecDeque<Action>,
}

#[derive(Default)]
enum Phase<'a> {
    /// A startup frame may come, perhaps after other data (RFC 5044 7.1).
    #[default]
    Plain,
    /// The startup frame has come and has been passed on. The peer's has not come.
    Started {
        received: StartupFrame,
        forwarded: StartupFrame,
    },
    Framed(Box<Forwarder<'a>>),
    /// The stream cannot be followed.
    Opaque,
}

impl<'a> Relay<'a> {
    pub(super) fn new(plan: &'a Plan, rng: fastrand::Rng, observe: Observer<'a>) -> Self {
        Self { plan, rng, observe, streams: Default::default() }
    }

    /// What is still to be done with `sender`'s stream.
    pub(super) fn actions(&mut self, sender: Side) -> &mut VecDeque<Action> {
        &mut self.streams[sender as usize].actions
    }

    pub(super) fn feed(&mut self, sender: Side, bytes: &[u8]) {
        self.streams[sender as usize].pending.extend(bytes);
        self.digest(sender);
        // What came early may be readable now.
        self.digest(sender.peer());
    }

    /// `sender`'s stream ends, and `last` follows what is left of it.
    pub(super) fn finish(&mut self, sender: Side, last: Action) {
        let stream = &mut self.streams[sender as usize];
        let rest = mem::take(&mut stream.pending);
        match &mut stream.phase {
            Phase::Framed(forwarder) => forwarder.finish(rest, &mut stream.actions),
            _ => stream.actions.extend((!rest.is_empty()).then_some(Action::Send(rest))),
        }
        stream.actions.push_back(last);
    }

    fn digest(&mut self, sender: Side) {
        let mut pending = mem::take(&mut self.streams[sender as usize].pending);
        let mut used = 0;
        while used < pending.len()
            && let Some(len) = self.step(sender, &pending[used..])
        {
            used += len;
        }
        pending.drain(..used);
        self.streams[sender as usize].pending = pending;
    }

    /// Uses some of `bytes` or changes the phase. `None` means that it has to wait.
    fn step(&mut self, sender: Side, bytes: &[u8]) -> Option<usize> {
        let peer_is_opaque = matches!(self.streams[sender.peer() as usize].phase, Phase::Opaque);
        let stream = &mut self.streams[sender as usize];
        match &mut stream.phase {
            Phase::Framed(forwarder) => forwarder.forward(bytes, &mut stream.actions, self.observe),
            Phase::Started { .. } if bytes.len() <= MAX_EARLY && !peer_is_opaque => None,
            Phase::Started { .. } => {
                stream.phase = Phase::Opaque;
                Some(0)
            }
            Phase::Plain if !peer_is_opaque => self.startup(sender, bytes),
            Phase::Plain | Phase::Opaque => Some(self.pass(sender, bytes)),
        }
    }

    fn pass(&mut self, sender: Side, bytes: &[u8]) -> usize {
        (self.observe)(sender, Event::Unframed(bytes.len()));
        self.actions(sender).push_back(Action::Send(bytes.to_vec()));
        bytes.len()
    }

    fn startup(&mut self, sender: Side, bytes: &[u8]) -> Option<usize> {
        let request = match &self.streams[sender.peer() as usize].phase {
            Phase::Started { received, forwarded } => Some((received.clone(), forwarded.clone())),
            _ => None,
        };
        let role = if request.is_some() { Role::Responder } else { Role::Initiator };
        let Ok(parsed) = StartupFrame::parse(bytes, role) else {
            if request.is_some() {
                self.streams[sender as usize].phase = Phase::Opaque;
            }
            return Some(self.pass(sender, bytes));
        };
        let received = parsed?;
        (self.observe)(sender, Event::Startup(&received));
        let forwarded = self.rewrite(sender.peer(), &received, request.as_ref());
        // The frame's own bytes go on, so that the receiver sees any reserved bits.
        let mut wire = bytes[..received.wire_len()].to_vec();
        wire[FLAGS_AT] = wire[FLAGS_AT] & !MARKERS_AND_CRC | forwarded.encode()[FLAGS_AT] & MARKERS_AND_CRC;
        let len = wire.len();
        self.actions(sender).push_back(Action::Send(wire));
        match request {
            None => self.streams[sender as usize].phase = Phase::Started { received, forwarded },
            // The applications may go on using TCP, and may start MPA again (RFC 5044 7.1.2).
            Some(_) if received.reject => self.streams[sender.peer() as usize].phase = Phase::Plain,
            Some((request, forwarded_request)) => {
                let responder = Negotiated::framing_only(&received, &forwarded_request);
                let initiator = Negotiated::framing_only(&request, &forwarded);
                self.enter(if sender == Side::Server {
                    [initiator, responder]
                } else {
                    [responder, initiator]
                });
            }
        }
        Some(len)
    }

    /// The startup frame that `receiver` is to get. With a Reply comes the Request, as it was received and
    /// as it was forwarded.
    fn rewrite(
        &self,
        receiver: Side,
        frame: &StartupFrame,
        request: Option<&(StartupFrame, StartupFrame)>,
    ) -> StartupFrame {
        let wanted = self.plan.crc[receiver as usize];
        let crc = match request {
            None => wanted.unwrap_or(frame.crc),
            // A Reply echoes the Request's flag C, and some initiators go by that echo alone. So the echo
            // is made to fit the Request as the initiator sent it.
            Some((asked, forwarded)) if wanted.is_some() || asked.crc != forwarded.crc => {
                asked.crc || wanted.unwrap_or(frame.crc && !forwarded.crc)
            }
            Some(_) => frame.crc,
        };
        StartupFrame {
            crc,
            markers: self.plan.markers[receiver as usize].unwrap_or(frame.markers),
            ..frame.clone()
        }
    }

    /// Enters full operation, given what the client and the server each take to have been settled.
    fn enter(&mut self, settled: [Negotiated; 2]) {
        for sender in [Side::Client, Side::Server] {
            let (near, far) = (settled[sender as usize], settled[sender.peer() as usize]);
            (self.observe)(sender, Event::Framing { sends: near.send, receives: near.receive });
            let forwarder =
                Forwarder::new(sender, [near.send, far.receive], &self.plan.faults, self.rng.fork());
            self.streams[sender as usize].phase = Phase::Framed(Box::new(forwarder));
        }
    }
}
