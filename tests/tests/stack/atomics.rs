//! RFC 7306 5.

use iwarp_harness::{Config, Field, Frame, Opcode};
use iwarp_tests::endpoint::{Endpoint, defaults, join};
use rnic_sim::{Atomic, Cause, RemoteAddress, SendRequest, Stag};

#[test]
fn atomics_from_many_queue_pairs_lose_no_update() {
    let first = Endpoint::default();
    let word = first.region(8);
    let mut seen: Vec<u64> = std::thread::scope(|scope| {
        let count = || {
            let (client, server) = (Endpoint::default(), Endpoint::on(&first.pd));
            join(&client.qp, &defaults(), &server.qp, &defaults());
            (0..250).for_each(|id| client.post(SendRequest::atomic(id, word.remote(), Atomic::fetch_add(1))));
            // Polling makes this thread carry them out, beside the other three.
            while server.qp.counters().received.atomics < 250 {
                server.cq.poll();
            }
            Vec::from_iter((0..250).map(|_| client.next().original.unwrap()))
        };
        [(); 4].map(|()| scope.spawn(count)).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    seen.sort_unstable();
    assert_eq!((seen, word.to_vec()), (Vec::from_iter(0..1000), 1000_u64.to_ne_bytes().to_vec()));
}

#[test]
fn a_request_is_laid_out_as_figure_4_and_shares_the_queue_and_the_ord_with_reads() {
    let (client, mut peer) = Endpoint::connecting(&defaults().rtr([]).read_depths(1, 1), &Config::default());
    let at = RemoteAddress::new(Stag(0x0a), 0x0b);
    client.post(SendRequest::read(0, Vec::new(), at));
    client.post(SendRequest::atomic(1, at, Atomic::FetchAdd { add: 0x0c, mask: 0x0d }));
    let read = peer.expect_read_request().unwrap();
    peer.read(at, 0).unwrap();
    peer.serve(&read, &[]);
    let request = peer.expect(&[Opcode::AtomicRequest]).unwrap();
    assert_eq!(request.header, Opcode::AtomicRequest.untagged(2, None));
    let words = [0, 2, 0x0a, 0, 0x0b, 0, 0x0c, 0, 0x0d, 0, 0, !0, !0_u32];
    assert_eq!(request.payload, words.map(u32::to_be_bytes).as_flattened());
    let _ = peer.send(
        Frame::untagged(Opcode::AtomicResponse, [0; 12])
            .set(Field::OriginalId, 2)
            .set(Field::OriginalData, 42),
    );
    assert_eq!([client.next().original, client.next().original], [None, Some(42)]);
}

#[test]
fn a_response_to_another_request_is_a_violation() {
    let (client, mut peer) = Endpoint::connecting(&defaults(), &Config::default());
    client.post(SendRequest::atomic(0, RemoteAddress::default(), Atomic::fetch_add(1)));
    peer.expect(&[Opcode::AtomicRequest]).unwrap();
    let _ = peer.send(Frame::untagged(Opcode::AtomicResponse, [0; 12]).set(Field::OriginalId, 99));
    peer.expect_terminate(&[Cause::OPERATION_UNSPECIFIED]).unwrap();
    assert!(client.next().result.is_err());
}

#[test]
fn it_is_the_address_that_must_be_aligned() {
    for operation in [Atomic::fetch_add(1), Atomic::compare_swap(0, 1)] {
        let (client, server) = Endpoint::pair();
        let options = rnic_sim::RegionOptions::new(rnic_sim::Access::REMOTE_ATOMIC).base(4);
        let region = server.pd.register(vec![0; 24], options).unwrap();
        client.run(SendRequest::atomic(0, region.remote(), operation));
        client.post(SendRequest::atomic(0, region.remote() + 12, operation));
        assert_eq!(
            [client.failure().cause(), server.failure().cause()],
            [Some(Cause::STREAM_CATASTROPHIC); 2]
        );
        assert_eq!(region.to_vec(), [1_u64, 0, 0].map(u64::to_ne_bytes).as_flattened());
    }
}

#[test]
fn the_extensions_get_the_checks_of_every_message() {
    let atomic = Frame::atomic(1, RemoteAddress::default(), Atomic::fetch_add(1));
    for frame in [atomic, Frame::untagged(Opcode::AtomicResponse, [0; 12]), Frame::immediate(1)] {
        for (field, cause) in [
            (Field::RdmapVersion, Cause::RDMAP_VERSION),
            (Field::Queue, Cause::UNEXPECTED_OPCODE),
            (Field::Msn, Cause::MSN_RANGE),
        ] {
            let (_server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
            let _ = peer.send(frame.clone().set(field, if field == Field::Msn { 9 } else { 2 }));
            peer.expect_terminate(&[cause]).unwrap();
        }
    }
}
