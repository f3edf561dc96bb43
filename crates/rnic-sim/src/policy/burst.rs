//! Deferred bursts: posts that come in quick succession share a system call.

use std::time::{Duration, Instant};

use super::rules::{Policy, SpeedRule};
use super::turn::SEND_BUDGET;

/// Posts this close together are a burst. It is less than any round trip, and about one system call.
const BURST_GAP: Duration = Duration::from_micros(2);
/// The first posts of a burst go at once, so that a Write and the Send that announces it never wait.
pub(crate) const UNDELAYED_POSTS: u8 = 2;
/// About what framing adds to a small message.
const FRAMING_BYTES: usize = 24;

/// The recent posts of one queue pair.
#[derive(Default)]
pub(crate) struct Burst {
    /// When the last post was sent, and how many had then come in a row.
    last_post: Option<(Instant, u8)>,
    held_bytes: usize,
}

/// What to do with a request that has just been posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Hold,
    /// Send it, and pass this count of the posts before it to [`Burst::post_sent`].
    Send(u8),
}

impl Burst {
    /// Judges a post of `len` bytes. `book_flush` is called for the first post that would be held, and says
    /// whether someone will come for it.
    #[inline]
    pub(crate) fn judge(
        &mut self,
        policy: &Policy,
        len: usize,
        book_flush: impl FnOnce() -> bool,
    ) -> Verdict {
        let in_a_row = match self.last_post {
            _ if self.is_holding() => UNDELAYED_POSTS,
            Some((at, count)) if policy.now() - at < BURST_GAP => count,
            _ => 0,
        };
        // Holding more than one turn can send would save nothing.
        let bytes = self.held_bytes + len + FRAMING_BYTES;
        let may_hold = in_a_row >= UNDELAYED_POSTS && bytes < SEND_BUDGET;
        if may_hold && (self.is_holding() || book_flush() && policy.apply(SpeedRule::DeferredBursts)) {
            self.held_bytes = bytes;
            return Verdict::Hold;
        }
        Verdict::Send(in_a_row)
    }

    #[inline]
    pub(crate) fn post_sent(&mut self, policy: &Policy, in_a_row: u8) {
        if policy.allows(SpeedRule::DeferredBursts) {
            self.last_post = Some((policy.now(), in_a_row.saturating_add(1)));
        }
    }

    /// All that was held is being sent.
    #[inline]
    pub(crate) fn flushed(&mut self) {
        self.held_bytes = 0;
    }

    /// Input has come, so the next post is likely a reply. It goes out without a look at the clock.
    #[inline]
    pub(crate) fn received(&mut self) {
        self.last_post = None;
    }

    #[inline]
    pub(crate) fn is_holding(&self) -> bool {
        self.held_bytes > 0
    }
}

#[cfg(test)]
mod tests {
    use super::super::rules::pretend;
    use super::*;

    /// Posts as a queue pair does, and returns whether the post was held.
    fn is_held(burst: &mut Burst, policy: &Policy, len: usize, someone_comes: bool) -> bool {
        let Verdict::Send(in_a_row) = burst.judge(policy, len, || someone_comes) else { return true };
        burst.flushed();
        burst.post_sent(policy, in_a_row);
        false
    }

    fn held_of(count: usize, policy: &Policy, len: usize, between: impl Fn(&mut Burst)) -> usize {
        let mut burst = Burst::default();
        (0..count).filter(|_| (is_held(&mut burst, policy, len, true), between(&mut burst)).0).count()
    }

    #[test]
    fn the_third_and_later_posts_of_a_burst_are_held() {
        let policy = &pretend::policy();
        assert_eq!(held_of(100, policy, 64, |_| pretend::pass(BURST_GAP / 2)), 98);
        assert_eq!(policy.uses_of(SpeedRule::DeferredBursts), 1);
        assert_eq!(held_of(100, policy, 64, |_| pretend::pass(BURST_GAP)), 0);
        assert_eq!(held_of(100, policy, 64, Burst::received), 0);
        assert_eq!(held_of(100, &pretend::without(SpeedRule::DeferredBursts), 64, |_| ()), 0);
    }

    #[test]
    fn a_burst_is_sent_when_it_fills_a_turn() {
        assert_eq!(held_of(10, &pretend::policy(), SEND_BUDGET / 4 - FRAMING_BYTES, |_| ()), 6);
    }

    #[test]
    fn nothing_is_held_unless_someone_will_come_for_it() {
        let (mut burst, policy) = (Burst::default(), pretend::policy());
        assert!((0..10).all(|_| !is_held(&mut burst, &policy, 64, false)));
    }
}
