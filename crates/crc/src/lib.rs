//! CRC32c (RFC 5044 4.4), by the fastest means that the processor has.
//!
//! It is a crate of its own so that the protocol crates can forbid `unsafe`, which choosing instructions at
//! run time needs.
#![deny(unsafe_code)]

#[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
mod cursor;
#[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
mod x86;

use iwarp_span::Span;

const BOUNCE_LEN: usize = 16 * 1024;

/// The CRC32c of `bytes`. On the wire it travels low byte first.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    append(0, bytes)
}

/// The CRC32c of the bytes that gave `crc`, followed by `bytes`.
///
/// ```
/// assert_eq!(iwarp_crc::append(iwarp_crc::crc32c(b"1234"), b"56789"), 0xe306_9283);
/// ```
#[inline]
pub fn append(crc: u32, bytes: &[u8]) -> u32 {
    append_span(crc, bytes.into())
}

/// Like [`append`], for memory that may be raw.
// A span is three words, so a call would pass it through memory, which costs more than a short CRC.
#[inline(always)]
pub fn append_span(crc: u32, bytes: Span<'_>) -> u32 {
    #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
    if let Some(kernel) = x86::Kernel::fastest() {
        return kernel.append(crc, bytes);
    }
    portable_span(crc, bytes)
}

/// Like [`append`], and adds `bytes` to `out`. Where the processor allows, both happen in one pass.
#[inline]
pub fn append_and_copy(crc: u32, bytes: &[u8], out: &mut Vec<u8>) -> u32 {
    append_and_copy_span(crc, bytes.into(), out)
}

/// Like [`append_and_copy`], for memory that may be raw. The CRC is that of the copy, even if a program is
/// changing the original.
#[inline(always)]
pub fn append_and_copy_span(crc: u32, bytes: Span<'_>, out: &mut Vec<u8>) -> u32 {
    #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
    let (crc, bytes) =
        x86::Kernel::fastest().map_or((crc, bytes), |kernel| kernel.start_copy(crc, bytes, out));
    bytes.append_to(out);
    append(crc, &out[out.len() - bytes.len()..])
}

#[inline(always)]
fn portable_span(crc: u32, bytes: Span<'_>) -> u32 {
    match bytes.as_slice() {
        Some(bytes) => portable(crc, bytes),
        None => portable_by_copy(crc, bytes),
    }
}

/// The portable code takes slices, so raw memory goes through a buffer that fits the first-level cache.
#[inline(never)]
fn portable_by_copy(mut crc: u32, mut bytes: Span<'_>) -> u32 {
    let mut buffer = [0; BOUNCE_LEN];
    while let Some(piece) = bytes.split_off(bytes.len().clamp(1, BOUNCE_LEN)) {
        let copy = &mut buffer[..piece.len()];
        piece.copy_to(copy);
        crc = portable(crc, copy);
    }
    crc
}

/// Both crates choose the processor's CRC instructions at run time, on x86-64 and on AArch64.
#[inline(never)]
fn portable(crc: u32, bytes: &[u8]) -> u32 {
    #[cfg(feature = "crc-fast")]
    if crc == 0 {
        return crc_fast::crc32_iscsi(bytes);
    } else if bytes.len() > 512 {
        // Setting this up takes as long as a short run.
        let mut digest =
            crc_fast::Digest::new_with_init_state(crc_fast::CrcAlgorithm::Crc32Iscsi, (!crc).into());
        digest.update(bytes);
        return digest.finalize() as u32;
    }
    crc32c::crc32c_append(crc, bytes)
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use super::*;

    /// One bit at a time, so that it shares nothing with the code under test.
    fn by_definition(bytes: &[u8]) -> u32 {
        let shift = |state: u32, _| (state >> 1) ^ ((state & 1) * 0x82f6_3b78);
        !bytes.iter().fold(!0, |state, byte| (0..8).fold(state ^ u32::from(*byte), shift))
    }

    /// Tries every length and alignment, from the start and after other bytes, as a slice and as raw memory.
    #[allow(unsafe_code)]
    fn check(append: impl Fn(u32, &[u8], Span<'_>) -> u32) {
        let bytes: Vec<u8> = (0..70_000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for len in (0..2100).chain(5200..5300).chain(6700..6800).chain([16_384, 64_768, 65_535]) {
            let data = &bytes[len % 67..][..len];
            let expected = by_definition(data);
            for (before, rest) in [data.split_at(0), data.split_at(len / 5)] {
                // SAFETY: `rest` outlives the span, and nothing changes it.
                let raw = unsafe { Span::from_raw(NonNull::from(rest).cast(), rest.len()) };
                for span in [rest.into(), raw] {
                    assert_eq!(append(by_definition(before), rest, span), expected, "{len} bytes");
                }
            }
        }
    }

    #[test]
    fn the_portable_code_gives_the_crc_of_the_definition() {
        assert_eq!(by_definition(b"123456789"), 0xe306_9283);
        check(|crc, _, span| portable_span(crc, span));
    }

    #[test]
    fn a_copy_has_the_bytes_and_the_crc_of_its_original() {
        check(|crc, bytes, span| {
            let mut out = vec![7];
            let crc = append_and_copy_span(crc, span, &mut out);
            assert_eq!(out.split_first(), Some((&7, bytes)));
            crc
        });
    }

    #[test]
    #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
    fn every_kernel_that_this_processor_has_gives_the_crc_of_the_definition() {
        for kernel in x86::Kernel::all() {
            check(|crc, _, span| kernel.append(crc, span));
            check(|crc, bytes, span| {
                let mut out = Vec::new();
                let (crc, rest) = kernel.start_copy(crc, span, &mut out);
                assert_eq!(out, bytes[..bytes.len() - rest.len()]);
                kernel.append(crc, rest)
            });
        }
    }
}
