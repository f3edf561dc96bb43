//! Runs scripts against one target, and looks after the target.

use std::net::TcpStream;
use std::panic::AssertUnwindSafe;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use iwarp_capture::Level;

use super::dice::Dice;
use super::generate::Generator;
use super::model::UNKNOWN;
use super::outcome::{Demise, Fault, Finding, Run};
use super::process::Process;
use super::run::{self, Pace};
use super::script::{Anchor, Base, Connection, Recipe, Script, Step};
use super::service::{MAX_TEXT, Profile};
use crate::check::{Untestable, agent, usable_revision};
use crate::rping::{Session, TEXT_LEN};
use crate::{Config, Event, Field, Frame, Role, Rtr, Target};

/// Runs scripts against one target.
#[derive(Debug)]
pub struct Fuzzer {
    pub(super) target: Target,
    pub(super) profile: Profile,
    process: Option<AssertUnwindSafe<Mutex<Process>>>,
}

impl Fuzzer {
    /// Makes sure that a plain ping works. A server that lacks RFC 6581 is fuzzed in revision 1.
    pub fn new(target: Target) -> Result<Self, Untestable> {
        let fuzzer = Self::untried(target, None);
        let revision = fuzzer.greet()?;
        Ok(fuzzer.surveyed(revision))
    }

    /// Starts the target with `command`, and kills it when dropped. A server is started again when it dies.
    /// A client is run once for each connection.
    pub fn launch(target: Target, command: Command) -> Result<Self, Untestable> {
        let address = target.address()?;
        if target.role() == Role::Responder && TcpStream::connect_timeout(&address, target.timeout).is_ok() {
            return Err(io::Error::other(format!(
                "something other than the command already listens at {address}"
            ))
            .into());
        }
        let fuzzer = Self::untried(target, Some(Process::new(command)));
        let revision = fuzzer.start_until(|| fuzzer.greet())?;
        Ok(fuzzer.surveyed(revision))
    }

    fn untried(target: Target, process: Option<Process>) -> Self {
        let profile = Profile::new(target.role(), &target.config);
        Self { target, profile, process: process.map(Mutex::new).map(AssertUnwindSafe) }
    }

    /// The first plain ping. Returns the revision that the far end takes.
    fn greet(&self) -> Result<u8, Untestable> {
        let mut config = self.target.config.clone();
        usable_revision(config.revision, |revision| {
            config.revision = revision;
            self.unless_suspended(self.target.timeout, || self.try_ping(&config, self.target.timeout))
        })
    }

    /// Finds out whether a server is the agent, and which STags it uses.
    fn surveyed(mut self, revision: u8) -> Self {
        (self.target.config.revision, self.profile.usual.revision) = (revision, revision);
        if self.far_end() == Role::Responder {
            let reply = self
                .target
                .open()
                .ok()
                .and_then(|mut peer| peer.initiate(&self.target.config, agent::HELLO).ok());
            self.profile.has_agent = reply.is_some_and(|reply| reply.private_data.starts_with(agent::HELLO));
        }
        let ping = Connection { steps: vec![Step::Ping], ..self.profile.usual.clone() };
        self.profile.stags = self.play(&ping, self.pace()).trace.stags;
        self
    }

    /// Lets pings go up to this size, which a server must take: rping's `-S`. The default and the least is
    /// 64, and the most is 65,535.
    #[must_use]
    pub fn with_buffer_size(mut self, size: usize) -> Self {
        self.profile.size = size.clamp(TEXT_LEN, MAX_TEXT);
        self.profile.usual.size = self.profile.size;
        self
    }

    /// The far end's role.
    pub fn far_end(&self) -> Role {
        self.target.role()
    }

    /// Script number `index` of the sequence that `seed` names.
    pub fn script(&self, seed: u64, index: u64) -> Script {
        Script::of(self.far_end(), Generator::new(Dice::seeded(seed, index), &self.profile).connection())
    }

    /// Runs a script, and then makes sure that a server still serves.
    pub fn run(&self, script: &Script) -> Run {
        self.run_within(script, self.pace())
    }

    pub(super) fn pace(&self) -> Pace {
        Pace::thorough(self.target.timeout)
    }

