//! What a reactor's task and the application's threads know of each other.
//!
//! Where each side writes one value and then reads the other's, both use `SeqCst`, so that at least one of them
//! sees the other. The relaxed values are hints: a stale one costs at most one look of the task's.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tokio::sync::Notify;

use crate::policy::duty::{ATTENDING_POLLS, Duty, Presence};
use crate::sync::locks::{AtomicBool, AtomicU8, AtomicUsize};

/// A poller may beat the task to every packet, so it calls the task at one poll in this many to be noticed.
const CALL_EVERY_POLLS: usize = 64;

/// The task's [`Duty`], as far as other threads need to know it.
#[derive(Clone, Copy, Default)]
enum Task {
    #[default]
    OnDuty,
    /// The task will take a turn when its timer runs out, unless a poller attends.
    OnTimer,
    /// The task is parked, or may be about to park.
    Parked,
}

/// How the application last waited.
#[derive(Clone, Copy)]
enum Habit {
    Awaits,
    Polls,
    Blocks,
}

#[derive(Default)]
pub(super) struct Attendance {
    task: AtomicU8,
    habit: AtomicU8,
    /// Polls that found no completion since the task last looked. Lost updates do no harm.
    polls: AtomicUsize,
    last_poll_moved_bytes: AtomicBool,
    /// A poll is running, and the previous one moved bytes. Such polls are long, so their count alone would not
    /// show the poller.
    is_in_long_poll: AtomicBool,
    /// Threads asleep on the reactor's descriptor.
    sleepers: AtomicUsize,
    /// A poller has held posts back since the task last looked.
    has_burst: AtomicBool,
    /// Calls the task. It wakes only that task, so it may ring under any lock.
    pub(super) bell: Arc<Notify>,
}

/// The application's side.
impl Attendance {
    /// Runs a poller's `turn`, which says whether it moved bytes.
    #[inline]
    pub(super) fn poll(&self, turn: impl FnOnce() -> bool) {
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        self.note_poller();
        if polls.is_multiple_of(CALL_EVERY_POLLS) && self.task_is(Task::OnDuty) {
            self.bell.notify_one();
        }
        self.is_in_long_poll.store(self.last_poll_moved_bytes.load(Relaxed), Relaxed);
        self.last_poll_moved_bytes.store(turn(), Relaxed);
        self.is_in_long_poll.store(false, Relaxed);
    }

    #[inline]
    pub(super) fn note_poller(&self) {
        self.habit.store(Habit::Polls as u8, Relaxed);
    }

    #[inline]
    pub(super) fn note_blocker(&self) {
        self.habit.store(Habit::Blocks as u8, Relaxed);
    }

    /// Puts the task back on duty.
    #[inline]
    pub(super) fn hand_over(&self) {
        self.habit.store(Habit::Awaits as u8, Relaxed);
        self.has_burst.store(false, Relaxed);
        self.polls.store(0, SeqCst);
        if !self.task_is(Task::OnDuty) {
            self.bell.notify_one();
        }
    }

    /// Whether posts that are held back now will be sent soon: by the next poll, or else by the task.
    pub(super) fn book_flush(&self) -> bool {
        // A task that stands by leaves the sockets to a sleeper, and nothing would wake that thread.
        if self.sleepers.load(SeqCst) > 0 {
            return false;
        }
        // A poller is about to come for the posts. A task that raced it would cut its bursts short.
        self.has_burst.store(self.habit.load(Relaxed) == Habit::Polls as u8, Relaxed);
        if self.task_is(Task::OnDuty) {
            self.bell.notify_one();
        }
        true
    }

    /// Counts the caller as asleep until it drops the result.
    pub(super) fn fall_asleep(&self) -> Asleep<'_> {
        self.sleepers.fetch_add(1, SeqCst);
        if self.task_is(Task::OnDuty) {
            self.bell.notify_one();
        }
        Asleep(self)
    }

    /// Whether the task is sure to take a turn before it relies on epoll alone.
    #[inline]
    pub(super) fn task_will_look(&self) -> bool {
        self.task_is(Task::OnTimer)
    }

    #[inline]
    fn task_is(&self, state: Task) -> bool {
        self.task.load(SeqCst) == state as u8
    }
}

/// The task's side.
impl Attendance {
    pub(super) fn publish(&self, duty: Duty) {
        let state = match duty {
            Duty::On => Task::OnDuty,
            Duty::StandingBy(_) => Task::OnTimer,
            Duty::Looking(_) | Duty::Parked => Task::Parked,
        };
        self.task.store(state as u8, SeqCst);
    }

    pub(super) fn presence(&self) -> Presence {
        Presence {
            poller: self.polls.load(SeqCst) >= ATTENDING_POLLS || self.is_in_long_poll.load(Relaxed),
            sleeper: self.sleepers.load(SeqCst) > 0,
            burst: self.has_burst.load(Relaxed),
        }
    }

    /// Starts the count of polls and bursts afresh.
    pub(super) fn forget(&self) {
        self.polls.store(0, Relaxed);
        self.has_burst.store(false, Relaxed);
    }

    pub(super) fn application_awaits(&self) -> bool {
        self.habit.load(Relaxed) == Habit::Awaits as u8
    }
}

pub(super) struct Asleep<'a>(&'a Attendance);

impl Drop for Asleep<'_> {
    fn drop(&mut self) {
        // A thread that wakes is likely to sleep again soon, so it counts as a poller until the next look.
        self.0.polls.store(ATTENDING_POLLS, Relaxed);
        self.0.sleepers.fetch_sub(1, SeqCst);
        if self.0.task_is(Task::Parked) {
            self.0.bell.notify_one();
        }
    }
}
