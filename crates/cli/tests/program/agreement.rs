//! `check` and `fuzz` must give the same verdict on the same frame.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use iwarp_harness::Field::*;
use iwarp_harness::check::Level::{self, Must, Should};
use iwarp_harness::check::{Runner, Verdict, cases};
use iwarp_harness::fuzz::{Finding, Fuzzer, Run};
use iwarp_harness::{Frame, Target};
use iwarp_tests::scaled;

use crate::flaws::{at, is};
use crate::relay::Flaw::{self, Instead, Reply, Request, Sends, Takes};
use crate::relay::{Ending, relay};
use crate::{ping_server, planted};

/// A case of `check`, and the script that sends the same bad frame.
const PAIRS: [(&str, &str); 19] = [
    ("5044/8/crc-terminate", "frame send crc-flip=1"),
    ("5041/4.4/ulpdu-of-13", "frame send length=13"),
    ("5041/4.1/untagged-version-2", "frame send ddp-version=2"),
    ("5041/4.1/tagged-version", "frame empty-write ddp-version=2"),
    ("5041/7.1/queue-4", "frame send qn=4"),
    ("5041/7.1/msn-old", "frame send msn=due-1"),
    ("5041/7.1/too-long-by-one", "frame send payload=size+1"),
    ("5041/7.1/stag-unknown", "frame write"),
    ("5041/7.1/response-bounds", "half-ping\nframe read-response to=due+0x40000000"),
    ("5041/7.1/response-wrap", "half-ping\nframe read-response to=0xfffffffffffffff8"),
    ("5040/7.2/version-2", "frame send rdmap-version=2"),
    ("5040/7.2/opcode-15", "frame send opcode=15"),
    ("5040/4.1/send-on-queue-2", "frame send qn=2"),
    ("5040/4.4/short-request", "frame empty-read payload=24"),
    ("5040/7.2/source-stag-unknown", "frame read"),
    ("5040/5.2.2/unsolicited-response", "frame read-response"),
    ("5040/5.3/invalidate-unknown", "frame send-invalidate"),
    ("7306/8.2/atomic-unknown-stag", "frame atomic"),
    ("7306/6.3/immediate-of-7", "frame immediate payload=7"),
];

/// A peer that falls silent costs a whole timeout.
fn target(address: SocketAddr, flaw: Flaw) -> Target {
    let mut target = Target::server(address);
    target.timeout = Duration::from_secs(if let Instead(_, Ending::Silence) = flaw { 4 } else { 20 });
    target
}

/// The level at which a case of `check` fails, or else the case for its Terminate's headers.
fn checked(address: SocketAddr, flaw: Flaw, id: &str) -> Option<Level> {
    let (mut runner, mut cases) = (Runner::new(target(address, flaw)).unwrap(), cases());
    cases.retain(|case| case.id.strip_prefix(id).is_some_and(|rest| ["", "-headers"].contains(&rest)));
    assert!(!cases.is_empty(), "{id}");
    let mut outcomes = cases.iter().map(|case| runner.run(case));
    outcomes.find(|outcome| matches!(outcome.verdict, Verdict::Fail(_))).map(|outcome| outcome.level)
}

fn fuzzed(address: SocketAddr, flaw: Flaw, lines: &str) -> Run {
    Fuzzer::new(target(address, flaw)).unwrap().run(&format!("iwarp-fuzz 2\n{lines}").parse().unwrap())
}

#[test]
fn each_reaction_to_each_bad_frame_gets_one_verdict() {
    let reactions = [
        Flaw::None,
        Instead(|f| is(f, 7), Ending::Close),
        Instead(|f| is(f, 7), Ending::Reset),
        Instead(|f| is(f, 7), Ending::Silence),
        // A general code, one that fits none of these frames, and the right one without its headers.
        Sends(|f| is(f, 7), |f| vec![f.set(TerminateControl, 0x02ff_0000).resize(22)]),
        Sends(|f| is(f, 7), |f| vec![f.set(TerminateControl, 0x2007_0000).resize(22)]),
        Sends(
            |f| is(f, 7) && at(f, TerminateControl) >> 28 == 0,
            |f| vec![f.clone().set(TerminateControl, at(&f, TerminateControl) & !0xffff).resize(22)],
        ),
    ];
    let server = ping_server("");
    let compare = |index: usize, address: SocketAddr, (id, lines): (&str, &str)| {
        let Run { finding, unjudged, .. } = fuzzed(address, reactions[index], lines);
        let found = (finding.as_ref().map(|finding| finding.level), unjudged);
        assert_eq!(
            (checked(address, reactions[index], id), None),
            found,
            "{id}, reaction {index}: {finding:?}"
        );
    };
    for (index, reaction) in reactions.into_iter().enumerate() {
        let address = relay(server.address, reaction);
        thread::scope(|scope| {
            PAIRS.into_iter().for_each(|pair| drop(scope.spawn(move || compare(index, address, pair))));
        });
    }
}

