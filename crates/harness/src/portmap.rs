//! Asking the iWARP port mapper where an adapter listens, and answering it for our own listener.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use iwarp_mpa::portmap::{Kind, MAX_LEN, Message, PORT};
use socket2::{Domain, Socket, Type};

/// How long a query waits for its answer.
const WAIT: Duration = Duration::from_millis(300);
/// How often a responder tries for a port that another program holds, and looks whether it may end.
const POLL: Duration = Duration::from_millis(200);

/// Makes one connection after another to a server.
#[derive(Debug, Default)]
pub(crate) struct Dialer {
    /// A connection was made with no answer from a port mapper, so asking again would only waste time.
    unmapped: AtomicBool,
}

impl Dialer {
    /// If it `may_ask`, connects at the port that the server's mapper names. An adapter's real port changes
    /// whenever its program restarts. Loopback has no adapter, and is not asked.
    pub(crate) fn connect(
        &self,
        server: SocketAddr,
        may_ask: bool,
        timeout: Duration,
    ) -> io::Result<TcpStream> {
        let is_local = server.ip().to_canonical().is_loopback() || server.ip().is_unspecified();
        let connected = match may_ask && !is_local && !self.unmapped.load(Relaxed) {
            true => connect_through(with_port(server, PORT), server, timeout),
            false => TcpStream::connect_timeout(&server, timeout).map(|stream| (stream, false)),
        };
        self.unmapped.store(matches!(connected, Ok((_, false))), Relaxed);
        Ok(connected?.0)
    }
}

/// Also returns whether the mapper named a port.
fn connect_through(
    mapper: SocketAddr,
    server: SocketAddr,
    timeout: Duration,
) -> io::Result<(TcpStream, bool)> {
    // The far host keeps a record of the source that a query names until a connection matches it, so
    // the TCP socket gets its address first. Connecting a UDP socket finds the route and sends nothing.
    let route = UdpSocket::bind(wildcard(server))?;
    route.connect(mapper)?;
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    socket.bind(&with_port(route.local_addr()?, 0).into())?;
    let source = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let port = query(mapper, source, server);
    socket.connect_timeout(&with_port(server, port.unwrap_or(server.port())).into(), timeout)?;
    Ok((socket.into(), port.is_some()))
}

fn query(mapper: SocketAddr, connecting: SocketAddr, accepting: SocketAddr) -> Option<u16> {
    // iwpmd answers from whichever address its route prefers, so only the handle tells its answer.
    let socket = UdpSocket::bind(with_port(connecting, 0)).ok()?;
    let request = Message { kind: Kind::Request, time: 0, handle: fastrand::u64(1..), connecting, accepting };
    socket.send_to(&request.encode(), mapper).ok()?;
    let (deadline, mut datagram) = (Instant::now() + WAIT, [0; MAX_LEN]);
    loop {
        socket.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
        let len = socket.recv(&mut datagram).ok()?;
        match Message::parse(&datagram[..len]).filter(|answer| answer.handle == request.handle) {
            Some(accept) if accept.kind == Kind::Accept && accept.accepting.port() != 0 => {
                let _ = socket.send_to(&Message { kind: Kind::Ack, ..accept }.encode(), mapper);
                return Some(accept.accepting.port());
            }
            Some(_) => return None,
            None => {}
        }
    }
}

/// Answers queries about one listener until it is dropped. Without an answer, a Linux host waits 10 s
/// before each connection.
#[derive(Debug)]
pub(crate) struct Responder {
    _running: mpsc::Sender<()>,
}

impl Responder {
    /// If another program holds the mapper's port, the responder takes over when that program exits.
    pub(crate) fn start(listener: SocketAddr) -> Self {
        Self::at(with_port(listener, PORT), listener.port())
    }

    fn at(address: SocketAddr, port: u16) -> Self {
        let (running, dropped) = mpsc::channel();
        let bind = move || {
            UdpSocket::bind(address).and_then(|socket| socket.set_read_timeout(Some(POLL)).map(|()| socket))
        };
        let mut socket = bind();
        thread::spawn(move || {
            while socket.is_err() && dropped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                socket = bind();
            }
            while let (Ok(socket), Err(TryRecvError::Empty)) = (&socket, dropped.try_recv()) {
                answer(socket, port);
            }
        });
        Self { _running: running }
    }
}

/// Our listener is where it says it is, so an Accept repeats the request.
fn answer(socket: &UdpSocket, port: u16) {
    let mut datagram = [0; MAX_LEN];
    if let Ok((len, asker)) = socket.recv_from(&mut datagram)
        && let Some(request @ Message { kind: Kind::Request, .. }) = Message::parse(&datagram[..len])
    {
        let kind = if request.accepting.port() == port { Kind::Accept } else { Kind::Reject };
        let _ = socket.send_to(&Message { kind, ..request }.encode(), asker);
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn wildcard(like: SocketAddr) -> (IpAddr, u16) {
    (if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }, 0)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_query_names_the_real_source_and_takes_its_answer_from_any_address() {
        let [mapper, other] = ["127.0.0.1:0", "127.0.0.2:0"].map(|at| UdpSocket::bind(at).unwrap());
        let (listener, asked_at) = (TcpListener::bind("127.0.0.1:0").unwrap(), mapper.local_addr().unwrap());
        let (real, (named, sources)) = (listener.local_addr().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut datagram = [0; MAX_LEN];
            while let Ok((len, asker)) = mapper.recv_from(&mut datagram) {
                let message = Message::parse(&datagram[..len]).unwrap();
                let accept = Message { kind: Kind::Accept, accepting: real, ..message };
                let stray = Message { handle: !message.handle, accepting: with_port(real, 1), ..accept };
                if message.kind == Kind::Ack {
                    return named.send(message.connecting).unwrap();
                }
                [stray, accept].iter().for_each(|answer| drop(other.send_to(&answer.encode(), asker)));
            }
        });
        // A loaded machine may answer too late for one query.
        let connected = (0..20).find_map(|_| connect_through(asked_at, with_port(real, 0), WAIT * 100).ok());
        assert!(connected.unwrap().1);
        assert_eq!(sources.recv().unwrap(), listener.accept().unwrap().1);
    }

    #[test]
    fn a_responder_takes_the_port_over_when_its_holder_exits() {
        let holder = UdpSocket::bind("127.0.0.3:0").unwrap();
        let mapper = holder.local_addr().unwrap();
        let _responder = Responder::at(mapper, 7174);
        drop(holder);
        let ask = |port| query(mapper, with_port(mapper, 40_000), with_port(mapper, port));
        assert_eq!((0..100).find_map(|_| ask(7174)), Some(7174));
        assert_eq!(ask(7175), None);
    }
}
