//! Runs one script, and judges what comes back.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use iwarp_capture::Writer;
use iwarp_mpa::{Decoder, StartupError};

use super::model::{Demand, Model};
use super::script::{Base, Script, Step};
use super::{Fault, Finding, Run};
use crate::expect::NOWHERE;
use crate::rping::{self, Session};
use crate::{
    Atomic, Cause, Config, Event, Field, Frame, Mismatch, Opcode, RemoteAddress, Role, Split, Stag,
    StartupField, StartupFrame, Target, Terminate,
};

const MAX_CAPTURE: usize = 16 << 20;
const UNKNOWN: RemoteAddress = RemoteAddress::new(Stag(0x7ead_be01), 0x4000);
/// The sink of the Read that asks whether the far end is still there.
const PROBE: RemoteAddress = RemoteAddress::new(Stag(0x9e0b_e5a7), 0x7000);
/// Rules that judge the far end's frames by ours, and so mean little once ours are wrong.
const RELATIVE: [&str; 8] = [
    "read-response",
    "read-byte-order",
    "read-depth",
    "atomic-response",
    "enhanced-mismatch",
    "peer-to-peer-echo",
    "depth-echo",
    "ord-above-ird",
];

pub(super) fn run(target: &Target, script: &Script) -> Run {
    let capture = InMemory::default();
    let opened =
        target.open().and_then(|mut peer| peer.record(&Writer::new(capture.clone())?).map(|()| peer));
    let Ok(peer) = opened else { return Run { finding: None, transcript: Vec::new(), capture: Vec::new() } };
    let mut config = target.config.clone();
    (config.revision, config.crc, config.markers, config.ird) =
        (script.revision, script.crc, script.markers, script.ird);
    config.rtr = script.rtr.into_iter().collect();
    let mut session = Session::new(peer);
    let (finding, ours_were_right) = match script.startup[..] {
        [] => match prepare(&mut session, script, &config) {
            Ok(state) => play(&mut session, script, &state),
            Err(mismatch) => (unprepared(&mismatch), true),
        },
        _ => (startup(&mut session, script, &config), false),
    };
    let broken =
        session.violations().iter().find(|violation| ours_were_right || !RELATIVE.contains(&violation.id));
    let malformed = broken.map(|violation| found(Fault::Malformed, violation.id, violation));
    // What it did comes first: a peer with a flaw in every Terminate would otherwise show nothing else.
    let finding = match finding {
        Some(finding) if finding.fault != Fault::Malformed => Some(finding),
        other => malformed.or(other),
    };
    // A reset leaves no port in TIME-WAIT.
    session.reset_on_drop();
    let transcript = session.transcript().to_vec();
    drop(session);
    Run { finding, transcript, capture: std::mem::take(&mut capture.bytes()) }
}

/// Every run is recorded, since one that kills the far end cannot be repeated.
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

fn found(fault: Fault, rule: &'static str, detail: impl ToString) -> Finding {
    Finding { fault, rule, detail: detail.to_string() }
}

/// A far end may turn down markers or an RTR type, but must not fail once it has agreed.
fn unprepared(mismatch: &Mismatch) -> Option<Finding> {
    let fault =
        if mismatch.received == Event::Silence.to_string() { Fault::Silent } else { Fault::Malformed };
    let at_startup = mismatch.expected.contains("MPA") || mismatch.expected.contains("RTR");
    (!at_startup || fault == Fault::Silent).then(|| found(fault, "ping", mismatch))
}

/// What the frames of a script refer to.
struct State {
    sink: RemoteAddress,
    known: Vec<Stag>,
}

fn prepare(session: &mut Session, script: &Script, config: &Config) -> Result<State, Mismatch> {
    session.start(config)?;
    if script.warm_up > 0 {
        session.text = rping::text(script.warm_up);
        session.ping()?;
    }
    if script.reading && script.far_end == Role::Responder {
        let message = session.message();
        let _ = session.send(message);
        let sink = session.expect_read()?.sink;
        return Ok(State { sink, known: vec![sink.stag] });
    }
    Ok(State {
        sink: UNKNOWN,
        known: Some(session.source.0.stag).into_iter().filter(|stag| stag.0 != 0).collect(),
    })
}

