//! Input that was read but cannot be used yet.

/// It usually holds the start of one FPDU. When placement has to wait, it also holds the rest of that read.
#[derive(Default)]
pub(super) struct Inbox {
    /// The vector keeps its greatest length, so that reading into it needs no zeroing.
    storage: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inbox {
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }

    /// Room for `len` more bytes, which [`filled`](Self::filled) then adds.
    pub(super) fn room(&mut self, len: usize) -> &mut [u8] {
        if self.start > 0 {
            self.storage.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.storage.len() < self.end + len {
            self.storage.resize(self.end + len, 0);
        }
        &mut self.storage[self.end..][..len]
    }

    #[inline]
    pub(super) fn filled(&mut self, len: usize) {
        self.end += len;
    }

    #[inline]
    pub(super) fn keep(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.room(bytes.len()).copy_from_slice(bytes);
            self.filled(bytes.len());
        }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.storage.capacity()
    }

    pub(super) fn trim(&mut self) {
        *self = Self { storage: self.bytes().to_vec(), start: 0, end: self.end - self.start };
    }
}
