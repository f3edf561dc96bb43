//! The bytes behind a region, which may be memory that the device does not own.
//!
//! Two things guard them. A lock is held for one copy or one system call, by our own code alone. A
//! [loan](super::loans) is held for as long as the application wants the bytes, with no lock.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::{mem, slice};

use iwarp_rdmap::{AccessError, Atomic, Span, SpanMut};

use super::access::Probe;
use super::loans::{Directory, Loans, Use};
use crate::sync::locks::RwLock;

/// The application's copies hold the lock for at most this many bytes at a time.
const COPY_STEP: usize = 256 * 1024;

pub(crate) enum Storage {
    Owned(Vec<u8>),
    Raw(Raw),
    /// The bytes have been given back, and a peer's Writes are thrown away.
    Discarding,
    /// The region has been deregistered. Shares of it that are still around find nothing.
    Gone,
}

/// Memory that the application may race on, so the device makes no Rust slice over it.
pub(crate) struct Raw(NonNull<u8>, usize, Option<Probe>);

// SAFETY: `Raw::new` asks for plain bytes that any thread may touch.
unsafe impl Send for Raw {}
// SAFETY: as for `Send`. A shared reference only reads.
unsafe impl Sync for Raw {}

impl Raw {
    /// # Safety
    /// As for [`ProtectionDomain::register_raw`](crate::ProtectionDomain::register_raw).
    pub(crate) unsafe fn new(start: NonNull<u8>, len: usize, probe: Option<Probe>) -> Self {
        Self(start, len, probe)
    }

    #[inline]
    fn start_of(&self, range: &Range<usize>, is_written: bool) -> Option<NonNull<u8>> {
        // SAFETY: the range has just been found to lie inside the memory.
        let start =
            (range.start <= range.end && range.end <= self.1).then(|| unsafe { self.0.add(range.start) })?;
        let bytes = NonNull::slice_from_raw_parts(start, range.len());
        self.2.is_none_or(|probe| probe(bytes, is_written)).then_some(start)
    }
}

impl Storage {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Owned(bytes) => bytes.len(),
            Self::Raw(Raw(_, len, _)) => *len,
            Self::Discarding | Self::Gone => 0,
        }
    }

    #[inline]
    fn span(&self, range: Range<usize>) -> Option<Span<'_>> {
        match self {
            Self::Owned(bytes) => bytes.get(range).map(Span::from),
            Self::Raw(raw) => {
                let start = raw.start_of(&range, false)?;
                // SAFETY: the memory stays readable until its region is dropped, which replaces `Raw` under the lock
                // that this borrow comes from.
                Some(unsafe { Span::from_raw(start, range.len()) })
            }
            Self::Discarding | Self::Gone => None,
        }
    }

    #[inline]
    fn span_mut(&mut self, range: Range<usize>) -> Option<SpanMut<'_>> {
        match self {
            Self::Owned(bytes) => bytes.get_mut(range).map(SpanMut::from),
            Self::Raw(raw) => {
                let start = raw.start_of(&range, true)?;
                // SAFETY: as in `span`. Only placement and the region's own writing methods get here, and for
                // those the caller of `register_raw` promised writable memory.
                Some(unsafe { SpanMut::from_raw(start, range.len()) })
            }
            Self::Discarding | Self::Gone => None,
        }
    }
}

/// A region's bytes.
pub(crate) struct Memory {
    storage: RwLock<Storage>,
    loans: Loans,
    /// The id of the region's protection domain.
    pub(super) pd: u64,
    pub(super) is_raw: bool,
}

impl Memory {
    pub(super) fn new(storage: Storage, pd: u64, directory: Arc<Directory>) -> Self {
        let is_raw = matches!(storage, Storage::Raw(_));
        Self { storage: RwLock::new(storage), loans: Loans::new(directory), pd, is_raw }
    }

