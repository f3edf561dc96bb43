//! Makes one connection of a script: its startup, its steps, and the record of both.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use iwarp_capture::{Level, Writer};
use iwarp_mpa::{Enhanced, StartupError};
use iwarp_rdmap::Queue;

use super::demand::Verdict;
use super::exchange::Exchange;
use super::memory::{Memory, Spared};
use super::model::Model;
use super::outcome::{Fault, Finding, Run};
use super::script::{BufferName, Connection};
use super::service::{self, Profile, Service};
use crate::check::NEXT_CONNECTION;
use crate::check::agent::Agent;
use crate::{Config, Event, Mismatch, Peer, Role, StartupField, StartupFrame, Target};

const MAX_CAPTURE: usize = 16 << 20;
const TURNED_DOWN: &str = "settings that the far end turns down";
/// Rules that judge the far end's frames by ours, and so mean little once ours are wrong.
const RELATIVE: [&str; 5] =
    ["read-response", "read-byte-order", "read-depth", "atomic-response", "offset-wrap"];
/// The same for its startup frame.
const RELATIVE_AT_STARTUP: [&str; 4] =
    ["enhanced-mismatch", "peer-to-peer-echo", "depth-echo", "ord-above-ird"];

/// How long to wait for the far end.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) timeout: Duration,
    /// The wait where the far end may lawfully say nothing.
    pub(super) glance: Duration,
}

impl Pace {
    pub(super) fn thorough(timeout: Duration) -> Self {
        Self { timeout, glance: timeout }
    }

    /// A search would crawl if it waited out each lawful silence.
    pub(super) fn brisk(timeout: Duration) -> Self {
        Self { timeout, glance: timeout / 20 }
    }

    /// For a far end that is known to hang.
    pub(super) fn hurried(timeout: Duration) -> Self {
        Self::thorough(Self::brisk(timeout).glance)
    }
}

pub(super) fn run(target: &Target, profile: &Profile, connection: &Connection, pace: Pace) -> Run {
    let (capture, mut run) = (InMemory::default(), Run::empty());
    let opened = Writer::new(capture.clone()).and_then(|writer| Ok((open(target, &writer, pace)?, writer)));
    let (mut peer, writer) = match opened {
        Ok(opened) => opened,
        Err(error) => return Run { unjudged: Some(format!("a connection that failed: {error}")), ..run },
    };
    let mut config = target.config.clone();
    (config.revision, config.crc, config.markers) = (connection.revision, connection.crc, connection.markers);
    (config.ird, config.ord) = (connection.ird, connection.ord.unwrap_or(config.ord));
    config.rtr = connection.rtr.into_iter().collect();

    let trace = &mut run.trace;
    (trace.connected, trace.port) = (true, peer.stream().local_addr().map_or(0, |address| address.port()));
    let (mut was_legal, mut their_revision, mut spared) = (connection.startup.is_empty(), 0, None);
    let verdict = match was_legal.then(|| start(&mut peer, profile, connection, &config, &mut their_revision))
    {
        None => damaged_startup(&mut peer, profile, connection, &config),
        Some(Err(verdict)) => verdict,
        Some(Ok(model)) => {
            let mut exchange = Exchange::new(&mut peer, model, pace.glance);
            let verdict = exchange.play(connection);
            (trace.started, trace.timed_out, was_legal) = (true, exchange.timed_out, exchange.was_legal);
            (trace.reason, trace.states) = (exchange.model.demand.reason(), exchange.states);
            (trace.was_stopped, trace.pings) = (exchange.was_stopped, exchange.model.service.pings);
            let memory = &mut exchange.model.memory;
            (trace.stags, spared) = (memory.stags().collect(), memory.spared.take());
            trace.has_shared = memory.named(BufferName::Open).is_some_and(|open| open.touched() > 0);
            trace.is_ungraceful = exchange.is_ungraceful;
            verdict
        }
    };
    // As for `check`, a peer that has only revision 1 is not held to RFC 6581.
    let may_be_unenhanced = their_revision < 2 && connection.revision == 2;
    let counts = |id: &&'static str| {
        (was_legal || !RELATIVE.contains(id))
            && (connection.startup.is_empty() || !RELATIVE_AT_STARTUP.contains(id))
            && (*id != "enhanced-mismatch" || !may_be_unenhanced)
    };
    let broken = peer.violations().iter().find(|violation| counts(&violation.id));
    let malformed =
        broken.map(|violation| Finding::new(Fault::Malformed, violation.id, violation).at(violation.level));
    // What it did comes first: a peer with a flaw in every Terminate would otherwise show nothing else.
    match (verdict, malformed) {
        (Verdict::Found(finding), Some(_))
            if finding.fault != Fault::Malformed && finding.rule != "header" =>
        {
            run.finding = Some(finding)
        }
        (_, Some(finding)) | (Verdict::Found(finding), None) => run.finding = Some(finding),
        (Verdict::Unjudged(what), None) => run.unjudged = Some(what.into()),
        (Verdict::Passed, None) => {}
    }
    run.trace.timed_out |= run.finding.as_ref().is_some_and(|finding| finding.fault == Fault::Silent);
    run.transcript = peer.transcript().to_vec();
    // A reset leaves no port in TIME-WAIT.
    peer.reset_on_drop();
    drop(peer);
    if let Some(spared) = spared.filter(|_| run.finding.is_none())
        && let Ok(witness) = open(target, &writer, pace)
    {
        look_back(witness, &target.config, spared, &mut run);
    }
    drop(writer);
    run.capture = std::mem::take(&mut capture.bytes());
    run
}

