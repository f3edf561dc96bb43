//! Asking the iWARP port mapper, and standing in for it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use iwarp_mpa::portmap::{Kind, MAX_LEN, Message};
use tokio::net::UdpSocket;
use tracing::debug;

use crate::pending::Task;
use crate::sync::Mutex;

/// A query is sent once for each of these waits. A host without a port mapper says so at once, by ICMP;
/// only a firewall makes us wait for all of them.
const WAITS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(200)];

/// Whether connecting to `ip` stays on loopback, where no adapter is.
pub(super) fn is_local(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback() || ip.is_unspecified()
}

/// The port on which `target` really listens, if its mapper says. An answer cannot change the host.
pub(super) async fn query(target: SocketAddr, mapper_port: u16, source: Option<SocketAddr>) -> Option<u16> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(with_port(source.unwrap_or((any, 0).into()), 0)).await.ok()?;
    socket.connect(with_port(target, mapper_port)).await.ok()?;
    let handle = RandomState::new().hash_one(target).max(1);
    let connecting = socket.local_addr().ok()?;
    let request = Message { kind: Kind::Request, time: 0, handle, connecting, accepting: target };
    for wait in WAITS {
        socket.send(&request.encode()).await.ok()?;
        let Ok(answer) = tokio::time::timeout(wait, answer_to(&socket, handle)).await else { continue };
        debug!(target: "iwarp::rnic", %target, ?answer, "port mapper");
        let accept = answer.filter(|answer| answer.kind == Kind::Accept && answer.accepting.port() != 0)?;
        let _ = socket.send(&Message { kind: Kind::Ack, ..accept }.encode()).await;
        return Some(accept.accepting.port());
    }
    None
}

/// `None` after an ICMP error.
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
pub(super) struct Announcement(Arc<Responder>, u16);

impl PortMappers {
    /// Answers for `listener`, unless the mapper's port is taken. Call it within the runtime.
    pub(super) fn announce(&self, listener: SocketAddr, mapper_port: u16) -> Option<Announcement> {
        let mut responders = self.0.lock();
        responders.retain(|_, responder| responder.strong_count() > 0);
        let responder = responders.get(&listener.ip()).and_then(Weak::upgrade).or_else(|| {
            let socket = std::net::UdpSocket::bind(with_port(listener, mapper_port))
                .and_then(|socket| socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket)))
                .inspect_err(|error| debug!(target: "iwarp::rnic", %listener, %error, "not answering port mapper queries"))
                .ok()?;
            let ports = Arc::default();
            Some(Arc::new(Responder { _task: Task(tokio::spawn(respond(socket, Arc::clone(&ports)))), ports }))
        })?;
        responders.insert(listener.ip(), Arc::downgrade(&responder));
        responder.ports.lock().push(listener.port());
        Some(Announcement(responder, listener.port()))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.0.ports.lock().retain(|port| *port != self.1);
    }
}

/// Our listeners are where they say they are, so an Accept repeats the request.
async fn respond(socket: UdpSocket, ports: Arc<Mutex<Vec<u16>>>) {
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

#[cfg(test)]
mod tests {
    use super::*;

    async fn mapper() -> (UdpSocket, u16) {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let port = socket.local_addr().unwrap().port();
        (socket, port)
    }

    fn target(port: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, port).into()
    }

    #[tokio::test]
    async fn an_accept_gives_the_port_and_is_acknowledged() {
        let (mapper, port) = mapper().await;
        let answering = async {
            let mut datagram = [0; 100];
            let (len, asker) = mapper.recv_from(&mut datagram).await.unwrap();
            assert_eq!((len, datagram[0]), (64, 0x04));
            let request = Message::parse(&datagram[..len]).unwrap();
            let accept = Message { kind: Kind::Accept, accepting: target(40_000), ..request };
            let stray = Message { handle: request.handle ^ 1, accepting: target(1), ..accept };
            for datagram in [b"junk".to_vec(), stray.encode(), accept.encode()] {
                mapper.send_to(&datagram, asker).await.unwrap();
            }
            loop {
                let len = mapper.recv(&mut datagram).await.unwrap();
                let message = Message::parse(&datagram[..len]).unwrap();
                if message != request {
                    return assert_eq!((len, message), (48, Message { kind: Kind::Ack, ..accept }));
                }
            }
        };
        assert_eq!(tokio::join!(query(target(4420), port, None), answering).0, Some(40_000));
    }

    #[tokio::test]
    async fn silence_and_a_closed_port_leave_the_port_unchanged() {
        let (mapper, port) = mapper().await;
        assert_eq!(query(target(4420), port, None).await, None);
        drop(mapper);
        assert_eq!(query(target(4420), port, None).await, None);
    }

    #[tokio::test]
    async fn the_responder_accepts_our_listeners_only() {
        let (socket, port) = mapper().await;
        assert!(PortMappers::default().announce(target(4420), port).is_none(), "the port is taken");
        let _task = Task(tokio::spawn(respond(socket, Arc::new(Mutex::new(vec![4420])))));
        assert_eq!(query(target(4420), port, None).await, Some(4420));
        assert_eq!(query(target(4421), port, None).await, None);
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
