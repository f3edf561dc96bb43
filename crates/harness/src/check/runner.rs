//! Runs cases against one target, and watches that it stays alive.

use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::time::Instant;

use super::far_end::{FarEnd, Kind, Untestable};
use super::report::{Entry, Report};
use super::trial::{Stop, Trial};
use super::{Case, Level, Outcome, Verdict, agent};
use crate::{Event, Mismatch, Role, Target};

const GONE: &str = "the peer died in an earlier case, and did not come back";

/// Runs cases against one target.
#[derive(Debug)]
pub struct Runner {
    far_end: FarEnd,
    allows_dangerous: bool,
    gone: bool,
}

impl Runner {
    /// Makes sure that a plain ping works, and finds out whether the far end is the agent. A server
    /// that lacks RFC 6581 is tested in revision 1.
    pub fn new(target: Target) -> Result<Self, Untestable> {
        let mut far_end = FarEnd { target, kind: Kind::Rping };
        far_end.greet()?;
        if far_end.target.role() == Role::Responder {
            let reply = far_end.connect()?.initiate(&far_end.target.config, agent::HELLO);
            if reply.is_ok_and(|reply| reply.private_data.starts_with(agent::HELLO)) {
                far_end.kind = Kind::Agent;
            }
        }
        Ok(Self::with(far_end))
    }

    /// A runner for any server that accepts a Request with `private_data`. Empty Reads prove that the
    /// server is alive, and the cases that need an upper layer are skipped.
    pub fn any_service(mut target: Target, private_data: &[u8]) -> Result<Self, Untestable> {
        target.config.long_private_data = true;
        let mut far_end = FarEnd { target, kind: Kind::Service(private_data.to_vec()) };
        far_end.greet().map(|()| Self::with(far_end))
    }

    fn with(far_end: FarEnd) -> Self {
        Self { far_end, allows_dangerous: false, gone: false }
    }

    /// Whether the far end is the agent.
    pub fn has_agent(&self) -> bool {
        self.far_end.kind == Kind::Agent
    }

    /// Whether to run the cases that are known to crash a kernel. By default they are skipped.
    pub fn allow_dangerous(&mut self, allow: bool) {
        self.allows_dangerous = allow;
    }

    /// Runs a case, and then a plain ping. A far end that fails the ping fails the case, and is waited
    /// for; if it does not come back, all later cases are skipped.
    ///
    /// A timeout may be the fault of a stalled host, so one that would break a MUST counts only if a
    /// second try fails too.
    pub fn run(&mut self, case: &Case) -> Outcome {
        let outcome = self.run_once(case);
        match &outcome.verdict {
            Verdict::Fail(mismatch) if outcome.level == Level::Must && is_timeout(mismatch) => {
                self.run_once(case)
            }
            _ => outcome,
        }
    }

    fn run_once(&mut self, case: &Case) -> Outcome {
        let mut trial = Trial::new(&self.far_end);
        let mut result = match case.role {
            _ if self.gone => Err(Stop::skip(GONE)),
            Some(role) if role != self.far_end.target.role() => {
                Err(Stop::skip("it tests a peer in the other role"))
            }
            _ if case.dangerous && !self.allows_dangerous => Err(Stop::skip(
                "it is known to crash a kernel or its listener, and runs only with --dangerous",
            )),
            _ => (case.script)(&mut trial),
        };
        let (transcript, connections) = trial.finish();
        // A client ends with each connection anyway, and may come back with a second try of the last one.
        if self.far_end.target.role() == Role::Responder
            && !transcript.is_empty()
            && let Err(error) = self.still_serves()
        {
            let fate = if self.recover() { "came back" } else { "stayed away" };
            let sign = match error {
                Untestable::Ping(why) | Untestable::Service(why) => format!("the next connection {why}"),
                Untestable::Connect(error) => error.to_string(),
            };
            let received = format_args!("a peer that died ({sign}) and {fate}");
            // No RFC forbids an application to exit, and from here that looks the same as a crash.
            let level = if let Err(Stop::Fail(level, _)) = result { level } else { Level::Should };
            result = Err(Stop::Fail(level, Mismatch::new("the peer to go on serving", received)));
        } else if transcript.is_empty() && matches!(result, Err(Stop::Fail(..))) {
            self.recover();
        }
        let (verdict, level) = match result {
            Ok(()) => (Verdict::Pass, case.level),
            Err(Stop::Fail(Level::Must, mismatch)) => (Verdict::Fail(mismatch), case.level),
            Err(Stop::Fail(weaker, mismatch)) => (Verdict::Fail(mismatch), weaker),
            Err(Stop::Skip(reason)) => (Verdict::Skip(reason), case.level),
        };
        Outcome { verdict, level, transcript, connections }
    }

