//! CRC32c (RFC 5044 4.4), by the fastest means that the processor has.
//!
//! It is a crate of its own so that the protocol crates can forbid `unsafe`, of which choosing
//! instructions at run time needs one line.
#![deny(unsafe_code)]

#[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
mod avx2;

/// The CRC32c of `bytes`. On the wire it travels low byte first.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc32c_of_parts(&[bytes])
}

/// The CRC32c of `parts` laid end to end.
///
/// ```
/// assert_eq!(iwarp_crc::crc32c_of_parts(&[b"1234", b"56789"]), 0xe306_9283);
/// ```
#[inline]
pub fn crc32c_of_parts(parts: &[&[u8]]) -> u32 {
    #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
    if let Some(avx2) = avx2::Avx2::if_fastest() {
        return avx2.crc32c(parts);
    }
    portable(parts)
}

#[cfg(feature = "crc-fast")]
fn portable(parts: &[&[u8]]) -> u32 {
    if let [whole] = parts {
        return crc_fast::crc32_iscsi(whole);
    }
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize() as u32
}

#[cfg(not(feature = "crc-fast"))]
fn portable(parts: &[&[u8]]) -> u32 {
    parts.iter().fold(0, |crc, part| crc32c::crc32c_append(crc, part))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_means_agrees_with_the_baseline_at_every_length_and_alignment() {
        let bytes: Vec<u8> = (0..70_000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for len in (0..2100).chain([16_384, 64_768, 65_535]) {
            let data = &bytes[len % 67..][..len];
            let expected = crc32c::crc32c(data);
            for parts in [&[data][..], &[&data[..len / 5], &data[len / 5..len / 2], &data[len / 2..]]] {
                assert_eq!(super::crc32c_of_parts(parts), expected);
                assert_eq!(super::portable(parts), expected);
                #[cfg(all(feature = "crc-fast", target_arch = "x86_64"))]
                if let Some(avx2) = super::avx2::Avx2::detect() {
                    assert_eq!(avx2.crc32c(parts), expected);
                }
            }
        }
    }
}
