//! One thing to try, and how it went.

use std::fmt::{self, Display};

use super::Level;
use super::trial::{Connection, Stop, Trial};
use crate::{Mismatch, Role};

type Script = Box<dyn Fn(&mut Trial<'_>) -> Result<(), Stop> + Send + Sync>;

/// One thing to try.
#[non_exhaustive]
pub struct Case {
    /// Its RFC, section and name, such as `5044/4.4/bad-crc`. It stays the same in later versions.
    pub id: String,
    /// What a correct peer does.
    pub title: String,
    /// How firmly the RFC asks for that. A peer may also fail only a weaker part: see [`Outcome::level`].
    pub level: Level,
    /// The role that the far end must have, if it matters.
    pub role: Option<Role>,
    /// The rules behind the verdict, where the title does not say it all.
    pub grounds: Option<String>,
    /// It is known to crash a kernel, and runs only if [allowed](super::Runner::allow_dangerous).
    pub dangerous: bool,
    pub(super) script: Script,
}

impl Case {
    /// A case for a far end in either role. Reports group it by the first two parts of `id`: an RFC's
    /// number and section, or any two names.
    pub fn new(
        level: Level,
        id: impl Display,
        title: impl Display,
        script: impl Fn(&mut Trial<'_>) -> Result<(), Stop> + Send + Sync + 'static,
    ) -> Self {
        let (id, title, script) = (id.to_string(), title.to_string(), Box::new(script));
        Self { id, title, level, role: None, grounds: None, dangerous: false, script }
    }

    /// Where its rule is, such as `RFC 5044 4.4`.
    pub fn section(&self) -> String {
        let parts: Vec<_> = self.id.split('/').take(2).collect();
        format!("{}{}", if parts[0].parse::<u16>().is_ok() { "RFC " } else { "" }, parts.join(" "))
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Case").field("id", &self.id).finish_non_exhaustive()
    }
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
    /// The level of the rule that a failure broke, and otherwise the case's. A peer that drops a bad
    /// segment as it must, but sends no Terminate, fails a MUST case at the level SHOULD.
    pub level: Level,
    /// What was sent and received.
    pub transcript: Vec<String>,
    /// The case's connections, in the order of the transcript.
    pub connections: Vec<Connection>,
}