    /// Runs the cases that `report` still lacks, and shows each entry to `progress`.
    ///
    /// The report stays incomplete if `progress` breaks, if the target is
    /// [cancelled](Target::cancel_when), or if the far end dies for good.
    pub fn run_all(&mut self, report: &mut Report, mut progress: impl FnMut(&Entry) -> ControlFlow<()>) {
        self.describe(report);
        while let Some(case) = report.not_run.pop_front() {
            let start = Instant::now();
            let outcome = self.run(&case);
            // The signal may have ended a wait early, or the far end too, so the verdict is void.
            if self.far_end.target.is_cancelled() {
                return report.not_run.push_front(case);
            }
            if self.gone && report.cut_short.is_none() {
                report.cut_short = Some(format!("the peer did not come back after {}", case.id));
            }
            // A client's report is named after our listener, so only this tells which host was tested.
            if let (Role::Initiator, Some(connection)) =
                (self.far_end.target.role(), outcome.connections.first())
            {
                report.set_option("client", connection.remote.ip());
            }
            let entry = Entry { case, outcome, time: start.elapsed() };
            let flow = progress(&entry);
            report.entries.push(entry);
            if flow.is_break() {
                return;
            }
        }
    }

    fn still_serves(&self) -> Result<(), Untestable> {
        let result = self.far_end.ping();
        let timed_out = match &result {
            Err(Untestable::Ping(why) | Untestable::Service(why)) => is_timeout(why),
            Err(Untestable::Connect(error)) => error.kind() == ErrorKind::TimedOut,
            Ok(()) => false,
        };
        if timed_out { self.far_end.ping() } else { result }
    }

    /// Waits for a far end that has died. Returns whether it came back.
    fn recover(&mut self) -> bool {
        self.gone = self.far_end.target.recover(|| self.far_end.ping()).is_err();
        !self.gone
    }

    fn describe(&self, report: &mut Report) {
        let FarEnd { target, kind } = &self.far_end;
        let far_end = match (kind, target.role()) {
            (Kind::Rping, Role::Initiator) => "rping client",
            (Kind::Rping, Role::Responder) => "rping server",
            (Kind::Agent, _) => "agent",
            (Kind::Service(private_data), _) => {
                report.set_option("private_data", hex::encode(private_data));
                "any service"
            }
        };
        let config = &target.config;
        let rtr: Vec<_> = config.rtr.iter().map(|rtr| format!("{rtr:?}").to_lowercase()).collect();
        report.set_option("far_end", far_end);
        report.set_option("dangerous", self.allows_dangerous);
        report.set_option("mpa_rev", config.revision);
        report.set_option("crc", config.crc);
        report.set_option("markers", config.markers);
        report.set_option("rtr", if rtr.is_empty() { "none".into() } else { rtr.join(",") });
        report.set_option("rev1_read_rtr", config.rev1_read_rtr);
        report.set_option("align_fpdus", target.align_fpdus);
        report.set_option("fpdu_size", target.fpdu_size);
        report.set_option("port_mapper", target.port_mapper);
        report.set_option("timeout_s", target.timeout.as_secs_f64());
        report.set_option("recovery_s", target.recovery.as_secs_f64());
    }
}

fn is_timeout(mismatch: &Mismatch) -> bool {
    mismatch.received == Event::Silence.to_string()
}
