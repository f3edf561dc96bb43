//! A flawed capture of lawful traffic accuses nobody, and one of unlawful traffic accuses the right end.

use fastrand::Rng;
use iwarp_capture::{Item, Note, Side, Summary, decode};
use iwarp_harness::{Field, Frame};
use iwarp_mpa::{Encoder, Framing};

use super::AT;
use super::traffic::{Packet, Payload, Traffic, capture};

const WHOLE: usize = 9999;

/// Every framing with every payload, for each of `rounds` seeds.
fn cases(rounds: u64) -> impl Iterator<Item = (u64, Framing, Payload)> {
    (0..16 * rounds).map(|seed| {
        (seed, Framing { crc: seed & 1 != 0, markers: seed & 2 != 0 }, Payload::ALL[seed as usize / 4 % 4])
    })
}

/// Merges the directions with the server's clock wrong by a little, or by more than the whole capture.
fn skew(packets: &mut [Packet], rng: &mut Rng) {
    let most = [3, 30, 10_000][rng.usize(..3)];
    let error = rng.i64(-most..=most);
    packets.sort_by_key(|packet| packet.time + if packet.side == Side::Server { error } else { 0 });
}

/// Each violation with the end at fault, the notes, and the totals.
fn judge(packets: &[Packet], snap: usize) -> (Vec<(&'static str, Side)>, Vec<Note>, Summary) {
    let (mut violations, mut notes) = (Vec::new(), Vec::new());
    let summary = decode(&capture(packets, snap)[..], |record| {
        for violation in record.violations {
            let (side, (sender, _)) = (record.source.unwrap().1, record.addresses.unwrap());
            assert_eq!(sender.ip().to_string(), ["1.1.1.1", "2.2.2.2"][side as usize]);
            violations.push((violation.id, side));
        }
        notes.extend(if let Item::Note(note) = record.item { Some(note) } else { None });
        Ok(())
    });
    (violations, notes, summary.unwrap())
}

#[test]
fn a_skewed_merge_loses_nothing_and_accuses_nobody() {
    for (seed, framing, payload) in cases(4) {
        let Traffic { mut packets, fpdus, .. } = Traffic::lawful(seed, framing, payload);
        skew(&mut packets, &mut Rng::with_seed(seed));
        let (violations, notes, summary) = judge(&packets, WHOLE);
        assert_eq!(
            (violations, notes, summary.connections, summary.fpdus),
            (vec![], vec![], 1, fpdus),
            "{seed}"
        );
    }
}

#[test]
fn a_lossy_capture_accuses_nobody() {
    let (mut sent, mut seen) = (0, 0);
    // In this case a word of payload fits as a marker, in the first FPDU that is found.
    let false_marker = cases(19).filter(|(seed, ..)| *seed == 303);
    for (seed, framing, payload) in false_marker.chain(cases(iwarp_tests::scaled(10, 200) as u64)) {
        let (traffic, mut rng) = (Traffic::lawful(seed, framing, payload), Rng::with_seed(!seed));
        let mut packets = traffic.packets[if rng.bool() { 0 } else { rng.usize(..12) }..].to_vec();
        let loss = rng.u8(1..15);
        packets.retain(|_| rng.u8(..100) >= loss);
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..packets.len());
            packets.insert(rng.usize(at..packets.len()), packets[at].clone());
        }
        if rng.bool() {
            skew(&mut packets, &mut rng);
        }
        let (violations, _, summary) =
            judge(&packets, if rng.u8(..4) == 0 { rng.usize(60..900) } else { WHOLE });
        assert_eq!(violations, [], "seed {seed}, {framing:?}, {payload:?}");
        (sent, seen) = (sent + traffic.fpdus, seen + summary.fpdus);
    }
    assert!(seen > sent / 2, "silence would accuse nobody either: {seen} of {sent} FPDUs");
}

#[test]
fn one_direction_alone_is_shown_and_accuses_nobody() {
    for (seed, framing, payload) in cases(1) {
        for side in [Side::Client, Side::Server] {
            let mut packets = Traffic::lawful(seed, framing, payload).packets;
            packets.retain(|packet| packet.side == side);
            let (violations, _, summary) = judge(&packets, WHOLE);
            assert!(violations.is_empty() && summary.fpdus > 10, "{seed}: {violations:?} {summary:?}");
        }
    }
}

