//! A link as a stream sees it, with the speed rules that tune TCP applied.

use std::io::{self, IoSlice, IoSliceMut};

use iwarp_rdmap::{Span, SpanMut, Transport};

use crate::link::carrier::Link;
use crate::policy::flow::{BULK_BYTES, Inflow};
use crate::policy::mss::MssCache;
use crate::policy::rules::Policy;

/// What those rules remember of a link.
#[derive(Default)]
pub(super) struct Tuner {
    inflow: Inflow,
    mss: MssCache,
}

pub(super) struct Port<'a> {
    pub(super) link: &'a mut Link,
    pub(super) tuner: &'a mut Tuner,
    pub(super) policy: &'a Policy,
}

// A system call empties the processor's return predictor, so each frame above one costs a misprediction. That is why
// the path from here to the kernel is always inlined.
impl Transport for Port<'_> {
    #[inline(always)]
    fn read_spans(&mut self, into: &mut [SpanMut<'_>]) -> io::Result<usize> {
        let len = self.link.read(into)?;
        if len >= BULK_BYTES && self.tuner.inflow.read_bulk(self.policy) {
            self.link.ack_promptly();
        }
        Ok(len)
    }

    #[inline(always)]
    fn write_spans(&mut self, from: &[Span<'_>]) -> io::Result<usize> {
        self.link.write(from).inspect(|_| self.tuner.inflow.wrote())
    }

    fn shutdown(&mut self) {
        self.link.half_close();
    }

    fn mss(&mut self) -> usize {
        self.tuner.mss.get(self.policy, || self.link.mss())
    }

    // The trait requires the slice forms, but a stream calls only the span forms.

    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.read_spans(&mut Vec::from_iter(into.iter_mut().map(|slice| SpanMut::from(&mut **slice))))
    }

    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write_spans(&Vec::from_iter(from.iter().map(|slice| Span::from(&**slice))))
    }
}
