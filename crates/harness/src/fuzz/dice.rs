//! The source of the generator's choices: a seed, or the bytes of a coverage-guided engine.

use fastrand::Rng;

/// Each choice is arranged so that 0 is the plain one, and spent bytes read as 0. A shorter input is then a
/// simpler case.
pub(super) enum Dice<'a> {
    Seeded(Rng),
    Bytes(&'a [u8]),
}

impl Dice<'_> {
    pub(super) fn seeded(seed: u64, index: u64) -> Self {
        Self::Seeded(Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(!index).u64(..)))
    }

    pub(super) fn is_spent(&self) -> bool {
        matches!(self, Self::Bytes([]))
    }

    /// A number of `width` bits, from 1 to 64.
    pub(super) fn bits(&mut self, width: u32) -> u64 {
        let number = match self {
            Self::Seeded(rng) => rng.u64(..),
            Self::Bytes(bytes) => {
                let (taken, rest) = bytes.split_at(bytes.len().min(width.div_ceil(8) as usize));
                *bytes = rest;
                taken.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
            }
        };
        number & u64::MAX >> (64 - width)
    }

    pub(super) fn below(&mut self, limit: usize) -> usize {
        match self {
            Self::Seeded(rng) => rng.usize(..limit),
            Self::Bytes(_) => self.bits(if limit <= 256 { 8 } else { 24 }) as usize % limit,
        }
    }

    pub(super) fn one_in(&mut self, n: usize) -> bool {
        self.below(n) == n - 1
    }

    pub(super) fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }

    /// A number of `width` bits, mostly at some edge.
    pub(super) fn edgy(&mut self, width: u32) -> u64 {
        let max = u64::MAX >> (64 - width);
        max & match self.below(6) {
            0 => self.below(5) as u64,
            1 => max.wrapping_sub(self.below(17) as u64),
            2 => 1 << self.below(width as usize),
            3 => (1u64 << self.below(width as usize)).wrapping_add(self.below(3) as u64).wrapping_sub(1),
            _ => self.bits(width),
        }
    }
}
