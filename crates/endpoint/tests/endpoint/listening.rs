//! Listeners, and clients that misbehave.

use std::time::Duration;

use iwarp_endpoint::{Access, Builder, Connection, Device, Error, Listener, RemoteAddress};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::{narrow, on_both_runtimes, until_stalled};

#[test]
fn clients_that_stall_or_die_hold_up_no_other() {
    on_both_runtimes(async || {
        // With no timeout to rescue it, a listener that waited for any of these would hang.
        let patient = narrow().wire(|wire| wire.timeout(Duration::from_secs(3600)));
        let listener = patient.bind("127.0.0.1:0").await.unwrap();
        let request = b"MPA ID Req Frame\x40\x01\x00\x00";
        let mut stalled = Vec::new();
        for said in [&b""[..], &request[..7], request, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"] {
            for dies in [false, true] {
                let mut socket = TcpStream::connect(listener.local_addr()).await.unwrap();
                socket.write_all(said).await.unwrap();
                socket.set_zero_linger().unwrap();
                stalled.extend((!dies).then_some(socket));
            }
        }
        let accept = async |client: &Connection| loop {
            let server = listener.accept().await.unwrap();
            if server.peer_addr() == client.local_addr() {
                break server;
            }
        };

        let deaf = patient.connect(listener.local_addr()).await.unwrap();
        let to_deaf = accept(&deaf).await;
        let flood = to_deaf.clone();
        tokio::spawn(async move { while flood.send(vec![0; 100_000]).await.is_ok() {} });
        until_stalled(|| to_deaf.counters().sent.bytes).await;

        let client = Connection::connect(listener.local_addr()).await.unwrap();
        accept(&client).await.send("served").await.unwrap();
        assert_eq!(client.recv().await.unwrap().unwrap(), "served");
    });
}

#[test]
fn clients_beyond_the_backlog_wait_their_turn() {
    on_both_runtimes(async || {
        let settings = Builder::new().max_message(8).wire(|wire| wire.timeout(Duration::from_secs(3600)));
        let listener = settings.bind("127.0.0.1:0").await.unwrap();
        let mut clients = JoinSet::new();
        for _ in 0..140 {
            let (settings, address) = (settings.clone(), listener.local_addr());
            clients.spawn(async move { settings.connect(address).await.unwrap().shutdown().await.unwrap() });
        }
        for _ in 0..128 {
            clients.join_next().await.unwrap().unwrap();
        }
        assert!(clients.try_join_next().is_none());
        for _ in 0..140 {
            listener.accept().await.unwrap().closed().await.unwrap();
        }
        clients.join_all().await;
    });
}

#[test]
fn dropping_a_listener_closes_only_the_clients_that_wait() {
    on_both_runtimes(async || {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let accepted = Connection::connect(listener.local_addr()).await.unwrap();
        let server = listener.accept().await.unwrap();
        let waiting = Connection::connect(listener.local_addr()).await.unwrap();
        drop(listener);
        assert!(waiting.recv().await.unwrap().is_none());
        server.send("still open").await.unwrap();
        assert_eq!(accepted.recv().await.unwrap().unwrap(), "still open");
    });
}

#[test]
fn a_screening_listener_rejects_with_a_reason_or_accepts_with_a_loan() {
    on_both_runtimes(async || {
        let listener = Listener::builder().bind_screening("127.0.0.1:0").await.unwrap();
        let connect = async |name| Builder::new().private_data(name).connect(listener.local_addr()).await;

        let reject = async { listener.next().await.unwrap().reject("not you").unwrap() };
        let (refused, ()) = tokio::join!(connect("stranger"), reject);
        assert!(matches!(refused, Err(Error::Rejected(peer)) if peer.private_data == b"not you"));

        let (client, (_server, _loan)) = tokio::join!(connect("friend"), async {
            let incoming = listener.next().await.unwrap();
            let loan = incoming.lend(incoming.private_data().to_vec(), Access::REMOTE_READ).unwrap();
            (incoming.accept_with(loan.remote().to_bytes()).unwrap(), loan)
        });
        let client = client.unwrap();
        let at = RemoteAddress::from_bytes(client.private_data()).unwrap();
        assert_eq!(client.read(at, 6).await.unwrap(), b"friend");
    });
}

#[test]
fn a_shared_domain_shares_its_regions_but_not_its_loans() {
    on_both_runtimes(async || {
        let domain = Device::new().unwrap().create_pd();
        let counter = domain.register(vec![0; 8], Access::REMOTE_ATOMIC).unwrap();
        let listener = Builder::new().domain(&domain).wire(|wire| wire.crc(false));
        let listener = listener.bind("127.0.0.1:0").await.unwrap();
        let mut ends = Vec::new();
        for n in 0..2 {
            let client =
                Builder::new().wire(|wire| wire.crc(false)).connect(listener.local_addr()).await.unwrap();
            assert_eq!((client.fetch_add(counter.remote(), 1).await.unwrap(), client.info().crc), (n, false));
            ends.push((client, listener.accept().await.unwrap()));
        }
        let loan = ends[0].1.lend(vec![1], Access::REMOTE_READ).unwrap();
        assert!(matches!(ends[1].0.read(loan.remote(), 1).await, Err(Error::Terminated(_))));
        assert_eq!(ends[0].0.read(loan.remote(), 1).await.unwrap(), [1]);
    });
}
