//! The seeded simulation, and the fuzz targets on their corpus and on random input.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use iwarp_tests::dice::Dice;
use iwarp_tests::sim::{self, Damage};
use iwarp_tests::{fuzz, scaled};

fn naming(what: impl std::fmt::Debug, test: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(test)).is_ok(), "failed on {what:?}");
}

#[test]
fn random_exchanges_follow_the_model() {
    for seed in 0..scaled(2000, 1_000_000) as u64 {
        naming(seed, || sim::run_with_any_damage(&mut Dice::seeded(seed)));
    }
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
