//! Bytes to read.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::{self, NonNull};
use std::slice;

use crate::{resolve, word};

/// A view of bytes to read: a slice, or raw memory that may change at any moment.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: NonNull<u8>,
    len: usize,
    kind: Kind,
    memory: PhantomData<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Slice,
    /// A slice whose lender does not promise that it will stay the same.
    UnsteadySlice,
    Raw,
}

// SAFETY: a span gives only what `&[u8]` gives, and `from_raw` asks for memory that any thread may read.
unsafe impl Send for Span<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span<'_> {}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), kind: Kind::Slice, memory: PhantomData }
    }
}

impl Default for Span<'_> {
    /// An empty span.
    #[inline]
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl<'a> Span<'a> {
    /// A view of memory that may change at any moment. No reference to it is ever made.
    ///
    /// # Safety
    /// The `len` bytes at `start` must lie in one allocation, be initialized, and stay readable by any thread
    /// for `'a`. No Rust `&mut` may refer to them meanwhile. A copy that races with a store gives some old
    /// bytes and some new ones, as DMA would. Rust itself defines such a race only for one aligned word.
    #[inline]
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, kind: Kind::Raw, memory: PhantomData }
    }

    /// The same bytes, no longer [steady](Self::is_steady).
    #[inline]
    pub fn unsteady(self) -> Self {
        Self { kind: if self.kind == Kind::Raw { Kind::Raw } else { Kind::UnsteadySlice }, ..self }
    }

    /// Whether two reads are sure to give the same bytes. It is false for raw memory.
    #[inline]
    pub fn is_steady(self) -> bool {
        self.kind == Kind::Slice
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The address of the first byte, for a system call.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start.as_ptr()
    }

    /// The bytes as a slice, or `None` for raw memory.
    #[inline]
    pub fn as_slice(self) -> Option<&'a [u8]> {
        // SAFETY: a span that is not raw is part of a slice that is borrowed for `'a`.
        (self.kind != Kind::Raw).then(|| unsafe { slice::from_raw_parts(self.as_ptr(), self.len) })
    }

    /// Part of the span.
    ///
    /// # Panics
    /// If `range` reaches outside the span.
    #[inline]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let range = resolve(range, self.len);
        // SAFETY: `resolve` has checked that the range is inside the span.
        Self { start: unsafe { self.start.add(range.start) }, len: range.end - range.start, ..self }
    }

    /// Removes the first `len` bytes and returns them, if the span has that many.
    #[inline]
    pub fn split_off(&mut self, len: usize) -> Option<Self> {
        let head = (len <= self.len).then(|| self.slice(..len))?;
        *self = self.slice(len..);
        Some(head)
    }

    /// A copy of the `N` bytes from index `at` on.
    ///
    /// # Panics
    /// If they reach outside the span.
    #[inline]
    #[track_caller]
    pub fn array<const N: usize>(self, at: usize) -> [u8; N] {
        // SAFETY: `slice` has checked that these `N` bytes are inside the span, and bytes need no alignment.
        unsafe { self.slice(at..).slice(..N).start.cast().read() }
    }

    /// Copies all the bytes. One aligned word of 2, 4 or 8 bytes is read in one atomic access.
    ///
    /// # Panics
    /// If `out` has another length.
    #[inline]
    #[track_caller]
    pub fn copy_to(self, out: &mut [u8]) {
        assert!(out.len() == self.len, "a copy needs two equal lengths");
        // SAFETY: `out` is as long as the span, and is borrowed exclusively.
        unsafe { self.copy_to_ptr(out.as_mut_ptr()) }
    }

    /// Like [`copy_to`](Self::copy_to), at the end of `out`.
    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the vector has room for the span, and the copy initializes the bytes that it then gains.
        unsafe {
            self.copy_to_ptr(out.spare_capacity_mut().as_mut_ptr().cast());
            out.set_len(out.len() + self.len);
        }
    }

    /// # Safety
    /// `to` must be writable for the span's length, and must not overlap it.
    #[inline]
    unsafe fn copy_to_ptr(self, to: *mut u8) {
        // SAFETY: the span is readable, and the caller vouches for `to`.
        unsafe {
            match self.kind {
                Kind::Raw => word::load(self.start.as_ptr(), to, self.len),
                _ => ptr::copy_nonoverlapping(self.as_ptr(), to, self.len),
            }
        }
    }
}
