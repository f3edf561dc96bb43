//! The implementation under test, and how to get a fresh connection to it.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use iwarp_capture::Writer;
use iwarp_mpa::portmap::{self, Kind, Message};
use iwarp_mpa::{Config, Role};

use crate::Peer;

const MAPPER_WAIT: Duration = Duration::from_millis(300);
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// The far end: a server such as `rping -s -P`, or a client such as `rping -c` in a loop.
#[derive(Debug)]
#[non_exhaustive]
pub struct Target {
    route: Route,
    /// A connection was made with no answer from a port mapper, so asking again would only waste time.
    unmapped: AtomicBool,
    /// How MPA starts, where that is not what is being tested.
    pub config: Config,
    /// How long to wait for each answer. The default is 2 s.
    pub timeout: Duration,
    /// How long to wait for a far end that has gone to come back. The default is 10 s.
    pub recovery: Duration,
    /// Whether to ask the iWARP port mapper where a server really listens. Never done on loopback.
    pub port_mapper: bool,
    /// Where to record all connections.
    pub capture: Option<Writer>,
}

#[derive(Debug)]
enum Route {
    Connect(SocketAddr),
    Listen(TcpListener),
}

impl Target {
    /// A server at this address, to be tested as the responder.
    pub fn server(address: SocketAddr) -> Self {
        Self::new(Route::Connect(address))
    }

    /// A client that keeps connecting to `listener`, to be tested as the initiator.
    pub fn client(listener: TcpListener) -> Self {
        Self::new(Route::Listen(listener))
    }

    fn new(route: Route) -> Self {
        let (timeout, recovery) = (Duration::from_secs(2), Duration::from_secs(10));
        Self {
            route,
            unmapped: AtomicBool::new(false),
            config: Config::default(),
            timeout,
            recovery,
            port_mapper: true,
            capture: None,
        }
    }

    /// The far end's role.
    pub fn role(&self) -> Role {
        if matches!(self.route, Route::Connect(_)) { Role::Responder } else { Role::Initiator }
    }

    /// A fresh TCP connection, on which nothing has been said.
    pub fn open(&self) -> io::Result<Peer> {
        let stream = match &self.route {
            Route::Connect(address) => {
                let mapped = if self.unmapped.load(Relaxed) { None } else { self.map(*address) };
                let stream = TcpStream::connect_timeout(&mapped.unwrap_or(*address), self.timeout);
                self.unmapped.store(mapped.is_none() && stream.is_ok(), Relaxed);
                stream?
            }
            Route::Listen(listener) => {
                socket2::SockRef::from(listener).set_read_timeout(Some(self.recovery.max(self.timeout)))?;
                let nobody = |error: io::Error| match error.kind() {
                    io::ErrorKind::WouldBlock => io::Error::other("no client connected"),
                    _ => error,
                };
                listener.accept().map_err(nobody)?.0
            }
        };
        let mut peer = Peer::new(stream)?.with_role(self.role().peer());
        peer.set_timeout(self.timeout);
        self.capture.iter().try_for_each(|writer| peer.record(writer))?;
        Ok(peer)
    }

    /// Tries `attempt` until it succeeds or the time for recovery is up.
    pub(crate) fn recover<T, E>(&self, mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        let start = Instant::now();
        loop {
            match attempt() {
                Err(_) if start.elapsed() < self.recovery => thread::sleep(RETRY_AFTER),
                result => return result,
            }
        }
    }

    /// A hardware listener's real address, which changes whenever its program restarts.
    fn map(&self, mut address: SocketAddr) -> Option<SocketAddr> {
        if !self.port_mapper || address.ip().to_canonical().is_loopback() || address.ip().is_unspecified() {
            return None;
        }
        let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        let mut mapper = address;
        mapper.set_port(portmap::PORT);
        socket.connect(mapper).and(socket.set_read_timeout(Some(MAPPER_WAIT))).ok()?;
        let (handle, connecting) = (fastrand::u64(1..), socket.local_addr().ok()?);
        socket
            .send(&Message { kind: Kind::Request, time: 0, handle, connecting, accepting: address }.encode())
            .ok()?;
        let mut datagram = [0; portmap::MAX_LEN];
        let len = socket.recv(&mut datagram).ok()?;
        let accept = Message::parse(&datagram[..len])
            .filter(|answer| (answer.kind, answer.handle) == (Kind::Accept, handle))?;
        let _ = socket.send(&Message { kind: Kind::Ack, ..accept }.encode());
        address.set_port(accept.accepting.port());
        Some(address)
    }
}
