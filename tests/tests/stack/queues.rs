//! Work queues, shared receive queues and completion queues, at their limits.

use iwarp_tests::endpoint::{Endpoint, defaults, finish, join};
use rnic_sim::{Buffer, Cause, Error, Event, QpState, RecvRequest, RemoteAddress, SendRequest};

#[test]
fn a_refused_request_comes_back_and_harms_nothing() {
    let (mut client, server) = (Endpoint::default(), Endpoint::default());
    client.qp = client.pd.qp_builder(&client.cq).send_depth(2).recv_depth(0).build().unwrap();
    assert!(matches!(
        client.qp.post_send(SendRequest::send(0, "early")).unwrap_err().error,
        Error::NotConnected
    ));
    join(&client.qp, &defaults(), &server.qp, &defaults());
    let nowhere = RemoteAddress::default();
    let huge = client.region(1 << 28);
    for wrong in [
        SendRequest::read(0, "read-only", nowhere),
        SendRequest::write(0, "", nowhere).solicited(),
        SendRequest::atomic_into(0, vec![0; 4], nowhere, rnic_sim::Atomic::fetch_add(1)),
        SendRequest::send(0, Buffer::list((0..16).map(|_| huge.slice(..).unwrap()))),
    ] {
        assert!(matches!(client.qp.post_send(wrong).unwrap_err().error, Error::InvalidArgument(_)));
    }
    let refused = client.qp.post_recv(RecvRequest::new(0, vec![5; 3])).unwrap_err();
    assert!(matches!(refused.error, Error::QueueFull) && refused.request.into_buffer().into_vec() == [5; 3]);

    (0..3).for_each(|id| server.receive(id, 1));
    let refused =
        client.qp.post_send_list((0..4).map(|id| SendRequest::send(id, vec![id as u8]))).unwrap_err();
    assert!(matches!(refused.error, Error::QueueFull) && client.qp.send_room() == 0);
    let [third, fourth] = refused.request.try_into().unwrap();
    assert_eq!((client.next().id, fourth.into_buffer().into_vec()), (0, vec![3]));
    client.post(third);
    assert_eq!([(); 3].map(|()| server.next().into_data()[0]), [0, 1, 2]);
}

#[test]
fn each_limit_can_be_reached_and_not_passed() {
    let Endpoint { pd, cq, .. } = Endpoint::default();
    let limits = pd.device().limits();
    for (over, fits) in [(0, true), (1, false)] {
        assert_eq!(pd.device().create_cq(limits.cq_capacity + over).is_ok(), fits);
        assert_eq!(pd.create_srq(limits.queue_depth + over).is_ok(), fits);
        assert_eq!(pd.qp_builder(&cq).send_depth(limits.queue_depth + over).build().is_ok(), fits);
        let depths = defaults().read_depths(limits.read_depth + over as u16, limits.read_depth);
        assert_eq!(pd.device().listen("127.0.0.1:0", &depths).is_ok(), fits);
    }
}

#[test]
fn a_shared_receive_queue_serves_many_warns_once_and_outlives_a_connection() {
    let Endpoint { pd, cq, .. } = Endpoint::default();
    let (srq, events) = (pd.create_srq(4).unwrap(), pd.device().events());
    (0..4).for_each(|id| srq.post_recv(RecvRequest::new(id, vec![0; 1])).unwrap());
    assert!(matches!(srq.post_recv(RecvRequest::new(4, vec![0; 1])).unwrap_err().error, Error::QueueFull));
    srq.set_low_water(3);
    let pairs = [(); 3].map(|()| (Endpoint::default(), pd.qp_builder(&cq).srq(&srq).build().unwrap()));
    for (id, (client, qp)) in (0..).zip(&pairs) {
        join(&client.qp, &defaults(), qp, &defaults());
        client.run(SendRequest::send(0, "x"));
        let received = cq.wait();
        assert_eq!((received.id, received.qp, srq.low_water()), (id, qp.id(), if id == 0 { 3 } else { 0 }));
    }
    pairs[0].1.abort();
    assert!(matches!(finish(events.next()), Some(Event::SrqLowWater { srq: id, .. }) if id == srq.id()));
    assert!(matches!(finish(events.next()), Some(Event::QpFailed { qp, .. }) if qp == pairs[0].1.id()));
    assert!(cq.poll().is_none() && srq.drain().len() == 1);
}