#[test]
fn real_violations_survive_skew_and_loss_and_name_their_sender() {
    for (seed, framing, _) in cases(5) {
        let mut rng = Rng::with_seed(seed);
        let (side, write) =
            (if rng.bool() { Side::Client } else { Side::Server }, Frame::write(AT, [1; 601]));
        let (frame, id, needs_everything) = match rng.u8(..6) {
            0 if framing.crc => (write.set(Field::CrcFlip, 1), "crc", false),
            1 if framing.markers => (write.set(Field::MarkerFlip, 8), "marker", false),
            2 => (write.set(Field::RdmapVersion, 2), "rdmap-version", false),
            3 => (Frame::send("x").set(Field::Msn, 999), "msn", true),
            4 => (Frame::read_response(AT, "x").set(Field::Last, 0), "read-response", true),
            _ => (write.set(Field::Pad, 1), "pad", false),
        };
        let mut traffic = Traffic::lawful(seed, framing, Payload::Random);
        if framing == Framing::default() {
            // Without CRCs or markers, it takes a long run to be sure of the framing after a loss.
            (0..6).for_each(|_| traffic.talk());
        }
        traffic.send(side, vec![frame]);
        if !needs_everything {
            let first = if rng.bool() { 0 } else { 4 };
            traffic.packets.drain(first..10);
        }
        skew(&mut traffic.packets, &mut rng);
        assert_eq!(judge(&traffic.packets, WHOLE).0, [(id, side)], "{seed} {framing:?}");
    }
}

#[test]
fn a_responder_that_speaks_first_is_known_by_its_acknowledgment() {
    for (seed, framing, payload) in cases(1) {
        let mut traffic = Traffic::start(seed, framing, payload);
        traffic.send(Side::Server, vec![Frame::write(AT, "early")]);
        traffic.talk();
        skew(&mut traffic.packets, &mut Rng::with_seed(seed));
        assert_eq!(judge(&traffic.packets, WHOLE).0, [("responder-first", Side::Server)], "{seed}");
    }
}

#[test]
fn what_only_an_unsure_framing_shows_is_a_note() {
    let mut traffic = Traffic::start(1, Framing::default(), Payload::Random);
    for pad in [0, 0, 1, 0] {
        traffic.send(Side::Client, vec![Frame::write(AT, "abc").set(Field::Pad, pad)]);
    }
    traffic.packets.remove(5);
    let (violations, notes, _) = judge(&traffic.packets, WHOLE);
    assert!(violations.is_empty() && notes.contains(&Note::Unsure("pad")), "{notes:?}");
}

#[test]
fn good_fpdus_in_a_payload_do_not_make_the_next_one_the_senders_fault() {
    let (framing, small) = (Framing { crc: true, markers: false }, || Frame::write(AT, [7; 80]));
    let mut inner = Encoder::new(framing);
    let stream: Vec<u8> = (0..50).flat_map(|_| small().encode(&mut inner)).collect();
    // The last inner FPDU is cut so that its length leads to a real header.
    let payload = &stream[..stream.len() - 100 + 72];
    for seed in 0..8 {
        let mut traffic = Traffic::start(seed, framing, Payload::Random);
        traffic.aligned = false;
        traffic
            .send(Side::Client, vec![Frame::write(AT, payload), Frame::write(AT, [7; 4]), small(), small()]);
        traffic.packets.remove(4);
        assert_eq!(judge(&traffic.packets, WHOLE).0, [], "{seed}");
    }
}

#[test]
fn payload_that_fits_as_markers_does_not_settle_their_places() {
    for (crc, reserved) in [(true, 0), (true, 1 << 16), (false, 0), (false, 1 << 16)] {
        // Each word holds its own place in the FPDU, if one marker comes before it in each 512 bytes.
        let decoy: Vec<u8> = (16..1016u32)
            .step_by(4)
            .flat_map(|at| (reserved + at + 4 + at / 512 * 4).to_be_bytes())
            .collect();
        for lead in (0..512).step_by(36) {
            let mut traffic = Traffic::start(1, Framing { crc, markers: true }, Payload::Random);
            traffic.aligned = true;
            traffic.send(Side::Client, vec![Frame::write(AT, vec![0; lead])]);
            traffic.packets.clear();
            let plain = || Frame::write(AT, [0; 1200]);
            let flawed = plain().set(Field::RdmapVersion, 2);
            traffic.send(Side::Client, vec![Frame::write(AT, &decoy[..]), plain(), plain(), flawed]);
            let violations = judge(&traffic.packets, WHOLE).0;
            assert_eq!(violations, [("rdmap-version", Side::Client)], "{crc} {reserved} {lead}");
        }
    }
}

#[test]
fn markers_that_the_snap_length_has_cut_off_are_not_taken_to_be_in_place() {
    for (seed, framing, payload) in cases(4).filter(|(_, framing, _)| framing.markers) {
        let mut traffic = Traffic::start(seed, framing, payload);
        traffic.aligned = true;
        traffic.send(Side::Client, vec![Frame::write(AT, "a")]);
        traffic.stop_sending_markers(Side::Client);
        for _ in 0..20 {
            traffic.send(Side::Client, vec![Frame::write(AT, [1; 1000]), Frame::write(AT, [0; 40])]);
        }
        let (mut violations, ..) = judge(&traffic.packets, 200);
        violations.retain(|(id, _)| *id != "marker");
        assert_eq!(violations, [], "{seed} {framing:?}");
    }
}
