//! The reactors of a completion queue's queue pairs.

use std::sync::{Arc, OnceLock};

use crate::reactor::set::Reactor;

/// A list that is read without a lock. It only grows, and nearly always has one entry.
#[derive(Default)]
pub(super) struct Reactors(OnceLock<(Arc<Reactor>, Box<Reactors>)>);

impl Reactors {
    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Reactor>> {
        std::iter::successors(self.0.get(), |(_, rest)| rest.0.get()).map(|(reactor, _)| reactor)
    }

    pub(super) fn insert(&self, reactor: &Arc<Reactor>) {
        let mut list = self;
        while let (first, rest) = list.0.get_or_init(|| (reactor.clone(), Box::default()))
            && !Arc::ptr_eq(first, reactor)
        {
            list = rest;
        }
    }
}
