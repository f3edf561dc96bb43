//! Bytes to fill.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::{self, NonNull};
use std::slice;

use crate::{Span, resolve, word};

/// A view of bytes to fill: a slice, or raw memory that a program may be reading or changing.
#[derive(Debug)]
pub struct SpanMut<'a> {
    start: NonNull<u8>,
    len: usize,
    raw: bool,
    memory: PhantomData<&'a mut [u8]>,
}

// SAFETY: a span gives only what `&mut [u8]` gives, and `from_raw` asks for memory that any thread may use.
unsafe impl Send for SpanMut<'_> {}
// SAFETY: a shared reference to a span only reads.
unsafe impl Sync for SpanMut<'_> {}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { len: bytes.len(), start: NonNull::from(bytes).cast(), raw: false, memory: PhantomData }
    }
}

impl SpanMut<'_> {
    /// A view of memory that may be read or changed at any moment. No reference to it is ever made.
    ///
    /// # Safety
    /// As for [`Span::from_raw`]. The bytes must also be writable, and no Rust `&` may refer to them either,
    /// except to atomics.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, raw: true, memory: PhantomData }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first byte, for a system call.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The bytes as a slice, or `None` for raw memory.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: a span that is not raw is part of a slice that it borrows exclusively.
        (!self.raw).then(|| unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }

    /// The same bytes, to read.
    #[inline]
    pub fn as_span(&self) -> Span<'_> {
        // SAFETY: the bytes are readable, and this span cannot change them while it is borrowed.
        unsafe {
            match self.raw {
                true => Span::from_raw(self.start, self.len),
                false => slice::from_raw_parts(self.start.as_ptr(), self.len).into(),
            }
        }
    }

    /// Part of the span.
    ///
    /// # Panics
    /// If `range` reaches outside the span.
    #[inline]
    #[track_caller]
    pub fn slice(&mut self, range: impl RangeBounds<usize>) -> SpanMut<'_> {
        let range = resolve(range, self.len);
        // SAFETY: `resolve` has checked that the range is inside the span.
        SpanMut { start: unsafe { self.start.add(range.start) }, len: range.end - range.start, ..*self }
    }

    /// Overwrites all the bytes. One aligned word of 2, 4 or 8 bytes is written in one atomic access.
    ///
    /// # Panics
    /// If `bytes` has another length.
    #[inline]
    #[track_caller]
    pub fn copy_from(&mut self, bytes: &[u8]) {
        assert!(bytes.len() == self.len, "a copy needs two equal lengths");
        // SAFETY: the span is writable and as long as `bytes`, and no reference overlaps it.
        unsafe { word::store(bytes, self.as_mut_ptr()) }
    }

    /// Like [`copy_from`](Self::copy_from), but the end lands last: the widest aligned word that ends the
    /// span is written in one releasing store. A thread that acquires it sees all that was stored before.
    ///
    /// # Panics
    /// If `bytes` has another length.
    #[inline]
    #[track_caller]
    pub fn publish(&mut self, bytes: &[u8]) {
        assert!(bytes.len() == self.len, "a copy needs two equal lengths");
        if bytes.is_empty() {
            return;
        }
        let start = self.as_mut_ptr();
        let (body, last_word) = bytes.split_at(self.len - word::last_word_len(start, self.len));
        // SAFETY: the span is writable and as long as both parts together, and no reference overlaps it.
        unsafe {
            ptr::copy_nonoverlapping(body.as_ptr(), start, body.len());
            word::store(last_word, start.add(body.len()));
        }
    }

    /// Sets every byte to `value`.
    #[inline]
    pub fn fill(&mut self, value: u8) {
        // SAFETY: the span is writable.
        unsafe { self.start.write_bytes(value, self.len) }
    }
}
