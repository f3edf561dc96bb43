//! The seeded simulation, and the fuzz targets on their corpus and on random input.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use iwarp_ddp::Stag;
use iwarp_harness::{Field, Frame};
use iwarp_mpa::{Config, Encoder, Negotiated, RtrSet};
use iwarp_rdmap::{Operation, RemoteAddress};
use iwarp_tests::dice::Dice;
use iwarp_tests::sim::{self, Damage, End, OPEN, Pipe, Wire};
use iwarp_tests::{fuzz, scaled};

fn naming(what: impl std::fmt::Debug, test: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(test)).is_ok(), "failed on {what:?}");
}

/// One that has no RTR to send.
fn initiator() -> Negotiated {
    let mut config = Config::default();
    config.rtr = RtrSet::default();
    let request = config.request(&[]).unwrap();
    config.conclude(&request, &config.accept(&request, &[]).unwrap().0).unwrap()
}

#[test]
fn random_exchanges_follow_the_model() {
    for seed in 0..scaled(2000, 1_000_000) as u64 {
        naming(seed, || sim::run_with_any_damage(&mut Dice::seeded(seed)));
    }
}

#[test]
fn a_send_that_damage_has_made_up_times_out() {
    sim::run_with_any_damage(&mut Dice::seeded(38_379));
    sim::run(&mut Dice::seeded(2192), Some((0, 19, Damage::Flip(8))));
}

#[test]
fn damage_at_every_offset_places_nothing_wrong_and_loses_no_completion() {
    let short = (0..).map(|seed| (seed, sim::run(&mut Dice::seeded(seed), None)));
    let short = short.filter(|(_, sent)| sent.iter().all(|len| (200..800).contains(len)));
    for (seed, sent) in short.take(scaled(4, 200)) {
        for (side, at) in (0..2).flat_map(|side| (0..sent[side]).map(move |at| (side, at))) {
            for damage in [Damage::Flip(1 << (at % 8)), Damage::Reset, Damage::Fin] {
                naming((seed, side, at, damage), || {
                    _ = sim::run(&mut Dice::seeded(seed), Some((side, at, damage)))
                });
            }
        }
    }
}

/// Segments that arrive together are placed together, which must not show.
#[test]
fn a_message_with_one_odd_segment_ends_the_same_whole_or_an_fpdu_at_a_time() {
    let mut settled = initiator();
    for seed in 0..scaled(3000, 300_000) as u64 {
        let dice = &mut Dice::seeded(seed);
        settled.receive = dice.framing();
        let (each, count) = (dice.pick(&[1, 7, 100, 1428]), dice.range(2..=40));
        let data = dice.filler(each * count);
        let short = dice.size(data.len());
        let (room, piece) = (dice.pick(&[data.len(), data.len(), short]), dice.pick(&[5, 512, 1 << 20]));
        let sink = RemoteAddress::new(Stag(1), 0);
        let kinds = [
            Frame::write(OPEN, &data),
            Frame::read_response(sink, &data),
            Frame::send(&data).set(Field::Msn, 1),
        ];
        let mut frames = kinds[dice.range(0..=2)].clone().segments(each);
        let at = dice.range(0..=count - 1);
        match dice.range(0..=3) {
            0 => frames[at] = frames[at].clone().set(Field::CrcFlip, 1),
            1 => drop(frames.splice(at..at, frames[..at].to_vec())),
            2 => {
                let mut ulpdu = frames[at].ulpdu().to_vec();
                ulpdu[dice.range(0..=14)] ^= 1 << dice.range(0..=7);
                frames[at] = Frame::raw(ulpdu);
            }
            _ => {}
        }
        let fpdus = encode(settled, &frames);
        let outcome = |reads: &[Vec<u8>]| outcome(settled, room, piece, reads);
        assert!(outcome(&[fpdus.concat()]) == outcome(&fpdus), "failed on {seed}");
    }
}

