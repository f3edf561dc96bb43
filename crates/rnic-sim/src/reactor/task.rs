//! The tokio task that serves peers while the application is elsewhere.
//!
//! On duty, it waits on the reactor's descriptor. But then every packet wakes its thread, which would
//! double the latency of an application that polls or blocks by itself. So while the application
//! attends, the task stands by: it takes the descriptor out of tokio and looks in on a timer.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use tokio::sync::Notify;

use super::Reactor;
use crate::socket::watch_input;
use crate::sync::{AtomicBool, AtomicUsize};

/// The first and the longest wait between two looks. A peer waits up to two of them for an application
/// that has stopped polling. Each look takes a processor from a poller, which shows in its p99.
const LOOKS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(4));
/// This many empty polls between two looks mean that the application attends.
const ATTENDING: usize = 8;
/// A poller may beat the task to every packet, so it tells the task of itself this often.
const ANNOUNCE_EVERY: usize = 64;

/// What the task and the application's threads know of each other.
#[derive(Default)]
pub(super) struct Duty {
    /// Empty polls since the task last looked. Lost updates do no harm.
    polls: AtomicUsize,
    /// The last poll moved bytes.
    busy: AtomicBool,
    /// Another is under way after it. Such polls are long, so their count alone would not show the poller.
    mid_poll: AtomicBool,
    /// Threads asleep on the reactor's descriptor.
    sleepers: AtomicUsize,
    standing_by: AtomicBool,
    /// Standing by without even a timer, since a thread has been asleep for a while.
    parked: AtomicBool,
    /// The application last waited by polling, and has not handed over since.
    polling: AtomicBool,
    /// It has held posts back since the task last looked.
    bursting: AtomicBool,
    bell: Notify,
}

impl Duty {
    /// Runs a poller's `turn`, which says whether it moved bytes.
    #[inline]
    pub(super) fn poll(&self, turn: impl FnOnce() -> bool) {
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        self.note_poller();
        if polls.is_multiple_of(ANNOUNCE_EVERY) && !self.standing_by.load(Relaxed) {
            self.bell.notify_one();
        }
        self.mid_poll.store(self.busy.load(Relaxed), Relaxed);
        let _end = MidPoll(self);
        self.busy.store(turn(), Relaxed);
    }

    #[inline]
    pub(super) fn note_poller(&self) {
        self.polling.store(true, Relaxed);
    }

    /// Puts the task back on duty if it stands by.
    #[inline]
    pub(super) fn resume(&self) {
        self.polling.store(false, Relaxed);
        self.bursting.store(false, Relaxed);
        self.polls.store(0, SeqCst);
        if self.standing_by.load(SeqCst) {
            self.bell.notify_one();
        }
    }

    /// Has the task look at its members.
    pub(super) fn recall(&self) {
        self.bell.notify_one();
    }

    /// Whether deferred posts will be sent soon: by the next poll, or else by the task.
    pub(super) fn will_flush(&self) -> bool {
        let awake = self.sleepers.load(SeqCst) == 0;
        // A poller is about to come for them. A task that raced it would cut its bursts short.
        self.bursting.store(self.polling.load(Relaxed), Relaxed);
        if awake && !self.standing_by.load(SeqCst) {
            self.bell.notify_one();
        }
        awake
    }

    pub(super) fn fall_asleep(&self) -> Asleep<'_> {
        self.sleepers.fetch_add(1, SeqCst);
        if !self.standing_by.load(SeqCst) {
            self.bell.notify_one();
        }
        Asleep(self)
    }

    /// Whether the task is sure to take a turn before anyone relies on epoll alone.
    pub(super) fn will_look(&self) -> bool {
        self.standing_by.load(SeqCst) && !self.parked.load(SeqCst)
    }

    fn is_attended(&self) -> bool {
        self.has_sleeper() || self.has_poller() || self.bursting.load(Relaxed)
    }

    fn has_poller(&self) -> bool {
        self.polls.load(SeqCst) >= ATTENDING || self.mid_poll.load(Relaxed)
    }

    fn has_sleeper(&self) -> bool {
        self.sleepers.load(SeqCst) > 0
    }
}

/// Ends a poll even if a waker panics in it, or the task would stand by for good.
struct MidPoll<'a>(&'a Duty);

impl Drop for MidPoll<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.mid_poll.store(false, Relaxed);
    }
}

pub(super) struct Asleep<'a>(&'a Duty);

impl Drop for Asleep<'_> {
    fn drop(&mut self) {
        self.0.polls.store(ATTENDING, Relaxed);
        self.0.sleepers.fetch_sub(1, SeqCst);
        if self.0.parked.load(SeqCst) {
            self.0.bell.notify_one();
        }
    }
}

/// Runs for as long as the reactor has members.
pub(super) fn spawn(reactor: &Arc<Reactor>) {
    let mut shift = Shift { reactor: reactor.clone(), over: false };
    reactor.runtime.spawn(async move {
        while shift.serve().await {
            shift.stand_by().await;
        }
    });
}

struct Shift {
    reactor: Arc<Reactor>,
    over: bool,
}

impl Shift {
    /// Serves until the application attends (true) or no member is left (false).
    async fn serve(&mut self) -> bool {
        let Reactor { duty, members, .. } = &*self.reactor;
        let mut fd = watch_input(self.reactor.as_fd()).ok();
        loop {
            let busy = self.reactor.serve();
            {
                let mut members = members.lock();
                if members.engines.is_empty() {
                    // Before a successor can register the same descriptor.
                    fd.take();
                    (members.has_task, self.over) = (false, true);
                    return false;
                }
            }
            if duty.is_attended() {
                self.reactor.cool();
                return true;
            }
            duty.polls.store(0, Relaxed);
            // Tokio reports only edges, so the descriptor is awaited only after a turn that found nothing.
            if busy {
                tokio::task::yield_now().await;
                continue;
            }
            let Some(fd) = &fd else {
                // The kernel had no room to watch the descriptor. Keep serving, slowly, and try again.
                tokio::time::sleep(LOOKS.1).await;
                return true;
            };
            tokio::select! {
                biased;
                Ok(mut ready) = fd.readable() => ready.clear_ready(),
                () = duty.bell.notified() => {}
                () = self.reactor.follow() => {}
            }
        }
    }

    /// Returns once the application has stopped attending.
    async fn stand_by(&self) {
        let Reactor { duty, members, .. } = &*self.reactor;
        duty.standing_by.store(true, SeqCst);
        // A `resume` that came just too early to ring has cleared the count.
        let mut attended = duty.is_attended();
        let mut wait = LOOKS.0;
        while attended && !members.lock().engines.is_empty() {
            duty.polls.store(0, Relaxed);
            let _ = tokio::time::timeout(wait, duty.bell.notified()).await;
            wait = (wait * 2).min(LOOKS.1);
            let bursting = duty.bursting.swap(false, Relaxed);
            if duty.has_poller() {
                continue;
            }
            duty.parked.store(true, SeqCst);
            self.reactor.turn();
            attended = bursting;
            if duty.has_sleeper() {
                duty.bell.notified().await;
                (attended, wait) = (duty.is_attended(), LOOKS.0);
            }
            duty.parked.store(false, SeqCst);
        }
        duty.standing_by.store(false, SeqCst);
        self.reactor.cool();
    }
}

impl Drop for Shift {
    /// If the runtime shuts down first, nothing would ever complete the members' work.
    fn drop(&mut self) {
        if !self.over {
            let members = std::mem::take(&mut *self.reactor.members.lock());
            members.engines.values().for_each(|engine| engine.abandon());
        }
        self.reactor.flush();
    }
}
