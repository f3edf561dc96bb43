//! Views of registered memory, which a program may change while the device copies it.
//!
//! Under DMA, a C program may spin on a word that a peer Writes, or store to one that a peer Reads. A Rust
//! slice promises the compiler that this never happens, so such memory cannot be lent as one. A [`Span`] or
//! [`SpanMut`] stands for either kind of memory, and copies through raw pointers. This is a crate of its own
//! so that the protocol crates can forbid `unsafe`.
//!
//! ```
//! use iwarp_span::{Span, SpanMut};
//!
//! let mut memory = [0; 8];
//! SpanMut::from(&mut memory[..]).slice(2..7).copy_from(b"hello");
//!
//! let mut copy = Vec::new();
//! Span::from(&memory[..]).slice(2..4).append_to(&mut copy);
//! assert_eq!(copy, b"he");
//! ```

mod span;
mod span_mut;
mod word;

pub use span::Span;
pub use span_mut::SpanMut;
pub use word::MAX_WORD_LEN;

use std::ops::{Bound, Range, RangeBounds};

/// The indices that `range` means in a span of `len` bytes. Panics if they are not all inside it.
#[inline]
#[track_caller]
fn resolve(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(start <= end && end <= len, "the range reaches outside the span");
    start..end
}
