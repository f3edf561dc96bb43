//! A device in plain memory, under a pretend clock.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use iwarp_ddp::{Stag, TaggedBuffer};
use iwarp_rdmap::{AccessError, Atomic, Buffer, Ending, Received, RemoteAddress, Unfinished};

/// The first byte of the one region that a peer may change.
pub const OPEN: RemoteAddress = RemoteAddress::new(Stag(0x11), 0x1000);
/// The same bytes, for reading only.
pub const READ_ONLY: Stag = Stag(0x12);
/// The same bytes, until a peer invalidates it.
pub const DISPOSABLE: Stag = Stag(0x13);
pub const FOREIGN: Stag = Stag(0x14);

/// A scatter/gather list whose pieces are `piece` bytes long. With 0, its memory is gone.
pub struct Work {
    pub id: usize,
    pub bytes: Vec<u8>,
    pub piece: usize,
}

impl Work {
    fn run(&self, offset: usize) -> Option<Range<usize>> {
        assert!(offset < self.bytes.len());
        Some(offset..((offset.checked_div(self.piece)? + 1) * self.piece).min(self.bytes.len()))
    }
}

impl Buffer for Work {
    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn read<R>(&self, offset: usize, f: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.run(offset).map(|run| f(&self.bytes[run]))
    }

    fn write<R>(&mut self, offset: usize, f: impl FnOnce(&mut [u8]) -> R) -> Option<R> {
        self.run(offset).map(|run| f(&mut self.bytes[run]))
    }
}

pub struct Host {
    pub memory: Vec<u8>,
    pub invalidated: bool,
    pub receives: VecDeque<Work>,
    pub sent: Vec<(Work, Result<Option<u64>, Unfinished>)>,
    pub received: Vec<(Work, Result<Received, Unfinished>)>,
    pub ending: Option<Ending>,
    pub now: Instant,
}

impl Host {
    pub fn new(memory: Vec<u8>) -> Self {
        let (receives, sent, received) = Default::default();
        Self { memory, invalidated: false, receives, sent, received, ending: None, now: Instant::now() }
    }

    fn locate(&mut self, at: RemoteAddress, len: usize, writing: bool) -> Result<&mut [u8], AccessError> {
        assert!(self.ending.is_none(), "memory is used after the end");
        match at.stag {
            FOREIGN => return Err(AccessError::NotAssociated),
            READ_ONLY if writing => return Err(AccessError::Rights),
            READ_ONLY => {}
            stag if stag == OPEN.stag || stag == DISPOSABLE && !self.invalidated => {}
            _ => return Err(AccessError::InvalidStag),
        }
        let range = TaggedBuffer { base: OPEN.offset, len: self.memory.len() }.locate(at.offset, len)?;
        Ok(&mut self.memory[range])
    }
}

impl iwarp_rdmap::Host for Host {
    type Work = Work;

    fn read_tagged<R>(
        &mut self,
        at: RemoteAddress,
        len: usize,
        f: impl FnOnce(&[u8], bool) -> R,
    ) -> Result<R, AccessError> {
        self.locate(at, len, false).map(|bytes| f(bytes, true))
    }

    fn write_tagged<R>(
        &mut self,
        at: RemoteAddress,
        len: usize,
        f: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R, AccessError> {
        self.locate(at, len, true).map(f)
    }

    fn atomic(&mut self, at: RemoteAddress, operation: Atomic) -> Result<u64, AccessError> {
        let word = self.locate(at, 8, true)?.first_chunk_mut().filter(|_| at.offset.is_multiple_of(8));
        let word = word.ok_or(AccessError::Misaligned)?;
        let old = u64::from_ne_bytes(*word);
        *word = operation.apply(old).to_ne_bytes();
        Ok(old)
    }

    fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        match stag == DISPOSABLE && !std::mem::replace(&mut self.invalidated, true) {
            true => Ok(()),
            false => Err(AccessError::InvalidStag),
        }
    }

    fn run_local(&mut self, work: &mut Work) -> bool {
        work.piece > 0
    }

    fn take_receive(&mut self) -> Option<Work> {
        self.receives.pop_front()
    }

    fn send_done(&mut self, work: Work, outcome: Result<Option<u64>, Unfinished>) {
        assert_eq!(work.id, self.sent.len(), "requests complete once each, in order");
        assert_eq!(outcome.is_ok(), self.ending.is_none(), "failures come only after the end");
        self.sent.push((work, outcome));
    }

    fn receive_done(&mut self, work: Work, outcome: Result<Received, Unfinished>) {
        assert_eq!(work.id, self.received.len(), "receives complete once each, in order");
        assert_eq!(outcome.is_ok(), self.ending.is_none(), "failures come only after the end");
        self.received.push((work, outcome));
    }

    fn ended(&mut self, ending: Ending) {
        assert!(self.ending.replace(ending).is_none(), "a stream ends once");
    }

    fn now(&self) -> Instant {
        self.now
    }
}
