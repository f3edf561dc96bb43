//! While a closure holds a region, only the queue pairs that need it pause.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use iwarp_tests::endpoint::{Endpoint, defaults, in_time, join, pattern};
use iwarp_tests::process::eventually;
use rnic_sim::{Atomic, Cause, Error, RecvRequest, SendRequest};

/// Posts a request, and returns once the server has read some of it.
fn arrives(client: &Endpoint, server: &Endpoint, request: SendRequest) {
    let before = server.qp.counters().received.bytes;
    client.post(request);
    eventually(|| server.qp.counters().received.bytes > before);
}

#[test]
fn a_closure_may_post_while_the_peer_writes_to_its_region() {
    in_time(|| {
        let (client, server) = Endpoint::pair();
        let region = server.pd.register(b"old".to_vec(), iwarp_tests::endpoint::all_rights()).unwrap();
        client.receive(1, 3);
        region.with(|bytes| {
            arrives(&client, &server, SendRequest::write(0, "new", region.remote()).unsignaled());
            server.run(SendRequest::send(0, region.slice(..).unwrap()));
            assert!(client.next().into_data() == b"old" && bytes == b"old" && region.to_vec() == b"old");
        });
        client.round_trip();
        assert_eq!(region.to_vec(), b"new");
    });
}

#[test]
fn only_the_users_of_a_region_wait_for_its_closure() {
    in_time(|| {
        let ((client, server), stranger) = (Endpoint::pair(), Endpoint::default());
        let (held, free, qp) = (server.region(8), server.region(8), server.pd.create_qp(&server.cq).unwrap());
        join(&stranger.qp, &defaults(), &qp, &defaults());
        held.with_mut(|bytes| {
            arrives(&client, &server, SendRequest::read(0, vec![0; 8], held.remote()));
            stranger.run(SendRequest::read(0, vec![0; 8], free.remote()));
            assert!(client.cq.poll().is_none());
            bytes.fill(7);
        });
        assert_eq!(client.next().into_data(), [7; 8]);
    });
}

#[test]
fn every_use_of_a_region_goes_on_in_order_after_its_closure() {
    for (options, len) in [(defaults(), 8), (defaults(), 1 << 20), (defaults().crc(false), 1 << 20)] {
        in_time(move || {
            let (client, server) = Endpoint::pair_with(&options, &options);
            let (region, data) = (server.region(len), pattern(len));
            let while_held =
                |request| region.with_mut(|bytes| (arrives(&client, &server, request), bytes.fill(0)).0);

            while_held(SendRequest::write(0, data.clone(), region.remote()).unsignaled());
            assert!(client.run(SendRequest::read(0, vec![0; len], region.remote())).into_data() == data);
            while_held(SendRequest::atomic(0, region.remote(), Atomic::fetch_add(1)));
            assert_eq!(client.next().original, Some(0));
            server.qp.post_recv(RecvRequest::new(0, region.slice(..).unwrap())).unwrap();
            while_held(SendRequest::send(0, data.clone()).unsignaled());
            assert!(server.next().into_data() == data);

            client.receive(0, len);
            region.with_mut(|bytes| {
                (server.post(SendRequest::send(0, region.slice(..).unwrap())), bytes.fill(9))
            });
            assert!(client.next().into_data() == vec![9; len]);
        });
    }
}

#[test]
fn closures_that_always_overlap_do_not_starve_a_write() {
    let (client, server) = Endpoint::pair();
    let (region, stop, begun) = (server.region(1), AtomicBool::new(false), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        // Each closure holds on until the other thread has begun its next, or is kept from doing so for long.
        let begun = &begun;
        let closure = move |_: &[u8]| {
            let (count, start) = (begun.fetch_add(1, Relaxed) + 1, Instant::now());
            eventually(|| begun.load(Relaxed) > count || start.elapsed() > Duration::from_millis(300));
        };
        for _ in 0..2 {
            let (region, stop) = (&region, &stop);
            scope.spawn(move || {
                while !stop.load(Relaxed) {
                    region.with(closure);
                }
            });
        }
        eventually(|| begun.load(Relaxed) > 10);
        client.post(SendRequest::write(0, "x", region.remote()).unsignaled());
        client.post(SendRequest::read(0, vec![0], region.remote()));
        let read = client.cq.wait_timeout(iwarp_tests::endpoint::PATIENCE);
        stop.store(true, Relaxed);
        assert_eq!(read.unwrap().into_data(), b"x");
    });
}

#[test]
fn closures_and_copies_of_different_threads_exclude_each_other() {
    let server = Endpoint::default();
    let (region, start) = (server.region(600_000), Barrier::new(3));
    let is_uniform = |bytes: &[u8]| bytes[0] == bytes[bytes.len() - 1];
    std::thread::scope(|scope| {
        scope.spawn(|| (start.wait(), (0..100).for_each(|value| region.with_mut(|bytes| bytes.fill(value)))));
        scope.spawn(|| {
            (start.wait(), (100..200).for_each(|value| region.write(0, &vec![value; 600_000]).unwrap()))
        });
        start.wait();
        assert!((0..100).all(|_| region.with(is_uniform) && is_uniform(&region.to_vec())));
    });
}

#[test]
fn a_closure_that_panics_lets_go_of_its_region() {
    let (client, server) = Endpoint::pair();
    let region = server.region(1);
    let write = SendRequest::write(0, "x", region.remote()).unsignaled();
    let closure = || {
        region.with_mut(|_| {
            arrives(&client, &server, write);
            panic!("on purpose")
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(closure)).is_err());
    client.round_trip();
    assert_eq!(region.to_vec(), b"x");
}

#[test]
fn a_revoke_inside_a_closure_stops_the_write_that_waits() {
    in_time(|| {
        let (client, server) = Endpoint::pair();
        let region = server.region(1);
        region.with(|_| {
            (arrives(&client, &server, SendRequest::write(0, "x", region.remote())), region.revoke())
        });
        assert_eq!((client.failure().cause(), region.to_vec()), (Some(Cause::INVALID_STAG), vec![0]));
    });
}

#[test]
fn a_region_that_discards_writes_takes_those_in_bounds_and_nothing_else() {
    type Last = fn(rnic_sim::RemoteAddress) -> SendRequest;
    let cases: [(Last, Cause); 3] = [
        (|at| SendRequest::write(0, "x", at + 300_000), Cause::BOUNDS),
        (|at| SendRequest::read(0, vec![0], at), Cause::SOURCE_INVALID_STAG),
        (|at| SendRequest::atomic(0, at, Atomic::fetch_add(1)), Cause::SOURCE_INVALID_STAG),
    ];
    for (last, cause) in cases {
        let (client, server) = Endpoint::pair();
        let region = server.region(300_000);
        assert!(region.discard_writes() == vec![0; 300_000] && region.is_valid());
        client.run(SendRequest::write(0, pattern(300_000), region.remote()));
        client.round_trip();
        assert!(
            matches!(region.read(0, &mut [0]), Err(Error::LocalProtection)) && region.with(<[u8]>::is_empty)
        );
        client.post(last(region.remote()));
        assert_eq!(server.failure().cause(), Some(cause));
    }
}
