//! The byte stream under a [`Stream`](crate::Stream).

use std::io::{self, IoSlice, IoSliceMut};

use iwarp_span::{Span, SpanMut};

/// The most spans that a stream passes to one write.
pub(crate) const MAX_WRITE_SPANS: usize = 35;
/// The default methods move raw memory through a buffer of this many bytes on the stack.
const BOUNCE_LEN: usize = 16 * 1024;

/// A TCP connection that never blocks: it fails with [`io::ErrorKind::WouldBlock`] instead.
///
/// A stream calls only [`read_spans`](Self::read_spans) and [`write_spans`](Self::write_spans). Their
/// defaults pass slices on as they are, and copy raw memory 16 KiB at a time.
pub trait Transport {
    /// Reads into the buffers in order. 0 means that the peer has closed its side.
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize>;
    /// Writes from the buffers in order.
    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize>;
    /// Closes the sending side, after all that was written.
    fn shutdown(&mut self);
    /// The effective maximum segment size, now.
    fn mss(&mut self) -> usize;

    /// Like [`read`](Self::read), for memory that may be raw. A stream passes one span or two, and the first
    /// is never empty.
    #[inline]
    fn read_spans(&mut self, into: &mut [SpanMut<'_>]) -> io::Result<usize> {
        let Some((first, rest)) = into.split_first_mut() else { return Ok(0) };
        match (first.as_mut_slice(), rest.first_mut().and_then(SpanMut::as_mut_slice)) {
            (Some(first), Some(second)) => self.read(&mut [IoSliceMut::new(first), IoSliceMut::new(second)]),
            (Some(first), None) => self.read(&mut [IoSliceMut::new(first)]),
            (None, _) => read_by_copy(self, first),
        }
    }

    /// Like [`write`](Self::write), for memory that may be raw. A stream passes at most 35 spans, and the
    /// first is never empty.
    #[inline]
    fn write_spans(&mut self, from: &[Span<'_>]) -> io::Result<usize> {
        match from {
            [only] => match only.as_slice() {
                Some(bytes) => self.write(&[IoSlice::new(bytes)]),
                None => write_by_copy(self, from),
            },
            _ => write_slices(self, from),
        }
    }
}

/// Whether the same call may succeed later.
#[inline]
pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

#[inline(never)]
fn read_by_copy(transport: &mut (impl Transport + ?Sized), into: &mut SpanMut<'_>) -> io::Result<usize> {
    let mut bounce = [0; BOUNCE_LEN];
    let len = transport.read(&mut [IoSliceMut::new(&mut bounce[..into.len().min(BOUNCE_LEN)])])?;
    into.slice(..len).copy_from(&bounce[..len]);
    Ok(len)
}

fn write_slices(transport: &mut (impl Transport + ?Sized), from: &[Span<'_>]) -> io::Result<usize> {
    let mut slices = [IoSlice::new(&[]); MAX_WRITE_SPANS];
    for (slice, span) in slices.iter_mut().zip(from) {
        let Some(bytes) = span.as_slice() else { return write_by_copy(transport, from) };
        *slice = IoSlice::new(bytes);
    }
    transport.write(&slices[..from.len().min(MAX_WRITE_SPANS)])
}

#[inline(never)]
fn write_by_copy(transport: &mut (impl Transport + ?Sized), from: &[Span<'_>]) -> io::Result<usize> {
    let (mut bounce, mut filled) = ([0; BOUNCE_LEN], 0);
    for span in from {
        let len = span.len().min(BOUNCE_LEN - filled);
        span.slice(..len).copy_to(&mut bounce[filled..][..len]);
        filled += len;
    }
    transport.write(&[IoSlice::new(&bounce[..filled])])
}
