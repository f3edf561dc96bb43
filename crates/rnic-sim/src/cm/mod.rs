//! Connection management: from a TCP connection, through MPA startup, to a running queue pair.

mod connect;
mod listen;
mod options;
mod portmap;
mod request;

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iwarp_mpa::{Enhanced, Negotiated, StartupFrame};
use iwarp_rdmap::{Stream, Transport};
use tokio::io::Interest;
use tracing::debug;

pub(crate) use self::connect::{Route, connect, with_room};
pub use self::listen::Listener;
pub use self::options::ConnectionOptions;
pub(crate) use self::portmap::PortMappers;
pub use self::request::ConnectRequest;
pub(crate) use self::request::read_request;
use crate::qp::Engine;
use crate::socket::{Socket, watch_input};
use crate::{Error, Role, Rtr, Stage};

/// What a peer's MPA Request or Reply said.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its application's private data, whole. An Intel adapter's application sees 4 bytes more than
    /// were sent, so protocols should not depend on the exact length.
    pub private_data: Vec<u8>,
    /// Its MPA revision.
    pub revision: u8,
    /// How many Reads and atomics *it* serves at once, if it said.
    pub ird: Option<u16>,
    /// How many Reads and atomics *it* wants to have outstanding, if it said.
    pub ord: Option<u16>,
}

impl PeerInfo {
    fn new(frame: &StartupFrame) -> Self {
        let stated =
            |depth: fn(Enhanced) -> u16| frame.enhanced.map(depth).filter(|d| *d != Enhanced::UNNEGOTIATED);
        let (ird, ord) = (stated(|word| word.ird), stated(|word| word.ord));
        Self { private_data: frame.private_data.clone(), revision: frame.revision, ird, ord }
    }
}

/// A connection's addresses and negotiated parameters, from this side's point of view.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// This side's TCP address.
    pub local_addr: SocketAddr,
    /// The peer's TCP address, after any port mapping.
    pub peer_addr: SocketAddr,
    /// This side's role in MPA startup.
    pub role: Role,
    /// The MPA revision.
    pub revision: u8,
    /// Whether FPDUs carry CRCs.
    pub crc: bool,
    /// Whether this side sends markers.
    pub sends_markers: bool,
    /// Whether the peer sends markers.
    pub receives_markers: bool,
    /// The initiator's first message. Without one, a responder's requests wait until the initiator has
    /// sent something (RFC 5044 7.1.2).
    pub rtr: Option<Rtr>,
    /// How many Reads and atomics this side serves at once.
    pub ird: u16,
    /// How many Reads and atomics this side has outstanding at most; more wait in the send queue.
    pub ord: u16,
}

/// Reads the peer's startup frame, and not one byte more.
async fn read_frame(
    socket: Socket,
    sender: Role,
    timeout: Duration,
) -> Result<(Socket, StartupFrame), Error> {
    let mut socket = watch_input(socket)?;
    let reading = async {
        let mut bytes = Vec::new();
        loop {
            if let Some(frame) = StartupFrame::parse(&bytes, sender).map_err(Error::from_mpa)? {
                return Ok(frame);
            }
            let mut more =
                vec![0; StartupFrame::wanted(&bytes, sender).map_err(Error::from_mpa)? - bytes.len()];
            let read = |socket: &mut Socket| socket.read(&mut [IoSliceMut::new(&mut more)]);
            match socket.async_io_mut(Interest::READABLE, read).await.map_err(startup_error)? {
                0 => return Err(Error::HungUp),
                len => bytes.extend(&more[..len]),
            }
        }
    };
    let frame =
        tokio::time::timeout(timeout, reading).await.unwrap_or(Err(Error::TimedOut(Stage::Startup)))?;
    debug!(target: "iwarp::mpa", peer = %socket.get_ref().peer, %frame, "received");
    Ok((socket.into_inner(), frame))
}

/// Sends a startup frame in one write, since irdma does not reassemble one. This waits only on a stream
/// whose earlier data still fills the socket.
fn write_frame(socket: &mut Socket, frame: &StartupFrame, timeout: Duration) -> Result<(), Error> {
    use rustix::event::{PollFd, PollFlags, poll};

    debug!(target: "iwarp::mpa", peer = %socket.peer, %frame, "sending");
    let (bytes, start) = (frame.encode(), Instant::now());
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        match socket.write(&[IoSlice::new(rest)]) {
            Ok(len) => rest = &rest[len..],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let left = timeout.checked_sub(start.elapsed()).ok_or(Error::TimedOut(Stage::Startup))?;
                let _ = poll(&mut [PollFd::new(socket, PollFlags::OUT)], left.try_into().ok().as_ref());
            }
            Err(error) => return Err(startup_error(error)),
        }
    }
    Ok(())
}

fn startup_error(error: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected};
    if matches!(error.kind(), ConnectionReset | BrokenPipe | NotConnected) {
        Error::HungUp
    } else {
        error.into()
    }
}

/// Hands a socket whose startup is over to its queue pair.
fn start(
    engine: &Arc<Engine>,
    mut socket: Socket,
    negotiated: Negotiated,
    options: &ConnectionOptions,
    refusal: Option<Error>,
) -> Result<(), Error> {
    let mut config = options.stream.clone();
    (config.id, config.sink_stag) = (engine.id, engine.device().0.stags.decoy(engine.id));
    config.rtr_timeout = options.timeout;
    if config.align_fpdus {
        socket.end_segment_with_each_write();
    }
    let Negotiated { role, revision, send, receive, rtr, ird, ord, .. } = negotiated;
    let info = ConnectionInfo {
        local_addr: socket.local,
        peer_addr: socket.peer,
        role,
        revision,
        crc: send.crc,
        sends_markers: send.markers,
        receives_markers: receive.markers,
        rtr,
        ird,
        ord,
    };
    engine.attach(Stream::new(negotiated, config, Instant::now()), socket, info, refusal)
}
