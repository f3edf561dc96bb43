//! CRC32c (RFC 5044 4.4), by the fastest means that the processor has.
//!
//! It is a crate of its own so that the protocol crates can forbid `unsafe`, which choosing instructions at
//! run time needs.
#![deny(unsafe_code)]

#[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
mod x86;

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
    #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
    if let Some(kernel) = x86::Kernel::fastest() {
        return kernel.append(crc, bytes);
    }
    portable(crc, bytes)
}

/// Like [`append`], and adds `bytes` to `out`, which may take no longer than the copy alone. The CRC is that
/// of the copy, even if a C program is changing the original.
#[inline]
pub fn append_and_copy(crc: u32, bytes: &[u8], out: &mut Vec<u8>) -> u32 {
    #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
    let (crc, bytes) =
        x86::Kernel::fastest().map_or((crc, bytes), |kernel| kernel.start_copy(crc, bytes, out));
    out.extend_from_slice(bytes);
    append(crc, &out[out.len() - bytes.len()..])
}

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
    /// Tries every length and alignment, from the start and after other bytes.
    fn check(append: impl Fn(u32, &[u8]) -> u32) {
        let bytes: Vec<u8> = (0..70_000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for len in (0..2100).chain(5200..5300).chain(6700..6800).chain([16_384, 64_768, 65_535]) {
            let data = &bytes[len % 67..][..len];
            let expected = crc32c::crc32c(data);
            for (before, rest) in [data.split_at(0), data.split_at(len / 5)] {
                let (crc, mut out) = (crc32c::crc32c(before), before.to_vec());
                assert_eq!(
                    (append(crc, rest), super::append_and_copy(crc, rest, &mut out)),
                    (expected, expected)
                );
                assert_eq!(out, data);
            }
        }
    }

    #[test]
    fn every_means_that_this_processor_has_agrees_with_the_baseline() {
        check(super::portable);
        #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
        for kernel in super::x86::Kernel::all() {
            check(|crc, bytes| kernel.append(crc, bytes));
        }
    }
}
