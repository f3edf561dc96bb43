//! Finds the queue pairs that have something to do.
//!
//! Completion queues that share queue pairs share a reactor: an epoll set of their sockets. Whoever is
//! there takes a [`turn`](Reactor::turn): a polling thread, a blocked one, or the [`task`].

mod moderation;
mod task;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::event::epoll::{self, EventData, EventFlags};
use tokio::runtime::Handle;

use self::moderation::Moderator;
use self::task::Duty;
use crate::cq::Catcher;
use crate::qp::Engine;
use crate::sync::{AtomicBool, AtomicUsize, Mutex};

/// The most queue pairs that one turn serves. The kernel rotates the rest to the front.
const EVENTS_PER_TURN: usize = 32;
/// A queue pair that was the only active one this many times becomes hot: pollers read it without asking
/// epoll, and epoll stops watching its input, which takes its bookkeeping off the sender's path.
const HOT_AFTER: u32 = 8;
/// Epoll is then still asked at one poll in this many,
const ASK_EVERY: usize = 16;
/// and whenever the hot queue pair's turn moved this many bytes.
const LONG_TURN: u64 = 8 * 1024;

pub(crate) struct Reactor {
    epoll: OwnedFd,
    runtime: Handle,
    members: Mutex<Members>,
    /// Queue pairs that hold back the posts of a burst.
    deferred: Mutex<VecDeque<Arc<Engine>>>,
    any_deferred: AtomicBool,
    hot: Mutex<Hot>,
    /// Polls since one asked epoll. Lost updates do no harm.
    unasked: AtomicUsize,
    duty: Duty,
    pub(crate) moderator: Moderator,
}

/// The queue pairs that have a socket. Being here keeps one alive until its close is complete.
#[derive(Default)]
struct Members {
    engines: HashMap<u64, Arc<Engine>>,
    has_task: bool,
}

#[derive(Default)]
struct Hot {
    engine: std::sync::Weak<Engine>,
    streak: u32,
    watcher: Watcher,
}

/// Who watches a socket for input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Watcher {
    #[default]
    Epoll,
    /// Nobody needs to: a poller reads it unasked.
    Poller,
    /// Tokio, for the task, which spares each message a second epoll set and three system calls.
    Tokio,
}

impl Hot {
    #[inline]
    fn hand_to(&mut self, watcher: Watcher) {
        if std::mem::replace(&mut self.watcher, watcher) != watcher {
            self.engine.upgrade().inspect(|engine| engine.set_watcher(watcher));
        }
    }

    fn cool(&mut self) {
        self.hand_to(Watcher::Epoll);
        self.streak = 0;
    }
}

