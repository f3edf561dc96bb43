//! Alone in its process, so that every thread's allocations count.

use iwarp_tests::endpoint::{Endpoint, defaults};
use iwarp_tests::heap::Counting;
use rnic_sim::{Atomic, Buffer, RecvRequest, SendRequest};

#[global_allocator]
static HEAP: Counting = Counting::new();

#[test]
fn the_steady_data_path_allocates_nothing() {
    for options in [defaults(), defaults().crc(false), defaults().markers(true)] {
        let (client, server) = Endpoint::pair_with(&options, &options);
        let (local, remote) = (client.region(100_000), server.region(100_000));
        let allocations_in_100_rounds = || {
            let before = HEAP.allocations();
            for len in [64, 100_000].into_iter().cycle().take(100) {
                let data = || local.slice(..len).unwrap();
                server.qp.post_recv(RecvRequest::new(0, remote.slice(..).unwrap())).unwrap();
                client.post(SendRequest::write(0, Buffer::inline(b"small"), remote.remote()).unsignaled());
                client.post(SendRequest::write(0, data(), remote.remote()));
                client.post(SendRequest::send(0, data()));
                client.post(SendRequest::read(0, data(), remote.remote()));
                client.post(SendRequest::atomic(0, remote.remote(), Atomic::fetch_add(1)));
                // One end polls, and the other blocks.
                std::iter::repeat_with(|| client.cq.poll())
                    .flatten()
                    .take(4)
                    .for_each(|done| done.result.unwrap());
                server.next().result.unwrap();
            }
            HEAP.allocations() - before
        };
        // Queues and buffers grow to their working size first.
        assert!((0..10).any(|_| allocations_in_100_rounds() == 0));
    }
}
