//! A queue pair that has long been the only busy one is read without epoll, which must not show.

use std::sync::LazyLock;
use std::time::Instant;

use iwarp_harness::{Config, Frame};
use iwarp_tests::endpoint::{Endpoint, PATIENCE, defaults, join, pattern};
use rnic_sim::{Completion, CompletionQueue, Device, Error, RecvRequest, SendRequest};
use tokio::runtime::Runtime;

#[derive(Clone, Copy, Debug)]
enum Way {
    Await,
    Poll,
    PollMany,
    Block,
}

const WAYS: [Way; 4] = [Way::Await, Way::Poll, Way::PollMany, Way::Block];

impl Way {
    fn next(self, cq: &CompletionQueue) -> Completion {
        static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
        let start = Instant::now();
        loop {
            let mut taken = Vec::new();
            match self {
                Self::Await => {
                    taken.extend(RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, cq.next()).await }))
                }
                Self::Poll => taken.extend(cq.poll()),
                Self::PollMany => assert_eq!(cq.poll_into(&mut taken, 1), taken.len()),
                Self::Block => taken.extend(cq.wait_timeout(PATIENCE)),
            }
            assert!(taken.len() <= 1 && start.elapsed() < PATIENCE, "{self:?}");
            if let Some(completion) = taken.pop() {
                return completion;
            }
        }
    }

    /// Has `server` take enough messages this way to be singled out.
    fn warm_up(self, client: &Endpoint, server: &Endpoint) {
        for id in 0..100 {
            server.receive(id, 1);
            assert!(matches!(self, Self::Await | Self::Block) || (0..20).all(|_| server.cq.poll().is_none()));
            client.post(SendRequest::send(0, "x").unsignaled());
            assert_eq!(self.next(&server.cq).ok().unwrap().id, id);
        }
    }
}

/// Runs `test` with a client and a server that has waited in one way, and goes on in another.
fn when_busy(test: impl Fn(&Endpoint, &Endpoint, Way)) {
    for (before, after) in WAYS.into_iter().flat_map(|before| WAYS.map(|after| (before, after))) {
        println!("{before:?}, then {after:?}");
        let (client, server) = Endpoint::pair_with(&defaults(), &defaults().receive_wait(PATIENCE));
        before.warm_up(&client, &server);
        test(&client, &server, after);
    }
}

#[test]
fn messages_that_arrive_together_complete_in_order_and_before_the_close() {
    when_busy(|client, server, way| {
        (0..4).for_each(|id| server.receive(id, 1));
        client.qp.post_send_list((0..3).map(|id| SendRequest::send(0, vec![id]))).unwrap();
        client.qp.disconnect();
        (0..3).for_each(|id| assert_eq!(way.next(&server.cq).ok().unwrap().into_data(), [id]));
        assert!(matches!(way.next(&server.cq).result, Err(Error::Closed)));
    });
}

#[test]
fn the_peers_failure_is_seen() {
    when_busy(|client, server, way| {
        server.receive(0, 1);
        client.qp.abort();
        assert!(way.next(&server.cq).flushed);
    });
}

#[test]
fn a_message_longer_than_any_read_arrives_and_so_does_a_reply_that_fills_the_socket() {
    let data = pattern(6 << 20);
    when_busy(|client, server, way| {
        server.receive(0, data.len());
        client.receive(0, data.len());
        client.post(SendRequest::send(0, data.clone()).unsignaled());
        server.post(SendRequest::send(0, way.next(&server.cq).ok().unwrap().buffer));
        way.next(&server.cq).ok().unwrap();
        assert!(client.next().ok().unwrap().into_data() == data);
    });
}

#[test]
fn a_send_that_waits_for_its_receive_is_followed_by_the_next() {
    when_busy(|client, server, way| {
        let (before, start) = (server.qp.counters().received.bytes, Instant::now());
        client.run(SendRequest::send(0, "a"));
        while server.qp.counters().received.bytes == before {
            assert!(start.elapsed() < PATIENCE);
            std::thread::yield_now();
        }
        client.run(SendRequest::send(0, "b"));
        for data in [b"a", b"b"] {
            server.receive(0, 1);
            assert_eq!(way.next(&server.cq).ok().unwrap().into_data(), data);
        }
    });
}

