//! Prompt ACKs for bulk data that flows one way.
//!
//! Startup is request and reply, so Linux holds ACKs back for replies to carry. With no reply coming, the end of each
//! message would stay in the sender's queue until it had left the cache.

use super::rules::{Policy, SpeedRule};

/// A read of this many bytes or more is a bulk read.
pub(crate) const BULK_BYTES: usize = 16 * 1024;
/// This many bulk reads, with no write between them, mean that data flows one way.
const ONE_WAY_AFTER_READS: u32 = 3;

/// The recent reads of one link.
#[derive(Default)]
pub(crate) struct Inflow {
    bulk_reads: u32,
}

impl Inflow {
    /// Counts a bulk read. Returns whether the link should stop delaying its ACKs now.
    pub(crate) fn read_bulk(&mut self, policy: &Policy) -> bool {
        self.bulk_reads = self.bulk_reads.saturating_add(1);
        self.bulk_reads == ONE_WAY_AFTER_READS && policy.apply(SpeedRule::PromptAcks)
    }

    #[inline]
    pub(crate) fn wrote(&mut self) {
        self.bulk_reads = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::super::rules::pretend;
    use super::*;

    /// The numbers of the reads, of 100, after which ACKs were made prompt.
    fn prompted(policy: &Policy, between: impl Fn(&mut Inflow)) -> Vec<usize> {
        let mut inflow = Inflow::default();
        (1..=100).filter(|_| (inflow.read_bulk(policy), between(&mut inflow)).0).collect()
    }

    #[test]
    fn only_a_one_way_flow_gets_prompt_acks() {
        assert_eq!(prompted(&pretend::policy(), |_| ()), [3]);
        assert!(prompted(&pretend::policy(), Inflow::wrote).is_empty());
        assert!(prompted(&pretend::without(SpeedRule::PromptAcks), |_| ()).is_empty());
    }
}
