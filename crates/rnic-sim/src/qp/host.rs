//! The device as a stream sees it: STags, receives and completions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use iwarp_rdmap::{AccessError, Ending, Received, Unfinished};

use super::Engine;
use crate::memory::Grant;
use crate::work::Work;
use crate::{Atomic, Completion, CompletionKind, Error, RemoteAddress, Stag};

/// The part of a queue pair that exists with or without a connection.
#[derive(Default)]
pub(super) struct Queues {
    pub(super) receives: VecDeque<Work>,
    /// Why it does no more work; [`Error::Closed`] after a clean close.
    pub(super) ending: Option<Error>,
    pub(super) overran: bool,
}

/// Lives for one turn, under the queue pair's lock.
pub(super) struct Host<'a> {
    engine: &'a Arc<Engine>,
    pub(super) queues: &'a mut Queues,
    /// The segments of one read mostly name the same STag.
    last_grant: Option<Arc<Grant>>,
}

impl<'a> Host<'a> {
    #[inline]
    pub(super) fn new(engine: &'a Arc<Engine>, queues: &'a mut Queues) -> Self {
        Self { engine, queues, last_grant: None }
    }

    #[inline]
    pub(super) fn qp(&self) -> u64 {
        self.engine.id
    }

    #[inline]
    fn grant(&mut self, stag: Stag) -> Result<&Grant, AccessError> {
        let grant = match self.last_grant.take() {
            Some(grant) if grant.stag == stag && grant.is_valid() => grant,
            _ => {
                let pd = &self.engine.setup.pd.0;
                let grant = pd.device.0.stags.get(stag).ok_or(AccessError::InvalidStag)?;
                grant.check_scope(pd.id, self.engine.id)?;
                grant
            }
        };
        Ok(self.last_grant.insert(grant))
    }

    #[inline]
    fn invalidate_locally(&self, work: &Work) {
        let pd = &self.engine.setup.pd.0;
        work.invalidates.inspect(|stag| pd.device.0.stags.revoke(*stag, pd.id));
    }

    #[cold]
    fn unfinished(&self, work: Work, why: Unfinished) -> Completion {
        let result = Err(self.queues.ending.clone().unwrap_or(Error::Aborted));
        Completion { result, flushed: why == Unfinished::Flushed, ..Completion::new(self.engine.id, work, 0) }
    }
}

impl iwarp_rdmap::Host for Host<'_> {
    type Work = Work;

    #[inline]
    fn read_tagged<R>(
        &mut self,
        at: RemoteAddress,
        len: usize,
        f: impl FnOnce(&[u8], bool) -> R,
    ) -> Result<R, AccessError> {
        self.grant(at.stag)?.read(at.offset, len, f)
    }

    #[inline]
    fn write_tagged<R>(
        &mut self,
        at: RemoteAddress,
        len: usize,
        f: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R, AccessError> {
        self.grant(at.stag)?.write(at.offset, len, f)
    }

    fn atomic(&mut self, at: RemoteAddress, operation: Atomic) -> Result<u64, AccessError> {
        let device = self.engine.setup.pd.device();
        let grant = self.grant(at.stag)?;
        let _exclusive = device.0.atomics.lock();
        grant.atomic(at.offset, operation)
    }

    fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        let alone = self.engine.setup.pd.0.queue_pairs.load(SeqCst) == 1;
        let grant = self.grant(stag)?;
        // A peer may not take an STag away from other connections (RFC 5040 8.1.1).
        if !grant.is_remote() || grant.qp.is_none() && !alone {
            return Err(AccessError::Rights);
        }
        grant.revoke();
        Ok(())
    }

    fn run_local(&mut self, work: &mut Work) -> bool {
        self.invalidate_locally(work);
        work.binding.take().is_none_or(|binding| binding.apply())
    }

    #[inline]
    fn take_receive(&mut self) -> Option<Work> {
        match &self.engine.setup.srq {
            Some(srq) => srq.take(self.engine),
            None => self.queues.receives.pop_front(),
        }
    }

    #[inline]
    fn send_done(&mut self, work: Work, outcome: Result<Option<u64>, Unfinished>) {
        let completion = match outcome {
            Ok(original) => {
                if work.kind == CompletionKind::Read {
                    self.invalidate_locally(&work);
                }
                if !work.signaled {
                    self.engine.send_slots.fetch_sub(1, Relaxed);
                    return;
                }
                let (len, invalidated) = (work.buffer.len(), work.invalidates);
                Completion { original, invalidated, ..Completion::new(self.engine.id, work, len) }
            }
            Err(why) => self.unfinished(work, why),
        };
        self.queues.overran |= !self.engine.setup.send_cq.push(completion, &self.engine.send_slots);
    }

    #[inline]
    fn receive_done(&mut self, work: Work, outcome: Result<Received, Unfinished>) {
        let completion = match outcome {
            Ok(Received { len, solicited, invalidated, immediate, .. }) => {
                let kind =
                    if immediate.is_some() { CompletionKind::RecvImmediate } else { CompletionKind::Recv };
                Completion {
                    kind,
                    solicited,
                    invalidated,
                    immediate,
                    ..Completion::new(self.engine.id, work, len as usize)
                }
            }
            Err(why) => self.unfinished(work, why),
        };
        let slots = self.engine.setup.srq.as_ref().map_or(&self.engine.recv_slots, |srq| srq.slots());
        self.queues.overran |= !self.engine.setup.recv_cq.push(completion, slots);
    }

    fn ended(&mut self, ending: Ending) {
        self.queues.ending.get_or_insert_with(|| Error::from_ending(ending));
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}
