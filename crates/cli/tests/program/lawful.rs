//! A mock for each choice that the RFCs leave to a peer. None may draw a MUST failure from any case.

use std::net::{SocketAddr, TcpListener};
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use iwarp_harness::Field::*;
use iwarp_harness::check::{Case, Level, Outcome, Runner, Verdict, cases};
use iwarp_harness::{Cause, Config, Frame, Peer, Role, StartupFrame, Target, Terminate};
use iwarp_mpa::Framing;
use iwarp_tests::scaled;

use crate::agent::{self, Choices, USUAL};
use crate::agreement::assert_fuzz_finds_no_more;
use crate::flaws::{at, is};
use crate::relay::Flaw::{self, Answers, Instead, Reply, Request, Sends, Takes};
use crate::relay::{Ending, relay};
use crate::{iwarp, ping_server};

/// Most of a run is waiting, so several runners share the cases.
const RUNNERS: usize = 12;

/// What the case that meets a mock's choice must make of it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    Pass,
    Skip,
    FailShould,
    FailMust,
}

fn seen(outcome: &Outcome) -> Seen {
    match (&outcome.verdict, outcome.level) {
        (Verdict::Pass, _) => Seen::Pass,
        (Verdict::Skip(_), _) => Seen::Skip,
        (Verdict::Fail(_), Level::Should) => Seen::FailShould,
        (Verdict::Fail(_), Level::Must) => Seen::FailMust,
    }
}

/// The ids of the cases that an rping server cannot serve.
static AGENTS_CASES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let server = crate::planted::start("");
    let outcomes = run_all(server.address, Flaw::None, cases(), RUNNERS);
    let needs_agent = |(_, outcome): &(Case, Outcome)| matches!(&outcome.verdict, Verdict::Skip(reason) if reason.contains("needs the agent"));
    outcomes.into_iter().filter(needs_agent).map(|(case, _)| case.id).collect()
});

fn run_all(address: SocketAddr, choice: Flaw, cases: Vec<Case>, runners: usize) -> Vec<(Case, Outcome)> {
    let (queue, outcomes) = (Mutex::new(cases), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..runners {
            scope.spawn(|| {
                let mut target = Target::server(address);
                target.timeout =
                    Duration::from_secs(if let Instead(_, Ending::Silence) = choice { 4 } else { 20 });
                let mut runner = Runner::new(target).unwrap();
                runner.allow_dangerous(true);
                for case in std::iter::from_fn(|| queue.lock().unwrap().pop()) {
                    let outcome = runner.run(&case);
                    outcomes.lock().unwrap().push((case, outcome));
                }
            });
        }
    });
    outcomes.into_inner().unwrap()
}

/// A case, its verdict, and how its transcript ends, which shows that the mock made its choice.
type Witness<'a> = (&'a str, Seen, &'a str);

