//! Messages in memory that the other end may be changing.
//!
//! RDMA promises no order among the bytes of a Write or Read, so a reader can see parts of two messages.
//! An envelope shows when it has: number, length, body, the CRC of those three, and the number again.

/// The bytes that an envelope adds to its body.
pub(crate) const OVERHEAD: usize = HEAD + 4 + 8;
const HEAD: usize = 8 + 4;

#[derive(Debug, PartialEq)]
pub(crate) enum Opened<'a> {
    /// The message with this number has not begun to appear.
    Stale,
    /// The envelope says that it has this many bytes, which is more than were given.
    Longer(usize),
    Torn,
    Whole(&'a [u8]),
}

pub(crate) fn seal(number: u64, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(body.len() + OVERHEAD);
    bytes.extend(number.to_be_bytes());
    bytes.extend((body.len() as u32).to_be_bytes());
    bytes.extend(body);
    bytes.extend(crc32c::crc32c(&bytes).to_be_bytes());
    bytes.extend(number.to_be_bytes());
    bytes
}

pub(crate) fn open(number: u64, bytes: &[u8]) -> Opened<'_> {
    let number = number.to_be_bytes();
    let Some(len) = bytes.strip_prefix(&number).and_then(<[u8]>::first_chunk) else { return Opened::Stale };
    let total = (u32::from_be_bytes(*len) as usize).saturating_add(OVERHEAD);
    let Some(envelope) = bytes.get(..total) else { return Opened::Longer(total) };
    // The second number spares the CRC of a long message that is still arriving.
    match envelope.strip_suffix(&number).and_then(<[u8]>::split_last_chunk) {
        Some((covered, crc)) if crc32c::crc32c(covered).to_be_bytes() == *crc => {
            Opened::Whole(&covered[HEAD..])
        }
        _ => Opened::Torn,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_mixture_of_two_messages_opens() {
        let (old, new) = (seal(1, &[0xaa; 40]), seal(2, &[0xbb; 40]));
        assert_eq!(open(2, &old), Opened::Stale);
        assert_eq!(open(2, &new[..20]), Opened::Longer(new.len()));
        for start in 0..=new.len() {
            for end in start..=new.len() {
                let mixed = [&new[..start], &old[start..end], &new[end..]].concat();
                assert_eq!(matches!(open(2, &mixed), Opened::Whole(_)), mixed == new, "{start}..{end}");
            }
        }
    }
}
