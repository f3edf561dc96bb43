//! Reactors whose tasks cannot run while this thread blocks, because it is their runtime's only thread.
//!
//! A test often has both ends of a connection in one such runtime. A thread that blocks for a completion at one
//! end must then serve the other end too.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::set::Reactor;

thread_local! {
    static REACTORS: RefCell<Vec<Weak<Reactor>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn add(reactor: &Arc<Reactor>) {
    let _ = REACTORS.try_with(|reactors| {
        let mut reactors = reactors.borrow_mut();
        if reactors.len() == reactors.capacity() {
            reactors.retain(|reactor| reactor.strong_count() > 0);
        }
        reactors.push(Arc::downgrade(reactor));
    });
}

/// Gives each of them but `own` a turn. Returns whether there are any.
pub(crate) fn serve_others(own: Option<&Arc<Reactor>>) -> bool {
    let mut any = false;
    // A turn may run wakers that add reactors, so the list is not borrowed meanwhile.
    for entry in (0..).map_while(|index| {
        REACTORS.try_with(|reactors| reactors.borrow().get(index).map(Weak::upgrade)).ok()?
    }) {
        if let Some(reactor) = entry.filter(|reactor| own.is_none_or(|own| !Arc::ptr_eq(own, reactor))) {
            reactor.turn();
            any = true;
        }
    }
    any
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use super::*;
    use crate::policy::rules::Policy;

    #[test]
    fn the_list_keeps_live_reactors_and_does_not_grow_with_dead_ones() {
        let new = || Arc::new(Reactor::new(Arc::new(Policy::new(std::time::Instant::now))).unwrap());
        let kept = new();
        add(&kept);
        (0..100).for_each(|_| add(&new()));
        assert!(REACTORS.with_borrow(Vec::len) < 10 && serve_others(None) && !serve_others(Some(&kept)));
    }
}
