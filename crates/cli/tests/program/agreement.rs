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
use crate::{agent, iwarp, ping_server, planted};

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

#[test]
fn what_follows_a_terminate_gets_one_verdict() {
    for (bug, id, level) in [
        ("", "5040/5.4/nothing-after-terminate", None),
        ("", "5040/6.2.1/graceful-after-terminate", None),
        ("talks-after-terminate", "5040/5.4/nothing-after-terminate", Some(Must)),
        ("reset-after-terminate", "5040/6.2.1/graceful-after-terminate", Some(Should)),
    ] {
        let server = planted::start(bug);
        let Run { finding, transcript, .. } = fuzzed(server.address, Flaw::None, "frame write");
        let levels = (checked(server.address, Flaw::None, id), finding.map(|finding| finding.level));
        assert_eq!(levels, (level, level), "{bug}: {transcript:#?}");
    }
}

/// Each flaw of a device under the agent, the case that fails for it, a script that shows it, and its finding.
#[rustfmt::skip]
const AGENT_FLAWS: [(Flaw, &str, &str, &str); 8] = [
    (
        Takes(|f| is(f, 0) && overhang(f) > 0, |f| vec![f.clone().resize(f.ulpdu().len() - overhang(&f)), f]),
        "5041/7.1/checks-before-placing",
        "frame write buffer=open to=end-8 payload=8; wait; frame write buffer=open to=end-8 payload=9",
        "corrupted-by-refused-frame",
    ),
    (
        Takes(|f| is(f, 10) && !at(f, AtomicOffset).is_multiple_of(8), |f| {
            let (stag, offset) = (iwarp_harness::Stag(at(&f, AtomicStag) as u32), at(&f, AtomicOffset));
            vec![Frame::write(iwarp_harness::RemoteAddress::new(stag, offset), [1]), f]
        }),
        "7306/5.1.1/misaligned-changes-nothing",
        "frame write buffer=open payload=16; wait; frame atomic buffer=open atomic-to=due+4",
        "corrupted-by-refused-frame",
    ),
    (
        Takes(|f| is(f, 10) && at(f, AtomicCode) == 0, |f| vec![f.set(AtomicMask, 0)]),
        "7306/5.1.1/fetch-add-fields",
        "frame atomic buffer=open atomic-data=0xff atomic-mask=0xff repeat=2",
        "corrupted-atomic",
    ),
    (
        Takes(|f| is(f, 10) && at(f, AtomicCode) == 2, |f| vec![f.set(CompareMask, 0)]),
        "7306/5.1.2/no-swap",
        "frame atomic buffer=open atomic-code=2 atomic-data=9 atomic-mask=0xffff compare-data=5",
        "corrupted-atomic",
    ),
    (
        Takes(|f| is(f, 10) && at(f, AtomicCode) == 2, |f| vec![f.set(AtomicMask, !0)]),
        "7306/5.1.2/swap-mask",
        "frame atomic buffer=open atomic-code=2 atomic-data=0x7777 atomic-mask=0xff00 compare-mask=0",
        "corrupted-atomic",
    ),
    (
        Sends(|f| is(f, 11), |f| vec![f.set(OriginalData, 0)]),
        "7306/5.1.1/fetch-add",
        "frame atomic buffer=open",
        "corrupted-atomic",
    ),
    (
        Takes(|f| is(f, 8), |f| vec![Frame::immediate(!0).set(Msn, at(&f, Msn))]),
        "7306/6.3/immediate",
        "frame immediate",
        "corrupted-immediate",
    ),
    (
        Sends(|f| is(f, 2) && f.ulpdu().len() == 14 + 8, |f| vec![Frame::raw([&f.ulpdu()[..14], &[1; 8]].concat())]),
        "7306/7/read-before-atomic",
        "frame write buffer=open payload=8; wait; frame read buffer=open read-size=8; frame atomic buffer=open",
        "corrupted-read",
    ),
];

