//! A Send that waits for a receive holds up neither responses, nor other clients, nor news of the peer.

use std::time::Duration;

use iwarp_harness::{Config, Frame};
use iwarp_tests::endpoint::{Endpoint, defaults, finish, join_at, pattern};
use iwarp_tests::process::eventually;
use rnic_sim::{
    ConnectionOptions, Error, Event, QpState, QueuePair, RecvRequest, SendRequest, SharedReceiveQueue, Stage,
};

fn patient() -> ConnectionOptions {
    defaults().receive_wait(Duration::MAX)
}

/// Sends `count` messages, and returns once the first waits at `server`.
fn stall(client: &QueuePair, server: &QueuePair, count: usize) {
    let before = server.counters().received.bytes;
    client.post_send_list((0..count).map(|_| SendRequest::send(0, "x").unsignaled())).unwrap();
    eventually(|| server.counters().received.bytes > before);
}

#[test]
fn a_hang_up_is_reported_while_sends_still_wait() {
    let (client, server) = Endpoint::pair_with(&defaults(), &patient().close_timeout(Duration::MAX));
    stall(&client.qp, &server.qp, 2);
    let mut hung_up = server.qp.hung_up();
    assert!(hung_up.wait_timeout(Duration::from_millis(20)).is_none());
    client.qp.disconnect();
    finish(hung_up);
    for id in 0..2 {
        server.receive(id, 1);
        assert_eq!(server.next().into_data(), b"x");
    }
    finish(server.qp.closed()).unwrap();
    finish(client.qp.hung_up());
}

#[test]
fn a_receiver_may_read_before_it_posts_the_receive() {
    let (client, server) = Endpoint::pair_with(&defaults(), &patient());
    let region = client.pd.register(pattern(1 << 20), rnic_sim::Access::REMOTE_READ).unwrap();
    client.round_trip();
    stall(&client.qp, &server.qp, 2);
    for _ in 0..2 {
        assert!(
            server.run(SendRequest::read(0, vec![0; 1 << 20], region.remote())).into_data()
                == pattern(1 << 20)
        );
        server.receive(0, 1);
        assert_eq!(server.next().into_data(), b"x");
    }
}

#[test]
fn the_peers_close_or_death_is_noticed_while_its_send_waits() {
    for is_reset in [false, true] {
        let options = patient().close_timeout(Duration::from_millis(50));
        let (server, mut peer) = Endpoint::accepting(&options, &Config::default());
        let before = server.qp.counters().received.bytes;
        let _ = peer.send(Frame::send("waiting"));
        eventually(|| server.qp.counters().received.bytes > before);
        if is_reset {
            peer.reset_on_drop();
        }
        drop(peer);
        server.failure();
    }
}

const PEER_TIMEOUT: Duration = Duration::from_millis(1500);

fn impatient() -> ConnectionOptions {
    patient().peer_timeout(Some(PEER_TIMEOUT)).socket_buffer(Some(16 << 10))
}

fn stays_up(end: &Endpoint) {
    assert!(end.qp.closed().wait_timeout(2 * PEER_TIMEOUT).is_none(), "{:?}", end.qp.error());
}

#[test]
fn the_peer_timeout_spares_a_peer_whose_send_waits() {
    let (client, server) = Endpoint::pair_with(&impatient(), &patient().socket_buffer(Some(16 << 10)));
    client.post(SendRequest::send(0, pattern(2 << 20)));
    stays_up(&client);
    server.receive(0, 2 << 20);
    assert!(server.next().into_data() == pattern(2 << 20));
}

#[test]
fn the_peer_timeout_spares_two_peers_whose_sends_both_wait() {
    let (client, server) = Endpoint::pair_with(&impatient(), &impatient());
    [&client, &server].iter().for_each(|end| end.post(SendRequest::send(0, pattern(2 << 20)).unsignaled()));
    stays_up(&client);
    [&client, &server].iter().for_each(|end| end.receive(0, 2 << 20));
    assert!([&client, &server].iter().all(|end| end.next().into_data() == pattern(2 << 20)));
}

