//! A link as a stream sees it.

use std::io::{self, IoSlice, IoSliceMut};

use iwarp_rdmap::{Span, SpanMut, Transport};

use crate::link::carrier::Link;
use crate::policy::mss::MssCache;
use crate::policy::rules::Policy;

pub(super) struct Port<'a> {
    pub(super) link: &'a mut Link,
    pub(super) mss: &'a mut MssCache,
    pub(super) policy: &'a Policy,
}

// A system call empties the processor's return predictor, so each frame above one costs a misprediction. That is why
// the path from here to the kernel is always inlined.
impl Transport for Port<'_> {
    #[inline(always)]
    fn read_spans(&mut self, into: &mut [SpanMut<'_>]) -> io::Result<usize> {
        self.link.read(into)
    }

    #[inline(always)]
    fn write_spans(&mut self, from: &[Span<'_>]) -> io::Result<usize> {
        self.link.write(from)
    }

    fn shutdown(&mut self) {
        self.link.half_close();
    }

    fn mss(&mut self) -> usize {
        self.mss.get(self.policy, || self.link.mss())
    }

    // The trait requires the slice forms, but a stream calls only the span forms.

    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.read_spans(&mut Vec::from_iter(into.iter_mut().map(|slice| SpanMut::from(&mut **slice))))
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write_spans(&Vec::from_iter(from.iter().map(|slice| Span::from(&**slice))))
    }
}