/// The bytes of a Write that lie past the end of the agent's region in which it starts.
fn overhang(write: &Frame) -> usize {
    let start = u16::try_from(at(write, TaggedOffset));
    start.map_or(0, |start| {
        (usize::from(start) + write.ulpdu().len().saturating_sub(14)).saturating_sub(1 << 16)
    })
}

#[test]
fn the_agents_memory_and_values_get_one_verdict() {
    for (flaw, id, lines, signature) in AGENT_FLAWS {
        let (sound, lines) = (agent::start(agent::USUAL), format!("agent on\n{}", lines.replace("; ", "\n")));
        let faulty = relay(sound, flaw);
        let Run { finding, transcript, .. } = fuzzed(faulty, flaw, &lines);
        let finding = finding.unwrap_or_else(|| panic!("{id}: {transcript:#?}"));
        assert_eq!((Some(finding.level), &*finding.signature()), (checked(faulty, flaw, id), signature));
        assert_eq!((fuzzed(sound, flaw, &lines).finding, checked(sound, flaw, id)), (None, None), "{id}");
    }
}

#[test]
fn a_segment_may_be_placed_before_its_crc_or_opcode_is_checked() {
    let places_first = Takes(
        |f| at(f, Tagged) == 1 && (at(f, CrcFlip) != 0 || at(f, Opcode) == 15),
        |f| vec![f.clone().set(CrcFlip, 0).set(Opcode, 0), f],
    );
    let address = relay(agent::start(agent::USUAL), places_first);
    for flaw in ["crc-flip=1", "opcode=15"] {
        let lines =
            format!("agent on\nframe write buffer=open payload=8\nwait\nframe write buffer=open {flaw}");
        assert_eq!(fuzzed(address, places_first, &lines).finding, None, "{flaw}");
    }
}

#[test]
fn a_search_finds_the_flaws_under_the_agent_and_nothing_without_them() {
    let search = |flaw: Flaw, flags: &str| {
        let (address, folder) = (relay(agent::start(agent::USUAL), flaw), tempfile::tempdir().unwrap());
        let out = folder.path().display();
        iwarp(&format!("fuzz {address} --seed 1 --timeout 20 --json --out {out} {flags}"))
    };
    // Several jobs change the shared region under each other's hands.
    search(Flaw::None, &format!("--jobs 4 --cases {}", scaled(200, 20_000))).exits(0);
    for (flaw, id, _, signature) in AGENT_FLAWS.into_iter().step_by(4).take(scaled(1, 2)) {
        let found = search(flaw, "--findings 1").exits(1).json()[0]["results"][0].clone();
        assert!(found["signature"] == signature && found["reproduced"] == true, "{id}: {found:#}");
    }
}

/// For each of the mocks that make a lawful choice. Unless `check` has found that it breaks a SHOULD, the
/// fuzzer must find nothing at all, in `count` cases for each of its `jobs`.
pub(crate) fn assert_fuzz_finds_no_more(
    address: SocketAddr,
    choice: Flaw,
    breaks_a_should: bool,
    jobs: usize,
    count: usize,
) {
    let fuzzer = &Fuzzer::new(target(address, choice)).unwrap();
    let try_seed = move |seed| {
        for script in (0..count).map(|index| fuzzer.script(seed, index as u64)) {
            let run = fuzzer.run(&script);
            // A relay that changes a frame changes the header that comes back in a Terminate too.
            let is_relays = |finding: &Finding| finding.rule == "header" && matches!(choice, Takes(..));
            let finding = run.finding.filter(|it| (it.level == Must || !breaks_a_should) && !is_relays(it));
            assert!(finding.is_none(), "{finding:?}\n{script}{:#?}", run.transcript);
        }
    };
    thread::scope(|scope| (0..jobs as u64).for_each(|seed| drop(scope.spawn(move || try_seed(seed)))));
}
