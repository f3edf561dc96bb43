//! The numbers by which completions, events and traces name objects.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number for a new object. It is unique in the process, and never 0.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Like [`next_id`], with `number` as its low half. The top bit keeps it apart from those.
pub(crate) fn next_id_ending_in(number: u32) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 31);
    NEXT.fetch_add(1, Ordering::Relaxed) << 32 | u64::from(number)
}
