//! Sees sent bytes through to the peer, when their runtime or their process is about to go.
//!
//! A Send completes when TCP has it. But once a socket is closed, any input draws a reset, and TCP then
//! discards what it still holds. So a socket stays open until the peer has acknowledged everything.
//!
//! This state belongs to the process, and so uses the standard locks even under the model checker.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use super::tcp::Tcp;
use crate::sys;
use crate::types::id::next_id;

/// Heartbeats prolong a close for at most this long, since a peer could send them for ever.
pub(crate) const MAX_PROLONGING: Duration = Duration::from_secs(600);
/// No event says that bytes were acknowledged, so sockets are looked at this often.
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// An exit tries this many times to lock the list, which a thread that a signal interrupted may hold for good.
const LOCK_TRIES: usize = 100;
/// The sizes of the reads that throw input away. An exit's must fit on a signal handler's stack.
const ORPHAN_SCRAP: usize = 64 * 1024;
const EXIT_SCRAP: usize = 512;

/// The links of one process. A forked child gets a new list, as it has none of its parent's threads.
struct Links {
    pid: u32,
    open: Mutex<BTreeMap<u64, Entry>>,
    orphans: Mutex<Orphans>,
    of_child: OnceLock<Box<Links>>,
}

static LINKS: OnceLock<Box<Links>> = OnceLock::new();

struct Entry {
    tcp: Arc<Tcp>,
    patience: Duration,
    /// The state of an exit's wait for this link.
    exit: Option<Delivery>,
}

/// Sockets that nothing else reads any more.
#[derive(Default)]
struct Orphans {
    waiting: Vec<(Lingering, Delivery)>,
    has_thread: bool,
}

impl Links {
    fn of_this_process() -> &'static Self {
        let (pid, mut slot) = (process::id(), &LINKS);
        loop {
            let links = slot.get_or_init(|| {
                Box::new(Self {
                    pid,
                    open: Mutex::default(),
                    orphans: Mutex::default(),
                    of_child: OnceLock::new(),
                })
            });
            if links.pid == pid {
                return links;
            }
            slot = &links.of_child;
        }
    }

    fn tend_orphans(&self) {
        let (mut orphans, mut scrap) = (Vec::new(), vec![0; ORPHAN_SCRAP]);
        loop {
            {
                let mut shared = lock(&self.orphans);
                orphans.append(&mut shared.waiting);
                shared.has_thread = !orphans.is_empty();
                if !shared.has_thread {
                    return;
                }
            }
            thread::sleep(LOOK_EVERY);
            orphans.retain_mut(|(Lingering { tcp, .. }, delivery)| {
                // A peer that is blocked in writing to us may not read until it has finished.
                tcp.discard_input(&mut scrap);
                delivery.goes_on(tcp)
            });
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket's entry in the list of those that an exit waits for.
pub(super) struct Lingering {
    links: &'static Links,
    id: u64,
    tcp: Arc<Tcp>,
    patience: Duration,
}

impl Lingering {
    /// A wait for `tcp` ends when its peer has made no progress for `patience`.
    pub(super) fn new(tcp: Arc<Tcp>, patience: Duration) -> Self {
        sys::exit::at_exit(linger_before_exit);
        let (links, id) = (Links::of_this_process(), next_id());
        lock(&links.open).insert(id, Entry { tcp: tcp.clone(), patience, exit: None });
        Self { links, id, tcp, patience }
    }

    /// Leaves the socket to a thread that needs no runtime, which closes it once the peer has everything.
    pub(super) fn in_background(self) {
        let (links, delivery) = (self.links, Delivery::new(&self.tcp, self.patience));
        let mut orphans = lock(&links.orphans);
        orphans.waiting.push((self, delivery));
        if !mem::replace(&mut orphans.has_thread, true) {
            let thread = thread::Builder::new().name("rnic-sim-linger".into()).spawn(|| links.tend_orphans());
            orphans.has_thread = thread.is_ok();
        }
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        lock(&self.links.open).remove(&self.id);
    }
}

/// Waits until peers have acknowledged all that this process's connections have sent so far.
///
/// It runs by itself when the process calls `exit` or returns from `main`. Call it before an exit that runs no
/// destructors, such as `_exit`; it is safe in a signal handler. It gives up on a peer that has made no progress
/// for the [`close_timeout`](crate::ConnectionOptions::close_timeout), and reports the loss on standard error.
pub fn linger_before_exit() {
    let mut of_ancestors = std::iter::successors(LINKS.get(), |links| links.of_child.get());
    let Some(links) = of_ancestors.find(|links| links.pid == process::id()) else { return };
    let mut is_first_look = true;
    while let Some(mut open) =
        (0..LOCK_TRIES).find_map(|_| links.open.try_lock().inspect_err(|_| thread::sleep(LOOK_EVERY)).ok())
    {
        let mut goes_on = false;
        for Entry { tcp, patience, exit } in open.values_mut() {
            if is_first_look {
                *exit = Some(Delivery::new(tcp, *patience));
            }
            // The exit may be blocking the only thread that would read the peer's heartbeats. Taking input from a
            // stream that is still served breaks it, so that waits until the peer seems stuck.
            if exit.as_ref().is_some_and(Delivery::is_half_spent) {
                tcp.discard_input(&mut [0; EXIT_SCRAP]);
            }
            exit.take_if(|delivery| !delivery.goes_on(tcp));
            goes_on |= exit.is_some();
        }
        drop(open);
        if !goes_on {
            return;
        }
        is_first_look = false;
        thread::sleep(LOOK_EVERY);
    }
}

/// A wait for the peer to acknowledge what had been written when the wait began.
struct Delivery {
    written: u64,
    patience: Duration,
    began: Instant,
    /// The latest signs of progress, and when they were seen.
    owed: u64,
    peer_progress: u64,
    progressed_at: Instant,
}

impl Delivery {
    fn new(tcp: &Tcp, patience: Duration) -> Self {
        let (written, peer_progress, now) = (tcp.written(), tcp.peer_progress(), Instant::now());
        Self { written, patience, began: now, owed: u64::MAX, peer_progress, progressed_at: now }
    }

    fn is_half_spent(&self) -> bool {
        self.progressed_at.elapsed() > self.patience / 2
    }

    /// Whether to wait on. It reports bytes that it gives up on, unless the peer itself has gone.
    fn goes_on(&mut self, tcp: &Tcp) -> bool {
        let written_since = tcp.written() - self.written;
        let (owed, now) = ((tcp.unacknowledged() as u64).saturating_sub(written_since), Instant::now());
        if owed == 0 {
            return false;
        }
        if sys::socket::is_closed(tcp.as_fd()) {
            if tcp.has_timed_out() {
                sys::exit::print_without_locks(format_args!(
                    "iwarp: {owed} sent bytes are lost: the peer timed out\n"
                ));
            }
            return false;
        }
        let peer_progress = tcp.peer_progress();
        if owed < self.owed || peer_progress != self.peer_progress && now - self.began < MAX_PROLONGING {
            (self.owed, self.peer_progress, self.progressed_at) = (owed.min(self.owed), peer_progress, now);
        }
        let is_patient = now - self.progressed_at < self.patience;
        if !is_patient {
            tcp.reset_on_close();
            let patience = self.patience;
            sys::exit::print_without_locks(format_args!(
                "iwarp: {owed} sent bytes are lost: the peer took none for {patience:?}\n"
            ));
        }
        is_patient
    }
}
