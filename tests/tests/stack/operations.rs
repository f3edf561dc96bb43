//! Sends, Writes and Reads between two endpoints.

use iwarp_harness::{Config, Field, Frame, Opcode};
use iwarp_tests::endpoint::{Endpoint, PATIENCE, all_rights, defaults, pattern};
use rnic_sim::{Buffer, Cause, CompletionKind, RecvRequest, RemoteAddress, SendRequest, Stag};

const SOMEWHERE: RemoteAddress = RemoteAddress::new(Stag(7), 0);

#[test]
fn every_size_crosses_under_every_framing() {
    for (crc, markers) in [(true, false), (false, false), (true, true), (false, true)] {
        let options = defaults().crc(crc).markers(markers);
        let (client, server) = Endpoint::pair_with(&options, &options);
        for len in [0, 1, 2, 3, 493, 16_384, 65_536, 3_000_001] {
            let (region, data) = (server.region(len), pattern(len));
            server.receive(0, len + 1);
            assert_eq!(client.run(SendRequest::write(1, data.clone(), region.remote())).len, len);
            assert!(client.run(SendRequest::read(2, vec![0; len], region.remote())).into_data() == data);
            client.run(SendRequest::send(3, data.clone()));
            assert!(server.next().into_data() == data && region.to_vec() == data);
        }
    }
}

#[test]
fn lists_gather_and_scatter_and_come_back_whole() {
    let (client, server) = Endpoint::pair();
    let (data, sink) = (pattern(90_000), server.region(50_000));
    let source = client.pd.register(data.clone(), all_rights()).unwrap();
    let scatter =
        Buffer::list([vec![0; 39_999].into(), Buffer::empty(), sink.slice(..).unwrap(), vec![0; 1].into()]);
    server.qp.post_recv(RecvRequest::new(0, scatter)).unwrap();
    let gather = Buffer::list([
        Buffer::inline(&data[..5]),
        source.slice(5..70_000).unwrap(),
        data[70_000..].to_vec().into(),
    ]);
    assert_eq!(client.run(SendRequest::send(0, gather)).buffer.into_parts().len(), 3);
    assert!(server.next().into_data() == data && sink.to_vec() == data[39_999..89_999]);
}

#[test]
fn requests_complete_in_posting_order_and_reads_keep_to_the_ord() {
    let (client, mut peer) = Endpoint::connecting(&defaults().read_depths(1, 2), &Config::default());
    let read = |id| SendRequest::read(id, vec![0; 1], SOMEWHERE + id);
    client
        .qp
        .post_send_list([
            read(0),
            SendRequest::send(1, "a"),
            read(2),
            read(3),
            SendRequest::send(4, "b").fence(),
        ])
        .unwrap();
    let (first, _, second) = (
        peer.expect_read_request().unwrap(),
        peer.expect_send().unwrap(),
        peer.expect_read_request().unwrap(),
    );
    // An answer to a Read of the peer's shows that nothing else was on its way.
    peer.read(SOMEWHERE, 0).unwrap();
    assert!(client.cq.poll().is_none());
    peer.serve(&first, &[0]);
    let third = peer.expect_read_request().unwrap();
    peer.serve(&second, &[2]);
    peer.read(SOMEWHERE, 0).unwrap();
    peer.serve(&third, &[3]);
    assert_eq!(peer.expect_send().unwrap(), b"b");
    assert_eq!([(); 5].map(|()| client.next().ok().unwrap().id), [0, 1, 2, 3, 4]);
}

#[test]
fn more_reads_than_the_ird_are_a_violation() {
    let (server, mut peer) = Endpoint::accepting(&defaults().read_depths(2, 0), &Config::default());
    let region = server.region(8);
    peer.send_all(vec![Frame::read(SOMEWHERE, 8, region.remote()); 3]);
    peer.expect_terminate(&[Cause::NO_BUFFER]).unwrap();
}

#[test]
fn a_peer_is_served_while_the_application_does_nothing() {
    let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
    let region = server.region(4);
    // Even if it was polling until a moment ago.
    for round in 0..5 {
        (0..1000).for_each(|_| assert!(server.cq.poll().is_none()));
        let _ = peer.send(Frame::write(region.remote(), [round; 4]));
        assert_eq!(peer.read(region.remote(), 4).unwrap(), [round; 4]);
    }
}

