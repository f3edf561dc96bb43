//! CRC32c (RFC 5044 4.4).

/// The CRC32c of `bytes`. On the wire it travels low byte first.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    #[cfg(feature = "crc-fast")]
    return crc_fast::crc32_iscsi(bytes);
    #[cfg(not(feature = "crc-fast"))]
    crc32c::crc32c(bytes)
}

/// The CRC32c of `parts` laid end to end.
pub(crate) fn crc32c_of_parts(parts: [&[u8]; 3]) -> u32 {
    #[cfg(feature = "crc-fast")]
    {
        let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
        parts.iter().for_each(|part| digest.update(part));
        digest.finalize() as u32
    }
    #[cfg(not(feature = "crc-fast"))]
    parts.iter().fold(0, |crc, part| crc32c::crc32c_append(crc, part))
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_the_baseline_at_every_length_and_alignment() {
        let bytes: Vec<u8> = (0..70_000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for len in (0..2100).chain([16_384, 64_768, 65_535]) {
            let data = &bytes[len % 67..][..len];
            assert_eq!(super::crc32c(data), crc32c::crc32c(data));
            let parts = [&data[..len / 5], &data[len / 5..len / 2], &data[len / 2..]];
            assert_eq!(super::crc32c_of_parts(parts), crc32c::crc32c(data));
        }
    }
}
