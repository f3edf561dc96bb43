//! Puts a thread that spins on an empty queue to work for the queues that nobody polls.
//!
//! The target of Writes often spins on a control connection while the data arrives on another. Our own
//! thread would then have to serve that one, and compete with the spinner for a processor.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use rnic_sim::CompletionQueue;

use crate::ffi::lock;

/// Empty polls in a row between two looks for neglected queues: far more than fit in a round trip.
const LOOK_EVERY: usize = 1024;
/// A process with more queues than this has threads of its own for them.
const MAX_QUEUES: usize = 16;

/// The completion queues of a process that spinners look after.
#[derive(Default)]
pub(crate) struct Queues {
    list: Mutex<Vec<Weak<Watched>>>,
    /// Counts changes to the list, so that a spinner takes the lock only after one.
    edition: AtomicUsize,
}

struct Watched {
    cq: CompletionQueue,
    polled: AtomicBool,
}

pub(crate) struct Spinner {
    all: &'static Queues,
    own: Arc<Watched>,
    /// A copy of the list, and its edition.
    known: (Vec<Weak<Watched>>, usize),
    empty_polls: usize,
    neglected: Vec<Weak<Watched>>,
}

impl Spinner {
    pub(crate) fn new(all: &'static Queues, cq: &CompletionQueue) -> Self {
        let own = Arc::new(Watched { cq: cq.clone(), polled: AtomicBool::new(false) });
        let mut queues = lock(&all.list);
        queues.retain(|queue| queue.strong_count() > 0);
        if queues.len() < MAX_QUEUES {
            queues.push(Arc::downgrade(&own));
            all.edition.fetch_add(1, Relaxed);
        }
        Self { all, own, known: Default::default(), empty_polls: 0, neglected: Vec::new() }
    }

    #[inline]
    pub(crate) fn after_poll(&mut self, found: usize) {
        self.own.polled.store(true, Relaxed);
        self.empty_polls = if found == 0 { self.empty_polls.wrapping_add(1) } else { 0 };
        if self.empty_polls >= LOOK_EVERY {
            self.help();
        }
    }

    fn help(&mut self) {
        if self.empty_polls.is_multiple_of(LOOK_EVERY) {
            let neglected = |queue: &Weak<Watched>| {
                queue.upgrade().is_some_and(|queue| !queue.polled.swap(false, Relaxed))
            };
            let edition = self.all.edition.load(Relaxed);
            if self.known.1 != edition {
                self.known = (lock(&self.all.list).clone(), edition);
            }
            self.neglected.clear();
            self.neglected.extend(self.known.0.iter().filter(|queue| neglected(queue)).cloned());
        }
        let next = self.empty_polls.checked_rem(self.neglected.len());
        if let Some(queue) = next.and_then(|next| self.neglected[next].upgrade()) {
            // This moves the queue's bytes, and takes none of its completions.
            queue.cq.poll_into(&mut Vec::new(), 0);
        }
    }
}