#[test]
fn the_peer_timeout_spares_a_peer_whose_closure_holds_the_region() {
    let (client, server) = Endpoint::pair_with(&impatient(), &impatient());
    let region = server.region(2 << 20);
    region
        .with(|_| (client.post(SendRequest::write(0, pattern(2 << 20), region.remote())), stays_up(&client)));
    client.next().ok().unwrap();
}

#[test]
fn the_peer_timeout_spares_a_peer_whose_closure_holds_up_a_response_too() {
    let (client, server) = Endpoint::pair_with(&impatient(), &impatient());
    let region = server.region(2 << 20);
    region.with_mut(|_| {
        client.post(SendRequest::read(0, vec![0; 8], region.remote()).unsignaled());
        client.post(SendRequest::write(0, pattern(2 << 20), region.remote()));
        stays_up(&client);
    });
    client.next().ok().unwrap();
}

#[test]
fn a_heartbeat_does_not_count_as_the_write_before_immediate_data() {
    let (client, server) = Endpoint::pair_with(&patient(), &impatient());
    let region = client.region(8);
    client.receive(0, 0);
    client.post(SendRequest::send(0, pattern(2 << 20)).unsignaled());
    server.run(SendRequest::write(0, "hello", region.remote()));
    eventually(|| region.to_vec().starts_with(b"hello"));
    let before = client.qp.counters().received;
    eventually(|| client.qp.counters().received.fpdus > before.fpdus);
    server.run(SendRequest::immediate(0, 7));
    assert_eq!((client.next().len, client.qp.counters().received.writes), (5, before.writes));
}

#[test]
fn a_peer_whose_heartbeats_stop_times_out() {
    let (client, mut peer) = Endpoint::connecting(&impatient(), &Config::default());
    client.post(SendRequest::send(0, vec![0; 32 << 20]));
    for _ in 0..4 {
        let _ = peer.send(Frame::write(Default::default(), []));
        assert!(client.qp.closed().wait_timeout(PEER_TIMEOUT / 8).is_none());
    }
    assert!(matches!(client.failure(), Error::TimedOut(Stage::Transfer)));
}

/// A shared receive queue with no receives, and clients that each have two Sends waiting, in order.
fn herd(count: usize) -> (Endpoint, SharedReceiveQueue, Vec<[QueuePair; 2]>) {
    let (clients, server) = (Endpoint::default(), Endpoint::default());
    let (srq, listener) = (server.pd.create_srq(1024).unwrap(), server.listen(&patient()));
    let connect = |_| {
        let pair = [clients.pd.create_qp(&clients.cq), server.pd.qp_builder(&server.cq).srq(&srq).build()]
            .map(Result::unwrap);
        join_at(&listener, &pair[0], &defaults().rtr([]), &pair[1]);
        stall(&pair[0], &pair[1], 2);
        pair
    };
    let pairs = Vec::from_iter((0..count).map(connect));
    (server, srq, pairs)
}

#[test]
fn clients_that_wait_for_a_shared_receive_queue_take_turns() {
    let (server, srq, mut pairs) = herd(20);
    // Neither a client that has gone nor one that has failed keeps its turn, or a receive.
    drop(pairs.remove(3));
    pairs.remove(0)[1].abort();
    // Reading ahead tries the waiting Send again, which must not earn a second place in the line.
    pairs[0][1].post_send(SendRequest::read(0, Vec::new(), Default::default())).unwrap();
    server.next().ok().unwrap();
    for _ in 0..2 {
        for [_, qp] in &pairs {
            srq.post_recv(RecvRequest::new(0, vec![0])).unwrap();
            assert_eq!(server.next().ok().unwrap().qp, qp.id());
        }
    }
    srq.post_recv(RecvRequest::new(0, vec![0])).unwrap();
    assert!(srq.len() == 1 && pairs.iter().all(|[_, qp]| qp.state() == QpState::ReadyToSend));
}

#[test]
fn a_receive_that_goes_straight_to_a_waiting_client_counts_against_the_low_water_mark() {
    let (server, srq, _pairs) = herd(1);
    let events = server.pd.device().events();
    srq.set_low_water(1);
    srq.post_recv(RecvRequest::new(0, vec![0])).unwrap();
    assert!(matches!(finish(events.next()), Some(Event::SrqLowWater { .. })));
}
