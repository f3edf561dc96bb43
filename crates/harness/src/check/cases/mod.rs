//! The cases, a module for each RFC's share, and what they have in common.

mod ddp;
mod extensions;
mod framing;
mod initiator;
mod rdmap;
mod responder;

use std::fmt::Display;
use std::time::Duration;

use iwarp_ddp::Header;

use super::trial::{Stop, Trial};
use super::{Case, Level};
use crate::{Cause, Frame, Mismatch, Peer, ReadRequest, RemoteAddress, Role, Stag, Terminate};

/// An address that no peer has handed out.
const UNKNOWN: RemoteAddress = RemoteAddress::new(Stag(0x7ead_be01), 0x4000);
/// A sink for Reads.
const SINK: RemoteAddress = RemoteAddress::new(Stag(0x0bad_ca01), 0x8000);
/// How long something must fail to happen.
const QUIET: Duration = Duration::from_millis(200);

type Step = Result<(), Stop>;

pub(super) fn all() -> Vec<Case> {
    let mut suite = Suite { cases: Vec::new(), role: None };
    for add in [framing::add, responder::add, initiator::add, ddp::add, rdmap::add, extensions::add] {
        add(&mut suite);
    }
    suite.cases.sort_by_cached_key(|case| {
        let mut parts = case.id.split('/');
        let layer = parts.next().and_then(|rfc| {
            ["5044", "6581", "5041", "5040", "7306", "5042"].iter().position(|known| *known == rfc)
        });
        (
            layer,
            parts
                .next()
                .map(|section| section.split('.').map(str::parse::<u8>).map(Result::ok).collect::<Vec<_>>()),
        )
    });
    suite.cases
}

struct Suite {
    cases: Vec<Case>,
    /// The far end's role in the cases being added.
    role: Option<Role>,
}

impl Suite {
    fn add(
        &mut self,
        level: Level,
        id: impl Display,
        title: impl Display,
        script: impl Fn(&mut Trial<'_>) -> Step + Send + Sync + 'static,
    ) {
        self.cases.push(Case {
            id: id.to_string(),
            title: title.to_string(),
            level,
            role: self.role,
            script: Box::new(script),
        });
    }

    fn must(
        &mut self,
        id: impl Display,
        title: impl Display,
        script: impl Fn(&mut Trial<'_>) -> Step + Send + Sync + 'static,
    ) {
        self.add(Level::Must, id, title, script);
    }

    fn should(
        &mut self,
        id: impl Display,
        title: impl Display,
        script: impl Fn(&mut Trial<'_>) -> Step + Send + Sync + 'static,
    ) {
        self.add(Level::Should, id, title, script);
    }

    /// Adds cases that need the far end in one role. The agent is always the responder.
    fn as_role(&mut self, role: Role, add: impl FnOnce(&mut Self)) {
        self.role = Some(role);
        add(self);
        self.role = None;
    }

    /// Adds two cases for a fault that `provoke` commits in the frame that it returns: the Terminate's
    /// code, which is a MUST, and its attached headers, which are a SHOULD.
    fn fault(
        &mut self,
        id: impl Display,
        what: impl Display,
        causes: &'static [Cause],
        provoke: impl Fn(&mut Trial<'_>) -> Result<Frame, Stop> + Clone + Send + Sync + 'static,
    ) {
        self.code(&id, &what, causes, provoke.clone());
        self.should(format!("{id}-headers"), format!("attaches the headers of {what}"), move |t| {
            let frame = provoke(t)?;
            let terminate =
                t.latest().expect_terminate(&[]).map_err(|_| Stop::Skip("the peer sent no Terminate"))?;
            attached(&terminate, &frame)
        });
    }

    /// The first case of [`fault`](Self::fault) alone.
    fn code(
        &mut self,
        id: impl Display,
        what: impl Display,
        causes: &'static [Cause],
        provoke: impl Fn(&mut Trial<'_>) -> Result<Frame, Stop> + Send + Sync + 'static,
    ) {
        self.must(id, format!("terminates on {what}"), move |t| {
            let _ = provoke(t)?;
            done(t.latest().expect_terminate(causes))
        });
    }
}

/// Opens a connection, and sends the Send that is due with some change to it.
fn tamper(t: &mut Trial<'_>, change: impl FnOnce(Frame) -> Frame) -> Result<Frame, Stop> {
    let session = t.open()?;
    let frame = change(session.message());
    Ok(session.send(frame))
}

/// Like [`tamper`], for a change that the far end must take in its stride.
fn tolerate(t: &mut Trial<'_>, change: impl FnOnce(Frame) -> Vec<Frame>) -> Step {
    let session = t.open()?;
    done(session.deliver(change(session.message())))
}

/// Opens a connection to a server, and has it ask for a Read.
fn pending_read(t: &mut Trial<'_>) -> Result<(ReadRequest, Vec<u8>), Stop> {
    let _ = tamper(t, |message| message)?;
    Ok((t.latest().expect_read()?, t.latest().text.clone()))
}

fn done<T>(result: Result<T, Mismatch>) -> Step {
    result.map(drop).map_err(Stop::Fail)
}

fn require(holds: bool, expected: impl Display, received: impl Display) -> Step {
    done(Mismatch::unless(holds, expected, received))
}

/// The far end's frames so far must not have broken any of these rules of the decoder's.
fn obeys(peer: &Peer, rules: &[&str]) -> Step {
    let broken = peer.violations().iter().find(|violation| rules.contains(&violation.id));
    broken.map_or(Ok(()), |violation| require(false, "frames that follow the rule", violation))
}

/// RFC 5040 4.8, Figure 10. Only a protection error calls for the Read Request.
fn attached(terminate: &Terminate, frame: &Frame) -> Step {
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
