//! A proxy that sits between two endpoints, understands MPA, and makes [`Fault`]s.
//!
//! It holds a TCP connection with each end. Without faults or changes to the framing, every byte passes
//! unchanged. The same traffic and the same seed give the same faults.
//!
//! ```
//! use iwarp_harness::proxy::Proxy;
//! use iwarp_harness::{Config, Frame, Peer};
//! use std::{net::TcpListener, thread};
//!
//! let server = TcpListener::bind("127.0.0.1:0")?;
//! let proxy = Proxy::new(TcpListener::bind("127.0.0.1:0")?, [server.local_addr()?])?
//!     .fault("drop@2".parse()?)
//!     .connections(1);
//! let address = proxy.local_addr();
//! thread::spawn(move || proxy.run(|| false, |report| println!("{}", report.event)));
//!
//! let client = thread::spawn(move || {
//!     let mut client = Peer::connect(address).unwrap();
//!     client.initiate(&Config::default(), b"").unwrap(); // The RTR is FPDU 1.
//!     client.send_all([Frame::send("lost"), Frame::send("found")]);
//!     client
//! });
//! let mut server = Peer::new(server.accept()?.0)?;
//! server.respond(&Config::default(), b"")?;
//! assert_eq!(server.expect_send()?, b"found");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod event;
mod fault;
mod forwarder;
mod pump;
mod relay;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use iwarp_capture::Writer;
use rustix::event::{PollFd, PollFlags};

use self::event::Observer;
use self::pump::{Leg, Pump, TICK};
use self::relay::Relay;
use crate::portmap;

pub use self::event::{Event, Report};
pub use self::fault::{Fault, FaultError};
pub use iwarp_capture::Side;

/// The most connections at once. Each has a thread; further clients wait to be accepted.
const MAX_CONNECTIONS: usize = 4096;

/// What is done to every connection.
#[derive(Debug, Default)]
struct Plan {
    faults: Vec<Fault>,
    /// Flags M and C in the startup frame that each end gets, where they are not to be the peer's.
    markers: [Option<bool>; 2],
    crc: [Option<bool>; 2],
}

/// Passes each client of a listener on to a server.
#[derive(Debug)]
#[must_use]
pub struct Proxy {
    listener: TcpListener,
    address: SocketAddr,
    server: Vec<SocketAddr>,
    plan: Plan,
    seed: u64,
    connections: u64,
    timeout: Duration,
    port_mapper: bool,
    dialer: portmap::Dialer,
    capture: Option<Writer>,
}

