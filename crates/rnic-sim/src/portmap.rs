//! Asking the iWARP port mapper, and standing in for it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use iwarp_mpa::portmap::{Kind, MAX_LEN, Message};
use tokio::net::UdpSocket;
use tracing::debug;

use crate::executor::{Executor, Task};
use crate::sync::locks::Mutex;
use crate::sys;

/// A query is sent once for each of these waits. A host without a port mapper says so at once, by ICMP;
/// only a firewall makes us wait for all of them.
const WAITS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(200)];
/// While another process holds the mapper's port, a responder tries to take it this often.
const REBIND_AFTER: Duration = Duration::from_millis(250);

/// Whether connecting to `ip` stays on loopback, where no adapter is.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback() || ip.is_unspecified()
}

/// The port on which `target` really listens, if its mapper says. An answer cannot change the host.
///
/// `source` is where the TCP connection will come from, since the far host finds that connection by it.
pub(crate) async fn query(target: SocketAddr, mapper_port: u16, source: SocketAddr) -> Option<u16> {
    let mapper = with_port(target, mapper_port);
    let connecting = with_port(route(source, mapper).ok()?, source.port());
    // The socket is not connected, because a host with several addresses may answer from any of them.
    let socket = UdpSocket::bind(with_port(connecting, 0)).await.ok()?;
    sys::socket::report_icmp_errors(&socket);
    let handle = RandomState::new().hash_one(target).max(1);
    let request = Message { kind: Kind::Request, time: 0, handle, connecting, accepting: target };
    for wait in WAITS {
        socket.send_to(&request.encode(), mapper).await.ok()?;
        let Ok(answer) = tokio::time::timeout(wait, answer_to(&socket, handle)).await else { continue };
        debug!(target: "iwarp::rnic", %target, ?answer, "port mapper");
        let accept = answer.filter(|answer| answer.kind == Kind::Accept && answer.accepting.port() != 0)?;
        let _ = socket.send_to(&Message { kind: Kind::Ack, ..accept }.encode(), mapper).await;
        return Some(accept.accepting.port());
    }
    None
}

/// The local address from which `source`, which may be unspecified, reaches `target`. Nothing is sent.
fn route(source: SocketAddr, target: SocketAddr) -> io::Result<SocketAddr> {
    let socket = std::net::UdpSocket::bind(with_port(source, 0))?;
    socket.connect(target)?;
    socket.local_addr()
}

/// The datagram that has the query's handle, or `None` after an ICMP error.
async fn answer_to(socket: &UdpSocket, handle: u64) -> Option<Message> {
    let mut datagram = [0; MAX_LEN];
    loop {
        let len = socket.recv(&mut datagram).await.ok()?;
        if let Some(answer) = Message::parse(&datagram[..len]).filter(|answer| answer.handle == handle) {
            return Some(answer);
        }
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// A device's responders, one for each address that it listens on.
#[derive(Default)]
pub(crate) struct PortMappers(Mutex<HashMap<IpAddr, Weak<Responder>>>);

#[derive(Debug)]
struct Responder {
    ports: Arc<Mutex<Vec<u16>>>,
    _task: Task,
}

/// A listener's entry in a responder, which stops with its last entry.
#[derive(Debug)]
pub(crate) struct Announcement(Arc<Responder>, u16);

impl PortMappers {
    /// Answers for `listener`: at once, or when whoever holds the mapper's port lets go of it.
    pub(crate) fn announce(
        &self,
        executor: &Executor,
        listener: SocketAddr,
        mapper_port: u16,
    ) -> Announcement {
        let mut responders = self.0.lock();
        responders.retain(|_, responder| responder.strong_count() > 0);
        let responder = responders.get(&listener.ip()).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (address, ports) = (with_port(listener, mapper_port), Arc::default());
            // The first try is made here, so that the port is held by the time that the listener is returned.
            let first_try = std::net::UdpSocket::bind(address);
            Arc::new(Responder {
                _task: executor.spawn(respond(address, first_try, Arc::clone(&ports))),
                ports,
            })
        });
        responders.insert(listener.ip(), Arc::downgrade(&responder));
        responder.ports.lock().push(listener.port());
        Announcement(responder, listener.port())
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.0.ports.lock().retain(|port| *port != self.1);
    }
}

