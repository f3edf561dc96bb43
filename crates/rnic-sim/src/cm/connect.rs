//! The initiator's side of connection setup.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use iwarp_mpa::{Negotiated, NegotiationError};
use tokio::net::TcpSocket;
use tracing::debug;

use super::{ConnectionOptions, PeerInfo, portmap, read_frame, start, startup_error, write_frame};
use crate::qp::Engine;
use crate::socket::Socket;
use crate::{Error, Pending, Role, Stage};

const REDIAL_AFTER: Duration = Duration::from_millis(20);

/// How to reach the responder.
pub(crate) enum Route {
    /// The result of looking the name up.
    Dial(std::io::Result<Vec<SocketAddr>>),
    Stream(TcpStream),
}

pub(crate) fn connect(
    engine: &Arc<Engine>,
    route: Route,
    options: &ConnectionOptions,
) -> Pending<Result<PeerInfo, Error>> {
    let checked = options.mpa.request(&options.private_data).map_err(Error::from_mpa);
    if let Err(error) = checked.and_then(|_| engine.begin_connecting()) {
        return Pending::failed(error);
    }
    let attempt = Attempt { engine: engine.clone(), options: options.clone(), settled: false };
    Pending::spawn(&engine.device().0.runtime, attempt.settle(route))
}

/// A connect under way. Dropped before it is settled, it fails the queue pair.
struct Attempt {
    engine: Arc<Engine>,
    options: ConnectionOptions,
    settled: bool,
}

impl Attempt {
    async fn settle(mut self, route: Route) -> Result<PeerInfo, Error> {
        let engine = self.engine.clone();
        let result = tokio::select! {
            biased;
            result = self.run(route) => result,
            ending = engine.finished() => Err(ending),
        };
        self.settled = true;
        result.inspect_err(|error| engine.fail(error.clone(), None))
    }

    async fn run(&mut self, route: Route) -> Result<PeerInfo, Error> {
        let (stream, address) = match route {
            Route::Stream(stream) => {
                return self.handshake(with_room(stream, self.options.timeout).await?).await;
            }
            Route::Dial(addresses) => self.await_listener(&addresses?).await?,
        };
        match self.handshake(stream).await {
            // That is how a responder without revision 2 answers it (RFC 6581 10).
            Err(Error::HungUp) if self.options.revision_fallback && self.options.mpa.revision > 1 => {
                debug!(target: "iwarp::mpa", connection = self.engine.id, "the peer hung up: trying revision 1");
                self.options.mpa.revision = 1;
                let stream = self.dial(address).await.map_err(|_| Error::HungUp)?;
                self.handshake(stream).await
            }
            result => result,
        }
    }

    async fn await_listener(&self, addresses: &[SocketAddr]) -> Result<(TcpStream, SocketAddr), Error> {
        let start = Instant::now();
        loop {
            match self.dial_first(addresses).await {
                Err(Error::ConnectionRefused) if start.elapsed() < self.options.listener_wait => {
                    tokio::time::sleep(REDIAL_AFTER).await;
                }
                result => return result,
            }
        }
    }

    async fn dial_first(&self, addresses: &[SocketAddr]) -> Result<(TcpStream, SocketAddr), Error> {
        let mut error = std::io::Error::other("there is no address to connect to").into();
        for mut address in addresses.iter().copied() {
            if self.options.query_port_mapper && !portmap::is_local(address.ip()) {
                let mapped = portmap::query(address, iwarp_mpa::portmap::PORT, self.options.source).await;
                address.set_port(mapped.unwrap_or(address.port()));
            }
            match self.dial(address).await {
                Ok(stream) => return Ok((stream, address)),
                Err(failure) => error = failure,
            }
        }
        Err(error)
    }

    async fn dial(&self, address: SocketAddr) -> Result<TcpStream, Error> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        self.options.before_handshake((&socket).into())?;
        if let Some(source) = self.options.source {
            socket.set_reuseaddr(true)?;
            socket.bind(source)?;
        }
        let stream = tokio::time::timeout(self.options.timeout, socket.connect(address)).await;
        Ok(stream.map_err(|_| Error::TimedOut(Stage::Connect))?.map_err(startup_error)?.into_std()?)
    }

    async fn handshake(&self, stream: TcpStream) -> Result<PeerInfo, Error> {
        let options = &self.options;
        let request = options.mpa.request(&options.private_data).map_err(Error::from_mpa)?;
        let mut socket = Socket::new(self.engine.device(), stream, Role::Initiator).map_err(startup_error)?;
        options.after_handshake(socket.options())?;
        write_frame(&mut socket, &request, options.timeout)?;
        let (socket, reply) = read_frame(socket, Role::Responder, options.timeout).await?;
        let (negotiated, refusal) = match options.mpa.conclude(&request, &reply) {
            Ok(negotiated) => (negotiated, None),
            Err(NegotiationError::Rejected) => return Err(Error::Rejected(Arc::new(PeerInfo::new(&reply)))),
            // The responder is in full operation, and is told why in a Terminate (RFC 6581 9.3).
            Err(error @ (NegotiationError::InsufficientIrd(_) | NegotiationError::NoMatchingRtr)) => {
                (Negotiated::framing_only(&request, &reply), Some(Error::from_mpa(error)))
            }
            Err(error) => return Err(Error::from_mpa(error)),
        };
        start(&self.engine, socket, negotiated, options, refusal).map(|()| PeerInfo::new(&reply))
    }
}

/// Waits until earlier data leaves room for a startup frame, so that writing it does not block.
pub(crate) async fn with_room(stream: TcpStream, timeout: Duration) -> Result<TcpStream, Error> {
    stream.set_nonblocking(true)?;
    let stream = tokio::net::TcpStream::from_std(stream)?;
    tokio::time::timeout(timeout, stream.writable()).await.map_err(|_| Error::TimedOut(Stage::Startup))??;
    Ok(stream.into_std()?)
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if !self.settled {
            self.engine.fail(Error::Aborted, None);
        }
    }
}
