//! Deliberately faulty peers. Each must be caught by the case meant for it, and by the fuzzer.

use iwarp_harness::Field::{self, *};
use iwarp_harness::check::{Level, Runner, Verdict, cases};
use iwarp_harness::fuzz::Fuzzer;
use iwarp_harness::{Frame, Target};
use iwarp_tests::scaled;

use crate::ping_server;
use crate::relay::Flaw::{self, Reply, Request, Sends, Takes};
use crate::relay::{Ending, relay};

pub(crate) fn at(frame: &Frame, field: Field) -> u64 {
    frame.get(field).unwrap_or(0)
}

pub(crate) fn is(frame: &Frame, opcode: u64) -> bool {
    frame.get(Opcode) == Some(opcode) && frame.get(Tagged) == Some((opcode == 0 || opcode == 2).into())
}

/// Has the peer refuse a frame.
fn choke(frame: Frame) -> Vec<Frame> {
    vec![frame.set(DdpVersion, 0)]
}

pub(crate) const IGNORES_CRC: Flaw = Takes(|_| true, |f| vec![f.set(CrcFlip, 0)]);

/// Each flaw, the case that fails for it, and the start of the signature that the fuzzer gives it.
#[rustfmt::skip]
const FLAWS: [(Flaw, &str, &str); 32] = [
    // It takes what it must refuse.
    (IGNORES_CRC, "5044/4.4/bad-crc", "accepted-bad-crc"),
    (Takes(|_| true, |f| vec![f.set(DdpVersion, 1)]), "5041/4.1/untagged-version-2", "accepted-ddp-version"),
    (Takes(|_| true, |f| vec![f.set(RdmapVersion, 1)]), "5040/7.2/version-2", "accepted-rdmap-version"),
    (Takes(|f| at(f, Opcode) > 11, |f| vec![f.set(Opcode, 3)]), "5040/7.2/opcode-15", "accepted-opcode"),
    (Takes(|f| is(f, 3) && at(f, Msn) > 999, |f| vec![f.set(Msn, 1)]), "5041/7.1/msn-opposite", "accepted-msn"),
    (Takes(|f| is(f, 3), |f| vec![f.set(Queue, 0)]), "5041/7.1/queue-4", "accepted-queue"),
    (Takes(|f| is(f, 3) && f.ulpdu().len() > 34, |f| vec![f.resize(34)]), "5041/7.1/too-long-by-one", "accepted-too-long"),
    (Takes(|f| is(f, 3) && at(f, MessageOffset) > 16, |f| vec![f.set(MessageOffset, 0)]), "5041/7.1/offset-outside", "accepted-too-long"),
    (Takes(|f| is(f, 0), |f| vec![f.resize(14)]), "5041/7.1/stag-unknown", "accepted-stag"),
    (Takes(|f| is(f, 1), |f| vec![f.set(ReadSize, 0)]), "5040/7.2/source-stag-unknown", "accepted-read-source"),
    (Takes(|f| is(f, 4), |f| vec![f.set(Opcode, 3)]), "5040/5.3/invalidate-unknown", "accepted-invalidate"),
    (Takes(|f| f.ulpdu().len() < 14, |_| vec![]), "5041/4.4/ulpdu-of-2", "accepted-short-ulpdu"),
    (Request(|bytes| bytes[..8].copy_from_slice(b"MPA ID R")), "5044/7.1.1/bad-key", "accepted-startup"),
    // It hangs.
    (Takes(|f| at(f, RdmapVersion) == 3, |f| vec![f.set(UlpduLength, 60_000)]), "5040/7.2/version-3", "silent"),
    // It refuses what it must take.
    (Takes(|f| at(f, DdpReserved) != 0, choke), "5041/4.1/ignores-reserved-untagged", "refused-legal"),
    (Takes(|f| at(f, RdmapReserved) != 0, choke), "5040/4.1/ignores-reserved", "refused-legal"),
    (Takes(|f| at(f, Pad) != 0, choke), "5044/4.1/ignores-pad", "refused-legal"),
    (Takes(|f| is(f, 0) && at(f, Stag) != 1, choke), "5041/5.2/empty-write-unknown-stag", "refused-legal"),
    (Takes(|f| is(f, 3) && at(f, Stag) != 0, choke), "5040/4.1/ignores-invalidate-stag", "refused-legal"),
    (Takes(|f| is(f, 3) && at(f, Last) == 0, choke), "5041/5.2/segments-of-4", "refused-legal"),
    (Request(|bytes| bytes[17] |= bytes[16] << 5), "5044/7.1.1/ignores-reserved", "refused-startup"),
    // It sends what is wrong.
    (Sends(|_| true, |f| vec![f.set(Pad, 0xaa)]), "5044/4.1/sends-pad-1", "malformed-pad"),
    (Sends(|_| true, |f| vec![f.set(DdpReserved, 1)]), "5041/4.1/header-format", "malformed-ddp-reserved"),
    (Sends(|_| true, |f| vec![f.set(RdmapReserved, 1)]), "5040/4.1/header-format", "malformed-rdmap-reserved"),
    (Sends(|_| true, |f| vec![f.set(MarkerFlip, 4)]), "5044/4.3/sends-markers", "malformed-marker"),
    (Sends(|_| true, |f| vec![f.set(MarkerFlip, 1 << 16)]), "5044/4.2/marker-reserved-zero", "malformed-marker-reserved"),
    (Sends(|f| is(f, 7), |f| vec![f.set(TerminateControl, 0x02ff_0000)]), "5041/7.1/msn-old", "wrong-terminate"),
    (Sends(|f| is(f, 7), |f| vec![f.set(TerminateControl, 0x2103_0300)]), "5040/4.8/layout-ddp", "malformed-terminate-bit-order"),
    (Sends(|f| is(f, 7), |f| vec![f.resize(22)]), "5041/7.1/stag-unknown-headers", "malformed-terminate-format"),
    (Sends(|f| is(f, 7), |f| vec![f.set(Msn, 0)]), "5040/5.4/terminate-queue", "malformed-msn"),
    (Reply(|bytes| bytes[16] |= 1), "5044/7.1.1/reply-format", "malformed-startup-reserved"),
    (Reply(|bytes| bytes.iter_mut().skip(23).for_each(|ord| *ord = 32)), "6581/9.1/ird-1-ord-8", "malformed-ord-above-ird"),
];

