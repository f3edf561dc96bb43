//! What a queue pair says of itself.

use iwarp_rdmap::Counters;

/// Where a queue pair is in its life. It carries one connection, and never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpState {
    /// Not connected yet. Receives can be posted.
    Idle,
    /// A connect is under way.
    Connecting,
    /// Connected.
    ReadyToSend,
    /// One side has begun a graceful close. Work that is under way goes on.
    Closing,
    /// Closed in good order. Whatever is posted completes with [`Error::Closed`](crate::Error::Closed).
    Closed,
    /// Failed. Whatever is posted completes with [`QueuePair::error`](crate::QueuePair::error).
    Error,
}

/// What has crossed a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpCounters {
    /// Towards the peer.
    pub sent: Counters,
    /// From the peer.
    pub received: Counters,
    /// Bytes that were sent and never reached the peer, because a close timed out. See
    /// [`Event::DataLost`](crate::Event::DataLost).
    pub lost_bytes: u64,
}
