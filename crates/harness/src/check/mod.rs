//! The conformance suite behind `iwarp check`.
//!
//! Each [`Case`] runs on a fresh connection to a [`Target`]: a stock `rping`, or the [agent](AGENT_SOURCE).

mod agent;
mod cases;
mod trial;

use std::{fmt, io};

pub use iwarp_capture::Level;

pub use crate::rping::Session;

use self::trial::{Stop, Trial};
use crate::{Mismatch, Role, Target};

/// The source of a verbs program in C that serves every case. Compile it on the far host.
pub const AGENT_SOURCE: &str = include_str!("agent.c");

type Script = Box<dyn Fn(&mut Trial<'_>) -> Result<(), Stop> + Send + Sync>;

/// One thing to try.
#[non_exhaustive]
pub struct Case {
    /// Its RFC, section and name, such as `5044/4.4/bad-crc`. It stays the same in later versions.
    pub id: String,
    /// What a correct peer does.
    pub title: String,
    /// How firmly the RFC asks for that.
    pub level: Level,
    /// The role that the far end must have, if it matters.
    pub role: Option<Role>,
    script: Script,
}

impl Case {
    /// Where its rule is, such as `RFC 5044 4.4`.
    pub fn section(&self) -> String {
        format!("RFC {}", self.id.splitn(3, '/').take(2).collect::<Vec<_>>().join(" "))
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Case").field("id", &self.id).finish_non_exhaustive()
    }
}

/// All cases, in the order of the layers and then of the sections.
pub fn cases() -> Vec<Case> {
    cases::all()
}

/// How a case went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The peer did one of the things that the RFC allows.
    Pass,
    /// It did not.
    Fail(Mismatch),
    /// The case cannot be run against this peer, for this reason.
    Skip(String),
}

/// A case's verdict, and the evidence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// How it went.
    pub verdict: Verdict,
    /// What was sent and received.
    pub transcript: Vec<String>,
}

/// Why a target cannot be tested at all.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Untestable {
    /// There is no TCP connection to be had.
    #[error(transparent)]
    Connect(#[from] io::Error),
    /// A plain round of rping fails.
    #[error("a plain ping fails: {0}; the far end must be rping or the agent")]
    Ping(Mismatch),
}

/// Runs cases against one target.
#[derive(Debug)]
pub struct Runner {
    target: Target,
    has_agent: bool,
    gone: bool,
}

impl Runner {
    /// Makes sure that a plain ping works, and finds out whether the far end is the agent.
    pub fn new(target: Target) -> Result<Self, Untestable> {
        ping(&target)?;
        let has_agent = target.role() == Role::Responder && {
            let reply = target.open()?.initiate(&target.config, agent::HELLO);
            reply.is_ok_and(|reply| reply.private_data.starts_with(agent::HELLO))
        };
        Ok(Self { target, has_agent, gone: false })
    }

    /// Whether the far end is the agent.
    pub fn has_agent(&self) -> bool {
        self.has_agent
    }

    /// Runs a case, and then a plain ping. A far end that fails the ping fails the case, and is waited
    /// for; if it does not come back, all later cases are skipped.
    pub fn run(&mut self, case: &Case) -> Outcome {
        let skip = |reason: &str| Outcome { verdict: Verdict::Skip(reason.into()), transcript: Vec::new() };
        match case.role {
            _ if self.gone => return skip("the peer died in an earlier case, and did not come back"),
            Some(role) if role != self.target.role() => return skip("it tests a peer in the other role"),
            _ => {}
        }
        let mut trial = Trial::new(&self.target, self.has_agent);
        let mut verdict = match (case.script)(&mut trial) {
            Ok(()) => Verdict::Pass,
            Err(Stop::Fail(mismatch)) => Verdict::Fail(mismatch),
            Err(Stop::Skip(reason)) => Verdict::Skip(reason.into()),
        };
        let transcript = trial.finish();
        // A client ends with each connection anyway, and may come back with a second try of the last one.
        if self.target.role() == Role::Responder
            && !transcript.is_empty()
            && let Err(error) = ping(&self.target)
        {
            self.gone = self.target.recover(|| ping(&self.target)).is_err();
            let fate = if self.gone { "stayed away" } else { "came back" };
            verdict = Verdict::Fail(Mismatch::new(
                "the peer to go on serving",
                format_args!("a peer that died ({error}) and {fate}"),
            ));
        } else if transcript.is_empty() && matches!(verdict, Verdict::Fail(_)) {
            self.gone = self.target.recover(|| ping(&self.target)).is_err();
        }
        Outcome { verdict, transcript }
    }
}

pub(crate) fn ping(target: &Target) -> Result<(), Untestable> {
    let mut session = crate::rping::Session::new(target.open()?);
    session.start(&target.config).and_then(|_| session.ping()).map_err(Untestable::Ping)
}
