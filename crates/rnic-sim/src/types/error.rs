//! What can go wrong, and whose fault it is.

use std::sync::Arc;
use std::{fmt, io};

use iwarp_ddp::Target;
use iwarp_mpa::{NegotiationError, StartupError};
use iwarp_rdmap::{Cause, Ending, Terminate, Timeout};

use super::info::PeerInfo;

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
#[derive(Clone)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong, or over a limit. Nothing was changed.
    InvalidArgument(&'static str),
    /// The queue has no free slot. A request holds its slot until its completion has been taken.
    QueueFull,
    /// The device has no more of something.
    Exhausted(&'static str),
    /// The queue pair has not been connected yet.
    NotConnected,
    /// The connection was closed in good order, by either side.
    Closed,
    /// The queue pair was aborted or dropped, its connect was cancelled, or the runtime shut down.
    Aborted,
    /// A request's region was deregistered under it, or what it was to bind had gone.
    LocalProtection,
    /// A completion found its queue full. It was kept, but its queue pair was stopped.
    CqOverrun,
    /// Nothing listens at that address.
    ConnectionRefused,
    /// The peer did not act in time.
    TimedOut(Stage),
    /// The peer rejected the MPA Request.
    Rejected(Arc<PeerInfo>),
    /// The peer closed or reset the connection instead of sending its startup frame.
    HungUp,
    /// The peer's first bytes, given here, are not MPA's.
    NotMpa(Arc<[u8]>),
    /// The peer speaks MPA, but its startup frame is invalid or asks for the impossible.
    #[non_exhaustive]
    Startup {
        /// MPA's error code for it.
        cause: Cause,
        /// What was wrong, with the RFC section.
        detail: Arc<str>,
    },
    /// The peer broke the protocol, and was sent this Terminate.
    Violation(Arc<Terminate>),
    /// The peer sent this Terminate.
    Terminated(Arc<Terminate>),
    /// The peer closed the connection in the middle of a message.
    Truncated,
    /// The operating system reported an error.
    Io(Arc<io::Error>),
    /// A message is longer than a layer above the queues allows. It was not sent.
    MessageTooLong {
        /// The message's length in bytes.
        len: usize,
        /// The most that is allowed.
        limit: usize,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidArgument(text) | Self::Exhausted(text) => f.write_str(text),
            Self::QueueFull => f.write_str("the queue is full"),
            Self::NotConnected => f.write_str("the queue pair is not connected"),
            Self::Closed => f.write_str("the connection was closed"),
            Self::Aborted => f.write_str("the connection was aborted on this side"),
            Self::LocalProtection => {
                f.write_str("a request used memory or an STag that is no longer registered")
            }
            Self::CqOverrun => {
                f.write_str("the completion queue overran; poll it sooner, or use Device::create_growing_cq")
            }
            Self::ConnectionRefused => f.write_str("connection refused"),
            Self::TimedOut(stage) => write!(f, "timed out waiting for {stage}"),
            Self::Rejected(peer) => {
                write!(f, "the peer rejected the connection{}", quoted(&peer.private_data))
            }
            Self::HungUp => f.write_str("the peer hung up during MPA startup"),
            Self::NotMpa(bytes) => StartupError::NotMpa(bytes.to_vec()).fmt(f),
            Self::Startup { detail, .. } => f.write_str(detail),
            Self::Violation(terminate) => {
                write!(f, "terminated the peer's connection: {terminate}{}", advice(terminate))
            }
            Self::Terminated(terminate) => {
                write!(f, "the peer sent a Terminate: {terminate}{}", advice(terminate))
            }
            Self::Truncated => f.write_str("the peer closed the connection in the middle of a message"),
            Self::Io(error) => error.fmt(f),
            Self::MessageTooLong { len, limit } => {
                write!(f, "a message of {len} bytes is over the limit of {limit} bytes")
            }
        }
    }
}

/// `?` in `main` prints this form, so a variant that holds wire bytes explains them in words.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidArgument(text) => write!(f, "InvalidArgument({text:?})"),
            Self::Exhausted(text) => write!(f, "Exhausted({text:?})"),
            Self::QueueFull => f.write_str("QueueFull"),
            Self::NotConnected => f.write_str("NotConnected"),
            Self::Closed => f.write_str("Closed"),
            Self::Aborted => f.write_str("Aborted"),
            Self::LocalProtection => f.write_str("LocalProtection"),
            Self::ConnectionRefused => f.write_str("ConnectionRefused"),
            Self::HungUp => f.write_str("HungUp"),
            Self::Truncated => f.write_str("Truncated"),
            Self::TimedOut(stage) => write!(f, "TimedOut({stage:?})"),
            Self::Io(error) => write!(f, "Io({error:?})"),
            Self::CqOverrun => write!(f, "CqOverrun({self})"),
            Self::Rejected(_) => write!(f, "Rejected({self})"),
            Self::NotMpa(_) => write!(f, "NotMpa({self})"),
            Self::Startup { .. } => write!(f, "Startup({self})"),
            Self::Violation(_) => write!(f, "Violation({self})"),
            Self::Terminated(_) => write!(f, "Terminated({self})"),
            Self::MessageTooLong { .. } => write!(f, "MessageTooLong({self})"),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io(error) => Some(&**error),
            _ => None,
        }
    }
}

/// What to do about the two Terminates that a new application is most likely to cause.
fn advice(terminate: &Terminate) -> &'static str {
    let is_about_a_send =
        terminate.header().is_none_or(|header| matches!(header.target, Target::Untagged { queue: 0, .. }));
    match terminate.cause() {
        Cause::NO_BUFFER if is_about_a_send => {
            "; the receiver must post a receive before each Send arrives, or set ConnectionOptions::receive_wait"
        }
        Cause::TOO_LONG if is_about_a_send => {
            "; the receiver must post a buffer as long as the Send (a Vec counts by its length, not its capacity), \
             or raise max_message if it uses iwarp-endpoint"
        }
        _ => "",
    }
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
            Self::MessageTooLong { .. } => Blame::Caller,
            Self::TimedOut(Stage::Connect | Stage::Transfer) => Blame::Network,
            Self::Violation(_) | Self::Terminated(_)
                if self.cause().map(Cause::canonical) == Some(Cause::CRC) =>
            {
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

impl From<Error> for io::Error {
    /// The result has the nearest [`io::ErrorKind`], and holds the [`Error`] for `downcast`.
    fn from(error: Error) -> Self {
        use io::ErrorKind::*;
        let kind = match &error {
            Error::Io(inner) => inner.kind(),
            Error::InvalidArgument(_) | Error::LocalProtection | Error::MessageTooLong { .. } => InvalidInput,
            Error::QueueFull => WouldBlock,
            Error::Exhausted(_) => OutOfMemory,
            Error::NotConnected => NotConnected,
            Error::Closed => BrokenPipe,
            Error::Aborted | Error::CqOverrun => ConnectionAborted,
            Error::ConnectionRefused | Error::Rejected(_) => ConnectionRefused,
            Error::TimedOut(_) => TimedOut,
            Error::HungUp | Error::Terminated(_) => ConnectionReset,
            Error::NotMpa(_) | Error::Startup { .. } | Error::Violation(_) => InvalidData,
            Error::Truncated => UnexpectedEof,
        };
        Self::new(kind, error)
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

impl<R> From<Refused<R>> for io::Error {
    fn from(refused: Refused<R>) -> Self {
        refused.error.into()
    }
}