/// Returns the finding, and whether all that was sent was legal.
fn play(session: &mut Session, script: &Script, state: &State) -> (Option<Finding>, bool) {
    let due = if state.sink == UNKNOWN { Base::Message } else { Base::Response };
    let (mut model, mut wire) = (Model::new(session, due, state.known.clone()), Vec::new());
    for step in &script.steps {
        let frames = frames(session, step, state).into_iter().map(|frame| {
            let decoder = Decoder::at(session.encoder.framing(), session.encoder.offset());
            let (frame, bytes) = session.encode(frame);
            wire.extend(&bytes);
            (frame, decoder.peek(&bytes).is_some_and(|fpdu| fpdu.verify_crc().is_ok()))
        });
        model.step(step, &frames.collect::<Vec<_>>());
    }
    wire.extend(session.encode(Frame::read(PROBE, 0, NOWHERE).set(Field::Msn, model.read_msn().into())).1);
    session.set_split(Split::At(vec![script.split]));
    session.write(&wire);
    if model.demand == Demand::Unsettled {
        session.close();
    }

    let deadline = session.deadline();
    let finding = loop {
        let event = session.receive_by(deadline);
        let terminate = event.segment().filter(|_| event.opcode() == Some(Opcode::Terminate));
        let cause = terminate.map(|segment| Terminate::from_bytes(segment.payload).cause());
        let answered =
            event.segment().is_some_and(|segment| segment.header == Opcode::ReadResponse.tagged(PROBE));
        let refused = cause.is_some() || matches!(event, Event::Closed | Event::Reset);
        break match (&event, &model.demand) {
            (Event::Silence, _) => Some(found(
                Fault::Silent,
                "connection",
                "it neither answered a Read nor gave up the connection",
            )),
            (Event::Malformed(reason), _) => Some(found(Fault::Malformed, "fpdu", reason)),
            (_, Demand::Refuse(rule, _)) if answered => {
                Some(found(Fault::Accepted, rule, "it answered a Read behind a frame that it must refuse"))
            }
            (_, Demand::Refuse(rule, causes @ [_, ..]))
                if cause.is_some_and(|cause| !causes.contains(&cause)) =>
            {
                Some(found(Fault::WrongTerminate, rule, Mismatch::new(causes[0], &event)))
            }
            (_, Demand::Accept) if refused => {
                Some(found(Fault::Refused, "legal", format_args!("legal frames were answered by {event}")))
            }
            _ if answered || refused => None,
            _ => continue,
        };
    };
    (finding, model.demand == Demand::Accept)
}

fn frames(session: &Session, step: &Step, state: &State) -> Vec<Frame> {
    let mut frame = match step.base {
        Base::Message => session.message(),
        Base::EmptyWrite => Frame::write(NOWHERE, []),
        Base::EmptyRead => Frame::read(NOWHERE, 0, NOWHERE),
        Base::Response => Frame::read_response(state.sink, &session.text),
        Base::Write => Frame::write(UNKNOWN, [0x77; 24]),
        Base::Read => Frame::read(NOWHERE, 24, UNKNOWN),
        Base::Invalidate => Frame::send_with_invalidate(session.payload(), UNKNOWN.stag),
        Base::Immediate => Frame::immediate(1),
        Base::Atomic => Frame::atomic(1, UNKNOWN, Atomic::fetch_add(1)),
        Base::Terminate => Frame::terminate(Cause::LOCAL_CATASTROPHIC),
    };
    if let Some(length) = step.length {
        frame = frame.resize(length);
    }
    frame = step.changes.iter().fold(frame, |frame, (field, value)| frame.set(*field, *value));
    frame.segments(step.segments.unwrap_or(usize::MAX))
}

/// Sends a changed startup frame, and closes. A far end that goes on must have had a frame that it can use.
fn startup(session: &mut Session, script: &Script, config: &Config) -> Option<Finding> {
    let frame = match session.role() {
        Role::Initiator => config.request(&[]).ok()?,
        Role::Responder => config.accept(&session.expect_startup().ok()?, &[]).ok()?.0,
    };
    let mut bytes = StartupField::encode(&frame, &script.startup);
    let parsed = StartupFrame::parse(&bytes, frame.sender);
    if let Err(StartupError::PrivateDataLength(len @ ..=2048)) = parsed {
        bytes.resize(StartupFrame::HEADER_LEN + usize::from(len), 0);
    }
    session.send_bytes(&bytes);
    let only_reserved =
        script.startup.iter().all(|(field, _)| *field == StartupField::Reserved) && !script.markers;
    // A close right behind a good frame may rightly overtake the answer.
    if !only_reserved {
        session.close();
    }
    let event = if frame.sender == Role::Initiator { session.receive_startup() } else { session.receive() };
    let went_on = matches!(event, Event::Startup(StartupFrame { reject: false, .. }) | Event::Fpdu(_));
    match parsed {
        _ if event == Event::Silence => {
            Some(found(Fault::Silent, "startup", "it neither answered nor closed"))
        }
        Err(error) if went_on => Some(found(
            Fault::Accepted,
            "startup",
            format_args!("it went on, though {error}").to_string().replace("the peer", "this side"),
        )),
        Ok(_) if only_reserved && matches!(event, Event::Closed | Event::Reset) => {
            Some(found(Fault::Refused, "startup", "it closed over reserved flags"))
        }
        _ => None,
    }
}
