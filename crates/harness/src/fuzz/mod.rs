//! The fuzzer behind `iwarp fuzz`, for testing one's own implementation.
//!
//! A [`Script`] brings a connection to a valid state, and then sends frames with changed fields, lengths,
//! order and splits. An empty Read follows them: whether it is answered shows whether the far end took
//! them in, and a model of the RFCs says whether it should have.

mod file;
mod generate;
mod kind;
mod model;
mod run;
mod script;

use std::fmt;

pub use self::file::ParseError;
pub use self::kind::Kind;
pub use self::script::Script;
use crate::Target;
use crate::check::{Untestable, ping};

/// The most runs spent on making one finding smaller.
const SHRINK_RUNS: usize = 60;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// The far end no longer serves new connections.
    Died,
    /// It neither answered nor gave up the connection.
    Silent,
    /// It went on after something that it must refuse.
    Accepted,
    /// It gave up the connection over something legal.
    Refused,
    /// Its Terminate names a cause that does not fit.
    WrongTerminate,
    /// It sent a frame that breaks an RFC.
    Malformed,
}

/// Something wrong with the far end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What kind of thing.
    pub fault: Fault,
    /// The rule concerned, as a short name.
    pub rule: &'static str,
    /// What happened, in words.
    pub detail: String,
}

impl Finding {
    /// A name that findings of the same kind share, such as `accepted-bad-crc`.
    pub fn signature(&self) -> String {
        let fault =
            ["died", "silent", "accepted", "refused", "wrong-terminate", "malformed"][self.fault as usize];
        format!("{fault}-{}", self.rule)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.signature(), self.detail)
    }
}

/// One run of a script.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// What it showed, if anything.
    pub finding: Option<Finding>,
    /// What was sent and received.
    pub transcript: Vec<String>,
    /// The same as a pcap file.
    pub capture: Vec<u8>,
}

/// Runs scripts against one target.
#[derive(Debug)]
pub struct Fuzzer {
    target: Target,
}

impl Fuzzer {
    /// Makes sure that a plain ping works.
    pub fn new(target: Target) -> Result<Self, Untestable> {
        ping(&target).map(|()| Self { target })
    }

    /// The far end's role.
    pub fn far_end(&self) -> crate::Role {
        self.target.role()
    }

    /// Script number `index` of the sequence that `seed` names.
    pub fn script(&self, seed: u64, index: u64) -> Script {
        generate::script(seed, index, self.target.role(), &self.target.config)
    }

    /// Runs a script on a fresh connection, and then makes sure that a server still serves.
    pub fn run(&self, script: &Script) -> Run {
        let mut run = run::run(&self.target, script);
        // A client ends with each connection anyway.
        let must_serve = self.target.role() == crate::Role::Responder || run.transcript.is_empty();
        if let Some(Err(error)) = must_serve.then(|| ping(&self.target)) {
            run.finding = Some(Finding { fault: Fault::Died, rule: "peer", detail: error.to_string() });
        }
        run
    }

    /// Waits for a far end that has died. Returns whether it came back.
    pub fn recover(&self) -> bool {
        self.target.recover(|| ping(&self.target)).is_ok()
    }

    /// The simplest script found that shows the same kind of finding as `run`, and its own run.
    pub fn shrink(&self, mut script: Script, mut run: Run) -> (Script, Run) {
        let signature = |run: &Run| run.finding.as_ref().map(Finding::signature);
        let (mut runs, died) =
            (0..SHRINK_RUNS, run.finding.as_ref().is_some_and(|found| found.fault == Fault::Died));
        'smaller: loop {
            for candidate in script.simplifications() {
                if runs.next().is_none() || died && !self.recover() {
                    break;
                }
                let attempt = self.run(&candidate);
                if signature(&attempt) == signature(&run) {
                    (script, run) = (candidate, attempt);
                    continue 'smaller;
                }
            }
            return (script, run);
        }
    }
}
