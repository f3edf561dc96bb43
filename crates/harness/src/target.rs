//! The implementation under test, and how to get a fresh connection to it.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{io, thread};

use iwarp_capture::Writer;
use iwarp_mpa::{Config, Role};

use crate::peer::Cancel;
use crate::{Peer, portmap};

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// The most connections that Linux lets wait at a listener by default.
const MAX_BACKLOG: usize = 4096;

/// The far end: a server such as `rping -s -P`, or a client such as `rping -c` in a loop.
#[derive(Debug)]
#[non_exhaustive]
pub struct Target {
    route: Route,
    dialer: portmap::Dialer,
    /// Answers the port mapper for a listener, from the first wait for a client on.
    responder: OnceLock<portmap::Responder>,
    cancel: Cancel,
    /// How MPA starts, where that is not what is being tested.
    pub config: Config,
    /// How long to wait for each answer. The default is 2 s.
    pub timeout: Duration,
    /// How long to wait for a far end that has gone to come back. The default is 10 s.
    pub recovery: Duration,
    /// Whether to ask the iWARP port mapper where a server really listens, which is never done on
    /// loopback, and to answer a client's port mapper.
    pub port_mapper: bool,
    /// The size of the FPDUs that carry long messages. By default each has 1,024 bytes of payload.
    pub fpdu_size: Option<usize>,
    /// Whether each FPDU starts a TCP segment, where that is not what is being tested.
    pub align_fpdus: bool,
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
            dialer: portmap::Dialer::default(),
            responder: OnceLock::new(),
            cancel: Cancel::default(),
            config: Config::default(),
            timeout,
            recovery,
            port_mapper: true,
            fpdu_size: None,
            align_fpdus: false,
            capture: None,
        }
    }

    /// The far end's role.
    pub fn role(&self) -> Role {
        if matches!(self.route, Route::Connect(_)) { Role::Responder } else { Role::Initiator }
    }

    /// The server's address, or the one that the client connects to.
    pub fn address(&self) -> io::Result<SocketAddr> {
        match &self.route {
            Route::Connect(address) => Ok(*address),
            Route::Listen(listener) => listener.local_addr(),
        }
    }

    /// Ends every wait for the far end early once `cancelled` gives true, as after Ctrl-C. A wait that is
    /// ended so looks like silence, and says nothing about the far end.
    pub fn cancel_when(&mut self, cancelled: impl Fn() -> bool + Send + Sync + 'static) {
        self.cancel = Cancel::when(cancelled);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancel.has_come()
    }

    /// A fresh TCP connection, on which nothing has been said.
    pub fn open(&self) -> io::Result<Peer> {
        let stream = match &self.route {
            Route::Connect(address) => self.dialer.connect(*address, self.port_mapper, self.timeout)?,
            Route::Listen(listener) => self.accept(listener)?,
        };
        let mut peer = Peer::new(stream)?.with_role(self.role().peer());
        peer.set_timeout(self.timeout);
        (peer.fpdu_size, peer.align_fpdus) = (self.fpdu_size, self.align_fpdus);
        peer.cancel = self.cancel.clone();
        self.capture.iter().try_for_each(|writer| peer.record(writer))?;
        Ok(peer)
    }

    fn accept(&self, listener: &TcpListener) -> io::Result<TcpStream> {
        if self.port_mapper {
            let address = listener.local_addr()?;
            self.responder.get_or_init(|| portmap::Responder::start(address));
        }
        socket2::SockRef::from(listener).set_read_timeout(Some(RETRY_AFTER))?;
        let start = Instant::now();
        while start.elapsed() < self.recovery.max(self.timeout) && !self.is_cancelled() {
            match listener.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                accepted => return Ok(accepted?.0),
            }
        }
        Err(io::Error::other("no client connected"))
    }

    /// Drops the connections that wait to be accepted.
    pub(crate) fn clear_backlog(&self) -> io::Result<()> {
        let Route::Listen(listener) = &self.route else { return Ok(()) };
        listener.set_nonblocking(true)?;
        listener.incoming().take(MAX_BACKLOG).map_while(Result::ok).for_each(drop);
        listener.set_nonblocking(false)
    }

    /// Tries `attempt` until it succeeds or the time for recovery is up.
    pub(crate) fn recover<T, E>(&self, mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        let start = Instant::now();
        loop {
            match attempt() {
                Err(_) if start.elapsed() < self.recovery && !self.is_cancelled() => {
                    thread::sleep(RETRY_AFTER)
                }
                result => return result,
            }
        }
    }
}