/// All `cases` in the long form. The quick one has the witnesses and a quarter of the rest, which differs
/// from one mock to the next.
fn share(cases: impl IntoIterator<Item = Case>, witnesses: &[Witness<'_>]) -> Vec<Case> {
    let (stride, start) = (scaled(4, 1), witnesses.iter().map(|(id, ..)| id.len()).sum::<usize>());
    let is_picked = |(index, case): &(usize, Case)| {
        index.is_multiple_of(stride) || witnesses.iter().any(|(id, ..)| case.id == *id)
    };
    (start..).zip(cases).filter(is_picked).map(|(_, case)| case).collect()
}

/// Runs the cases against our server behind `choice`.
#[track_caller]
fn assert_lawful(choice: Flaw, witnesses: &[Witness<'_>]) {
    let server = ping_server("--markers");
    let address = relay(server.address, choice);
    let outcomes = run_all(address, choice, share(cases(), witnesses), RUNNERS);
    assert_no_must_fails(&outcomes, witnesses);
    let breaks_a_should = outcomes.iter().any(|(_, outcome)| seen(outcome) == Seen::FailShould);
    let count = if let Instead(_, Ending::Silence) = choice { 2 } else { scaled(3, 100) };
    assert_fuzz_finds_no_more(address, choice, breaks_a_should, RUNNERS, count);
}

/// Runs the agent's cases against a `device` behind `choice`. They share its memory, so they take turns.
#[track_caller]
fn assert_lawful_agent(device: Choices, choice: Flaw, witnesses: &[Witness<'_>]) {
    let address = relay(agent::start(device), choice);
    let cases = cases().into_iter().filter(|case| AGENTS_CASES.contains(&case.id));
    let outcomes = run_all(address, choice, share(cases, witnesses), 1);
    assert!(outcomes.len() > scaled(17, 70));
    assert_no_must_fails(&outcomes, witnesses);
    let breaks_a_should = outcomes.iter().any(|(_, outcome)| seen(outcome) == Seen::FailShould);
    assert_fuzz_finds_no_more(address, choice, breaks_a_should, 1, scaled(20, 1000));
}

#[track_caller]
fn assert_no_must_fails(outcomes: &[(Case, Outcome)], witnesses: &[Witness<'_>]) {
    let accused: Vec<_> = outcomes.iter().filter(|(_, outcome)| seen(outcome) == Seen::FailMust).collect();
    assert!(accused.is_empty(), "{accused:#?}");
    for (id, verdict, last) in witnesses {
        let (_, outcome) = outcomes.iter().find(|(case, _)| case.id == *id).expect(id);
        assert!(
            seen(outcome) == *verdict && outcome.transcript.last().unwrap().contains(last),
            "{id}: {outcome:#?}"
        );
    }
}

fn terminate(frame: &Frame) -> Option<Terminate> {
    is(frame, 7).then(|| Terminate::from_bytes(&frame.ulpdu()[18..]))
}

fn from_layer(frame: &Frame, layer: u8) -> bool {
    terminate(frame).is_some_and(|terminate| terminate.cause().numbers().0 == layer)
}

/// The Terminate with these 16 bits for its layer, type and code.
fn recode(frame: Frame, cause: u64) -> Vec<Frame> {
    let flags = at(&frame, TerminateControl) & 0xffff;
    vec![frame.set(TerminateControl, cause << 16 | flags)]
}

fn request(bytes: &[u8]) -> Option<StartupFrame> {
    StartupFrame::parse(bytes, Role::Initiator).ok()?
}

fn rejection() -> Vec<u8> {
    let config = Config::default();
    config.reject(&config.request(b"").unwrap(), b"").unwrap().encode()
}

#[test]
fn mpa_may_drop_a_bad_fpdu_in_silence() {
    let witnesses = [("5044/4.4/bad-crc", Seen::Pass, "sent"), ("5044/8/crc-terminate", Seen::Pass, "sent")];
    assert_lawful(Instead(|f| from_layer(f, 2), Ending::Silence), &witnesses);
}

#[test]
fn mpa_may_drop_a_bad_marker_in_silence_or_not_check_it() {
    // The relay makes its own markers, so a peer behind it checks none.
    assert_lawful(Flaw::None, &[("5044/8/bad-marker", Seen::Pass, "Read Response")]);
    let mute = Instead(|f| is(f, 2) && at(f, Stag) == 0x0bad_ca01, Ending::Silence);
    let (server, cases) = (ping_server("--markers"), cases());
    let case = cases.iter().find(|case| case.id == "5044/8/bad-marker").unwrap();
    let outcome = Runner::new(Target::server(relay(server.address, mute))).unwrap().run(case);
    assert!(seen(&outcome) == Seen::Pass && outcome.transcript.last().unwrap().starts_with("sent"));
}

#[test]
fn an_error_below_rdmap_needs_no_terminate() {
    for (ending, last) in [(Ending::Close, "TCP close"), (Ending::Silence, "sent")] {
        let witnesses = [
            ("5041/7.1/stag-unknown", Seen::FailShould, last),
            ("5041/7.1/stag-unknown-headers", Seen::Skip, last),
            ("5040/5.4/terminate-queue", Seen::Skip, last),
            ("5040/7.1/first-error", Seen::Skip, last),
        ];
        assert_lawful(Instead(|f| from_layer(f, 1) || from_layer(f, 2), ending), &witnesses);
    }
}

#[test]
fn a_reset_may_overtake_any_terminate() {
    assert_lawful(
        Instead(|f| is(f, 7), Ending::Reset),
        &[("5040/7.2/opcode-15", Seen::FailShould, "TCP reset")],
    );
}

#[test]
fn a_peer_without_rfc_7306_may_find_an_atomic_too_long() {
    let is_about_atomic =
        |f: &Frame| terminate(f).and_then(|t| t.header()).is_some_and(|h| h.ulp_control & 15 == 10);
    let witness = ("7306/8.2/atomic-unknown-stag", Seen::Pass, "1/2/0x05");
    assert_lawful(Sends(is_about_atomic, |f| recode(f, 0x1205)), &[witness]);
}

#[test]
fn a_peer_without_rfc_7306_finds_its_opcodes_unknown() {
    let unknown = Takes(|f| (8..12).contains(&at(f, Opcode)), |f| vec![f.set(Opcode, 15)]);
    assert_lawful(unknown, &[("7306/6.3/immediate-of-7", Seen::Pass, "0/2/0x06")]);
}

#[test]
fn mpa_errors_may_have_type_3() {
    let as_chelsio = |f: Frame| recode(f.clone(), 0x2300 | at(&f, TerminateControl) >> 16 & 0xff);
    let witnesses = ["5044/8/crc-terminate", "5040/4.8/layout-mpa"].map(|id| (id, Seen::Pass, "2/3/0x02"));
    assert_lawful(Sends(|f| from_layer(f, 2), as_chelsio), &witnesses);
}

#[test]
fn a_terminate_may_have_a_general_code_and_no_headers() {
    // Only an STag that cannot be invalidated has its code prescribed.
    let is_free =
        |f: &Frame| terminate(f).is_some_and(|t| t.header().is_none_or(|h| h.ulp_control & 13 != 4));
    let bare = |f: Frame| vec![f.set(TerminateControl, 0x02ff_0000).resize(22)];
    let witnesses =
        [("5040/7.2/version-2", Seen::Pass, "0/2/0xff"), ("5041/7.1/msn-old", Seen::FailShould, "0/2/0xff")];
    assert_lawful(Sends(is_free, bare), &witnesses);
}

#[test]
fn a_peer_may_close_on_private_data_that_it_has_no_room_for() {
    let closes = Answers(|bytes| (!request(bytes)?.private_data.is_empty()).then(Vec::new));
    assert_lawful(closes, &[("5044/7.1.1/private-data-1", Seen::Pass, "TCP close")]);
}

#[test]
fn a_peer_may_reject_private_data_depths_and_rtr_types() {
    let rejects = Answers(|bytes| {
        let (request, usual) = (request(bytes)?, Config::default().request(b"").unwrap());
        (Some(request.enhanced?) != usual.enhanced || !request.private_data.is_empty()).then(rejection)
    });
    let witnesses = [
        ("5044/7.1.1/private-data-128", Seen::Pass, "reject"),
        ("6581/9.1/ird-0-ord-1", Seen::Skip, "reject"),
        ("6581/9.2/rtr-send", Seen::Skip, "reject"),
    ];
    assert_lawful(rejects, &witnesses);
}

#[test]
fn a_peer_may_reject_a_bad_request_before_it_closes() {
    let rejects = Answers(|bytes| StartupFrame::parse(bytes, Role::Initiator).is_err().then(rejection));
    assert_lawful(rejects, &[("5044/7.1.1/bad-key", Seen::Pass, "TCP close")]);
}

#[test]
fn a_peer_that_wants_its_request_in_one_piece_breaks_no_must() {
    let closes = Answers(|bytes| request(bytes).is_none().then(Vec::new));
    assert_lawful(closes, &[("5044/7.1.2/split-key", Seen::FailShould, "TCP close")]);
}

#[test]
fn a_peer_without_rfc_6581_may_answer_in_revision_1() {
    assert_lawful(Request(|bytes| bytes[17] = 1), &[("6581/10/enhanced-reply", Seen::Skip, "rev=1")]);
}

#[test]
fn a_peer_without_rfc_6581_may_close_on_an_enhanced_request() {
    let closes = Answers(|bytes| request(bytes)?.enhanced.map(|_| Vec::new()));
    assert_lawful(closes, &[("6581/10/revision-1", Seen::Pass, "Reply rev=1")]);
    let server = ping_server("--mpa-rev 1");
    for flag in ["", "--any-service"] {
        let run = iwarp(&format!("check {} -f 4.4/sends-crc --json --timeout 20 {flag}", server.address));
        assert_eq!(run.exits(0).json()[0]["options"]["mpa_rev"], 1);
    }
}

#[test]
fn a_responder_may_leave_its_ord_to_the_application() {
    let unnegotiated = Reply(|bytes| {
        if let [_, _, high, low] = &mut bytes[20..] {
            (*high, *low) = (*high | 0x3f, 0xff);
        }
    });
    assert_lawful(unnegotiated, &[("6581/9.1/ird-1-ord-8", Seen::Pass, "Read Response")]);
}

#[test]
fn a_receiver_may_serve_a_read_request_on_queue_0() {
    let serves = Takes(|f| is(f, 1) && at(f, Queue) == 0, |f| vec![f.set(Queue, 1).set(Msn, 2)]);
    assert_lawful(serves, &[("5040/4.1/read-on-queue-0", Seen::FailShould, "Read Response")]);
}

#[test]
fn a_peer_may_send_rdmap_version_0() {
    assert_lawful(
        Sends(|_| true, |f| vec![f.set(RdmapVersion, 0)]),
        &[("5040/4.1/header-format", Seen::Pass, "Send")],
    );
}

#[test]
fn a_device_need_not_report_the_invalidated_stag_and_may_show_either_half_of_immediate_data() {
    let device = Choices { reports_invalidation: false, immediate_shift: 32, ..USUAL };
    let witnesses = [
        ("5040/5.3/invalidate", Seen::Pass, "Terminate"),
        ("5040/5.3/solicited-invalidate", Seen::Pass, "Terminate"),
        ("7306/6.3/immediate", Seen::Pass, "Read Response"),
    ];
    assert_lawful_agent(device, Flaw::None, &witnesses);
}

#[test]
fn a_device_may_lack_windows_invalidation_and_rfc_7306() {
    let unknown = Takes(|f| (8..12).contains(&at(f, Opcode)), |f| vec![f.set(Opcode, 15)]);
    let witnesses = [
        ("5040/5.3/invalidate", Seen::Skip, "Terminate"),
        ("5041/7.1/write-one-past-window", Seen::Skip, "Send"),
        ("7306/5.1.1/fetch-add", Seen::Skip, "Send"),
        ("7306/6.3/immediate", Seen::Skip, "0/2/0x06"),
    ];
    assert_lawful_agent(Choices { has_windows: false, has_atomics: false, ..USUAL }, unknown, &witnesses);
}

#[test]
fn a_device_may_serve_one_read_at_a_time_and_close_over_a_bad_write() {
    let witnesses = [
        ("5040/5.2.2/deep-reads", Seen::Pass, "Read Response"),
        ("5041/7.1/write-read-only", Seen::FailShould, "TCP close"),
        ("5041/7.1/checks-before-placing", Seen::Pass, "Read Response"),
    ];
    let closes = Instead(|f| from_layer(f, 1), Ending::Close);
    assert_lawful_agent(Choices { ird: 1, ..USUAL }, closes, &witnesses);
}

#[test]
fn ddp_may_be_the_layer_that_refuses_an_atomics_address() {
    let is_about_address = |f: &Frame| {
        let is_atomic = terminate(f).and_then(|t| t.header()).is_some_and(|h| h.ulp_control & 15 == 10);
        is_atomic && at(f, TerminateControl) >> 24 == 0x01
    };
    // DDP's codes are 1 for bounds, and 0 for all that is wrong with an STag.
    let as_ddp = |f: Frame| recode(f.clone(), 0x1100 | u64::from(at(&f, TerminateControl) >> 16 == 0x0101));
    let witnesses = [
        ("7306/8.2/atomic-bounds", Seen::Pass, "1/1/0x01"),
        ("7306/8.2/atomic-rights", Seen::Pass, "1/1/0x00"),
    ];
    assert_lawful_agent(USUAL, Sends(is_about_address, as_ddp), &witnesses);
}

#[test]
fn a_device_may_send_the_segments_of_a_read_response_out_of_order() {
    let shuffled = |f: Frame| {
        let mut segments = f.segments(400);
        segments.swap(0, 1);
        segments
    };
    let witness = ("5041/5.3/sends-in-order", Seen::FailShould, "Read Response");
    assert_lawful_agent(USUAL, Sends(|f| is(f, 2) && f.ulpdu().len() > 1000, shuffled), &[witness]);
}

/// Runs one case against a client that sends the usual Request, and then does `choice` about the Reply.
fn client_verdict(id: &str, choice: fn(&mut Peer)) -> Seen {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let client = thread::spawn(move || {
        iwarp(&format!("ping -c -a {address}"));
        let (mut peer, config) = (Peer::connect(address).unwrap(), Config::default());
        let request = config.request(b"").unwrap();
        peer.send_startup(&request);
        peer.receive_startup();
        let framing = Framing { crc: true, markers: false };
        peer.set_framing(framing, framing);
        choice(&mut peer);
    });
    let mut target = Target::client(listener);
    target.timeout = Duration::from_secs(20);
    let mut runner = Runner::new(target).unwrap();
    runner.allow_dangerous(true);
    let outcome = runner.run(cases().iter().find(|case| case.id == id).expect(id));
    client.join().unwrap();
    seen(&outcome)
}

#[test]
fn an_initiator_has_its_choices_too() {
    fn says(peer: &mut Peer, error_type: u8, code: u8) {
        let _ = peer.send(Frame::terminate(Cause::new(2, error_type, code)));
    }
    type Choice = fn(&mut Peer);
    let choices: [(&str, Choice, Seen); 10] = [
        ("5044/7.1.1/reply-bad-key", |peer| says(peer, 0, 4), Seen::Pass),
        ("5044/7.1.1/reply-private-data-251", |_| {}, Seen::Pass),
        ("5044/7.1.1/reply-private-data-508", |peer| says(peer, 0, 5), Seen::Pass),
        ("5044/7.1.2/rejected", |peer| says(peer, 0, 6), Seen::Pass),
        ("6581/9.1/insufficient-ird", |peer| says(peer, 3, 6), Seen::Pass),
        ("6581/9.2/no-matching-rtr", |peer| says(peer, 3, 7), Seen::Pass),
        ("6581/9.1/insufficient-ird", Peer::reset_on_drop, Seen::FailShould),
        ("6581/9.2/no-matching-rtr", Peer::reset_on_drop, Seen::FailShould),
        // These two are no choices.
        ("6581/9.2/no-matching-rtr", |peer| says(peer, 0, 6), Seen::FailMust),
        ("5044/7.1.1/reply-bad-key", |peer| drop(peer.send(Frame::send([0; 16]))), Seen::FailMust),
    ];
    for (id, choice, verdict) in choices {
        assert_eq!(client_verdict(id, choice), verdict, "{id}");
    }
}
