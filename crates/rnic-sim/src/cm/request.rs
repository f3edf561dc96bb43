//! The responder's side of connection setup.

use std::fmt;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use iwarp_mpa::StartupFrame;

use super::{ConnectionOptions, PeerInfo, read_frame, start, startup_error, write_frame};
use crate::socket::Socket;
use crate::{Device, Error, QueuePair, Role};

pub(crate) async fn read_request(
    device: Device,
    stream: TcpStream,
    options: Arc<ConnectionOptions>,
) -> Result<ConnectRequest, Error> {
    let socket = Socket::new(&device, stream, Role::Responder).map_err(startup_error)?;
    let (socket, frame) = read_frame(socket, Role::Initiator, options.timeout).await?;
    if let Err(error) = options.mpa.check(&frame) {
        // Adapters retry with revision 1 after a reset, and not after a FIN.
        socket.options().set_linger(Some(Duration::ZERO))?;
        return Err(Error::from_mpa(error));
    }
    let (local, peer_addr, peer) = (socket.local, socket.peer, PeerInfo::new(&frame));
    Ok(ConnectRequest { socket: Some(socket), frame, options, local, peer_addr, peer })
}

/// A peer's MPA Request, waiting for an answer. Dropping it rejects.
pub struct ConnectRequest {
    /// Taken by the answer.
    socket: Option<Socket>,
    frame: StartupFrame,
    options: Arc<ConnectionOptions>,
    local: SocketAddr,
    peer_addr: SocketAddr,
    peer: PeerInfo,
}

impl ConnectRequest {
    /// What the Request said.
    pub fn peer(&self) -> &PeerInfo {
        &self.peer
    }

    /// The peer's TCP address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer_addr
    }

    /// The address that it connected to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Accepts on an idle queue pair, with the listener's options. Post its receives first.
    pub fn accept(self, qp: &QueuePair) -> Result<(), Error> {
        let options = self.options.clone();
        self.accept_with(qp, &options)
    }

    /// Accepts with other options, such as private data for this peer alone. A wrong argument rejects
    /// the peer, and leaves the queue pair as it was.
    pub fn accept_with(mut self, qp: &QueuePair, options: &ConnectionOptions) -> Result<(), Error> {
        let (reply, negotiated) =
            options.mpa.accept(&self.frame, &options.private_data).map_err(Error::from_mpa)?;
        qp.0.begin_connecting()?;
        let mut answer = || {
            let mut socket = self.socket.take().ok_or(Error::Aborted)?;
            options.after_handshake(socket.options())?;
            write_frame(&mut socket, &reply, options.timeout)?;
            start(&qp.0, socket, negotiated, options, None)
        };
        answer().inspect_err(|error| qp.0.fail(error.clone(), None))
    }

    /// Rejects, with bytes for the peer's application, and closes. If they are too long, the peer is
    /// rejected without them.
    pub fn reject(mut self, private_data: impl AsRef<[u8]>) -> Result<(), Error> {
        self.send_reject(private_data.as_ref())
    }

    fn send_reject(&mut self, private_data: &[u8]) -> Result<(), Error> {
        let reply = self.options.mpa.reject(&self.frame, private_data).map_err(Error::from_mpa)?;
        self.socket.take().map_or(Ok(()), |mut socket| write_frame(&mut socket, &reply, self.options.timeout))
    }
}

impl Drop for ConnectRequest {
    fn drop(&mut self) {
        if self.socket.is_some() {
            // A peer that cannot be told sees the close.
            let _ = self.send_reject(&[]);
        }
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectRequest")
            .field("peer_addr", &self.peer_addr)
            .field("peer", &self.peer)
            .finish()
    }
}
