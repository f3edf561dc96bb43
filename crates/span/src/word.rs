//! Copies in which an aligned word is never seen half old and half new.
//!
//! Such a word is often a flag that guards other bytes, so it is stored with release ordering and loaded with
//! acquire ordering. On x86-64 that costs nothing; on Arm the flag could otherwise overtake those bytes.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

/// The widest word that is copied in one access, in bytes.
pub const MAX_WORD_LEN: usize = 8;

/// The length of the widest aligned word that ends `len` bytes from `start`. `len` must not be 0.
#[inline]
pub(crate) fn last_word_len(start: *const u8, len: usize) -> usize {
    let alignment = ((start.addr() + len) | MAX_WORD_LEN).trailing_zeros();
    1 << alignment.min(len.ilog2())
}

/// Copies `len` bytes. If they are one byte or one aligned word, it reads them with one acquiring load.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes, and the two must not overlap.
#[inline]
pub(crate) unsafe fn load(from: *mut u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both ranges, and each atomic is checked to be aligned. The loads are
    // relaxed because only those are allowed on read-only pages. The fence makes them acquire.
    unsafe {
        match (len, from.addr() & len.wrapping_sub(1)) {
            (1, _) => to.write(AtomicU8::from_ptr(from).load(Relaxed)),
            (2, 0) => to.cast::<u16>().write_unaligned(AtomicU16::from_ptr(from.cast()).load(Relaxed)),
            (4, 0) => to.cast::<u32>().write_unaligned(AtomicU32::from_ptr(from.cast()).load(Relaxed)),
            (8, 0) => to.cast::<u64>().write_unaligned(AtomicU64::from_ptr(from.cast()).load(Relaxed)),
            _ => return ptr::copy_nonoverlapping(from, to, len),
        }
    }
    fence(Acquire);
}

/// Copies `bytes`. If they are one byte or one aligned word, it writes them with one releasing store.
///
/// # Safety
/// `to` must be writable for the length of `bytes`, and must not overlap them.
#[inline(always)]
pub(crate) unsafe fn store(bytes: &[u8], to: *mut u8) {
    let (from, len) = (bytes.as_ptr(), bytes.len());
    // SAFETY: the caller vouches for `to`, and each atomic is checked to be aligned and as long as `bytes`.
    unsafe {
        match (len, to.addr() & len.wrapping_sub(1)) {
            (1, _) => AtomicU8::from_ptr(to).store(*from, Release),
            (2, 0) => AtomicU16::from_ptr(to.cast()).store(from.cast::<u16>().read_unaligned(), Release),
            (4, 0) => AtomicU32::from_ptr(to.cast()).store(from.cast::<u32>().read_unaligned(), Release),
            (8, 0) => AtomicU64::from_ptr(to.cast()).store(from.cast::<u64>().read_unaligned(), Release),
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_word_is_the_widest_that_is_aligned_and_inside() {
        for start in 64..80 {
            for len in 1..40 {
                let widest = [8, 4, 2, 1].into_iter().find(|word| *word <= len && (start + len) % word == 0);
                assert_eq!(Some(super::last_word_len(std::ptr::without_provenance(start), len)), widest);
            }
        }
    }
}