#[test]
fn each_is_caught_by_its_case_which_passes_without_the_flaw() {
    let (server, cases) = (ping_server(""), cases());
    let mut control = Runner::new(Target::server(relay(server.address, Flaw::None))).unwrap();
    for (flaw, id, _) in FLAWS {
        let case = cases.iter().find(|case| case.id == id).expect(id);
        assert_eq!(control.run(case).verdict, Verdict::Pass, "{id}");
        let verdict = Runner::new(Target::server(relay(server.address, flaw))).unwrap().run(case).verdict;
        assert!(matches!(verdict, Verdict::Fail(_)), "{id}: {verdict:?}");
    }
}

/// A peer that acts on a bad frame and says nothing must not pass for one that drops it.
#[test]
fn taking_a_bad_frame_breaks_a_must() {
    let (server, cases) = (ping_server(""), cases());
    for (flaw, id) in [
        (IGNORES_CRC, "5044/4.4/bad-crc"),
        (Takes(|f| is(f, 0), |f| vec![f.resize(14)]), "5041/7.1/stag-unknown"),
        (Takes(|f| is(f, 0), |_| vec![]), "5041/7.1/drops-after-error"),
        (
            Takes(|f| is(f, 2) && f.ulpdu().len() == 14 + 65, |f| vec![f.resize(14 + 64)]),
            "5041/7.1/response-one-past",
        ),
        (
            Takes(
                |f| is(f, 3) && at(f, MessageOffset) == 16,
                |f| vec![Frame::write(Default::default(), []).set(Last, at(&f, Last))],
            ),
            "5041/7.1/offset-one-past",
        ),
        (Flaw::Instead(|f| is(f, 7), Ending::Close), "5040/7.2/opcode-15"),
        (Flaw::Instead(|f| is(f, 7), Ending::Close), "5040/7.2/source-stag-unknown"),
    ] {
        let case = cases.iter().find(|case| case.id == id).expect(id);
        let outcome = Runner::new(Target::server(relay(server.address, flaw))).unwrap().run(case);
        assert!(
            matches!(outcome.verdict, Verdict::Fail(_)) && outcome.level == Level::Must,
            "{id}: {outcome:?}"
        );
    }
}

#[test]
fn each_is_found_by_the_fuzzer() {
    let server = ping_server("");
    // The quick form takes every fourth flaw, which leaves some of each group.
    for (flaw, id, signature) in FLAWS.into_iter().skip(scaled(1, 0)).step_by(scaled(4, 1)) {
        let fuzzer = Fuzzer::new(Target::server(relay(server.address, flaw))).unwrap();
        let mut findings = (0..10_000).filter_map(|index| fuzzer.run(&fuzzer.script(1, index)).finding);
        assert!(findings.any(|finding| finding.signature().starts_with(signature)), "{id}");
    }
}
