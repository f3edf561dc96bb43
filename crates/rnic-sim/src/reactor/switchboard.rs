//! Lets a reactor's task come on duty and stand by again without allocating.
//!
//! While tokio watches a reactor, each packet wakes the runtime's thread, so a task that stands by must not have
//! it watched. But registering with tokio allocates. So tokio watches one epoll set for the whole device, for
//! good, and each reactor is muted or unmuted in that set.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::executor::{Executor, Task};
use crate::policy::duty::LONGEST_WAIT;
use crate::sync::locks::Mutex;
use crate::sys::epoll::{BATCH, Epoll, Readiness};
use crate::sys::wait::watch_input;
use crate::types::id::next_id;

pub(crate) struct Switchboard {
    lines: Arc<Lines>,
    _operator: Task,
}

struct Lines {
    epoll: Epoll,
    bells: Mutex<BTreeMap<u64, Arc<Notify>>>,
}

impl Switchboard {
    pub(crate) fn new(executor: &Executor) -> io::Result<Self> {
        let lines = Arc::new(Lines { epoll: Epoll::new()?, bells: Mutex::default() });
        Ok(Self { _operator: executor.spawn(operate(lines.clone())), lines })
    }

    /// A line that starts muted. Otherwise it rings `bell` at each event in `set`.
    pub(super) fn connect<'a>(&'a self, set: &'a Epoll, bell: Arc<Notify>) -> io::Result<Line<'a>> {
        let id = next_id();
        self.lines.epoll.nest(id, set)?;
        self.lines.bells.lock().insert(id, bell);
        Ok(Line { lines: &self.lines, set, id })
    }
}

async fn operate(lines: Arc<Lines>) {
    let watch = loop {
        match watch_input(lines.epoll.as_fd()) {
            Ok(watch) => break watch,
            // The kernel has no room for another watch now.
            Err(_) => tokio::time::sleep(LONGEST_WAIT).await,
        }
        lines.ring();
    };
    while let Ok(mut ready) = watch.readable().await {
        ready.clear_ready();
        lines.ring();
    }
}

impl Lines {
    /// Rings every line that has had an event.
    fn ring(&self) {
        let ring = |id, _| _ = self.bells.lock().get(&id).inspect(|bell| bell.notify_one());
        while self.epoll.for_each_ready(ring) == BATCH {}
    }
}

/// One reactor's place on the switchboard.
pub(super) struct Line<'a> {
    lines: &'a Lines,
    set: &'a Epoll,
    id: u64,
}

impl Line<'_> {
    pub(super) fn mute(&self, muted: bool) {
        // Changing an entry allocates nothing in the kernel either, and so cannot fail.
        let _ = self.lines.epoll.mute(self.id, self.set, muted);
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        let _ = self.lines.epoll.watch(self.id, self.set, Readiness::INPUT, Readiness::NONE);
        self.lines.bells.lock().remove(&self.id);
    }
}
