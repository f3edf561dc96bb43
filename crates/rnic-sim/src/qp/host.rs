//! The device as a stream sees it: STags, receives and completions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use iwarp_rdmap::{AccessError, Ending, Received, Unfinished};

use super::Engine;
use crate::cq::{Catcher, Slots};
use crate::memory::Grant;
use crate::work::Work;
use crate::{Atomic, Completion, CompletionKind, CompletionQueue, Error, RemoteAddress, Stag};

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
    pub(super) engine: &'a Arc<Engine>,
    pub(super) queues: &'a mut Queues,
    /// The segments of one read mostly name the same STag.
    last_grant: Option<Arc<Grant>>,
    pub(super) catcher: Option<Catcher<'a>>,
}

impl<'a> Host<'a> {
    #[inline]
    pub(super) fn new(engine: &'a Arc<Engine>, queues: &'a mut Queues) -> Self {
        Self { engine, queues, last_grant: None, catcher: None }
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

    /// `make` is called where its result is to lie, since moving one takes as long as making it.
    #[inline(always)]
    fn complete(&mut self, cq: &CompletionQueue, slots: &Slots, make: impl FnOnce() -> Completion) {
        match self.catcher.take() {
            Some(catcher) if catcher.is_next(cq) => catcher.catch(make(), slots),
            _ => self.queues.overran |= !cq.push(make(), slots),
        }
    }

    #[cold]
    fn unfinished(&mut self, work: Work, why: Unfinished, cq: &CompletionQueue, slots: &Slots) {
        let result = Err(self.queues.ending.clone().unwrap_or(Error::Aborted));
        let (flushed, blank) = (why == Unfinished::Flushed, Completion::new(self.engine.id, work, 0));
        self.complete(cq, slots, || Completion { result, flushed, ..blank });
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
        let (cq, slots) = (&self.engine.setup.send_cq, &self.engine.send_slots);
        let original = match outcome {
            Ok(original) => original,
            Err(why) => return self.unfinished(work, why, cq, slots),
        };
        if work.kind == CompletionKind::Read {
            self.invalidate_locally(&work);
        }
        if !work.signaled {
            return slots.free(1);
        }
        let (qp, len, invalidated) = (self.engine.id, work.buffer.len(), work.invalidates);
        self.complete(cq, slots, || Completion { original, invalidated, ..Completion::new(qp, work, len) });
    }

    #[inline(always)]
    fn receive_done(&mut self, work: Work, outcome: Result<Received, Unfinished>) {
        let Engine { setup, recv_slots, id, .. } = &**self.engine;
        let (cq, slots) = (&setup.recv_cq, setup.srq.as_ref().map_or(recv_slots, |srq| srq.slots()));
        let Received { len, solicited, invalidated, immediate, .. } = match outcome {
            Ok(received) => received,
            Err(why) => return self.unfinished(work, why, cq, slots),
        };
        let kind = if immediate.is_some() { CompletionKind::RecvImmediate } else { CompletionKind::Recv };
        self.complete(cq, slots, || Completion {
            kind,
            solicited,
            invalidated,
            immediate,
            ..Completion::new(*id, work, len as usize)
        });
    }

    fn ended(&mut self, ending: Ending) {
        self.queues.ending.get_or_insert_with(|| Error::from_ending(ending));
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}
