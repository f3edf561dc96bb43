//! The application's hold on a region's bytes, which may last as long as its closure likes.
//!
//! The device never waits for a loan. A queue pair that meets one pauses, and the thread that ends the loan
//! resumes it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::sync::locks::{AtomicU8, Condvar, Mutex, MutexGuard, thread_local};

/// A new loan lets those who already wait go first, or overlapping loans could starve them. It gives way
/// only this long, since the loan that they wait for may itself be waiting for the new one.
const GIVE_WAY_FOR: Duration = Duration::from_secs(2);

thread_local! {
    /// The loans that this thread holds. A thread that has one never gives way, as others may be waiting for it.
    static HELD: Cell<usize> = const { Cell::new(0) };
}

/// What is done to the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    Read = 1,
    Write = 2,
}

/// A queue pair that can pause for a loan.
pub(crate) trait Resume: Send + Sync {
    /// Goes on with the work that met a loan. No lock is held.
    fn resume(&self);
}

/// A device's connected queue pairs, by id.
#[derive(Default)]
pub(crate) struct Directory(Mutex<BTreeMap<u64, Weak<dyn Resume>>>);

impl Directory {
    pub(crate) fn insert(&self, id: u64, qp: Weak<dyn Resume>) {
        self.0.lock().insert(id, qp);
    }

    pub(crate) fn remove(&self, id: u64) {
        self.0.lock().remove(&id);
    }

    fn get(&self, id: u64) -> Option<Arc<dyn Resume>> {
        self.0.lock().get(&id)?.upgrade()
    }
}

/// The loans of one region.
pub(super) struct Loans {
    /// The current loans' [`Use`], or 0 if there are none. It changes under the state's lock.
    lent_for: AtomicU8,
    state: Mutex<State>,
    changed: Condvar,
    directory: Arc<Directory>,
}

#[derive(Default)]
struct State {
    loans: usize,
    /// The ids of the queue pairs that wait for the loans to end.
    paused: BTreeSet<u64>,
    /// Threads that are resuming queue pairs.
    resumers: usize,
    /// Threads that are asleep until the state changes.
    sleepers: usize,
    /// Those of them that want to write.
    sleeping_writers: usize,
}

impl Loans {
    pub(super) fn new(directory: Arc<Directory>) -> Self {
        Self { lent_for: AtomicU8::new(0), state: Mutex::default(), changed: Condvar::default(), directory }
    }

    /// Whether no loan stands in the way. The answer holds while the caller keeps the lock on the bytes, which
    /// a new borrower takes before it touches them.
    #[inline]
    pub(super) fn allow(&self, wanted: Use) -> bool {
        let lent_for = self.lent_for.load(Acquire);
        lent_for == 0 || lent_for == Use::Read as u8 && wanted == Use::Read
    }

    /// Like [`allow`](Self::allow), for a queue pair. After a refusal it is resumed when the loans end.
    #[inline]
    pub(super) fn admit(&self, wanted: Use, qp: u64) -> bool {
        self.allow(wanted) || self.pause_unless_allowed(wanted, qp)
    }

    #[cold]
    fn pause_unless_allowed(&self, wanted: Use, qp: u64) -> bool {
        let mut state = self.state.lock();
        let allowed = self.allow(wanted);
        if !allowed {
            state.paused.insert(qp);
        }
        allowed
    }

    /// Waits for other threads' loans, if they conflict.
    #[inline]
    pub(super) fn borrow(&self, wanted: Use) -> Loan<'_> {
        let mut state = self.state.lock();
        if !self.allow(wanted) || Self::others_wait(&state) {
            state = self.take_turn(state, wanted);
        }
        state.loans += 1;
        HELD.with(|held| held.set(held.get() + 1));
        self.lent_for.store(wanted as u8, Release);
        Loan(self)
    }

    #[inline]
    fn others_wait(state: &State) -> bool {
        !state.paused.is_empty() || state.resumers > 0 || state.loans > 0 && state.sleeping_writers > 0
    }

    #[cold]
    fn take_turn<'a>(&self, mut state: MutexGuard<'a, State>, wanted: Use) -> MutexGuard<'a, State> {
        let mut give_way_until = (HELD.with(Cell::get) > 0).then(Instant::now);
        loop {
            let mut timeout = None;
            if self.allow(wanted) {
                let until = *give_way_until.get_or_insert_with(|| Instant::now() + GIVE_WAY_FOR);
                timeout = until.checked_duration_since(Instant::now()).filter(|_| Self::others_wait(&state));
                if timeout.is_none() {
                    return state;
                }
            }
            let writers = usize::from(wanted == Use::Write);
            (state.sleepers, state.sleeping_writers) = (state.sleepers + 1, state.sleeping_writers + writers);
            state = self.changed.wait(state, timeout);
            (state.sleepers, state.sleeping_writers) = (state.sleepers - 1, state.sleeping_writers - writers);
        }
    }

    #[cold]
    fn resume_paused<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let paused = mem::take(&mut state.paused);
        state.resumers += 1;
        drop(state);
        paused.into_iter().filter_map(|qp| self.directory.get(qp)).for_each(|qp| qp.resume());
        let mut state = self.state.lock();
        state.resumers -= 1;
        state
    }
}

/// One loan, which ends on drop.
pub(super) struct Loan<'a>(&'a Loans);

impl Drop for Loan<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.loans -= 1;
        if state.loans == 0 {
            self.0.lent_for.store(0, Release);
            if !state.paused.is_empty() {
                state = self.0.resume_paused(state);
            }
            if state.sleepers > 0 {
                self.0.changed.notify_all();
            }
        }
        // The wakers that resuming runs may borrow too, so the loan counts until here.
        HELD.with(|held| held.set(held.get() - 1));
    }
}
