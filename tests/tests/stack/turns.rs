//! What one turn at a queue pair may assume, and what happens between turns.

use std::time::Duration;

use iwarp_harness::{Config, Frame, Opcode};
use iwarp_tests::endpoint::{Endpoint, defaults, pattern};
use iwarp_tests::process::{eventually, thread_processor_time};
use rnic_sim::{Access, Cause, Error, RecvRequest, SendRequest};

#[test]
fn each_segment_of_one_read_is_checked_against_its_own_stag() {
    let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
    let [first, second] = [(); 2].map(|()| server.region(1));
    server.receive(0, 0);
    let frames = [
        Frame::write(first.remote(), "a"),
        Frame::write(second.remote(), "b"),
        Frame::send_with_invalidate("", second.stag()),
        Frame::write(second.remote(), "c"),
    ];
    let bytes = frames.map(|frame| peer.encode(frame).1).concat();
    peer.send_bytes(&bytes);
    peer.close();
    assert_eq!(server.failure().cause(), Some(Cause::INVALID_STAG));
    assert_eq!([first.to_vec(), second.to_vec()], [b"a", b"b"]);
}

#[test]
fn a_thread_that_blocks_sleeps_whatever_its_connection_waits_for() {
    const WAIT: Duration = Duration::from_millis(300);
    let options = defaults().receive_wait(Duration::MAX);
    let (server, mut peer) = Endpoint::accepting(&options, &Config::default());
    let sleeps = || {
        let before = thread_processor_time();
        server.cq.wait_timeout(WAIT).is_none() && thread_processor_time() - before < WAIT / 10
    };
    assert!(sleeps(), "when idle");
    let _ = peer.send(Frame::send("waits for a receive"));
    assert!(sleeps(), "while a Send waits");
    assert_eq!(server.qp.counters().sent.fpdus, 1, "a peer that is not held up gets no heartbeat");
    let _ = peer.send(Frame::send("stays in the socket"));
    assert!(sleeps(), "with unread input");
    peer.close();
    assert!(sleeps(), "after the peer's FIN");
}

#[test]
fn an_earlier_timer_replaces_a_later_one() {
    let options = defaults().close_timeout(Duration::from_secs(3600)).receive_wait(Duration::from_millis(20));
    let (server, mut peer) = Endpoint::accepting(&options, &Config::default());
    server.qp.disconnect();
    let _ = peer.send(Frame::send("never received"));
    eventually(|| server.qp.error().is_some_and(|error| error.cause() == Some(Cause::NO_BUFFER)));
}

#[test]
fn a_timer_that_runs_while_bytes_are_in_flight_reports_no_loss() {
    let options = defaults().receive_wait(Duration::MAX).socket_buffer(Some(16 << 10));
    let (client, server) = Endpoint::pair_with(&options, &options);
    [&client, &server].iter().for_each(|end| end.post(SendRequest::send(0, pattern(2 << 20))));
    assert!(client.cq.wait_timeout(Duration::from_millis(400)).is_none());
    assert_eq!(client.qp.counters().lost_bytes, 0);
}

#[test]
fn fpdus_are_as_long_as_the_mss_allows() {
    let (client, server) = Endpoint::pair();
    let (region, before) = (server.region(4096), client.qp.counters().sent.fpdus);
    client.run(SendRequest::write(0, pattern(4096), region.remote()));
    assert_eq!(client.qp.counters().sent.fpdus, before + 1);
}

#[test]
fn posting_receives_lets_the_sends_that_wait_in_before_it_returns() {
    let (server, mut peer) = Endpoint::accepting(&defaults().receive_wait(Duration::MAX), &Config::default());
    let before = server.qp.counters().received;
    let bytes = ["a", "b"].map(|text| peer.encode(Frame::send(text)).1).concat();
    peer.send_bytes(&bytes);
    eventually(|| server.qp.counters().received.bytes == before.bytes + bytes.len() as u64);
    server.receive(0, 1);
    assert_eq!(server.qp.counters().received.sends, before.sends + 1);
    server.qp.post_recv_list([RecvRequest::new(0, vec![0])]).unwrap();
    assert_eq!(server.qp.counters().received.sends, before.sends + 2);
}

#[test]
fn a_queue_pair_that_never_connected_flushes_requests_once_it_has_ended() {
    let end = Endpoint::default();
    let refused = end.qp.post_send(SendRequest::send(0, "x")).unwrap_err();
    assert!(matches!(refused.error, Error::NotConnected) && end.qp.send_room() > 0);
    end.qp.abort();
    end.post(refused.request);
    assert!(end.next().flushed);
}

#[test]
fn a_connection_with_an_ord_of_0_refuses_reads() {
    let (client, mut peer) = Endpoint::connecting(&defaults().rtr([]).read_depths(1, 0), &Config::default());
    let at = client.pd.register(vec![0], Access::REMOTE_READ).unwrap().remote();
    let refused = client.qp.post_send(SendRequest::read(0, vec![0], at)).unwrap_err();
    assert!(refused.error.to_string().contains("its ORD is 0"));
    client.run(SendRequest::send(0, "x"));
    peer.expect(&[Opcode::Send]).unwrap();
}

#[test]
fn queues_name_their_ids_when_they_are_printed() {
    let Endpoint { qp, cq, .. } = Endpoint::default();
    assert_eq!(format!("{qp:?}"), format!("QueuePair {{ id: {}, state: Idle }}", qp.id()));
    assert_eq!(format!("{cq:?}"), format!("CompletionQueue {{ id: {}, .. }}", cq.id()));
}
