//! Real sockets under strain.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use iwarp_harness::{Config, Frame};
use iwarp_tests::endpoint::{Endpoint, defaults, pattern};
use iwarp_tests::scaled;
use rnic_sim::{Error, SendRequest, Stage};

#[test]
fn both_ends_flood_writes_and_reads_through_tiny_buffers() {
    let options = defaults().socket_buffer(Some(4096)).mss(Some(536));
    let (client, server) = Endpoint::pair_with(&options, &options);
    let data = pattern(20_000);
    let regions = [&server, &client].map(|end| end.region(data.len()));
    for _ in 0..scaled(1, 50) {
        for id in 0..20 {
            for (end, region) in [&client, &server].into_iter().zip(&regions) {
                end.post(SendRequest::write(id, data.clone(), region.remote()).unsignaled());
                end.post(SendRequest::read(id, vec![0; data.len()], region.remote()));
            }
        }
        (0..20).for_each(|_| assert!(client.next().into_data() == data && server.next().into_data() == data));
    }
}

#[test]
fn a_read_of_memory_that_is_being_rewritten_has_good_crcs() {
    let (client, server) = Endpoint::pair_with(&defaults(), &defaults().socket_buffer(Some(65_536)));
    let (region, stop) = (server.region(1 << 20), AtomicBool::new(false));
    let results = std::thread::scope(|scope| {
        scope.spawn(|| {
            for value in (0..=255).cycle().take_while(|_| !stop.load(Relaxed)) {
                region.with_mut(|bytes| bytes[..].copy_from_slice(&vec![value; 1 << 20]));
                std::thread::yield_now();
            }
        });
        let results = Vec::from_iter((0..scaled(20, 2000)).map(|_| {
            client.post(SendRequest::read(0, vec![0; 1 << 20], region.remote()));
            client.next().result
        }));
        stop.store(true, Relaxed);
        results
    });
    assert!(results.iter().all(Result::is_ok));
}

#[test]
fn nothing_lands_after_a_revoke_during_a_flood() {
    for round in 0..scaled(20, 2000) {
        let options = defaults().crc(round % 2 == 0);
        let (client, server) = Endpoint::pair_with(&options, &options);
        let region = server.region(200_000);
        (1..=40).for_each(|value| client.post(SendRequest::write(0, vec![value; 200_000], region.remote())));
        while region.with(|bytes| bytes[0] == 0) {
            std::thread::yield_now();
        }
        region.revoke();
        let frozen = region.to_vec();
        client.post(SendRequest::write(0, "z", region.remote()));
        client.failure();
        assert!(region.to_vec() == frozen);
    }
}

#[test]
fn a_peer_that_never_reads_its_responses_holds_up_nobody_and_times_out() {
    let options = defaults().peer_timeout(Some(Duration::from_millis(500)));
    let (server, mut hog) = Endpoint::accepting(&options, &Config::default());
    let region = server.region(64 << 20);
    hog.send_all(vec![Frame::read(region.remote(), 64 << 20, region.remote()); 32]);
    let (good, qp) = (Endpoint::default(), server.pd.create_qp(&server.cq).unwrap());
    iwarp_tests::endpoint::join(&good.qp, &defaults(), &qp, &defaults());
    good.run(SendRequest::write(0, "still served", region.remote()));
    good.round_trip();
    assert!(matches!(server.failure(), Error::TimedOut(Stage::Transfer)));
}

/// Counted in work, not in time: the small one gets many turns during one long message.
#[test]
fn a_bulk_transfer_does_not_starve_a_small_one_on_the_same_queues() {
    let (client, server) = Endpoint::pair();
    let (small, other) = (client.pd.create_qp(&client.cq).unwrap(), server.pd.create_qp(&server.cq).unwrap());
    iwarp_tests::endpoint::join(&small, &defaults(), &other, &defaults());
    let (source, sink) = (client.region(256 << 20), server.region(256 << 20));
    client.post(SendRequest::write(0, source.slice(..).unwrap(), sink.remote()));
    for _ in 0..5 {
        small.post_send(SendRequest::read(0, vec![0; 8], sink.remote())).unwrap();
        assert_eq!(client.next().ok().unwrap().qp, small.id());
    }
}
