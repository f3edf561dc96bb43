//! The kernels' view of their input.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use iwarp_span::Span;

/// The bytes of a [`Span`] that are still to be summed. Unlike a span it fits two registers, and it hands out
/// chunks whose length is in their type, so the kernels' loops have no bounds checks.
#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<Span<'a>>,
}

/// Exactly `N` bytes of a span.
#[derive(Clone, Copy)]
pub(crate) struct Chunk<'a, const N: usize> {
    start: *const u8,
    memory: PhantomData<Span<'a>>,
}

impl<'a> From<Span<'a>> for Cursor<'a> {
    #[inline(always)]
    fn from(span: Span<'a>) -> Self {
        Self { start: span.as_ptr(), len: span.len(), memory: PhantomData }
    }
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// Takes the bytes before the next address that is a multiple of `alignment`, or all if there are fewer.
    #[inline(always)]
    pub(crate) fn take_unaligned(&mut self, alignment: usize) -> Self {
        self.take((self.start.addr().wrapping_neg() % alignment).min(self.len))
    }

    /// Takes the next `N` bytes, if there are that many.
    #[inline(always)]
    pub(crate) fn next<const N: usize>(&mut self) -> Option<Chunk<'a, N>> {
        if self.len < N {
            return None;
        }
        Some(Chunk { start: self.take(N).start, memory: PhantomData })
    }

    /// `len` must be no more than is left.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Self {
        let head = Self { len, ..*self };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        head
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Chunk<'a, N> {
    #[inline(always)]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self { start: bytes.as_ptr(), memory: PhantomData }
    }
}

impl<'a, const N: usize> Chunk<'a, N> {
    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// Part number `index`, if the chunk is cut into parts of `M` bytes. Panics if there is no such part.
    #[inline(always)]
    pub(crate) fn part<const M: usize>(self, index: usize) -> Chunk<'a, M> {
        assert!(index < N / M);
        Chunk { start: self.start.wrapping_add(index * M), memory: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn read(self) -> [u8; N] {
        // SAFETY: a chunk lies inside a span or an array that is readable for `'a`, and bytes need no alignment.
        unsafe { self.start.cast::<[u8; N]>().read() }
    }
}
