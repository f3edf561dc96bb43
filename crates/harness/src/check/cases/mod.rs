//! The cases, a module for each RFC's share, and what they have in common.
//!
//! A MUST needs a sentence of an RFC that binds the far end, and every reaction that the RFCs allow
//! passes. What an RFC describes without a keyword is a SHOULD.

mod ddp;
mod edges;
mod extensions;
mod framing;
mod initiator;
mod judge;
mod rdmap;
mod responder;

use std::fmt::Display;
use std::time::Duration;

use iwarp_ddp::Header;

use self::judge::*;
use super::trial::{Stop, Trial};
use super::{Case, Level};
use crate::lawful::{BadFrame, Reaction};
use crate::{Cause, Frame, Mismatch, Peer, ReadRequest, RemoteAddress, Role, Stag, Terminate};

/// An address that no peer has handed out.
const UNKNOWN: RemoteAddress = RemoteAddress::new(Stag(0x7ead_be01), 0x4000);
/// A sink for Reads.
const SINK: RemoteAddress = RemoteAddress::new(Stag(0x0bad_ca01), 0x8000);
/// A step in MSNs that is longer than any queue, shared ones included.
const FAR_AHEAD: u32 = 10_000_000;
/// How long something must fail to happen.
const QUIET: Duration = Duration::from_millis(200);

type Step = Result<(), Stop>;

pub(super) fn all() -> Vec<Case> {
    let mut suite = Suite { cases: Vec::new(), role: None };
    for add in
        [framing::add, responder::add, initiator::add, ddp::add, rdmap::add, extensions::add, edges::add]
    {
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
    fn add(&mut self, mut case: Case) -> &mut Case {
        case.role = self.role;
        self.cases.push(case);
        self.cases.last_mut().expect("a case was just added")
    }

    fn must(
        &mut self,
        id: impl Display,
        title: impl Display,
        script: impl Fn(&mut Trial<'_>) -> Step + Send + Sync + 'static,
    ) -> &mut Case {
        self.add(Case::new(Level::Must, id, title, script))
    }

    fn should(
        &mut self,
        id: impl Display,
        title: impl Display,
        script: impl Fn(&mut Trial<'_>) -> Step + Send + Sync + 'static,
    ) -> &mut Case {
        self.add(Case::new(Level::Should, id, title, script))
    }

    /// Adds cases that need the far end in one role. The agent is always the responder.
    fn as_role(&mut self, role: Role, add: impl FnOnce(&mut Self)) {
        self.role = Some(role);
        add(self);
        self.role = None;
    }

    /// Adds two cases for a `fault` that `provoke` commits in the frame that it returns: the far end's
    /// reaction, and the headers that its Terminate attaches.
    fn fault(
        &mut self,
        id: impl Display,
        what: impl Display,
        fault: BadFrame,
        provoke: impl Fn(&mut Trial<'_>) -> Result<Frame, Stop> + Clone + Send + Sync + 'static,
    ) {
        self.code(&id, &what, fault, provoke.clone());
        self.should(format!("{id}-headers"), format!("attaches the headers of {what}"), move |t| {
            let frame = provoke(t)?;
            attached(&its_terminate(t.latest())?, &frame)
        })
        .grounds = Some("Figure 10 of RFC 5040 4.8 says which headers a Terminate SHOULD carry".into());
    }

    /// The first case of [`fault`](Self::fault) alone.
    fn code(
        &mut self,
        id: impl Display,
        what: impl Display,
        fault: BadFrame,
        provoke: impl Fn(&mut Trial<'_>) -> Result<Frame, Stop> + Send + Sync + 'static,
    ) {
        let case = Case::new(fault.refusal(), id, format!("refuses {what}, with a Terminate"), move |t| {
            let _ = provoke(t)?;
            reacts(t.latest(), fault)
        });
        self.add(case).grounds = Some(fault.grounds().into());
    }
}

/// Opens a connection, and sends the message that is due with some change to it.
fn tamper(t: &mut Trial<'_>, change: impl FnOnce(Frame) -> Frame) -> Result<Frame, Stop> {
    let session = t.open()?;
    let frame = change(session.message());
    Ok(session.send(frame))
}

/// Like [`tamper`], for a change that means something only to a Send.
fn tamper_send(t: &mut Trial<'_>, change: impl FnOnce(Frame) -> Frame) -> Result<Frame, Stop> {
    t.needs_rping()?;
    tamper(t, change)
}

/// Like [`tolerate`], for a change that means something only to a Send.
fn tolerate_send(t: &mut Trial<'_>, change: impl FnOnce(Frame) -> Vec<Frame>) -> Step {
    t.needs_rping()?;
    tolerate(t, change)
}

/// Like [`tamper`], for a change that the far end must take in its stride.
fn tolerate(t: &mut Trial<'_>, change: impl FnOnce(Frame) -> Vec<Frame>) -> Step {
    let session = t.open()?;
    done(session.deliver(change(session.message())))
}

/// Opens a connection to a server, and has it ask for a Read.
fn pending_read(t: &mut Trial<'_>) -> Result<(ReadRequest, Vec<u8>), Stop> {
    let _ = tamper_send(t, |message| message)?;
    Ok((t.latest().expect_read()?, t.latest().text.clone()))
}

/// An offset for an STag that we made up. An unknown service may have a buffer under that STag, which
/// must come to no harm.
fn stray_offset(t: &Trial<'_>) -> u64 {
    if t.has_rping() { 0 } else { 0x7ead << 48 }
}

fn done<T>(result: Result<T, Mismatch>) -> Step {
    result.map(drop).map_err(Stop::from)
}

fn require(holds: bool, expected: impl Display, received: impl Display) -> Step {
    done(Mismatch::unless(holds, expected, received))
}