/// Messages of one segment take a shortcut, which must not show. A reserved bit of RDMAP's turns it off.
#[test]
fn short_messages_with_an_odd_one_end_the_same_without_the_shortcut() {
    let mut settled = initiator();
    for seed in 0..scaled(5000, 500_000) as u64 {
        let dice = &mut Dice::seeded(seed);
        settled.receive = dice.framing();
        let (mut frames, mut msn) = (Vec::new(), 0);
        for _ in 0..dice.range(2..=RECEIVES) {
            let len = dice.pick(&[0, 1, 5, 6, 40, 40, 41]);
            let (data, send) = (dice.filler(len), dice.one_in(2));
            msn += u64::from(send);
            let message =
                if send { Frame::send(&data).set(Field::Msn, msn) } else { Frame::write(OPEN, &data) };
            frames.extend(message.segments(dice.pick(&[30, 100, 100])));
        }
        let at = dice.range(0..=frames.len() - 1);
        if dice.one_in(4) {
            frames.swap(at.saturating_sub(1), at);
        } else {
            let mut ulpdu = frames[at].ulpdu().to_vec();
            let byte = dice.range(0..=ulpdu.len().min(20) - 1);
            ulpdu[byte] ^= 1 << dice.range(0..=7);
            frames[at] = Frame::raw(ulpdu);
        }
        let with_reserved_bit = Vec::from_iter(frames.iter().map(|frame| {
            let mut ulpdu = frame.ulpdu().to_vec();
            ulpdu[1] |= 0x10;
            Frame::raw(ulpdu)
        }));
        let piece = dice.pick(&[5, 512, 512]);
        // A Terminate repeats the reserved bit, so the output is left out.
        let outcome = |frames| outcome(settled, 40, piece, &encode(settled, frames)).0;
        assert!(outcome(&frames) == outcome(&with_reserved_bit), "failed on {seed}");
    }
}

const RECEIVES: usize = 6;

fn encode(settled: Negotiated, frames: &[Frame]) -> Vec<Vec<u8>> {
    let mut encoder = Encoder::new(settled.receive);
    frames.iter().map(|frame| frame.encode(&mut encoder)).collect()
}

/// What a stream's host and its peer see after `reads`. The region, the Read and the receives have `room` bytes.
fn outcome(
    settled: Negotiated,
    room: usize,
    piece: usize,
    reads: &[Vec<u8>],
) -> (impl PartialEq + use<>, Vec<u8>) {
    let mut end = End::new(settled, Default::default(), vec![0; room]);
    end.post(Operation::Read(OPEN), false, vec![0; room], piece);
    (0..RECEIVES).for_each(|_| end.post_receive(room, piece));
    let mut output = Pipe { capacity: 1000, ..Pipe::default() };
    for bytes in [vec![]].iter().chain(reads) {
        let input = &mut Pipe { bytes: bytes.clone().into(), ..Pipe::default() };
        while end.turn(&mut Wire { input, output: &mut output, quantum: 1 << 20, mss: 1460 }) {}
    }
    end.stream.abort(&mut end.host, None);
    let sent: Vec<_> = end.host.sent.into_iter().map(|(work, how)| (work.bytes, how)).collect();
    let received: Vec<_> = end.host.received.into_iter().map(|(work, how)| (work.bytes, how)).collect();
    let ending = format!("{:?}", end.host.ending);
    ((end.host.memory, sent, received, ending, end.stream.counters()), output.bytes.into())
}

#[test]
fn long_messages_go_in_one_write_each_whatever_came_before() {
    let mut end = End::new(initiator(), Default::default(), vec![]);
    for len in [100_000].into_iter().chain([200_000; 10]) {
        end.post(Operation::Write(OPEN), false, vec![0; len], 1 << 20);
    }
    let (input, output) = (&mut Pipe::default(), &mut Pipe { capacity: 1 << 22, ..Pipe::default() });
    while end.turn(&mut Wire { input, output, quantum: 1 << 22, mss: 65_483 }) {}
    assert_eq!((end.host.sent.len(), output.writes), (11, 11));
}

#[test]
fn the_fuzz_targets_pass_on_their_corpus_and_on_random_input() {
    for (name, target) in fuzz::TARGETS {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/corpus").join(name);
        for file in fs::read_dir(corpus).unwrap().map(|entry| entry.unwrap().path()) {
            naming(&file, || target(&fs::read(&file).unwrap()));
        }
        for seed in 0..scaled(200, 20_000) {
            naming((name, seed), || target(&Dice::seeded(seed as u64).filler(seed % 200)));
        }
    }
}
