//! How the cases judge what the far end does.

use std::time::Instant;

use super::*;
use crate::expect::NOWHERE;
use crate::{Event, Opcode};

/// What the far end does about the bad frame that it has just been sent.
///
/// A peer that takes a bad Write says as little as one that drops it, so after a silence an empty Read
/// asks whether the peer has gone on. Sent at once, that Read could turn a close into a reset.
pub(super) fn reaction(peer: &mut Peer) -> Event {
    match peer.receive_by(Instant::now() + QUIET) {
        Event::Silence => drop(peer.send(Frame::read(SINK, 0, NOWHERE))),
        event => return event,
    }
    peer.receive()
}

/// The far end must react to the `fault` that it has just been sent in a lawful way.
pub(super) fn reacts(peer: &mut Peer, fault: BadFrame) -> Step {
    let event = if fault.is_mpa() { peer.receive() } else { reaction(peer) };
    lawful(fault, &event)
}

pub(super) fn lawful(fault: BadFrame, event: &Event) -> Step {
    let Some(level) = fault.judge(Reaction::of(event)) else { return Ok(()) };
    let cause = fault.causes().first().map_or(String::new(), |cause| format!(" for {cause}"));
    let silence = if fault.judge(Reaction::Silence).is_none() { ", or nothing" } else { "" };
    Err(Stop::Fail(level, Mismatch::new(format_args!("a Terminate{cause}{silence}"), event)))
}

/// The far end must not act on what it has just been sent. How it gives up is another case's business.
pub(super) fn stops(peer: &mut Peer) -> Step {
    let event = peer.receive();
    require(Reaction::of(&event) != Reaction::WentOn, "a Terminate, a close, a reset or nothing", event)
}

/// The far end must not act yet. An empty Write means nothing.
pub(super) fn stays_quiet(peer: &mut Peer) -> Step {
    let event = peer.receive_by(Instant::now() + QUIET);
    require(event == Event::Silence, Event::Silence, event)
}

/// The far end must send no byte for a while, whether or not the bytes would make a frame.
pub(super) fn says_nothing(peer: &mut Peer) -> Step {
    match peer.receive_within(QUIET) {
        _ if peer.has_input() => require(false, Event::Silence, "bytes out of turn"),
        Event::Silence => Ok(()),
        Event::Closed | Event::Reset => Err(Stop::skip("the peer did not wait")),
        event => require(false, Event::Silence, event),
    }
}

/// The far end must close over a bad startup frame. It may say why first, in a rejection or a Terminate
/// (RFC 6581 8), and the framing of that Terminate is anybody's guess.
pub(super) fn closes(peer: &mut Peer) -> Step {
    peer.startup_patience = Duration::ZERO;
    let mut event = if peer.role() == Role::Initiator { peer.receive_startup() } else { peer.receive() };
    let explains = match &event {
        Event::Startup(reply) => reply.reject,
        Event::Fpdu(_) => event.opcode() == Some(Opcode::Terminate),
        event => matches!(event, Event::Malformed(_)),
    };
    if explains {
        event = peer.drain();
    }
    require(matches!(event, Event::Closed | Event::Reset), "a close or a reset", event)
}

/// The far end's Terminate, for a case that judges only its contents.
pub(super) fn its_terminate(peer: &mut Peer) -> Result<Terminate, Stop> {
    peer.expect_terminate(&[]).map_err(|_| no_terminate())
}

pub(super) fn no_terminate() -> Stop {
    Stop::skip("the peer sent no Terminate")
}

/// The far end's frames so far must not have broken any of these rules of the decoder's.
pub(super) fn obeys(peer: &Peer, rules: &[&str]) -> Step {
    let broken = peer.violations().iter().find(|violation| rules.contains(&violation.id));
    broken.map_or(Ok(()), |violation| require(false, "frames that follow the rule", violation))
}

/// RFC 5040 4.8, Figure 10. Only a protection error calls for the Read Request.
pub(super) fn attached(terminate: &Terminate, frame: &Frame) -> Step {
    if matches!(terminate.cause().numbers(), (0, 0, _) | (2, ..)) {
        return Err(Stop::skip("its Terminate is of a kind that carries no headers"));
    }
    let (header, len) = (Header::parse(frame.ulpdu()), frame.ulpdu().len());
    let show = |header: Option<Header>| {
        header.map_or("none".into(), |header| Frame::raw(&*header.encode()).to_string())
    };
    require(
        terminate.header() == header,
        format_args!("the header of {}", show(header)),
        show(terminate.header()),
    )?;
    let stated = terminate.segment_len().map(usize::from);
    require(
        stated == Some(len),
        format_args!("segment length {len}"),
        stated.map_or("none".into(), |len| len.to_string()),
    )?;
    let is_read =
        frame.get(crate::Field::Opcode) == Some(1) && matches!(terminate.cause().numbers(), (0, 1, _));
    let request = frame.ulpdu().get(Header::UNTAGGED_LEN..).and_then(ReadRequest::parse);
    require(
        !is_read || terminate.read_request() == request,
        format_args!("{request:?}"),
        format_args!("{:?}", terminate.read_request()),
    )
}
