//! What a run shows.

use std::fmt;

use iwarp_capture::Level;

use crate::Stag;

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
    /// It went on after a frame that reaches outside a buffer.
    Overrun,
    /// Data came back changed.
    Corrupted,
    /// It gave up the connection over a bad frame, but sent no Terminate.
    NoTerminate,
    /// It sent a Terminate, but did not then close gracefully.
    NoClose,
}

/// Something wrong with the far end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What kind of thing.
    pub fault: Fault,
    /// The rule concerned, as a short name.
    pub rule: &'static str,
    /// How firm the rule is.
    pub level: Level,
    /// What happened, in words.
    pub detail: String,
}

impl Finding {
    pub(super) fn new(fault: Fault, rule: &'static str, detail: impl ToString) -> Self {
        Self { fault, rule, level: Level::Must, detail: detail.to_string() }
    }

    pub(super) fn at(self, level: Level) -> Self {
        Self { level, ..self }
    }

    /// A name that findings of the same kind share, such as `accepted-bad-crc`.
    pub fn signature(&self) -> String {
        let fault = match self.fault {
            Fault::Died => "died",
            Fault::Silent => "silent",
            Fault::Accepted => "accepted",
            Fault::Refused => "refused",
            Fault::WrongTerminate => "wrong-terminate",
            Fault::Malformed => "malformed",
            Fault::Overrun => "overrun",
            Fault::Corrupted => "corrupted",
            Fault::NoTerminate => "no-terminate",
            Fault::NoClose => "no-close",
        };
        format!("{fault}-{}", self.rule)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level =
            if self.level == Level::Should && self.fault != Fault::Malformed { " (SHOULD)" } else { "" };
        write!(f, "{}: {}{level}", self.signature(), self.detail)
    }
}

/// How a target that the fuzzer had started came to its end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Demise {
    /// In words, such as `signal: 11 (SIGSEGV)`.
    pub status: String,
    /// The signal that killed it, if one did.
    pub signal: Option<i32>,
    /// The last 16 KiB of its standard error, in lines, with all that is not printable escaped.
    pub stderr: Vec<String>,
}

/// One run of a script.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// What it showed, if anything.
    pub finding: Option<Finding>,
    /// What kept the run from being judged, such as `an MSN that is a little ahead`. A run with neither this
    /// nor a finding has passed.
    pub unjudged: Option<String>,
    /// How the target ended, if the fuzzer had started it and it died.
    pub demise: Option<Demise>,
    /// What was sent and received on the last connection.
    pub transcript: Vec<String>,
    /// The same as a pcap file.
    pub capture: Vec<u8>,
    pub(super) trace: Trace,
}

/// What a search wants to know of a run, beyond its verdict.
#[derive(Clone, Debug, Default)]
pub(super) struct Trace {
    pub(super) connected: bool,
    /// This side's TCP port.
    pub(super) port: u16,
    /// The connection reached full operation.
    pub(super) started: bool,
    pub(super) timed_out: bool,
    /// The far end gave up the connection, or fell silent.
    pub(super) was_stopped: bool,
    /// A reset or silence followed the far end's Terminate.
    pub(super) is_ungraceful: bool,
    /// The verdict may rest on memory that other connections change too.
    pub(super) has_shared: bool,
    /// The pings that came to their end.
    pub(super) pings: u32,
    /// What the last demand on the far end rested on.
    pub(super) reason: &'static str,
    /// The states that the far end's responses have shown, in order.
    pub(super) states: Vec<u64>,
    /// The STags that the far end has shown.
    pub(super) stags: Vec<Stag>,
}

impl Run {
    pub(super) fn empty() -> Self {
        let (transcript, capture, trace) = Default::default();
        Self { finding: None, unjudged: None, demise: None, transcript, capture, trace }
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        self.finding.as_ref().map(|finding| finding.fault)
    }
}
