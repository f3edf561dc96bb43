//! What can go wrong, and whose fault it is.

use std::sync::Arc;
use std::{fmt, io};

use iwarp_mpa::{NegotiationError, StartupError};
use iwarp_rdmap::{Ending, Timeout};

use crate::{Cause, PeerInfo, Terminate};

/// Who is at fault for an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blame {
    /// This application, or the machine it runs on.
    Caller,
    /// The other end.
    Peer,
    /// Whatever lies between.
    Network,
    /// Nobody: the connection was closed in good order.
    Nobody,
}

/// The step of a connection's life that took too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The TCP handshake.
    Connect,
    /// The peer's MPA Request or Reply.
    Startup,
    /// The peer's RTR, or its answer to ours.
    Rtr,
    /// TCP's acknowledgements or keep-alives, once connected.
    Transfer,
    /// The peer's part in a graceful close.
    Close,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connect => "the TCP connection",
            Self::Startup => "the peer's MPA startup frame",
            Self::Rtr => "the ready-to-receive exchange",
            Self::Transfer => "the peer to acknowledge",
            Self::Close => "the peer to close",
        })
    }
}

/// Why a call or a work request failed. Cheap to clone. Its text escapes whatever came from a peer.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong, or over a limit. Nothing was changed.
    #[error("{0}")]
    InvalidArgument(&'static str),
    /// The queue has no free slot. A request holds its slot until its completion has been taken.
    #[error("the queue is full")]
    QueueFull,
    /// The device has no more of something.
    #[error("{0}")]
    Exhausted(&'static str),
    /// The queue pair has not been connected yet.
    #[error("the queue pair is not connected")]
    NotConnected,
    /// The connection was closed in good order, by either side.
    #[error("the connection was closed")]
    Closed,
    /// The queue pair was aborted or dropped, its connect was cancelled, or the runtime shut down.
    #[error("the connection was aborted on this side")]
    Aborted,
    /// A request's region was deregistered under it, or what it was to bind had gone.
    #[error("a request used memory or an STag that is no longer registered")]
    LocalProtection,
    /// A completion found its queue full. It was kept, but its queue pair was stopped.
    #[error("the completion queue overran")]
    CqOverrun,
    /// Nothing listens at that address.
    #[error("connection refused")]
    ConnectionRefused,
    /// The peer did not act in time.
    #[error("timed out waiting for {0}")]
    TimedOut(Stage),
    /// The peer rejected the MPA Request.
    #[error("the peer rejected the connection{}", quoted(&.0.private_data))]
    Rejected(Arc<PeerInfo>),
    /// The peer closed or reset the connection instead of sending its startup frame.
    #[error("the peer hung up during MPA startup")]
    HungUp,
    /// The peer's first bytes, given here, are not MPA's.
    #[error("{}", StartupError::NotMpa(.0.to_vec()))]
    NotMpa(Arc<[u8]>),
    /// The peer speaks MPA, but its startup frame is invalid or asks for the impossible.
    #[error("{detail}")]
    #[non_exhaustive]
    Startup {
        /// MPA's error code for it.
        cause: Cause,
        /// What was wrong, with the RFC section.
        detail: Arc<str>,
    },
    /// The peer broke the protocol, and was sent this Terminate.
    #[error("terminated the peer's connection: {0}")]
    Violation(Arc<Terminate>),
    /// The peer sent this Terminate.
    #[error("the peer sent a Terminate: {0}")]
    Terminated(Arc<Terminate>),
    /// The peer closed the connection in the middle of a message.
    #[error("the peer closed the connection in the middle of a message")]
    Truncated,
    /// The operating system reported an error.
    #[error("{0}")]
    Io(Arc<io::Error>),
}

fn quoted(data: &[u8]) -> String {
    if data.is_empty() { String::new() } else { format!(", saying \"{}\"", data.escape_ascii()) }
}

impl Error {
    /// Who is at fault.
    pub fn blame(&self) -> Blame {
        use io::ErrorKind::*;
        match self {
            Self::Closed => Blame::Nobody,
            Self::InvalidArgument(_) | Self::QueueFull | Self::Exhausted(_) | Self::NotConnected => {
                Blame::Caller
            }
            Self::Aborted | Self::LocalProtection | Self::CqOverrun => Blame::Caller,
            Self::TimedOut(Stage::Connect | Stage::Transfer) => Blame::Network,
            Self::Violation(_) | Self::Terminated(_) if matches!(self.cause(), Some(Cause::CRC)) => {
                Blame::Network
            }
            // The peer objects to what this application asked of its memory or queues.
            Self::Terminated(terminate)
                if matches!(terminate.cause().numbers(), (0, 1, _) | (1, 1 | 2, _)) =>
            {
                Blame::Caller
            }
            Self::Io(error) => match error.kind() {
                ConnectionReset | BrokenPipe => Blame::Peer,
                HostUnreachable | NetworkUnreachable | NetworkDown | ConnectionAborted => Blame::Network,
                _ => Blame::Caller,
            },
            _ => Blame::Peer,
        }
    }

    /// For a protocol fault, its layer, type, code and RFC section.
    pub fn cause(&self) -> Option<Cause> {
        match self {
            Self::Violation(terminate) | Self::Terminated(terminate) => Some(terminate.cause()),
            Self::Startup { cause, .. } => Some(*cause),
            Self::NotMpa(_) => Some(Cause::INVALID_STARTUP),
            Self::Truncated | Self::HungUp => Some(Cause::TCP_LOST),
            _ => None,
        }
    }

    pub(crate) fn from_ending(ending: Ending) -> Self {
        match ending {
            Ending::Closed => Self::Closed,
            Ending::Violation(terminate) => Self::Violation(Arc::new(terminate)),
            Ending::Terminated(terminate) => Self::Terminated(Arc::new(terminate)),
            Ending::LocalFailure => Self::LocalProtection,
            Ending::Truncated => Self::Truncated,
            Ending::TimedOut(Timeout::Rtr) => Self::TimedOut(Stage::Rtr),
            Ending::TimedOut(_) => Self::TimedOut(Stage::Close),
            Ending::Transport(error) => error.into(),
            _ => Self::Aborted,
        }
    }

    pub(crate) fn from_mpa(error: impl Into<NegotiationError>) -> Self {
        let error = error.into();
        let cause = match &error {
            NegotiationError::Config(text) => return Self::InvalidArgument(text),
            NegotiationError::Startup(StartupError::NotMpa(bytes)) => return Self::NotMpa(bytes[..].into()),
            NegotiationError::InsufficientIrd(_) => Cause::INSUFFICIENT_IRD,
            NegotiationError::NoMatchingRtr => Cause::NO_MATCHING_RTR,
            _ => Cause::INVALID_STARTUP,
        };
        Self::Startup { cause, detail: error.to_string().into() }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::ConnectionRefused,
            io::ErrorKind::TimedOut => Self::TimedOut(Stage::Transfer),
            _ => Self::Io(Arc::new(error)),
        }
    }
}

/// A request that was not posted, handed back with the reason. The connection is unharmed.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<R> {
    /// Why.
    pub error: Error,
    /// The request, with its buffer.
    pub request: R,
}

impl<R> From<Refused<R>> for Error {
    fn from(refused: Refused<R>) -> Self {
        refused.error
    }
}