#[test]
fn another_queue_pair_is_heard_while_the_busy_one_goes_on() {
    for way in WAYS {
        let ((client, server), stranger) = (Endpoint::pair(), Endpoint::default());
        let other = server.pd.create_qp(&server.cq).unwrap();
        other.post_recv(RecvRequest::new(0, vec![0])).unwrap();
        join(&stranger.qp, &defaults(), &other, &defaults());
        way.warm_up(&client, &server);
        stranger.run(SendRequest::send(0, "y"));
        let start = Instant::now();
        loop {
            server.receive(0, 1);
            client.post(SendRequest::send(0, "x").unsignaled());
            if way.next(&server.cq).qp == other.id() {
                break;
            }
            assert!(start.elapsed() < PATIENCE, "{way:?}");
        }
    }
}

/// One thread runs the server and its task, so they take turns in a fixed order.
#[tokio::test]
async fn input_is_read_while_the_busy_one_keeps_sending() {
    const WRITES: usize = 64;
    let (client, server) = (Endpoint::default(), Endpoint::on(&Device::new().unwrap().create_pd()));
    let listener = client.listen(&defaults());
    let connecting = server.qp.connect(listener.local_addr(), &defaults());
    listener.next().await.unwrap().accept(&client.qp).unwrap();
    connecting.await.unwrap();
    client.receive(0, 1);
    server.run(SendRequest::send(0, "x"));
    client.next().ok().unwrap();
    for _ in 0..100 {
        server.receive(0, 1);
        client.run(SendRequest::send(0, "x"));
        server.cq.next().await.ok().unwrap();
        // The task runs out of work.
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
    }

    let sink = client.region(16 << 10);
    server.receive(1, 1);
    client.run(SendRequest::send(0, "x"));
    let writes = (0..WRITES).map(|_| SendRequest::write(0, vec![0; 16 << 10], sink.remote()));
    server.qp.post_send_list(writes).unwrap();
    let mut written = 0;
    while server.cq.next().await.ok().unwrap().id == 0 {
        written += 1;
    }
    assert!(written < WRITES);
}

#[test]
fn a_completion_goes_to_its_own_queue_and_frees_its_slot() {
    let (client, mut server) = (Endpoint::default(), Endpoint::default());
    let sends = server.pd.device().create_cq(1).unwrap();
    server.qp = server.pd.qp_builder(&sends).recv_cq(&server.cq).recv_depth(1).build().unwrap();
    join(&client.qp, &defaults(), &server.qp, &defaults());
    Way::Poll.warm_up(&client, &server);
    for id in 0..100 {
        server.receive(id, 1);
        let (before, start) = (server.qp.counters().received.sends, Instant::now());
        client.post(SendRequest::send(0, "x").unsignaled());
        while server.qp.counters().received.sends == before {
            assert!(sends.poll().is_none() && start.elapsed() < PATIENCE);
        }
        assert_eq!(server.cq.poll().unwrap().id, id);
    }
}

#[test]
fn urgent_data_is_read_in_line() {
    for way in WAYS {
        let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
        for id in 0..300 {
            server.receive(id, 4);
            let (_, bytes) = peer.encode(Frame::send("text"));
            // Late in the run, one packet brings a whole message with an urgent byte in its middle.
            let (socket, (urgent, rest)) = (socket2::SockRef::from(peer.stream()), bytes.split_at(10));
            socket.set_tcp_cork(true).unwrap();
            assert_eq!(
                if id % 100 == 99 { socket.send_out_of_band(urgent) } else { socket.send(urgent) }.unwrap(),
                10
            );
            assert_eq!(socket.send(rest).unwrap(), rest.len());
            socket.set_tcp_cork(false).unwrap();
            assert_eq!(way.next(&server.cq).ok().unwrap().into_data(), b"text");
        }
    }
}
