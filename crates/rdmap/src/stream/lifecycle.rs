//! A stream's way from full operation to its end, and the timer that bounds a close.

use std::mem;
use std::time::{Duration, Instant};

/// Progress is sampled this many times in each timeout, so a close that has stalled is given up between 1
/// and 1.25 timeouts after its last progress.
const CHECKS_PER_TIMEOUT: u32 = 4;

#[derive(Debug)]
pub(super) enum Lifecycle {
    Running,
    /// One side has begun a graceful close. Work that was posted before it is being finished.
    Closing {
        timer: CloseTimer,
        /// This side has accepted a Read or an atomic that arrived during the close.
        serves_late_requests: bool,
    },
    /// All work is back with the host. Framed bytes may still be leaving, and input is thrown away.
    Ended {
        timer: CloseTimer,
        was_closing: bool,
    },
}

impl Lifecycle {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        matches!(self, Self::Running)
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        matches!(self, Self::Closing { .. })
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        matches!(self, Self::Ended { .. })
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Running => None,
            Self::Closing { timer, .. } | Self::Ended { timer, .. } => timer.next_check,
        }
    }

    pub(super) fn timer(&mut self) -> Option<&mut CloseTimer> {
        match self {
            Self::Running => None,
            Self::Closing { timer, .. } | Self::Ended { timer, .. } => Some(timer),
        }
    }
}

/// What a [`CloseTimer`] looks at.
#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    /// A number that changes whenever the stream gets work done.
    pub(super) work: u64,
    /// The bytes that the transport has taken and the peer has not acknowledged.
    pub(super) unacknowledged: usize,
    /// The stream waits for its own application, which is not the peer's fault.
    pub(super) awaits_host: bool,
}

/// Runs out once a close has made no progress for a whole timeout.
#[derive(Debug)]
pub(super) struct CloseTimer {
    timeout: Duration,
    next_check: Option<Instant>,
    last_progress: Instant,
    work: u64,
    /// The lowest count since work was last done. Only a new low is progress, or a peer could prolong the
    /// close by making the count rise and fall.
    least_unacknowledged: Option<usize>,
}

impl CloseTimer {
    pub(super) fn start(now: Instant, timeout: Duration, work: u64) -> Self {
        let next_check = now.checked_add(timeout / CHECKS_PER_TIMEOUT);
        Self { timeout, next_check, last_progress: now, work, least_unacknowledged: None }
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        self.next_check
    }

    /// Counts the timeout from `now`, for progress that the samples cannot show.
    pub(super) fn postpone(&mut self, now: Instant) {
        self.last_progress = self.last_progress.max(now);
    }

    /// Takes a sample if one is due, and returns whether the time has run out.
    pub(super) fn check(&mut self, now: Instant, progress: Progress) -> bool {
        if self.next_check.is_none_or(|at| now < at) {
            return false;
        }
        let Progress { work, unacknowledged, awaits_host } = progress;
        let worked = mem::replace(&mut self.work, work) != work;
        // The first sample has nothing to compare with, so any bytes in flight are taken to be moving.
        let drained = self.least_unacknowledged.map_or(unacknowledged > 0, |least| unacknowledged < least);
        if worked || drained || self.least_unacknowledged.is_none() {
            self.least_unacknowledged = Some(unacknowledged);
        }
        if worked || drained || awaits_host {
            self.last_progress = now;
        } else if now - self.last_progress >= self.timeout {
            return true;
        }
        let times = [
            now.checked_add(self.timeout / CHECKS_PER_TIMEOUT),
            self.last_progress.checked_add(self.timeout),
        ];
        self.next_check = times.into_iter().flatten().min();
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a timer of 4 s runs out, given what it sees at each second.
    fn runs_out_at(sample: impl Fn(u64) -> (u64, usize, bool)) -> u64 {
        let start = Instant::now();
        let mut timer = CloseTimer::start(start, Duration::from_secs(4), 0);
        for _ in 0..100 {
            let now = timer.next_check.unwrap();
            let second = (now - start).as_secs();
            let (work, unacknowledged, awaits_host) = sample(second);
            if timer.check(now, Progress { work, unacknowledged, awaits_host }) {
                return second;
            }
        }
        panic!("the timer never runs out");
    }

    #[test]
    fn the_timeout_counts_from_the_last_progress_of_any_kind() {
        assert_eq!(runs_out_at(|_| (0, 0, false)), 4);
        assert_eq!(runs_out_at(|second| (second.min(9), 0, false)), 13);
        assert_eq!(runs_out_at(|second| (0, 100 - second.min(9) as usize, false)), 13);
        assert_eq!(runs_out_at(|second| (0, if second < 3 { 100 } else { 0 }, false)), 7);
        assert_eq!(runs_out_at(|second| (0, 0, second <= 9)), 13);
    }

    #[test]
    fn a_count_that_rises_and_falls_is_no_progress() {
        assert_eq!(runs_out_at(|second| (0, if second % 2 == 1 { 100 } else { 200 }, false)), 5);
    }

    #[test]
    fn a_count_that_new_work_has_raised_may_fall_again() {
        let sample =
            |second: u64| if second < 3 { (0, 10, false) } else { (1, 100 - second.min(9) as usize, false) };
        assert_eq!(runs_out_at(sample), 13);
    }
}
