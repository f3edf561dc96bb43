//! Spares most turns the system call that asks TCP for its maximum segment size.

use super::rules::{Policy, SpeedRule};

/// The MSS grows as a connection warms up. Once it has been the same this many times, it is steady, and is asked
/// for only once in as many.
const STEADY_AFTER: u32 = 8;

/// What a link last said of its MSS.
#[derive(Default)]
pub(crate) struct MssCache {
    mss: usize,
    /// How often the MSS has been used since it changed.
    uses: u32,
}

impl MssCache {
    #[inline]
    pub(crate) fn get(&mut self, policy: &Policy, ask: impl FnOnce() -> usize) -> usize {
        let is_trusted = match self.uses {
            ..STEADY_AFTER => false,
            STEADY_AFTER => policy.apply(SpeedRule::SteadyMss),
            uses => policy.allows(SpeedRule::SteadyMss) && !uses.is_multiple_of(STEADY_AFTER),
        };
        let mss = if is_trusted { self.mss } else { ask() };
        *self = Self { mss, uses: if mss == self.mss { self.uses.wrapping_add(1) } else { 0 } };
        mss
    }
}

#[cfg(test)]
mod tests {
    use super::super::rules::pretend;
    use super::*;

    #[test]
    fn a_change_of_the_mss_is_soon_seen_however_long_it_was_steady() {
        let policy = &pretend::policy();
        for steady in 0..4 * STEADY_AFTER {
            let mut cache = MssCache::default();
            (0..=steady).for_each(|_| assert_eq!(cache.get(policy, || 1448), 1448));
            let stale = (0..100).take_while(|_| cache.get(policy, || 536) != 536).count() as u32;
            assert!(stale <= if steady < STEADY_AFTER { 0 } else { STEADY_AFTER });
        }
    }

    #[test]
    fn a_steady_mss_is_seldom_asked_for() {
        let asks = |policy| {
            let (mut cache, mut asks) = (MssCache::default(), 0);
            (0..80).for_each(|_| _ = cache.get(&policy, || (asks += 1, 1448).1));
            asks
        };
        assert_eq!([asks(pretend::policy()), asks(pretend::without(SpeedRule::SteadyMss))], [17, 80]);
    }
}
