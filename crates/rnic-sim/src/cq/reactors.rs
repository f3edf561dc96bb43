//! The reactors of a completion queue's queue pairs.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};

use crate::reactor::set::Reactor;
use crate::sync::locks::{AtomicBool, Mutex};

/// A queue nearly always has one reactor, which is found without a lock.
#[derive(Default)]
pub(super) struct Reactors {
    first: OnceLock<Arc<Reactor>>,
    has_others: AtomicBool,
    /// These belong to other completion queues, which may come and go. Entries never move, and dead ones are reused.
    others: Mutex<Vec<Weak<Reactor>>>,
}

impl Reactors {
    #[inline]
    pub(super) fn first(&self) -> Option<&Arc<Reactor>> {
        self.first.get()
    }

    #[inline(always)]
    pub(super) fn for_each(&self, mut f: impl FnMut(&Reactor)) {
        self.first().inspect(|reactor| f(reactor));
        if self.has_others.load(SeqCst) {
            self.for_each_other(f);
        }
    }

    /// The list is not locked while `f` runs, since a turn may run wakers that make queue pairs.
    #[inline(never)]
    pub(super) fn for_each_other(&self, mut f: impl FnMut(&Reactor)) {
        let entries = (0..).map_while(|index| self.others.lock().get(index).map(Weak::upgrade));
        entries.flatten().for_each(|reactor| f(&reactor));
    }

    pub(super) fn insert(&self, reactor: &Arc<Reactor>) {
        if Arc::ptr_eq(self.first.get_or_init(|| reactor.clone()), reactor) {
            return;
        }
        let (mut others, reactor) = (self.others.lock(), Arc::downgrade(reactor));
        if !others.iter().any(|other| other.ptr_eq(&reactor)) {
            match others.iter_mut().find(|other| other.strong_count() == 0) {
                Some(dead) => *dead = reactor,
                None => others.push(reactor),
            }
            self.has_others.store(true, SeqCst);
        }
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;
    use crate::policy::rules::Policy;

    #[test]
    fn each_reactor_is_listed_once_and_only_while_it_has_another_owner() {
        let new = || Arc::new(Reactor::new(Arc::new(Policy::new(std::time::Instant::now))).unwrap());
        let (list, kept, mut visits) = (Reactors::default(), [new(), new()], 0);
        for _ in 0..10 {
            kept.iter().chain([&new()]).for_each(|reactor| list.insert(reactor));
        }
        list.for_each(|_| visits += 1);
        assert_eq!((visits, list.others.lock().len()), (2, 2));
    }
}
