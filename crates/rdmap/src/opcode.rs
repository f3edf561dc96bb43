//! Opcodes, and the DDP buffers that each one uses (RFC 5040 4.1, RFC 7306 4.1).

use std::fmt;

use iwarp_ddp::{Header, Stag, Target};

use crate::RemoteAddress;

/// The RDMAP version of RFC 5040.
pub const VERSION: u8 = 1;

/// The untagged queues, by queue number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Sends and Immediate Data.
    Send = 0,
    /// Read Requests and Atomic Requests.
    Request = 1,
    /// The one Terminate.
    Terminate = 2,
    /// Atomic Responses.
    AtomicResponse = 3,
}

impl Queue {
    /// The queue with this number.
    #[inline]
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::Send, Self::Request, Self::Terminate, Self::AtomicResponse].get(number as usize).copied()
    }
}

/// The type of an RDMA message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Opcode {
    /// RDMA Write.
    Write = 0,
    /// RDMA Read Request.
    ReadRequest = 1,
    /// RDMA Read Response.
    ReadResponse = 2,
    /// Send.
    Send = 3,
    /// Send with Invalidate.
    SendInvalidate = 4,
    /// Send with Solicited Event.
    SendSolicited = 5,
    /// Send with Solicited Event and Invalidate.
    SendSolicitedInvalidate = 6,
    /// Terminate.
    Terminate = 7,
    /// Immediate Data.
    Immediate = 8,
    /// Immediate Data with Solicited Event.
    ImmediateSolicited = 9,
    /// Atomic Request.
    AtomicRequest = 10,
    /// Atomic Response.
    AtomicResponse = 11,
}

impl Opcode {
    /// Every opcode, in numerical order.
    pub const ALL: [Self; 12] = [
        Self::Write,
        Self::ReadRequest,
        Self::ReadResponse,
        Self::Send,
        Self::SendInvalidate,
        Self::SendSolicited,
        Self::SendSolicitedInvalidate,
        Self::Terminate,
        Self::Immediate,
        Self::ImmediateSolicited,
        Self::AtomicRequest,
        Self::AtomicResponse,
    ];

    /// The kind of Send with these features.
    #[inline]
    pub fn send(solicited: bool, invalidate: bool) -> Self {
        Self::ALL[Self::Send as usize + 2 * usize::from(solicited) + usize::from(invalidate)]
    }

    /// The opcode in an RDMAP control byte, unless it is a reserved one.
    #[inline]
    pub fn from_control(control: u8) -> Option<Self> {
        Self::ALL.get(usize::from(control & 0x0f)).copied()
    }

    /// The RDMAP control byte.
    #[inline]
    pub fn control(self) -> u8 {
        VERSION << 6 | self as u8
    }

    /// The queue that the message uses; `None` if it is tagged.
    #[inline]
    pub fn queue(self) -> Option<Queue> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::ReadRequest | Self::AtomicRequest => Some(Queue::Request),
            Self::Terminate => Some(Queue::Terminate),
            Self::AtomicResponse => Some(Queue::AtomicResponse),
            _ => Some(Queue::Send),
        }
    }

    /// Whether this is one of the four Sends.
    #[inline]
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendSolicited) || self.invalidates()
    }

    /// Whether the message answers a request of its receiver.
    #[inline]
    pub(crate) fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::AtomicResponse)
    }

    /// Whether the message names an STag to invalidate.
    #[inline]
    pub fn invalidates(self) -> bool {
        matches!(self, Self::SendInvalidate | Self::SendSolicitedInvalidate)
    }

    /// Whether the message asks for an event at the data sink.
    #[inline]
    pub fn is_solicited(self) -> bool {
        matches!(self, Self::SendSolicited | Self::SendSolicitedInvalidate | Self::ImmediateSolicited)
    }

    /// The length of the message, if the opcode fixes it.
    #[inline]
    pub fn fixed_len(self) -> Option<usize> {
        match self {
            Self::ReadRequest => Some(crate::ReadRequest::LEN),
            Self::Immediate | Self::ImmediateSolicited => Some(crate::IMMEDIATE_LEN),
            Self::AtomicRequest => Some(crate::AtomicRequest::LEN),
            Self::AtomicResponse => Some(crate::AtomicResponse::LEN),
            _ => None,
        }
    }

    /// The header of a tagged message.
    #[inline]
    pub fn tagged(self, to: RemoteAddress) -> Header {
        Header::new(self.control(), Target::Tagged { stag: to.stag, offset: to.offset })
    }

    /// The header of an untagged message, on the opcode's queue (0 if it has none).
    #[inline]
    pub fn untagged(self, msn: u32, invalidate: Option<Stag>) -> Header {
        let (ulp_word, queue) =
            (invalidate.unwrap_or_default().0, self.queue().map_or(0, |queue| queue as u32));
        Header::new(self.control(), Target::Untagged { ulp_word, queue, msn, offset: 0 })
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Write => "Write",
            Self::ReadRequest => "Read Request",
            Self::ReadResponse => "Read Response",
            Self::Send => "Send",
            Self::SendInvalidate => "Send with Invalidate",
            Self::SendSolicited => "Send with SE",
            Self::SendSolicitedInvalidate => "Send with SE and Invalidate",
            Self::Terminate => "Terminate",
            Self::Immediate => "Immediate Data",
            Self::ImmediateSolicited => "Immediate Data with SE",
            Self::AtomicRequest => "Atomic Request",
            Self::AtomicResponse => "Atomic Response",
        })
    }
}
