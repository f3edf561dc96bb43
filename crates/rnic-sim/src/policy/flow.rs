//! Tunes TCP for bulk data that flows one way.

use std::time::{Duration, Instant};

use super::rules::{Policy, SpeedRule};

/// A read of this many bytes or more is a bulk read.
pub(crate) const BULK_BYTES: usize = 16 * 1024;
/// This many bulk reads, with no write between them, mean that data flows one way.
const ONE_WAY_AFTER_READS: u32 = 3;
/// Linux sizes the window by what is read in one round trip, which on a short path may be less than the peer
/// writes at once. So a fast flow is given room for this many bytes.
pub(crate) const WIDE_WINDOW: i32 = 4 << 20;
/// A flow is fast if it brings this many bulk reads within [`FAST_PERIOD`]. A slower flow would gain only ACKs.
const FAST_READS: u32 = 8;
const FAST_PERIOD: Duration = Duration::from_millis(2);

/// The recent reads of one link.
#[derive(Default)]
pub(crate) struct Inflow {
    bulk_reads: u32,
    /// When the current period began, and how many bulk reads it has had.
    period: Option<(Instant, u32)>,
    is_wide: bool,
}

/// What to do to the link after a read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tuning {
    /// Startup is request and reply, so Linux holds ACKs back for replies to carry. With no reply coming, the end
    /// of each message would stay in the sender's queue until it had left the cache.
    pub(crate) ack_promptly: bool,
    pub(crate) widen_window: bool,
}

impl Inflow {
    pub(crate) fn read_bulk(&mut self, policy: &Policy) -> Tuning {
        self.bulk_reads = self.bulk_reads.saturating_add(1);
        Tuning {
            ack_promptly: self.bulk_reads == ONE_WAY_AFTER_READS && policy.apply(SpeedRule::PromptAcks),
            widen_window: self.bulk_reads >= ONE_WAY_AFTER_READS
                && !self.is_wide
                && self.turns_fast(policy.now())
                && policy.apply(SpeedRule::WideWindow),
        }
    }

    #[inline]
    pub(crate) fn wrote(&mut self) {
        self.bulk_reads = 0;
    }

    fn turns_fast(&mut self, now: Instant) -> bool {
        let (began, reads) = self.period.filter(|(began, _)| now - *began < FAST_PERIOD).unwrap_or((now, 0));
        self.period = Some((began, reads + 1));
        self.is_wide = reads + 1 == FAST_READS;
        self.is_wide
    }
}

#[cfg(test)]
mod tests {
    use super::super::rules::pretend;
    use super::*;

    /// The numbers of the reads, of 100, after which ACKs were made prompt and the window was widened.
    fn tunings(policy: &Policy, between: impl Fn(&mut Inflow)) -> (Vec<usize>, Vec<usize>) {
        let mut inflow = Inflow::default();
        let all = Vec::from_iter((0..100).map(|_| (inflow.read_bulk(policy), between(&mut inflow)).0));
        let reads = |wanted: fn(&Tuning) -> bool| (1..=100).filter(|read| wanted(&all[read - 1])).collect();
        (reads(|tuning| tuning.ack_promptly), reads(|tuning| tuning.widen_window))
    }

    #[test]
    fn a_one_way_flow_gets_prompt_acks_and_a_fast_one_a_wide_window() {
        assert_eq!(tunings(&pretend::policy(), |_| ()), (vec![3], vec![10]));
        assert_eq!(tunings(&pretend::policy(), |_| pretend::pass(FAST_PERIOD / 4)), (vec![3], vec![]));
        assert_eq!(tunings(&pretend::policy(), Inflow::wrote), (vec![], vec![]));
        assert_eq!(tunings(&pretend::without(SpeedRule::PromptAcks), |_| ()), (vec![], vec![10]));
        assert_eq!(tunings(&pretend::without(SpeedRule::WideWindow), |_| ()), (vec![3], vec![]));
    }
}