#[test]
fn a_burst_of_posts_leaves_without_a_poll() {
    let (client, mut peer) = Endpoint::connecting(&defaults(), &Config::default());
    (0..200).for_each(|id| client.post(SendRequest::send(id, Buffer::inline(&[id as u8])).unsignaled()));
    (0..200).for_each(|id| assert_eq!(peer.expect_send().unwrap(), [id]));
}

#[test]
fn a_hole_in_a_message_never_shows_the_buffers_old_bytes() {
    let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
    server.qp.post_recv(RecvRequest::new(0, b"old secret".to_vec())).unwrap();
    let _ = peer.send(Frame::send("new").set(Field::MessageOffset, 7));
    assert_eq!(server.next().into_data(), b"\0\0\0\0\0\0\0new");
}

#[test]
fn holes_cannot_have_more_than_16_mib_zeroed() {
    let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
    (0..3).for_each(|id| server.receive(id, 8 << 20));
    peer.send_all([0; 3].map(|_| Frame::send("").set(Field::MessageOffset, 8 << 20)));
    peer.expect_terminate(&[rnic_sim::Cause::INVALID_OFFSET]).unwrap();
    assert_eq!([0; 3].map(|_| server.next().result.is_ok()), [true, true, false]);
}

#[test]
fn a_read_response_of_the_wrong_length_fails_the_read() {
    for len in [7, 9] {
        let (client, mut peer) = Endpoint::connecting(&defaults(), &Config::default());
        client.post(SendRequest::read(0, vec![0; 8], SOMEWHERE));
        let request = peer.expect_read_request().unwrap();
        peer.serve(&request, &vec![1; len]);
        peer.expect_terminate(&[Cause::BOUNDS, Cause::OPERATION_UNSPECIFIED]).unwrap();
        assert!(client.next().result.is_err());
    }
}

#[test]
fn a_send_may_wait_for_its_receive_but_not_for_ever() {
    let (server, mut peer) = Endpoint::accepting(&defaults().receive_wait(PATIENCE), &Config::default());
    let region = server.region(1);
    peer.send_all([Frame::write(region.remote(), [1]), Frame::send("early")]);
    while region.to_vec() != [1] {
        assert!(server.cq.poll().is_none());
    }
    server.receive(0, 5);
    assert_eq!(server.next().into_data(), b"early");

    let brief = defaults().receive_wait(std::time::Duration::from_millis(20));
    let (_server, mut peer) = Endpoint::accepting(&brief, &Config::default());
    let _ = peer.send(Frame::send("unwanted"));
    peer.expect_terminate(&[Cause::NO_BUFFER]).unwrap();
}

#[test]
fn immediate_data_follows_its_write_on_the_wire_and_at_the_peer() {
    let (client, mut peer) = Endpoint::connecting(&defaults(), &Config::default());
    client.run(SendRequest::write_with_immediate(0, "abc", SOMEWHERE, 0x0102_0304_0506_0708).solicited());
    client.run(SendRequest::immediate(0, 9));
    assert_eq!(peer.expect(&[Opcode::Write]).unwrap().payload, b"abc");
    assert_eq!(peer.expect(&[Opcode::ImmediateSolicited]).unwrap().payload, [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(peer.expect(&[Opcode::Immediate]).unwrap().header, Opcode::Immediate.untagged(2, None));
    assert_eq!(peer.violations(), []);

    let region = client.region(3);
    client.receive(5, 0);
    peer.send_all([Frame::write(region.remote(), "xyz"), Frame::immediate(77)]);
    let notice = client.next();
    assert_eq!((notice.kind, notice.immediate, notice.len), (CompletionKind::RecvImmediate, Some(77), 3));
}

#[test]
fn counters_count_each_kind() {
    let (client, server) = Endpoint::pair_with(&defaults().rtr([]), &defaults());
    let region = server.region(8);
    server.receive(0, 0);
    client.run(SendRequest::write(0, "12345678", region.remote()));
    client.run(SendRequest::send(0, ""));
    client.run(SendRequest::atomic(0, region.remote(), rnic_sim::Atomic::fetch_add(1)));
    client.round_trip();
    let sent = client.qp.counters().sent;
    assert_eq!(
        [sent.writes, sent.sends, sent.atomics, sent.reads, sent.fpdus, sent.bytes],
        [1, 1, 1, 1, 4, 28 + 24 + 76 + 52]
    );
    assert_eq!(server.qp.counters().received, sent);
}
