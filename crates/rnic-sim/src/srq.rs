//! Shared receive queues.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use crate::cq::Slots;
use crate::device::{LIMITS, next_id};
use crate::qp::Engine;
use crate::sync::Mutex;
use crate::work::Work;
use crate::{Error, Event, ProtectionDomain, RecvRequest, Refused};

/// Receives that any of several queue pairs may use. Clones share it.
///
/// A receive completes on the queue pair that took it, and [`Completion::qp`](crate::Completion::qp)
/// shows who uses how many (RFC 5042 6.4.3.1). Receives not yet taken outlive any connection.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Shared>);

struct Shared {
    id: u64,
    pd: ProtectionDomain,
    depth: usize,
    slots: Slots,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    receives: VecDeque<Work>,
    low_water: usize,
    /// Queue pairs that found it empty.
    waiting: Vec<Weak<Engine>>,
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: usize) -> Result<Self, Error> {
        if !(1..=LIMITS.queue_depth).contains(&depth) {
            return Err(Error::InvalidArgument("a shared receive queue holds 1 to 1,048,576 receives"));
        }
        Ok(Self(Arc::new(Shared {
            id: next_id(),
            pd: pd.clone(),
            depth,
            slots: Slots::default(),
            state: Mutex::default(),
        })))
    }

    /// The number by which events name it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// How many receives wait to be taken.
    pub fn len(&self) -> usize {
        self.0.state.lock().receives.len()
    }

    /// Whether none do.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a receive. It holds its slot until its completion has been taken.
    #[expect(clippy::result_large_err, reason = "a refusal returns the request, and must not allocate")]
    pub fn post_recv(&self, request: RecvRequest) -> Result<(), Refused<RecvRequest>> {
        let mut state = self.0.state.lock();
        let checked = request.0.buffer.check(self.0.pd.0.id, true);
        if let Err(error) = checked.and_then(|()| self.0.slots.claim(self.0.depth)) {
            return Err(Refused { error, request });
        }

        state.receives.push_back(request.0);
        let waiting = mem::take(&mut state.waiting);
        drop(state);
        waiting.iter().filter_map(Weak::upgrade).for_each(|engine| engine.use_receives());
        Ok(())
    }

    /// Raises [`Event::SrqLowWater`], once, when taking a receive leaves fewer than `mark`. 0 disarms.
    pub fn set_low_water(&self, mark: usize) {
        self.0.state.lock().low_water = mark;
    }

    /// The mark that is armed, or 0.
    pub fn low_water(&self) -> usize {
        self.0.state.lock().low_water
    }

    /// Takes back the receives that wait.
    pub fn drain(&self) -> Vec<RecvRequest> {
        let receives = mem::take(&mut self.0.state.lock().receives);
        self.0.slots.free(receives.len());
        receives.into_iter().map(RecvRequest).collect()
    }

    pub(crate) fn slots(&self) -> &Slots {
        &self.0.slots
    }

    pub(crate) fn device(&self) -> &crate::Device {
        self.0.pd.device()
    }

    /// The oldest receive. If there is none, `taker` is resumed by the next post.
    pub(crate) fn take(&self, taker: &Arc<Engine>) -> Option<Work> {
        let mut state = self.0.state.lock();
        let Some(work) = state.receives.pop_front() else {
            state.waiting.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(taker));
            state.waiting.push(Arc::downgrade(taker));
            return None;
        };
        if state.receives.len() < state.low_water {
            state.low_water = 0;
            self.device().0.events.raise(Event::SrqLowWater { srq: self.0.id });
        }
        Some(work)
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("id", &self.0.id).field("depth", &self.0.depth).finish()
    }
}