#[test]
fn a_send_waits_for_a_post_to_the_shared_queue() {
    let (client, Endpoint { pd, cq, .. }) = (Endpoint::default(), Endpoint::default());
    let (srq, region) =
        (pd.create_srq(1).unwrap(), pd.register(vec![0], rnic_sim::Access::REMOTE_WRITE).unwrap());
    let qp = pd.qp_builder(&cq).srq(&srq).build().unwrap();
    join(&client.qp, &defaults(), &qp, &defaults().receive_wait(std::time::Duration::MAX));
    client
        .qp
        .post_send_list([SendRequest::write(0, "w", region.remote()), SendRequest::send(0, "x")])
        .unwrap();
    while region.to_vec() != b"w" {
        assert!(cq.poll().is_none());
    }
    srq.post_recv(RecvRequest::new(0, vec![0; 1])).unwrap();
    assert_eq!(cq.wait().into_data(), b"x");
}

#[test]
fn an_overrun_stops_its_own_queue_pair_alone_and_loses_no_buffer() {
    let (bystander, other) = Endpoint::pair();
    let (pd, client) = (&bystander.pd, Endpoint::default());
    let (small, events) = (pd.device().create_cq(2).unwrap(), pd.device().events());
    let qp = pd.create_qp(&small).unwrap();
    qp.post_recv_list((0..5).map(|id| RecvRequest::new(id, vec![0; 1]))).unwrap();
    join(&client.qp, &defaults(), &qp, &defaults());
    (0..3).for_each(|id| client.post(SendRequest::send(id, "x")));

    assert_eq!(client.failure().cause(), Some(Cause::LOCAL_CATASTROPHIC));
    assert!(matches!(finish(qp.closed()), Err(Error::CqOverrun)));
    assert!(matches!(finish(events.next()), Some(Event::CqOverrun { cq, .. }) if cq == small.id()));
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| small.poll()).map(|done| done.id)), [0, 1, 2, 3, 4]);
    bystander.round_trip();
    assert_eq!(other.qp.state(), QpState::ReadyToSend);
}

#[test]
fn sends_and_receives_can_complete_on_different_queues() {
    let (mut client, server) = (Endpoint::default(), Endpoint::default());
    let receives = client.pd.device().create_cq(1).unwrap();
    client.qp = client.pd.qp_builder(&client.cq).recv_cq(&receives).build().unwrap();
    client.receive(7, 1);
    join(&client.qp, &defaults(), &server.qp, &defaults());
    server.run(SendRequest::send(0, "x"));
    client.round_trip();
    assert_eq!(receives.wait().id, 7);
}

#[test]
fn one_connections_flush_leaves_room_for_the_others() {
    let (client, server) = Endpoint::pair();
    server.cq.resize(2).unwrap();
    let failing = server.pd.create_qp(&server.cq).unwrap();
    failing.post_recv_list((0..4).map(|id| RecvRequest::new(id, vec![0; 1]))).unwrap();
    failing.abort();
    server.receive(4, 1);
    client.run(SendRequest::send(0, "x"));
    client.round_trip();
    assert_eq!([0; 5].map(|_| server.next().result.is_ok()), [false, false, false, false, true]);
    assert!(server.qp.error().is_none());
}

#[test]
fn a_shared_receive_holds_its_slot_until_its_completion_is_taken() {
    let (client, Endpoint { pd, cq, .. }) = (Endpoint::default(), Endpoint::default());
    let srq = pd.create_srq(1).unwrap();
    let (qp, post) = (pd.qp_builder(&cq).srq(&srq).build().unwrap(), || {
        srq.post_recv(RecvRequest::new(0, vec![0; 1])).is_ok()
    });
    join(&client.qp, &defaults(), &qp, &defaults());
    assert!(post());
    client.run(SendRequest::send(0, "x"));
    client.round_trip();
    assert!(srq.is_empty() && !post());
    cq.wait().result.unwrap();
    assert!(post() && srq.drain().len() == 1 && post());
}