    pub(super) fn run_within(&self, script: &Script, pace: Pace) -> Run {
        let mut run = Run::empty();
        'script: for (index, connection) in script.connections.iter().enumerate() {
            for _ in 0..connection.times {
                let next = self.play(connection, pace);
                // A connection that finds the far end dead has nothing to show.
                let death =
                    (!next.trace.started && run.trace.connected).then(|| self.death(pace.timeout)).flatten();
                if let Some(death) = death {
                    return if next.trace.connected { next } else { run }.with_death(death);
                }
                run = next;
                let is_judged = index + 1 == script.connections.len();
                if run.finding.is_some() && (is_judged || run.demise.is_some()) || self.target.is_cancelled()
                {
                    break 'script;
                }
            }
        }
        // A client ends with each connection anyway.
        let must_serve = self.far_end() == Role::Responder || !run.trace.connected;
        match must_serve.then(|| self.death(pace.timeout)).flatten() {
            Some(death) => run.with_death(death),
            None => run,
        }
    }

    /// Makes one connection, and does not ask whether a server has survived it.
    pub(super) fn play(&self, connection: &Connection, pace: Pace) -> Run {
        let assumed = self.profile.measured_size.get().copied().unwrap_or(self.profile.size);
        let (mut run, demise) = self.with_client(|| run::run(&self.target, &self.profile, connection, pace));
        if run.fault() == Some(Fault::Overrun)
            && self.far_end() == Role::Responder
            && !connection.agent
            && *self.profile.measured_size.get_or_init(|| self.measure_buffer()) != assumed
        {
            return self.play(connection, pace);
        }
        let may_be_upset = run.finding.is_some() && run.trace.started && connection.rtr == Some(Rtr::Send);
        if may_be_upset && self.far_end() == Role::Responder && !self.takes_send_rtr() {
            run.finding = None;
            run.unjudged = Some("a Send as the RTR, which the far end's program gets to see".into());
        }
        if run.trace.is_ungraceful
            && run.finding.is_none()
            && demise.as_ref().is_none_or(|it| !it.is_crash())
            && let Some(ending) = self.ungraceful_ending()
        {
            let detail = format_args!("its Terminate was followed by {ending}, and not by a graceful close");
            let finding = Finding::new(Fault::NoClose, "after-terminate", detail).at(Level::Should);
            (run.finding, run.unjudged) = (Some(finding), None);
        }
        match demise.filter(Demise::is_crash) {
            Some(demise) => {
                run.with_death(Death { symptom: String::new(), demise: Some(demise), timed_out: false })
            }
            None => run,
        }
    }

    /// An empty Send uses up a receive (RFC 5040 5.3), so a stack may lawfully hand that RTR to its program.
    fn takes_send_rtr(&self) -> bool {
        *self.profile.takes_send_rtr.get_or_init(|| {
            let ping =
                Connection { rtr: Some(Rtr::Send), steps: vec![Step::Ping], ..self.profile.usual.clone() };
            let trace = run::run(&self.target, &self.profile, &ping, self.pace()).trace;
            !trace.started || trace.pings > 0
        })
    }

    /// What follows the far end's Terminate in place of a close (RFC 5040 6.2.1). A case's unread frames may
    /// turn a close into a reset, so the far end is asked with a lone bad frame before it is accused.
    fn ungraceful_ending(&self) -> Option<&Event> {
        let ending = || {
            let mut session = Session::new(self.target.open().ok()?);
            session.start(&self.target.config).ok()?;
            let _ = session.send(Frame::write(UNKNOWN, [0; 8]));
            session.expect_terminate(&[]).ok()?;
            session.close();
            Some(session.receive()).filter(|event| matches!(event, Event::Reset | Event::Silence))
        };
        self.profile.ungraceful_ending.get_or_init(|| self.with_client(ending).0).as_ref()
    }

    /// A server need not say how long its buffer is, so it is asked with honest pings before it is accused.
    fn measure_buffer(&self) -> usize {
        let (size, roomy) = (
            self.profile.size,
            Profile { size: MAX_TEXT, measured_size: MAX_TEXT.into(), ..self.profile.clone() },
        );
        let run = |steps| {
            let connection = Connection { steps, ..roomy.usual.clone() };
            run::run(&self.target, &roomy, &connection, self.pace())
        };
        let takes = |len: usize| run(vec![Step::Text((len as u64).into()), Step::Ping]).trace.pings > 0;
        if size == MAX_TEXT || !takes(size + 1) {
            return size;
        }
        let longer: Vec<_> = (size + 2..=MAX_TEXT).collect();
        let longest = size + 1 + longer.partition_point(|len| takes(*len));
        // A server that makes its buffer to measure takes long pings too, but no byte far past a short one.
        let changes =
            vec![(Field::TaggedOffset, Anchor::Due.plus(longest as i64 - 1)), (Field::Last, 0.into())];
        let far_byte = Recipe { payload: Some(1.into()), changes, ..Recipe::plain(Base::Response) };
        if run(vec![Step::HalfPing, Step::Frame(far_byte)]).trace.was_stopped { size } else { longest }
    }

    /// If the fuzzer starts the client, runs one for the length of `connection`, and says how it ended.
    fn with_client<T>(&self, connection: impl FnOnce() -> T) -> (T, Option<Demise>) {
        let Some(mut client) = self.process().filter(|_| self.far_end() == Role::Initiator) else {
            return (connection(), None);
        };
        // The last client may have connected again before it ended. That connection would be taken for the
        // new client's, and so on for every client after it.
        client.stop();
        let _ = self.target.clear_backlog();
        // If it does not start, no connection comes, and that is reported.
        let _ = client.restart();
        let result = connection();
        client.ends_within(self.target.timeout / 2);
        (result, client.stop())
    }

    fn process(&self) -> Option<MutexGuard<'_, Process>> {
        self.process.as_ref().map(|process| process.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn ping(&self, timeout: Duration) -> Result<(), Untestable> {
        self.unless_suspended(timeout, || self.with_client(|| self.try_ping(&self.target.config, timeout)).0)
    }

    /// Tries again after a wait that ran so far over that it was suspended, which says nothing of a server.
    fn unless_suspended(
        &self,
        timeout: Duration,
        attempt: impl Fn() -> Result<(), Untestable>,
    ) -> Result<(), Untestable> {
        let start = Instant::now();
        let was_suspended = || self.far_end() == Role::Responder && start.elapsed() > timeout * 3 / 2;
        attempt().or_else(|error| if was_suspended() { attempt() } else { Err(error) })
    }

    fn try_ping(&self, config: &Config, timeout: Duration) -> Result<(), Untestable> {
        let mut session = Session::new(self.target.open()?);
        session.set_timeout(timeout);
        session.reset_on_drop();
        session.start(config).and_then(|_| session.ping()).map_err(Untestable::Ping)
    }

    /// Tries a plain ping. If that fails, a server that the fuzzer started is put down.
    pub(super) fn death(&self, timeout: Duration) -> Option<Death> {
        let start = Instant::now();
        let symptom = self.ping(timeout).err()?.to_string();
        let timed_out = start.elapsed() >= timeout;
        let demise = self.process().and_then(|mut process| {
            // A process's sockets close a moment before its end can be seen.
            let moment = Pace::hurried(self.target.timeout).timeout;
            if !process.ends_within(moment) && self.starts_server() && self.target.open().is_err() {
                process.ends_within(self.target.timeout);
            }
            process.stop()
        });
        Some(Death { symptom, demise, timed_out })
    }

    /// Starts the target, and waits until it serves.
    fn start(&self) -> Result<(), Untestable> {
        self.start_until(|| self.try_ping(&self.target.config, self.target.timeout))
    }

    fn start_until<T>(&self, serves: impl Fn() -> Result<T, Untestable>) -> Result<T, Untestable> {
        self.process().map_or(Ok(()), |mut process| process.restart())?;
        let began = Instant::now();
        loop {
            let error = match serves() {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let has_ended = self.process().is_some_and(|process| process.ends_within(Duration::ZERO));
            if has_ended || began.elapsed() >= self.target.recovery || self.target.is_cancelled() {
                let Some(demise) = self.process().and_then(|mut process| process.stop()) else {
                    return Err(error);
                };
                let lines = demise.stderr[demise.stderr.len().saturating_sub(10)..].iter();
                let summary = format!("{error}; the command's state is {}", demise.status);
                return Err(io::Error::other(lines.fold(summary, |all, line| all + "\n  | " + line)).into());
            }
            thread::sleep(
                (began.elapsed() / 8).clamp(Duration::from_micros(500), Duration::from_millis(100)),
            );
        }
    }

    /// Waits for a far end that has died, or starts it again. Returns whether it came back.
    pub fn recover(&self) -> bool {
        let ping = || self.ping(self.target.timeout);
        match self.starts_server() {
            true => ping().is_ok() || self.start().is_ok(),
            false => self.target.recover(ping).is_ok(),
        }
    }

    /// Like [`recover`](Self::recover), but a server that the fuzzer started forgets all earlier connections.
    pub fn refresh(&self) -> bool {
        if self.starts_server() { self.start().is_ok() } else { self.recover() }
    }

    pub(super) fn starts_server(&self) -> bool {
        self.process.is_some() && self.far_end() == Role::Responder
    }
}

/// The evidence that a far end no longer serves.
#[derive(Clone)]
pub(super) struct Death {
    symptom: String,
    demise: Option<Demise>,
    timed_out: bool,
}

impl Run {
    pub(super) fn with_death(mut self, Death { symptom, demise, timed_out }: Death) -> Self {
        let detail = match &demise {
            Some(demise) if demise.status == Demise::STILL_RUNNING => format!("it still runs, but {symptom}"),
            Some(demise) => format!("it ended with {}", demise.status),
            None => symptom,
        };
        self.trace.timed_out |= timed_out;
        Self { finding: Some(Finding::new(Fault::Died, "peer", detail)), unjudged: None, demise, ..self }
    }
}