    /// Shows bytes to the queue pair `qp`. `locate` checks the access under the lock, and names them.
    #[inline]
    pub(super) fn read<R>(
        &self,
        qp: u64,
        locate: impl FnOnce() -> Result<Range<usize>, AccessError>,
        f: impl FnOnce(Span<'_>) -> R,
    ) -> Result<R, AccessError> {
        let storage = self.storage.read();
        let range = locate()?;
        if !self.loans.admit(Use::Read, qp) {
            return Err(AccessError::Busy);
        }
        storage.span(range).map(f).ok_or(AccessError::InvalidStag)
    }

    /// Like [`read`](Self::read), to fill the bytes. Only a peer's Write `may_be_discarded`.
    #[inline]
    pub(super) fn write<R>(
        &self,
        qp: u64,
        may_be_discarded: bool,
        locate: impl FnOnce() -> Result<Range<usize>, AccessError>,
        f: impl FnOnce(SpanMut<'_>) -> R,
    ) -> Result<R, AccessError> {
        let mut storage = self.storage.write();
        let range = locate()?;
        if !self.loans.admit(Use::Write, qp) {
            return Err(AccessError::Busy);
        }
        let mut scrap;
        let span = match &mut *storage {
            Storage::Discarding if may_be_discarded => {
                scrap = vec![0; range.len()];
                SpanMut::from(&mut scrap[..])
            }
            storage => storage.span_mut(range).ok_or(AccessError::InvalidStag)?,
        };
        Ok(f(span))
    }

    /// Waits until no access of a queue pair is under way.
    pub(super) fn quiesce(&self) {
        drop(self.storage.write());
    }

    /// Puts `with` in place of the bytes, once the application's loans are over. Returns them if they are owned.
    pub(super) fn replace(&self, with: Storage) -> Vec<u8> {
        let _loan = self.loans.borrow(Use::Write);
        match mem::replace(&mut *self.storage.write(), with) {
            Storage::Owned(bytes) => bytes,
            _ => Vec::new(),
        }
    }

    /// Copies the bytes from `offset` on for the application. Gives `None` if they are gone.
    pub(super) fn copy_to(&self, offset: usize, into: &mut [u8]) -> Option<()> {
        if into.len() <= COPY_STEP
            && let storage = self.storage.read()
            && self.loans.allow(Use::Read)
        {
            return storage.span(offset..offset + into.len()).map(|span| span.copy_to(into));
        }
        let _loan = self.loans.borrow(Use::Read);
        into.chunks_mut(COPY_STEP).zip((offset..).step_by(COPY_STEP)).try_for_each(|(step, at)| {
            self.storage.read().span(at..at + step.len()).map(|span| span.copy_to(step))
        })
    }

    /// Like [`copy_to`](Self::copy_to), the other way.
    pub(super) fn copy_from(&self, offset: usize, from: &[u8]) -> Option<()> {
        if from.len() <= COPY_STEP
            && let mut storage = self.storage.write()
            && self.loans.allow(Use::Write)
        {
            return storage.span_mut(offset..offset + from.len()).map(|mut span| span.copy_from(from));
        }
        let _loan = self.loans.borrow(Use::Write);
        from.chunks(COPY_STEP).zip((offset..).step_by(COPY_STEP)).try_for_each(|(step, at)| {
            self.storage.write().span_mut(at..at + step.len()).map(|mut span| span.copy_from(step))
        })
    }

    /// Shows all the bytes to the application's closure, with no lock held.
    #[inline]
    pub(super) fn lend<R>(&self, f: impl FnOnce(&[u8]) -> R) -> R {
        let _loan = self.loans.borrow(Use::Read);
        let (start, len) = match &*self.storage.read() {
            Storage::Owned(bytes) => (bytes.as_ptr(), bytes.len()),
            Storage::Raw(Raw(start, len, _)) => (start.as_ptr().cast_const(), *len),
            Storage::Discarding | Storage::Gone => (NonNull::<u8>::dangling().as_ptr().cast_const(), 0),
        };
        // SAFETY: taking the lock has waited for earlier writers, and the loan keeps out later ones and `replace`.
        // For raw memory, the caller of `register_raw` has promised that nothing else writes meanwhile.
        f(unsafe { slice::from_raw_parts(start, len) })
    }

    /// Like [`lend`](Self::lend), to change the bytes.
    #[inline]
    pub(super) fn lend_mut<R>(&self, f: impl FnOnce(&mut [u8]) -> R) -> R {
        let _loan = self.loans.borrow(Use::Write);
        let (start, len) = match &mut *self.storage.write() {
            Storage::Owned(bytes) => (bytes.as_mut_ptr(), bytes.len()),
            Storage::Raw(Raw(start, len, _)) => (start.as_ptr(), *len),
            Storage::Discarding | Storage::Gone => (NonNull::<u8>::dangling().as_ptr(), 0),
        };
        // SAFETY: as in `lend`, and this loan keeps out readers too.
        f(unsafe { slice::from_raw_parts_mut(start, len) })
    }
}

/// Applies `operation` to a word of 8 bytes, and returns its old value.
///
/// The processor's own atomics make this atomic across regions that overlap, as RFC 7306 5.3 demands, and even
/// against the application's atomics.
pub(super) fn apply_atomically(mut word: SpanMut<'_>, operation: Atomic) -> Result<u64, AccessError> {
    let address = word.as_mut_ptr().cast::<u64>();
    // It is the address that must be aligned, not the tagged offset (RFC 7306 5.1).
    if !address.is_aligned() || word.len() != size_of::<u64>() {
        return Err(AccessError::Misaligned);
    }
    // SAFETY: the span is writable, and has just been found to be one aligned word.
    let word = unsafe { AtomicU64::from_ptr(address) };
    let (Ok(old) | Err(old)) = word.fetch_update(SeqCst, SeqCst, |old| Some(operation.apply(old)));
    Ok(old)
}
