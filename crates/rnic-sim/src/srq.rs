//! Shared receive queues.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use crate::context::{Device, ProtectionDomain};
use crate::event::Event;
use crate::ring::slots::Slots;
use crate::sync::afterwards::Afterwards;
use crate::sync::locks::Mutex;
use crate::types::error::{Error, Refused};
use crate::types::id::next_id;
use crate::types::limits::LIMITS;
use crate::work::{RecvRequest, Work};

/// A queue pair whose peer's Send waits for a receive.
pub(crate) trait Taker: Send + Sync {
    /// Offers a receive, with no lock held. It comes back if the Send no longer waits.
    fn offer(&self, receive: Work) -> Option<Work>;
}

/// Receives that any of several queue pairs may use. Clones share it.
///
/// A receive completes on the queue pair that took it, and [`Completion::qp`](crate::Completion::qp)
/// shows who uses how many (RFC 5042 6.4.3.1). Receives not yet taken outlive any connection. Queue pairs
/// whose Sends wait for a receive get one each, in turn.
#[derive(Clone)]
pub struct SharedReceiveQueue(Arc<Shared>);

struct Shared {
    id: u64,
    pd: ProtectionDomain,
    slots: Slots,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    depth: usize,
    receives: VecDeque<Work>,
    low_water: usize,
    /// The queue pairs that found no receive, longest waiting first. While there are any, `receives` is empty.
    waiting: VecDeque<Weak<dyn Taker>>,
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: usize) -> Result<Self, Error> {
        let srq = Self(Arc::new(Shared {
            id: next_id(),
            pd: pd.clone(),
            slots: Slots::default(),
            state: Mutex::default(),
        }));
        srq.resize(depth).map(|()| srq)
    }

    /// How many receives it holds.
    pub fn depth(&self) -> usize {
        self.0.state.lock().depth
    }

    /// Changes the depth, unless more receives than that hold their slots.
    pub fn resize(&self, depth: usize) -> Result<(), Error> {
        if !(1..=LIMITS.queue_depth).contains(&depth) {
            return Err(Error::InvalidArgument("a shared receive queue holds 1 to 1,048,576 receives"));
        }
        let mut state = self.0.state.lock();
        if self.0.slots.used() > depth {
            return Err(Error::InvalidArgument("the shared receive queue holds more receives than that"));
        }
        state.depth = depth;
        Ok(())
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
        let checked = request.0.buffer.check(self.0.pd.domain.id, true);
        if let Err(error) = checked.and_then(|()| self.0.slots.claim(state.depth)) {
            return Err(Refused { error, request });
        }

        let mut receive = request.0;
        while let Some(taker) = state.waiting.pop_front() {
            drop(state);
            if let Some(taker) = taker.upgrade() {
                let Some(unwanted) = taker.offer(receive) else { return Ok(()) };
                receive = unwanted;
            }
            state = self.0.state.lock();
        }
        state.receives.push_back(receive);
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
        self.0.slots.free(receives.len(), &mut Afterwards::default());
        receives.into_iter().map(RecvRequest).collect()
    }

    pub(crate) fn slots(&self) -> &Slots {
        &self.0.slots
    }

    pub(crate) fn device(&self) -> &Device {
        self.0.pd.device()
    }

    /// Takes the oldest receive. If there is none, `taker` joins the line for one.
    pub(crate) fn take(&self, taker: &Weak<dyn Taker>, afterwards: &mut Afterwards) -> Option<Work> {
        let mut state = self.0.state.lock();
        let receive = state.receives.pop_front();
        if receive.is_some() {
            self.check_low_water(&mut state, afterwards);
        } else {
            // Queue pairs that have been dropped leave the line whenever it would have to grow.
            if state.waiting.len() == state.waiting.capacity() {
                state.waiting.retain(|taker| taker.strong_count() > 0);
                let len = state.waiting.len();
                state.waiting.reserve(len);
            }
            state.waiting.push_back(taker.clone());
        }
        receive
    }

    /// A receive that was [offered](Taker::offer) has been taken.
    pub(crate) fn note_offer_taken(&self, afterwards: &mut Afterwards) {
        self.check_low_water(&mut self.0.state.lock(), afterwards);
    }

    fn check_low_water(&self, state: &mut State, afterwards: &mut Afterwards) {
        if state.receives.len() < state.low_water {
            state.low_water = 0;
            self.device().0.events.raise(&Event::SrqLowWater { srq: self.0.id }, afterwards);
        }
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("id", &self.0.id).field("depth", &self.depth()).finish()
    }
}