#[test]
fn a_growing_queue_takes_all_that_a_default_queue_pair_can_post() {
    let (mut client, server) = (Endpoint::default(), Endpoint::default());
    client.cq = client.pd.device().create_growing_cq();
    client.qp = client.pd.create_qp(&client.cq).unwrap();
    let (client, server) = client.joined(server, &defaults());
    let region = server.region(1);
    (0..256).for_each(|id| client.post(SendRequest::write(id, "x", region.remote())));
    server.round_trip();
    assert_eq!((client.cq.capacity(), client.qp.send_room()), (usize::MAX, 0));
    (0..256).for_each(|id| assert_eq!(client.next().ok().unwrap().id, id));
}

#[test]
fn room_comes_when_an_unsignaled_request_is_done_a_completion_is_taken_or_the_connection_ends() {
    let mut client = Endpoint::default();
    client.qp = client.pd.qp_builder(&client.cq).send_depth(1).build().unwrap();
    let (client, server) =
        client.joined(Endpoint::default(), &defaults().receive_wait(std::time::Duration::MAX));
    finish(client.qp.room());
    let no_room_until = |event: &dyn Fn()| {
        let mut room = client.qp.room();
        assert!(room.wait_timeout(std::time::Duration::ZERO).is_none() && client.qp.send_room() == 0);
        let waiter = std::thread::spawn(|| finish(room));
        event();
        waiter.join().unwrap();
    };
    client.post(SendRequest::send(0, vec![0; 32 << 20]).unsignaled());
    no_room_until(&|| server.receive(0, 32 << 20));
    client.post(SendRequest::write(0, "", RemoteAddress::default()));
    no_room_until(&|| _ = client.next());
    client.post(SendRequest::write(0, "", RemoteAddress::default()));
    no_room_until(&|| client.qp.abort());
}

#[tokio::test]
async fn a_queue_is_idle_once_it_is_empty_and_all_its_queue_pairs_are_over() {
    let (client, server) = Endpoint::pair();
    let receives = server.pd.device().create_growing_cq();
    assert!(receives.next_or_idle().await.is_none());
    let second = server.pd.qp_builder(&server.cq).recv_cq(&receives).build().unwrap();
    server.receive(7, 1);
    client.qp.disconnect();
    assert_eq!(server.cq.next_or_idle().await.unwrap().id, 7);
    for cq in [&server.cq, &receives] {
        assert!(tokio::time::timeout(std::time::Duration::ZERO, cq.next_or_idle()).await.is_err());
    }
    let idle =
        async { tokio::join!(server.cq.next_or_idle(), receives.next_or_idle(), async { drop(second) }) };
    assert!(matches!(
        tokio::time::timeout(iwarp_tests::endpoint::PATIENCE, idle).await,
        Ok((None, None, ()))
    ));
}

#[test]
fn no_event_of_a_large_teardown_is_lost() {
    let Endpoint { pd, cq, .. } = Endpoint::default();
    let events = pd.device().events();
    let ids =
        Vec::from_iter((0..iwarp_tests::scaled(50_000, 500_000)).map(|_| pd.create_qp(&cq).unwrap().id()));
    for id in ids {
        assert!(matches!(finish(events.next()), Some(Event::QpFailed { qp, .. }) if qp == id));
    }
}

#[test]
fn events_end_with_their_device() {
    let events = Endpoint::default().pd.device().events();
    assert!(matches!(finish(events.next()), Some(Event::QpFailed { .. })) && finish(events.next()).is_none());
}

#[test]
fn a_shared_receive_queue_resizes_down_to_what_it_holds() {
    let srq = Endpoint::default().pd.create_srq(1).unwrap();
    let post = || srq.post_recv(RecvRequest::new(0, vec![0; 8])).is_ok();
    assert!(post() && !post());
    srq.resize(3).unwrap();
    assert!(post() && srq.resize(1).is_err() && srq.depth() == 3);
    srq.resize(2).unwrap();
    assert!(!post());
}

#[test]
fn completions_carry_a_time_once_their_queue_has_a_clock() {
    let (client, server) = Endpoint::pair();
    let region = server.region(8);
    let write = || client.run(SendRequest::write(0, vec![1], region.remote())).timestamp;
    assert_eq!(write(), 0);
    client.cq.set_clock(|| 42);
    assert_eq!(write(), 42);
}
