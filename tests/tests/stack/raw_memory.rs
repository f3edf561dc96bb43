//! Memory that its owner races on, as C programs do under DMA.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use iwarp_tests::endpoint::{Endpoint, all_rights, defaults};
use iwarp_tests::scaled;
use rnic_sim::{Atomic, Buffer, MemoryRegion, SendRequest};

/// Runs `peer` with a region over `words`, while another thread calls `owner` again and again.
fn race<const N: usize>(
    owner: impl Fn(&[AtomicU64; N]) + Sync,
    peer: impl FnOnce(&Endpoint, &MemoryRegion),
) -> [u64; N] {
    let (words, stop) = ([const { AtomicU64::new(0) }; N], AtomicBool::new(false));
    let (client, server) = Endpoint::pair_with(&defaults(), &defaults());
    // SAFETY: the words outlive the region, and are atomics.
    let region =
        unsafe { server.pd.register_raw(NonNull::from(&words).cast(), 8 * N, all_rights()) }.unwrap();
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                (0..10_000).for_each(|_| owner(&words));
                std::thread::yield_now();
            }
        });
        let _stop = Stop(&stop);
        peer(&client, &region);
    });
    drop(region);
    words.map(AtomicU64::into_inner)
}

/// Posts `count` requests, many at a time, and waits until the peer has acted on them.
fn flood(client: &Endpoint, count: usize, request: impl Fn(usize) -> SendRequest) {
    for batch in 0..count / 200 {
        client.qp.post_send_list((0..200).map(|index| request(200 * batch + index).unsignaled())).unwrap();
        client.round_trip();
    }
}

#[test]
fn an_aligned_word_is_never_seen_half_written() {
    for len in [2, 4, 8] {
        let is_whole = |[word]: &[AtomicU64; 1]| {
            let bytes = word.load(Relaxed).to_ne_bytes();
            assert!(bytes[..len].iter().all(|byte| *byte == bytes[0]), "{bytes:x?}");
        };
        race(is_whole, |client, region| {
            let write =
                |count| SendRequest::write(0, Buffer::inline(&[count as u8; 8][..len]), region.remote());
            flood(client, scaled(20_000, 2_000_000), write);
        });
    }
}

#[test]
fn the_end_of_a_write_lands_last() {
    let is_in_order = |words: &[AtomicU64; 64]| {
        let last = words[63].load(Acquire);
        assert!(words[0].load(Relaxed) >= last && words[62].load(Relaxed) >= last);
    };
    race(is_in_order, |client, region| {
        // A word that is copied bytewise may be seen torn, so the counts differ in one byte alone.
        for count in 0..=255 {
            client.run(SendRequest::write(0, u64::to_ne_bytes(count).repeat(64), region.remote()));
        }
        client.round_trip();
    });
}

#[test]
fn a_peers_atomics_and_the_owners_lose_no_update() {
    let (by_owner, count) = (AtomicU64::new(0), scaled(10_000, 1_000_000));
    let add = |[word]: &[AtomicU64; 1]| {
        word.fetch_add(1 << 24, Relaxed);
        by_owner.store(by_owner.load(Relaxed) + (1 << 24), Relaxed);
    };
    let [total] = race(add, |client, region| {
        flood(client, count, |_| SendRequest::atomic(0, region.remote(), Atomic::fetch_add(1)));
    });
    assert_eq!(total, by_owner.into_inner() + count as u64);
}
