//! The device's limits.

/// What a device can do. Each limit is enforced, and each can be reached.
///
/// Queue pairs are limited only by the process's file descriptors: one for each connection, one for
/// each set of completion queues that share queue pairs, and one for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Requests in a send, receive or shared receive queue.
    pub queue_depth: usize,
    /// Entries in a completion queue.
    pub cq_capacity: usize,
    /// Pieces in a scatter/gather list.
    pub sge: usize,
    /// Bytes that [`Buffer::inline`](crate::Buffer::inline) holds without allocating.
    pub inline: usize,
    /// Bytes in a message.
    pub message_len: usize,
    /// Inbound, and outbound, Reads and atomics outstanding on a connection.
    pub read_depth: u16,
    /// Regions and windows together.
    pub stags: usize,
    /// Bytes of private data in revision 2; revision 1 has 4 more.
    pub private_data: usize,
    /// Events that wait for a slow subscriber. At most 16,384 of them are failed handshakes.
    pub events: usize,
    /// Whether atomics and Immediate Data (RFC 7306) are supported. MPA cannot say so of the peer.
    pub rfc7306: bool,
}

pub(crate) const LIMITS: Limits = Limits {
    queue_depth: 1 << 20,
    cq_capacity: 1 << 24,
    sge: 32,
    inline: 72,
    message_len: iwarp_ddp::MAX_MESSAGE_LEN,
    read_depth: iwarp_mpa::MAX_READ_DEPTH,
    stags: 1 << 20,
    private_data: iwarp_mpa::MAX_PRIVATE_DATA - iwarp_mpa::Enhanced::LEN,
    events: 1 << 20,
    rfc7306: true,
};