fn open(target: &Target, writer: &Writer, pace: Pace) -> io::Result<Peer> {
    let mut peer = target.open()?;
    peer.record(writer)?;
    peer.set_timeout(pace.timeout);
    Ok(peer)
}

/// Reads on a second connection what a refused frame was aimed at.
fn look_back(mut witness: Peer, config: &Config, Spared { at, bytes }: Spared, run: &mut Run) {
    witness.reset_on_drop();
    match Agent::new(&mut witness, config).and_then(|mut agent| agent.read(at, bytes.len() as u32)) {
        Ok(seen) => run.finding = service::compare("by-refused-frame", bytes.into_iter(), &seen).err(),
        Err(_) => run.unjudged = Some("memory that a second connection could not read".into()),
    }
    run.unjudged.take_if(|_| run.finding.is_some());
    run.transcript.push(NEXT_CONNECTION.into());
    run.transcript.extend_from_slice(witness.transcript());
}

/// Every run is recorded, since one that kills the far end may never be repeated.
#[derive(Clone, Default)]
struct InMemory(Arc<Mutex<Vec<u8>>>);

impl InMemory {
    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Write for InMemory {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut all = self.bytes();
        if all.len() > MAX_CAPTURE { Err(io::ErrorKind::FileTooLarge.into()) } else { all.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Brings the connection to full operation, and notes the revision in which rping has answered.
fn start(
    peer: &mut Peer,
    profile: &Profile,
    connection: &Connection,
    config: &Config,
    their_revision: &mut u8,
) -> Result<Model, Verdict> {
    let mut memory = Memory::default();
    memory.doubtful.clone_from(&profile.stags);
    let (service, ird) = if !connection.agent {
        let theirs = match peer.role() {
            Role::Initiator => peer.initiate(config, &[]),
            Role::Responder => peer.respond(config, &[]),
        };
        let theirs = theirs.map_err(unstarted)?;
        *their_revision = theirs.revision;
        let ird = theirs.enhanced.map(|word| word.ird);
        (
            Service::rping(profile, connection.size),
            ird.filter(|ird| *ird != Enhanced::UNNEGOTIATED).unwrap_or(1),
        )
    } else if profile.has_agent {
        let agent = Agent::new(peer, config).map_err(unstarted)?;
        (Service::agent(profile, &agent, &mut memory), agent.ird)
    } else {
        return Err(Verdict::Unjudged("a case for the agent at a far end that is not the agent"));
    };
    let msn = [Queue::Send, Queue::Request, Queue::Terminate, Queue::AtomicResponse]
        .map(|queue| peer.next_msn(queue));
    Ok(Model::new(service, memory, msn, ird.min(config.ord).into(), config.ird > 0))
}

/// A far end may turn down markers, a depth or an RTR type, but must not fail once it has agreed.
fn unstarted(mismatch: Mismatch) -> Verdict {
    match () {
        () if mismatch.received == Event::Silence.to_string() => {
            // Answering a good Request at all is only a SHOULD (RFC 5044 7.1.2, rule 2).
            let level = if mismatch.expected.contains("MPA") { Level::Should } else { Level::Must };
            Verdict::Found(Finding::new(Fault::Silent, "ping", mismatch).at(level))
        }
        () if mismatch.expected.contains("MPA") || mismatch.expected.contains("RTR") => {
            Verdict::Unjudged(TURNED_DOWN)
        }
        () => Verdict::Found(Finding::new(Fault::Malformed, "ping", mismatch)),
    }
}

/// Sends a changed startup frame, and closes. A far end that goes on must have had a frame that it can use.
fn damaged_startup(peer: &mut Peer, profile: &Profile, connection: &Connection, config: &Config) -> Verdict {
    let frame = match peer.role() {
        Role::Initiator => config.request(&[]).ok(),
        Role::Responder => peer
            .expect_startup()
            .ok()
            .and_then(|request| config.accept(&request, &[]).ok())
            .map(|(reply, _)| reply),
    };
    let Some(frame) = frame else { return Verdict::Unjudged(TURNED_DOWN) };
    let mut bytes = StartupField::encode(&frame, &connection.startup);
    let parsed = StartupFrame::parse(&bytes, frame.sender);
    if let Err(StartupError::PrivateDataLength(len @ ..=2048)) = parsed {
        bytes.resize(StartupFrame::HEADER_LEN + usize::from(len), 0);
    }
    peer.send_bytes(&bytes);
    let is_usual = !connection.markers && config.ird > 0 && config.ord > 0;
    let only_reserved =
        is_usual && connection.startup.iter().all(|(field, _)| *field == StartupField::Reserved);
    // A close right behind a good frame may rightly overtake the answer.
    if !only_reserved {
        peer.close();
    }
    let event = if frame.sender == Role::Initiator { peer.receive_startup() } else { peer.receive() };
    let went_on = matches!(event, Event::Startup(StartupFrame { reject: false, .. }) | Event::Fpdu(_))
        && event.opcode() != Some(crate::Opcode::Terminate);
    let found = |fault, level, detail: &str| Verdict::Found(Finding::new(fault, "startup", detail).at(level));
    // No sentence of RFC 6581 calls a frame without its enhanced word improper.
    let is_improper = parsed.as_ref().is_err_and(|error| *error != StartupError::NoEnhancedWord);
    let level = if is_improper { Level::Must } else { Level::Should };
    let is_unenhanced = matches!(event, Event::Startup(StartupFrame { revision: ..2, .. }));
    match parsed {
        _ if event == Event::Silence => found(Fault::Silent, level, "it neither answered nor closed"),
        Err(StartupError::NoEnhancedWord) if is_unenhanced => {
            Verdict::Unjudged("a flag that revision 1 lacks")
        }
        Err(error) if went_on => {
            let detail = format!("it went on, though {error}").replace("the peer", "this side");
            found(Fault::Accepted, level, &detail)
        }
        Err(_) => Verdict::Passed,
        Ok(_) if !only_reserved => Verdict::Unjudged("an unusual startup frame"),
        Ok(_) if went_on => Verdict::Passed,
        Ok(_) if connection.settings() != profile.usual.settings() => Verdict::Unjudged(TURNED_DOWN),
        Ok(_) => found(Fault::Refused, Level::Must, "it gave up the connection over reserved flags"),
    }
}
