//! Choices that come from a seed or from a fuzzer's input.

use std::ops::RangeInclusive;

use fastrand::Rng;
use iwarp_mpa::Framing;

/// Spends the input first, and then goes on with random numbers.
pub struct Dice<'a> {
    input: &'a [u8],
    rng: Rng,
}

impl<'a> Dice<'a> {
    pub fn seeded(seed: u64) -> Self {
        Self { input: &[], rng: Rng::with_seed(seed) }
    }

    pub fn from_input(input: &'a [u8]) -> Self {
        Self { input, rng: Rng::with_seed(input.len() as u64) }
    }

    pub fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    pub fn bits(&mut self, width: u32) -> u64 {
        let value = match self.input.split_off(..width.div_ceil(8) as usize) {
            Some(bytes) => bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)),
            None => {
                self.input = &[];
                self.rng.u64(..)
            }
        };
        value & u64::MAX.checked_shr(64 - width).unwrap_or(0)
    }

    pub fn range(&mut self, range: RangeInclusive<usize>) -> usize {
        let count = (range.end() - range.start()) as u64 + 1;
        range.start() + (self.bits((64 - count.leading_zeros()).next_multiple_of(8)) % count) as usize
    }

    pub fn one_in(&mut self, n: usize) -> bool {
        self.range(1..=n) == n
    }

    pub fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.range(0..=from.len() - 1)]
    }

    /// A length up to `max`, in which small ones are as common as large ones.
    pub fn size(&mut self, max: usize) -> usize {
        let most = self.pick(&[4, 40, 600, max]).min(max);
        self.range(0..=most)
    }

    /// Payload, which is not worth spending input on.
    pub fn filler(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.rng.fill(&mut bytes);
        bytes
    }

    pub fn framing(&mut self) -> Framing {
        Framing { crc: !self.one_in(3), markers: self.one_in(3) }
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.input)
    }
}
