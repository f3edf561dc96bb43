//! What the device offers to a layer that imitates hardware, or checks a program against it.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::task::Wake;

use iwarp_tests::endpoint::{Endpoint, PATIENCE, all_rights, defaults};
use rnic_sim::{Buffer, Error, QpBuilder, RecvRequest, RegionOptions, SendRequest};

/// A connected client and server, whose queue pair has these settings.
fn pair_with_server(settings: impl FnOnce(QpBuilder) -> QpBuilder) -> (Endpoint, Endpoint) {
    let mut server = Endpoint::default();
    server.qp = settings(server.pd.qp_builder(&server.cq)).build().unwrap();
    Endpoint::default().joined(server, &defaults().receive_wait(PATIENCE))
}

#[test]
fn an_unregistered_buffer_fails_in_its_turn_on_either_queue() {
    let (client, server) = Endpoint::pair();
    let region = server.region(8);
    let write = |id, buffer| SendRequest::write(id, buffer, region.remote());
    let list = [write(1, Buffer::inline(b"x")), write(2, Buffer::unregistered(8)), write(3, Buffer::empty())];
    client.qp.post_send_list(list).unwrap();
    let [before, bad, after] = [(); 3].map(|()| client.next());
    assert!(before.result.is_ok() && after.flushed);
    assert!(matches!((bad.id, bad.result, bad.flushed), (2, Err(Error::LocalProtection), false)));

    let (client, server) = Endpoint::pair();
    server.qp.post_recv(RecvRequest::new(4, Buffer::unregistered(8))).unwrap();
    client.post(SendRequest::send(5, "hello"));
    let bad = server.next();
    assert!(matches!((bad.id, bad.result, bad.flushed), (4, Err(Error::LocalProtection), false)));
}

#[test]
fn a_send_is_unreported_until_its_own_completion_or_a_later_one_is_taken() {
    let (client, server) = Endpoint::pair();
    let region = server.region(8);
    let write = || SendRequest::write(0, "x", region.remote());
    let list = [write().unsignaled(), write(), write().unsignaled(), write(), write().unsignaled()];
    client.qp.post_send_list(list).unwrap();
    for unreported in [5, 3] {
        assert_eq!(client.qp.unreported_sends(), unreported);
        client.next();
    }
    assert_eq!(client.qp.unreported_sends(), 1);
}

#[test]
fn checking_a_list_posts_nothing() {
    let (client, _server) = Endpoint::pair();
    let sends = |count| (0..count).map(|id| SendRequest::send(id, "x")).collect::<Vec<_>>();
    let misused = SendRequest::write(1, "x", Default::default()).solicited();
    assert!(client.qp.check_send_list(&sends(256)).is_ok());
    assert!(matches!(client.qp.check_send_list(&sends(257)), Err(Error::QueueFull)));
    let list = [SendRequest::send(0, "x"), misused];
    assert!(matches!(client.qp.check_send_list(&list), Err(Error::InvalidArgument(_))));
    assert_eq!(client.qp.send_room(), 256);
}

#[test]
fn a_chosen_number_is_the_low_half_of_a_new_id() {
    let old = Endpoint::default();
    let builder = old.pd.qp_builder(&old.cq).number(old.qp.id() as u32);
    let [first, second] = [(); 2].map(|()| builder.build().unwrap().id());
    assert!(first != second && first != old.qp.id() && second != old.qp.id());
    assert_eq!([first as u32, second as u32], [old.qp.id() as u32; 2]);
}

#[test]
fn the_first_send_that_finds_no_receive_wakes_the_waker() {
    struct Bell(mpsc::Sender<()>);
    impl Wake for Bell {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }
    let (bell, rings) = mpsc::channel();
    let (client, server) = pair_with_server(|qp| qp.on_missing_receive(Arc::new(Bell(bell)).into()));
    server.receive(1, 8);
    client.run(SendRequest::send(1, "awaited"));
    assert!(server.next().result.is_ok() && rings.try_recv().is_err());
    client.run(SendRequest::send(2, "early"));
    rings.recv_timeout(PATIENCE).unwrap();
    server.receive(2, 8);
    assert_eq!(server.next().data(), Some(&b"early"[..]));
}

#[test]
fn a_probe_sees_each_access_and_can_refuse_it() {
    static WRITTEN: AtomicUsize = AtomicUsize::new(0);
    fn only_writes(bytes: NonNull<[u8]>, is_written: bool) -> bool {
        WRITTEN.fetch_add(if is_written { bytes.len() } else { 0 }, SeqCst);
        is_written
    }
    let mut memory = [0u8; 16];
    let (client, server) = Endpoint::pair();
    let options = RegionOptions::new(all_rights()).probe(only_writes);
    // SAFETY: the memory outlives the region, and is not looked at meanwhile.
    let region = unsafe { server.pd.register_raw(NonNull::from(&mut memory).cast(), 16, options) }.unwrap();
    client.run(SendRequest::write(1, "hello", region.remote()));
    client.post(SendRequest::read(2, vec![0; 5], region.remote()));
    assert!(client.next().result.is_err());
    drop(region);
    assert_eq!((&memory[..5], WRITTEN.load(SeqCst)), (&b"hello"[..], 5));
}
