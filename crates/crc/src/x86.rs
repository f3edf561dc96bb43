//! For processors with wide carry-less multiplication. `crc-fast` uses only 128 bits of it without AVX-512,
//! is slow to finish an FPDU of Ethernet's size, and cannot copy as it goes.
//!
//! A CRC is linear, so a 64-byte line may be replaced by zeros once a multiplication has moved it onto a
//! later line. What is left in the end goes through the `crc32` instruction.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::OnceLock;

/// The polynomial, lowest power in the highest bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const LINE: usize = 64;
/// Lines summed independently, to hide the multiplier's latency.
const LANES: usize = 4;
/// The processor's own prefetching stops at each page.
const PREFETCH_AHEAD: usize = 2048;
/// From this length on, lines start where cache lines do: a load that straddles two is slow.
const ALIGN_FROM: usize = 4096;

type Line = [u8; LINE];

/// Proof that the processor has the instructions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    avx512: bool,
}

impl Kernel {
    /// Those that this processor can run, the fastest last.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq");
        let avx512 = avx2 && is_x86_feature_detected!("avx512f");
        [avx2.then_some(Self { avx512: false }), avx512.then_some(Self { avx512 })].into_iter().flatten()
    }

    #[inline]
    pub(crate) fn fastest() -> Option<Self> {
        static CHOICE: OnceLock<Option<Kernel>> = OnceLock::new();
        *CHOICE.get_or_init(|| Self::all().last())
    }

    #[inline]
    pub(crate) fn append(self, crc: u32, bytes: &[u8]) -> u32 {
        if bytes.len() >= LANES * LINE {
            return self.append_lines(crc, bytes);
        }
        // SAFETY: `self` exists, so `all` found AVX2.
        !unsafe { by_bytes(!crc, bytes) }
    }

    #[inline(never)]
    fn append_lines(self, crc: u32, bytes: &[u8]) -> u32 {
        let head = if bytes.len() >= ALIGN_FROM { bytes.as_ptr().addr().wrapping_neg() % LINE } else { 0 };
        let (head, bytes) = bytes.split_at(head);
        // SAFETY: `self` exists, so `all` found the features of the functions that it chooses.
        !unsafe {
            let state = if head.is_empty() { !crc } else { by_bytes(!crc, head) };
            let (state, rest) = if self.avx512 { avx512(state, bytes, |_| {}) } else { avx2(state, bytes) };
            by_bytes(state, rest)
        }
    }

    /// Adds to `out` and to `crc` as much of `bytes` as it can in one pass. Returns the CRC, and the rest.
    #[inline]
    pub(crate) fn start_copy<'a>(self, crc: u32, bytes: &'a [u8], out: &mut Vec<u8>) -> (u32, &'a [u8]) {
        if !self.avx512 {
            return (crc, bytes);
        }
        out.reserve(bytes.len());
        let mut end = out.spare_capacity_mut().as_mut_ptr().cast::<__m512i>();
        // SAFETY: `all` found the features. There is room for all of `bytes`, and the lines stored are those
        // before `rest`.
        unsafe {
            let (state, rest) = avx512(!crc, bytes, move |line| {
                prefetch_after(end);
                end.write_unaligned(line);
                end = end.add(1);
            });
            out.set_len(out.len() + bytes.len() - rest.len());
            (!state, rest)
        }
    }
}