#[test]
fn a_peer_that_chokes_or_stalls_gets_one_verdict() {
    fn choke(frame: Frame) -> Vec<Frame> {
        vec![frame.set(DdpVersion, 0)]
    }
    fn lacks_buffer(frame: &Frame) -> bool {
        is(frame, 7) && at(frame, TerminateControl) >> 16 == 0x1202
    }
    // The planted server rejects a Request for markers.
    let rejects_reserved = Request(|request| request[16] |= (request[16] & 1) << 7);
    let backward = "half-ping\nframe read-response segment-size=16 layout=backward";
    let misnames = Sends(lacks_buffer, |f| vec![f.set(TerminateControl, 0x1201_c000)]);
    let no_word = "startup pd-length=2";
    #[rustfmt::skip]
    let rows: [(Flaw, &str, &str, Option<Level>); 10] = [
        (Takes(|f| is(f, 3) && at(f, Last) == 0, choke), "5041/5.3/segments-out-of-order", "frame send segment-size=4 layout=backward", Some(Must)),
        (Takes(|f| is(f, 2) && at(f, Last) == 0, choke), "5041/5.3/tagged-out-of-order", backward, Some(Should)),
        (Takes(|f| is(f, 7), choke), "5040/5.4/takes-terminate-bare", "frame terminate", Some(Should)),
        (Takes(|f| is(f, 3) && f.ulpdu().len() == 18, choke), "6581/9.2/rtr-send", "rtr send\nping", None),
        (Takes(|f| is(f, 3), |f| vec![f.set(Last, 1)]), "5041/5.4/no-delivery-without-last", "frame send last=0\nclose", Some(Must)),
        (Instead(lacks_buffer, Ending::Silence), "5041/7.1/no-buffer", "frame send repeat=2", None),
        (misnames, "5041/7.1/no-buffer", "frame send repeat=2", Some(Should)),
        (rejects_reserved, "5044/7.1.1/ignores-reserved", "startup reserved=7", Some(Must)),
        (Request(|request| request[17] = 1), "6581/6/no-enhanced-word", no_word, None),
        (Reply(|reply| reply[16] |= 1), "5044/7.1.1/reply-format", "ping", Some(Must)),
    ];
    let server = planted::start("");
    let compare = |(flaw, id, lines, level): (Flaw, &str, &str, Option<Level>)| {
        let address = relay(server.address, flaw);
        let Run { finding, transcript, .. } = fuzzed(address, flaw, lines);
        let levels = (checked(address, flaw, id), finding.as_ref().map(|finding| finding.level));
        assert_eq!(levels, (level, level), "{id}: {finding:?} {transcript:#?}");
    };
    thread::scope(|scope| rows.into_iter().for_each(|row| drop(scope.spawn(move || compare(row)))));
}

/// For each of the mocks that make a lawful choice. Unless `check` has found that it breaks a SHOULD, the
/// fuzzer must find nothing at all.
pub(crate) fn assert_fuzz_finds_no_more(address: SocketAddr, choice: Flaw, breaks_a_should: bool) {
    // A peer that closes on an enhanced Request needs `--mpa-rev 1`.
    let in_revision = |revision| {
        let mut target = target(address, choice);
        target.config.revision = revision;
        Fuzzer::new(target)
    };
    let fuzzer = &in_revision(2).or_else(|_| in_revision(1)).unwrap();
    let count = if let Instead(_, Ending::Silence) = choice { 2 } else { scaled(6, 100) };
    let try_seed = move |seed| {
        for script in (0..count).map(|index| fuzzer.script(seed, index as u64)) {
            let run = fuzzer.run(&script);
            // A relay that changes a frame changes the header that comes back in a Terminate too.
            let is_relays = |finding: &Finding| finding.rule == "header" && matches!(choice, Takes(..));
            let finding = run.finding.filter(|it| (it.level == Must || !breaks_a_should) && !is_relays(it));
            assert!(finding.is_none(), "{finding:?}\n{script}{:#?}", run.transcript);
        }
    };
    thread::scope(|scope| (0..12).for_each(|seed| drop(scope.spawn(move || try_seed(seed)))));
}