impl Reactor {
    pub(crate) fn new(runtime: Handle) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            runtime,
            members: Mutex::default(),
            deferred: Mutex::default(),
            any_deferred: AtomicBool::new(false),
            hot: Mutex::default(),
            unasked: AtomicUsize::new(0),
            duty: Duty::default(),
            moderator: Moderator::default(),
        }))
    }

    /// Call [`ensure_task`](Self::ensure_task) next, with no lock held.
    pub(crate) fn join(&self, engine: &Arc<Engine>) {
        self.members.lock().engines.insert(engine.id, engine.clone());
    }

    pub(crate) fn ensure_task(self: &Arc<Self>) {
        let mut members = self.members.lock();
        if !members.engines.is_empty() && !std::mem::replace(&mut members.has_task, true) {
            drop(members);
            task::spawn(self);
        }
    }

    pub(crate) fn leave(&self, id: u64) {
        let mut members = self.members.lock();
        members.engines.remove(&id);
        if members.engines.is_empty() {
            members.engines.shrink_to_fit();
            self.duty.recall();
        }
    }

    /// Changes what a member's socket is watched for. Epoll reports errors even with no interest, so
    /// such a socket leaves the set.
    pub(crate) fn watch(
        &self,
        id: u64,
        socket: impl AsFd,
        was: EventFlags,
        now: EventFlags,
    ) -> io::Result<()> {
        let data = EventData::new_u64(id);
        Ok(match (was.is_empty(), now.is_empty()) {
            (true, true) => Ok(()),
            (true, false) => epoll::add(&self.epoll, socket, data, now),
            (false, false) => epoll::modify(&self.epoll, socket, data, now),
            (false, true) => epoll::delete(&self.epoll, socket),
        }?)
    }

    /// Lists a queue pair whose posts are held back. Returns false if nobody would come for them soon.
    pub(crate) fn defer(&self, engine: &Arc<Engine>) -> bool {
        let mut deferred = self.deferred.lock();
        // A thread that falls asleep counts itself first and flushes second; here it is the reverse.
        self.any_deferred.store(true, SeqCst);
        let accepted = self.duty.will_flush();
        if accepted {
            deferred.push_back(engine.clone());
        }
        accepted
    }

    /// A poller that always finds completions takes no turn, but will still come for its bursts.
    #[inline]
    pub(crate) fn note_poller(&self) {
        self.duty.note_poller();
    }

    /// The caller is about to wait without moving bytes, so the task must.
    pub(crate) fn hand_over(&self) {
        self.flush();
        self.duty.resume();
    }

    /// The caller is about to sleep on this reactor's descriptor, until it drops the result.
    pub(crate) fn fall_asleep(&self) -> impl Drop {
        let asleep = self.duty.fall_asleep();
        self.flush();
        asleep
    }

    /// Gives each queue pair that is ready one bounded turn.
    pub(crate) fn turn(&self) {
        self.cool();
        self.serve();
    }

    /// The turn of a thread that will be back at once, so that the task can stand by.
    #[inline]
    pub(crate) fn poll(&self, catcher: Option<Catcher<'_>>) {
        self.duty.poll(|| self.flush() | self.moderator.moderate(|| self.serve_hot_first(catcher)));
    }

    /// Has epoll watch every socket again.
    fn cool(&self) {
        self.hot.lock().cool();
    }

    /// Returns whether any queue pair was ready.
    fn serve(&self) -> bool {
        let busy = self.flush() | self.serve_ready();
        // A busy task does not get as far as `follow`, so nobody would read that socket.
        if busy
            && let mut hot = self.hot.lock()
            && hot.watcher == Watcher::Tokio
        {
            hot.cool();
        }
        busy
    }

    /// Serves the hot queue pair, if there is one, for as long as it can do without epoll.
    async fn follow(&self) {
        let engine = {
            let mut hot = self.hot.lock();
            let engine = hot.engine.upgrade().filter(|_| hot.streak >= HOT_AFTER);
            hot.hand_to(if engine.is_some() { Watcher::Tokio } else { Watcher::Epoll });
            engine
        };
        let Some(engine) = engine else { return std::future::pending().await };
        engine.follow().await;
        self.cool();
    }

    #[inline]
    fn serve_hot_first(&self, catcher: Option<Catcher<'_>>) -> bool {
        let mut moved = false;
        if let Some((engine, unasked)) = self.hot_engine() {
            let bytes = engine.try_turn(catcher);
            moved = bytes > 0;
            // Asking would delay what has just come, so it may wait for a poll that finds nothing.
            if bytes < LONG_TURN && unasked < if bytes > 0 { 2 * ASK_EVERY } else { ASK_EVERY } {
                return moved;
            }
        }
        self.unasked.store(0, Relaxed);
        self.serve_ready() | moved
    }

    /// Reading a socket blind saves a system call on the way from one message to the next.
    #[inline]
    fn hot_engine(&self) -> Option<(Arc<Engine>, usize)> {
        let mut hot = self.hot.try_lock().filter(|hot| hot.streak >= HOT_AFTER)?;
        let engine = hot.engine.upgrade()?;
        if hot.watcher != Watcher::Poller && self.duty.will_look() {
            hot.hand_to(Watcher::Poller);
        }
        let unasked = self.unasked.load(Relaxed) + 1;
        self.unasked.store(unasked, Relaxed);
        Some((engine, unasked))
    }

    fn serve_ready(&self) -> bool {
        let mut space =
            [epoll::Event { flags: EventFlags::empty(), data: EventData::new_u64(0) }; EVENTS_PER_TURN];
        let Some(events) = crate::sys::ready_events(self.epoll.as_fd(), &mut space) else { return true };
        for event in events {
            let engine = self.members.lock().engines.get(&event.data.u64()).cloned();
            let Some(engine) = engine else { continue };
            engine.turn(event.flags);
            if let Some(mut hot) = self.hot.try_lock() {
                if hot.engine.as_ptr() == Arc::as_ptr(&engine) {
                    hot.streak = hot.streak.saturating_add(1);
                } else {
                    hot.cool();
                    hot.engine = Arc::downgrade(&engine);
                }
            }
        }
        !events.is_empty()
    }

    /// Sends the posts that were held back. Returns whether there were any.
    #[inline]
    fn flush(&self) -> bool {
        if !self.any_deferred.load(SeqCst) {
            return false;
        }
        let count = {
            let deferred = self.deferred.lock();
            self.any_deferred.store(false, Relaxed);
            deferred.len()
        };
        for _ in 0..count {
            let engine = self.deferred.lock().pop_front();
            engine.inspect(|engine| engine.flush());
        }
        true
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
