//! Puts a thread that spins on an empty queue to work for the queues that nobody polls.
//!
//! The target of Writes often spins on a control connection while the data arrives on another. Our own
//! thread would then have to serve that one, and compete with the spinner for a processor.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rnic_sim::CompletionQueue;

use crate::ffi::{Result, lock};
use crate::process::process;

/// Empty polls in a row between two looks for neglected queues: far more than fit in a round trip.
const LOOK_EVERY: usize = 1024;
/// A process with more queues than this has threads of its own for them.
const MAX_QUEUES: usize = 16;

pub(crate) struct Watched {
    cq: CompletionQueue,
    polled: AtomicBool,
}

pub(super) struct Spinner {
    own: Arc<Watched>,
    empty_polls: usize,
    neglected: Vec<Weak<Watched>>,
}

impl Spinner {
    pub(super) fn new(cq: &CompletionQueue) -> Result<Self> {
        let own = Arc::new(Watched { cq: cq.clone(), polled: AtomicBool::new(false) });
        let mut queues = lock(&process()?.queues);
        queues.retain(|queue| queue.strong_count() > 0);
        if queues.len() < MAX_QUEUES {
            queues.push(Arc::downgrade(&own));
        }
        Ok(Self { own, empty_polls: 0, neglected: Vec::new() })
    }

    #[inline]
    pub(super) fn after_poll(&mut self, found: usize) {
        self.own.polled.store(true, Relaxed);
        self.empty_polls = if found == 0 { self.empty_polls.wrapping_add(1) } else { 0 };
        if self.empty_polls >= LOOK_EVERY {
            self.help();
        }
    }

    fn help(&mut self) {
        if let (0, Ok(process)) = (self.empty_polls % LOOK_EVERY, process()) {
            let neglected = |queue: &Weak<Watched>| {
                queue.upgrade().is_some_and(|queue| !queue.polled.swap(false, Relaxed))
            };
            self.neglected = lock(&process.queues).iter().filter(|queue| neglected(queue)).cloned().collect();
        }
        let next = self.empty_polls.checked_rem(self.neglected.len());
        if let Some(queue) = next.and_then(|next| self.neglected[next].upgrade()) {
            // This moves the queue's bytes, and takes none of its completions.
            queue.cq.poll_into(&mut Vec::new(), 0);
        }
    }
}