/// Hands each line that it takes to `store`.
#[target_feature(enable = "avx512f,vpclmulqdq")]
fn avx512(state: u32, bytes: &[u8], mut store: impl FnMut(__m512i)) -> (u32, &[u8]) {
    let lift = |state: u32, line: &Line| {
        let [a, b, c, d, e, f, g, h] = words(line);
        let mut vector = _mm512_setr_epi64(a, b, c, d, e, f, g, h);
        // SAFETY: it has no instruction. It keeps the compiler from loading the line again, once it has changed.
        unsafe { asm!("/* {0} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
        store(vector);
        _mm512_xor_si512(vector, _mm512_zextsi128_si512(_mm_cvtsi32_si128(state as i32)))
    };
    let fold = |sum, [a, b]: Factors, onto| {
        let factors = _mm512_setr4_epi64(a, b, a, b);
        let first = _mm512_clmulepi64_epi128::<0x00>(sum, factors);
        _mm512_xor_si512(_mm512_xor_si512(first, onto), _mm512_clmulepi64_epi128::<0x11>(sum, factors))
    };
    let finish =
        |sum| by_vector(by_vector(0, _mm512_castsi512_si256(sum)), _mm512_extracti64x4_epi64::<1>(sum));
    by_lines(state, bytes, lift, fold, finish)
}

/// Here the `crc32` instruction keeps up with the multiplier, so they work side by side. The first half of
/// each line is replaced by zeros, and its CRC added to the second half.
#[target_feature(enable = "avx2,vpclmulqdq")]
fn avx2(state: u32, bytes: &[u8]) -> (u32, &[u8]) {
    let lift = |state: u32, line: &Line| {
        let [first @ .., e, f, g, h] = words(line);
        let carry = _mm256_zextsi128_si256(_mm_cvtsi32_si128(by_words(state, first) as i32));
        _mm256_xor_si256(_mm256_setr_epi64x(e, f, g, h), carry)
    };
    let fold = |sum, [a, b]: Factors, onto| {
        let factors = _mm256_setr_epi64x(a, b, a, b);
        let first = _mm256_clmulepi64_epi128::<0x00>(sum, factors);
        _mm256_xor_si256(_mm256_xor_si256(first, onto), _mm256_clmulepi64_epi128::<0x11>(sum, factors))
    };
    by_lines(state, bytes, lift, fold, |sum| by_vector(0, sum))
}

/// `lift` makes a vector that stands for a line and the state before it, `fold` moves one vector onto a
/// later one, and `finish` turns the last into a state. Returns that, and the bytes that are left over.
#[inline(always)]
fn by_lines<V: Copy>(
    mut state: u32,
    mut bytes: &[u8],
    mut lift: impl FnMut(u32, &Line) -> V,
    fold: impl Fn(V, Factors, V) -> V,
    finish: impl Fn(V) -> u32,
) -> (u32, &[u8]) {
    let (lines, rest) = bytes.as_chunks::<LINE>();
    if let ([[a, b, c, d], groups @ ..], odd) = lines.as_chunks::<LANES>() {
        let mut sums = [lift(state, a), lift(0, b), lift(0, c), lift(0, d)];
        for group in groups {
            for (sum, line) in sums.iter_mut().zip(group) {
                *sum = fold(*sum, const { factors(LANES) }, lift(0, line));
            }
        }
        let ([a, b, c, d], next) = (sums, const { factors(1) });
        let mut sum = fold(fold(a, next, b), const { factors(2) }, fold(c, next, d));
        for line in odd {
            sum = fold(sum, next, lift(0, line));
        }
        (state, bytes) = (finish(sum), rest);
    }
    (state, bytes)
}

#[inline]
#[target_feature(enable = "avx2")]
fn by_bytes(mut state: u32, bytes: &[u8]) -> u32 {
    let (words, mut rest) = bytes.as_chunks();
    state = by_words(state, words.iter().map(|word| i64::from_le_bytes(*word)));
    if let Some((half, odd)) = rest.split_first_chunk() {
        (state, rest) = (_mm_crc32_u32(state, u32::from_le_bytes(*half)), odd);
    }
    rest.iter().fold(state, |state, byte| _mm_crc32_u8(state, *byte))
}

#[inline]
#[target_feature(enable = "avx2")]
fn by_vector(state: u32, vector: __m256i) -> u32 {
    let low = [_mm256_extract_epi64::<0>(vector), _mm256_extract_epi64::<1>(vector)];
    by_words(by_words(state, low), [_mm256_extract_epi64::<2>(vector), _mm256_extract_epi64::<3>(vector)])
}

#[inline]
#[target_feature(enable = "avx2")]
fn by_words(state: u32, words: impl IntoIterator<Item = i64>) -> u32 {
    let mut state = state.into();
    for word in words {
        state = _mm_crc32_u64(state, word as u64);
    }
    state as u32
}

#[inline]
#[allow(unused_unsafe, reason = "the hint is safe only in later versions of Rust")]
fn prefetch_after<T>(address: *const T) {
    // SAFETY: every x86-64 has this hint, which accesses no memory and so takes any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.wrapping_byte_add(PREFETCH_AHEAD).cast()) };
}

#[inline]
fn words(line: &Line) -> [i64; 8] {
    prefetch_after(line);
    std::array::from_fn(|index| i64::from_le_bytes(line.as_chunks().0[index]))
}

/// For the first and the second word of each 16 bytes.
type Factors = [i64; 2];

/// What moves a vector `lines` lines on. A product of reflected values lands 33 bits late.
const fn factors(lines: usize) -> Factors {
    [power(8 * LINE * lines - 33 + 64), power(8 * LINE * lines - 33)]
}

/// x to the power `n`, modulo the polynomial.
const fn power(mut n: usize) -> i64 {
    let mut value = 1u32 << 31;
    while n > 0 {
        (value, n) = (value >> 1 ^ ((value & 1) * POLYNOMIAL), n - 1);
    }
    value as i64
}
