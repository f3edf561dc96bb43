//! For processors that have 256-bit carry-less multiplication but no AVX-512, such as AMD's Zen 3.
//! `crc-fast` uses only 128 bits there.
//!
//! The `crc32` instruction and the multiplier each take 8 bytes a cycle, side by side, so each gets half
//! of every 64-byte line. A CRC is linear: the first half may be replaced by zeros if its CRC is added
//! to the bytes that follow it. That leaves the second half, which a multiplication moves onto a later line.

use std::arch::x86_64::*;
use std::sync::OnceLock;

/// The polynomial, lowest power in the highest bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const LINE: usize = 64;
/// Lines summed independently, to hide the multiplier's latency.
const LANES: usize = 4;

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq")).then_some(Self(()))
    }

    #[inline]
    pub(crate) fn if_fastest() -> Option<Self> {
        static CHOICE: OnceLock<Option<Avx2>> = OnceLock::new();
        *CHOICE.get_or_init(|| Self::detect().filter(|_| !is_x86_feature_detected!("avx512vl")))
    }

    #[inline]
    #[allow(unsafe_code)]
    pub(crate) fn crc32c(self, parts: &[&[u8]]) -> u32 {
        // SAFETY: `self` exists, so `detect` found both features.
        !parts.iter().fold(!0, |state, part| unsafe { update(state, part) })
    }
}

#[target_feature(enable = "avx2,vpclmulqdq")]
fn update(mut state: u32, mut bytes: &[u8]) -> u32 {
    let (lines, rest) = bytes.as_chunks::<LINE>();
    if let ([first, groups @ ..], odd) = lines.as_chunks::<LANES>() {
        let mut sums = [_mm256_setzero_si256(); LANES];
        for (sum, line) in sums.iter_mut().zip(first) {
            *sum = halve(std::mem::take(&mut state), line);
        }
        for group in groups {
            for (sum, line) in sums.iter_mut().zip(group) {
                *sum = fold::<LANES>(*sum, halve(0, line));
            }
        }
        let [mut sum, later @ ..] = sums;
        sum = later.into_iter().fold(sum, |sum, next| fold::<1>(sum, next));
        sum = odd.iter().fold(sum, |sum, line| fold::<1>(sum, halve(0, line)));
        let words = [
            _mm256_extract_epi64::<0>(sum),
            _mm256_extract_epi64::<1>(sum),
            _mm256_extract_epi64::<2>(sum),
            _mm256_extract_epi64::<3>(sum),
        ];
        (state, bytes) = (by_words(0, &words.map(i64::to_le_bytes)), rest);
    }
    let (words, mut rest) = bytes.as_chunks();
    state = by_words(state, words);
    if let Some((half, odd)) = rest.split_first_chunk() {
        (state, rest) = (_mm_crc32_u32(state, u32::from_le_bytes(*half)), odd);
    }
    rest.iter().fold(state, |state, byte| _mm_crc32_u8(state, *byte))
}

#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn by_words(state: u32, words: &[[u8; 8]]) -> u32 {
    words.iter().fold(state.into(), |state, word| _mm_crc32_u64(state, u64::from_le_bytes(*word))) as u32
}

/// The 32 bytes that, as the second half of a line of zeros, stand for `line` and the `state` before it.
#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn halve(state: u32, line: &[u8; LINE]) -> __m256i {
    let (words, _) = line.as_chunks();
    let word = |index: usize| i64::from_le_bytes(words[index]);
    let carry = _mm256_zextsi128_si256(_mm_cvtsi32_si128(by_words(state, &words[..4]) as i32));
    _mm256_xor_si256(_mm256_setr_epi64x(word(4), word(5), word(6), word(7)), carry)
}

/// Adds `sum` to the half line that lies `LINES` lines after it.
#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn fold<const LINES: usize>(sum: __m256i, onto: __m256i) -> __m256i {
    // A product of reflected values lands 33 bits late, and a block's first word is 64 bits before its second.
    let (first, second) = const { (power(8 * LINE * LINES - 33 + 64), power(8 * LINE * LINES - 33)) };
    let factors = _mm256_setr_epi64x(first, second, first, second);
    let products =
        (_mm256_clmulepi64_epi128::<0x00>(sum, factors), _mm256_clmulepi64_epi128::<0x11>(sum, factors));
    _mm256_xor_si256(_mm256_xor_si256(products.0, onto), products.1)
}

/// x to the power `n`, modulo the polynomial.
const fn power(mut n: usize) -> i64 {
    let mut value = 1u32 << 31;
    while n > 0 {
        (value, n) = (value >> 1 ^ ((value & 1) * POLYNOMIAL), n - 1);
    }
    value as i64
}