impl Proxy {
    /// A proxy for the clients of `listener`. The addresses of `server` are tried in turn.
    pub fn new(listener: TcpListener, server: impl IntoIterator<Item = SocketAddr>) -> io::Result<Self> {
        let (address, server) = (listener.local_addr()?, Vec::from_iter(server));
        let is_itself = |to: &SocketAddr| {
            let local = to.ip().is_loopback() || to.ip().is_unspecified();
            let family = address.is_ipv6() || to.is_ipv4();
            to.port() == address.port()
                && (to.ip() == address.ip() || address.ip().is_unspecified() && local && family)
        };
        if server.iter().any(is_itself) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the proxy would connect to itself"));
        }
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            address,
            server,
            plan: Plan::default(),
            seed: 0,
            connections: u64::MAX,
            timeout: Duration::from_secs(10),
            port_mapper: true,
            dialer: portmap::Dialer::default(),
            capture: None,
        })
    }

    /// Where clients connect.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Adds a fault. Faults at one FPDU act in the order in which they were added.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.plan.faults.push(fault);
        self
    }

    /// Seeds all that the faults leave to chance. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Asks `end` to send markers, or not to, whatever its peer asks. The peer still gets what it asked for.
    pub fn markers(mut self, end: Side, wanted: bool) -> Self {
        self.plan.markers[end as usize] = Some(wanted);
        self
    }

    /// Asks `end` for CRCs, or does not, whatever its peer asks. An end that asks for CRCs always has them.
    pub fn crc(mut self, end: Side, wanted: bool) -> Self {
        self.plan.crc[end as usize] = Some(wanted);
        self
    }

    /// Makes [`run`](Self::run) return when this many connections have ended.
    pub fn connections(mut self, count: u64) -> Self {
        self.connections = count;
        self
    }

    /// How long connecting to the server may take. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Whether to ask the server's iWARP port mapper and answer the clients', as adapters need. It is on by
    /// default, and never used on loopback.
    pub fn port_mapper(mut self, used: bool) -> Self {
        self.port_mapper = used;
        self
    }

    /// Records each connection as two: the client's with the proxy, and the proxy's with the server.
    pub fn capture(mut self, writer: Writer) -> Self {
        self.capture = Some(writer);
        self
    }

    /// Serves until `stop` gives true, and then resets the connections that are left. `stop` is called at
    /// least every 100 ms. `observe` is called from each connection's own thread.
    pub fn run(self, stop: impl Fn() -> bool + Sync, observe: impl Fn(&Report<'_>) + Sync) -> io::Result<()> {
        let answers = self.port_mapper && !self.address.ip().to_canonical().is_loopback();
        let _responder = answers.then(|| portmap::Responder::start(self.address));
        let (mut seeds, mut accepted) = (fastrand::Rng::with_seed(self.seed), 0);
        let (proxy, stop, observe, active) = (&self, &stop, &observe, &AtomicUsize::new(0));
        thread::scope(|scope| {
            while accepted < self.connections && !stop() {
                let Some((client, from)) = self.accept(active.load(Relaxed))? else { continue };
                accepted += 1;
                let (connection, rng) = (accepted, seeds.fork());
                let observe = move |side, event: Event<'_>| observe(&Report { connection, side, event });
                observe(Side::Client, Event::Connected(from));
                active.fetch_add(1, Relaxed);
                let serve = move || {
                    if let Err(error) = proxy.serve(client, rng, stop, &observe) {
                        observe(Side::Server, Event::Failed(&error));
                    }
                    active.fetch_sub(1, Relaxed);
                };
                if let Err(error) = thread::Builder::new().spawn_scoped(scope, serve) {
                    active.fetch_sub(1, Relaxed);
                    observe(Side::Client, Event::Failed(&error));
                }
            }
            Ok(())
        })
    }

    /// Waits a little for a client, if there is room for one.
    fn accept(&self, active: usize) -> io::Result<Option<(TcpStream, SocketAddr)>> {
        match (active < MAX_CONNECTIONS).then(|| self.listener.accept()) {
            Some(Ok(client)) => return Ok(Some(client)),
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                pump::wait_for(&mut [PollFd::new(&self.listener, PollFlags::IN)], TICK)?;
            }
            // Places and descriptors come free as connections end.
            _ => thread::sleep(TICK),
        }
        Ok(None)
    }

    fn serve(
        &self,
        client: TcpStream,
        rng: fastrand::Rng,
        stop: &dyn Fn() -> bool,
        observe: Observer<'_>,
    ) -> io::Result<()> {
        let client = Leg::new(client, Side::Client, self.capture.as_ref())?;
        let server = self.connect()?;
        observe(Side::Server, Event::Connected(server.peer_addr()?));
        let legs = [client, Leg::new(server, Side::Server, self.capture.as_ref())?];
        Pump { legs, relay: Relay::new(&self.plan, rng, observe), observe }.run(stop)
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let mut failure = io::Error::new(ErrorKind::InvalidInput, "the server has no address");
        for address in &self.server {
            match self.dialer.connect(*address, self.port_mapper, self.timeout) {
                Ok(stream) => return Ok(stream),
                Err(error) => {
                    failure = io::Error::new(error.kind(), format!("cannot connect to {address}: {error}"))
                }
            }
        }
        Err(failure)
    }
}