/// Our listeners are where they say they are, so an Accept repeats the request.
async fn respond(
    address: SocketAddr,
    mut bound: io::Result<std::net::UdpSocket>,
    ports: Arc<Mutex<Vec<u16>>>,
) {
    if let Err(error) = &bound {
        debug!(target: "iwarp::rnic", %address, %error, "not answering port mapper queries yet");
    }
    let socket = loop {
        match bound.and_then(|socket| socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket)))
        {
            Ok(socket) => break socket,
            Err(_) => tokio::time::sleep(REBIND_AFTER).await,
        }
        bound = std::net::UdpSocket::bind(address);
    };
    let mut datagram = [0; MAX_LEN];
    while let Ok((len, asker)) = socket.recv_from(&mut datagram).await {
        if let Some(request) =
            Message::parse(&datagram[..len]).filter(|message| message.kind == Kind::Request)
        {
            let kind =
                if ports.lock().contains(&request.accepting.port()) { Kind::Accept } else { Kind::Reject };
            let _ = socket.send_to(&Message { kind, ..request }.encode(), asker).await;
        }
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const SOURCE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 50_000);

    async fn mapper() -> (UdpSocket, u16) {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let port = socket.local_addr().unwrap().port();
        (socket, port)
    }

    fn target(port: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, port).into()
    }

    #[tokio::test]
    async fn an_accept_from_any_address_gives_the_port_and_is_acknowledged() {
        let (mapper, port) = mapper().await;
        let answering = async {
            let mut datagram = [0; 100];
            let (len, asker) = mapper.recv_from(&mut datagram).await.unwrap();
            assert_eq!((len, datagram[0]), (64, 0x04));
            let request = Message::parse(&datagram[..len]).unwrap();
            assert_eq!(request.connecting, target(SOURCE.port()));
            let other_address = UdpSocket::bind("127.0.0.2:0").await.unwrap();
            let accept = Message { kind: Kind::Accept, accepting: target(40_000), ..request };
            let stray = Message { handle: request.handle ^ 1, accepting: target(1), ..accept };
            for datagram in [b"junk".to_vec(), stray.encode(), accept.encode()] {
                other_address.send_to(&datagram, asker).await.unwrap();
            }
            loop {
                let len = mapper.recv(&mut datagram).await.unwrap();
                let message = Message::parse(&datagram[..len]).unwrap();
                if message != request {
                    return assert_eq!((len, message), (48, Message { kind: Kind::Ack, ..accept }));
                }
            }
        };
        assert_eq!(tokio::join!(query(target(4420), port, SOURCE), answering).0, Some(40_000));
    }

    #[tokio::test]
    async fn silence_and_a_closed_port_leave_the_port_unchanged() {
        let (mapper, port) = mapper().await;
        assert_eq!(query(target(4420), port, SOURCE).await, None);
        drop(mapper);
        assert_eq!(query(target(4420), port, SOURCE).await, None);
    }

    #[tokio::test]
    async fn a_closed_port_ends_the_wait_for_an_answer() {
        let ((socket, _), port) = (mapper().await, mapper().await.1);
        sys::socket::report_icmp_errors(&socket);
        socket.send_to(b"?", target(port)).await.unwrap();
        assert_eq!(tokio::time::timeout(Duration::from_secs(30), answer_to(&socket, 1)).await, Ok(None));
    }

    #[tokio::test]
    async fn the_responder_takes_the_port_over_and_accepts_our_listeners_only() {
        let (holder, port) = mapper().await;
        let _announcement =
            PortMappers::default().announce(&Executor::current().unwrap(), target(4420), port);
        assert_eq!(query(target(4420), port, SOURCE).await, None);
        drop(holder);
        let answered = async { while query(target(4420), port, SOURCE).await != Some(4420) {} };
        tokio::time::timeout(Duration::from_secs(30), answered).await.unwrap();
        assert_eq!(query(target(4421), port, SOURCE).await, None);
    }

    #[test]
    fn loopback_is_never_asked() {
        for (ip, local) in
            [("127.0.0.9", true), ("::1", true), ("::ffff:127.0.0.1", true), ("198.18.0.2", false)]
        {
            assert_eq!(is_local(ip.parse().unwrap()), local, "{ip}");
        }
    }
}
