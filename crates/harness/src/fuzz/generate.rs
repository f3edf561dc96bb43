//! Makes scripts from a seed.

use fastrand::Rng;

use super::script::{Base, Script, Step};
use crate::rping::TEXT_LEN;
use crate::{Config, Field, Role, Rtr, StartupField};

/// Fields that a receiver must ignore in every frame.
const IGNORED: [Field; 3] = [Field::DdpReserved, Field::RdmapReserved, Field::Pad];

/// Startup varies around `config`, since the far end is known to take that.
pub(super) fn script(seed: u64, index: u64, far_end: Role, config: &Config) -> Script {
    let rng = &mut Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(!index).u64(..));
    let mut script = Script {
        revision: config.revision,
        crc: config.crc && !one_in(rng, 6),
        markers: config.markers || one_in(rng, 8),
        rtr: if one_in(rng, 4) {
            pick(rng, &[None, Some(Rtr::Write), Some(Rtr::Send)])
        } else {
            config.rtr.iter().next()
        },
        ird: pick(rng, &[1, 2, 32, 32]),
        warm_up: if one_in(rng, 4) { rng.usize(2..=TEXT_LEN) } else { 0 },
        reading: far_end == Role::Responder && one_in(rng, 4),
        split: if one_in(rng, 8) { rng.usize(1..80) } else { 0 },
        ..Script::plain(far_end)
    };
    if one_in(rng, 12) {
        let field = pick(rng, StartupField::ALL);
        script.startup.push((field, value(rng, field.width())));
        return script;
    }
    // A connection ends at its first fault, so most of what comes before the damaged frames is legal.
    let due = if script.reading { Base::Response } else { Base::Message };
    script.steps.extend((0..rng.usize(0..3)).map(|_| legal(rng, Base::EmptyWrite)));
    if one_in(rng, 4) {
        script.steps.push(legal(rng, due));
    }
    script.steps.extend((0..pick(rng, &[0, 1, 1, 1, 1, 2, 4])).map(|_| damaged(rng, due)));
    if one_in(rng, 6) {
        rng.shuffle(&mut script.steps);
    }
    script
}

fn legal(rng: &mut Rng, base: Base) -> Step {
    let unchecked: &[Field] = match base {
        Base::EmptyWrite => &[Field::Stag, Field::TaggedOffset],
        Base::Message => &[Field::Stag],
        _ => &[],
    };
    let mut changes = Vec::new();
    for field in IGNORED.iter().chain(unchecked) {
        changes.extend(one_in(rng, 4).then(|| (*field, value(rng, field.width()))));
    }
    Step {
        base,
        length: None,
        segments: (base != Base::EmptyWrite && rng.bool()).then(|| rng.usize(1..16)),
        changes,
    }
}

fn damaged(rng: &mut Rng, due: Base) -> Step {
    let base = if one_in(rng, 3) { due } else { pick(rng, &Base::ALL).0 };
    let length = one_in(rng, 6).then(|| if one_in(rng, 8) { rng.usize(..65_536) } else { rng.usize(..80) });
    let change = |rng: &mut Rng| {
        // The first twelve are in every frame.
        let field = match rng.u8(..8) {
            0 => Field::CrcFlip,
            1..3 => pick(rng, Field::ALL),
            _ => pick(rng, &Field::ALL[..12]),
        };
        (field, value(rng, field.width()))
    };
    let segments = (length.is_none() && one_in(rng, 8)).then(|| rng.usize(1..32));
    Step {
        base,
        length,
        segments,
        changes: (0..pick(rng, &[0, 1, 1, 1, 2, 3])).map(|_| change(rng)).collect(),
    }
}

/// Mostly values at the edges.
fn value(rng: &mut Rng, width: u32) -> u64 {
    let max = u64::MAX >> (64 - width);
    max & match rng.u8(..6) {
        0 => rng.u64(..5),
        1 => max.wrapping_sub(rng.u64(..17)),
        2 => 1 << rng.u32(..width),
        3 => (1u64 << rng.u32(..width)).wrapping_add(rng.u64(..3)).wrapping_sub(1),
        _ => rng.u64(..),
    }
}

fn one_in(rng: &mut Rng, n: u8) -> bool {
    rng.u8(..n) == 0
}

fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())]
}
