//! Wakers, destructors and taps may call into the device, or panic.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::task::{Context, Wake, Waker};

use bytes::Bytes;
use iwarp_tests::endpoint::{Endpoint, PATIENCE, defaults, finish, in_time, join};
use rnic_sim::{Buffer, Device, Notify, QpState, QueuePair, RecvRequest, Role, SendRequest};

/// Runs a closure when it is woken or dropped, as the waker of a task on a stopped executor does.
struct Trap(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Trap {
    fn new(spring: impl FnOnce() + Send + 'static) -> Self {
        Self(Mutex::new(Some(Box::new(spring))))
    }

    fn waker(spring: impl FnOnce() + Send + 'static) -> Waker {
        Arc::new(Self::new(spring)).into()
    }
}

impl Wake for Trap {
    fn wake(self: Arc<Self>) {}
}

impl AsRef<[u8]> for Trap {
    fn as_ref(&self) -> &[u8] {
        b"x"
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.0.get_mut().unwrap().take().unwrap()();
    }
}

/// Leaves `future` waiting, with `waker` as the only reference to its task.
fn park(future: impl Future + 'static, waker: Waker) -> impl Sized {
    let mut future = Box::pin(future);
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    future
}

#[test]
fn a_waker_may_drop_its_queue_pair_whatever_it_waits_for() {
    type Wait = fn(&QueuePair, &Endpoint, Waker) -> Box<dyn std::any::Any>;
    let waits: [Wait; 6] = [
        |qp, _, waker| Box::new(park(qp.closed(), waker)),
        |qp, _, waker| Box::new(park(qp.room(), waker)),
        |_, end, waker| Box::new(park(end.pd.device().events().next(), waker)),
        |_, end, waker| Box::new(park(end.cq.notified(Notify::Any), waker)),
        |_, end, waker| {
            let cq = end.cq.clone();
            Box::new(park(async move { cq.next().await }, waker))
        },
        |_, end, waker| {
            end.cq.arm(Notify::Any, &waker);
            Box::new(())
        },
    ];
    for wait in waits {
        in_time(move || {
            let ((bystander, server), client) = (Endpoint::pair(), Endpoint::default());
            let qp = Arc::new(server.pd.qp_builder(&server.cq).send_depth(0).build().unwrap());
            qp.post_recv(RecvRequest::new(0, vec![0])).unwrap();
            join(&client.qp, &defaults(), &qp, &defaults());
            let (owned, cq, (done, sprung)) = (qp.clone(), server.cq.clone(), mpsc::channel());
            let waker = Trap::waker(move || {
                drop(owned);
                done.send(cq.wait().flushed).unwrap();
            });
            let _waiting = wait(&qp, &server, waker);
            drop(qp);
            client.qp.disconnect();
            assert!(sprung.recv().unwrap());
            bystander.round_trip();
        });
    }
}

#[test]
fn a_waker_that_is_replaced_or_withdrawn_may_drop_its_queue_pair() {
    for is_replaced in [true, false] {
        in_time(move || {
            let Endpoint { qp, cq, .. } = Endpoint::default();
            qp.post_recv(RecvRequest::new(7, vec![0])).unwrap();
            {
                let mut waiting = pin!(cq.notified(Notify::Any));
                assert!(
                    waiting.as_mut().poll(&mut Context::from_waker(&Trap::waker(|| drop(qp)))).is_pending()
                );
                if is_replaced {
                    let _ = waiting.poll(&mut Context::from_waker(Waker::noop()));
                }
            }
            assert_eq!(cq.poll().unwrap().id, 7);
        });
    }
}

#[test]
fn the_destructor_of_an_unsignaled_buffer_may_post() {
    for wrap in [|buffer| buffer, |buffer| Buffer::list([buffer])] {
        in_time(move || {
            let (client, server) = Endpoint::pair();
            let client = Arc::new(client);
            (0..2).for_each(|id| server.receive(id, 1));
            let poster = client.clone();
            let owner = Trap::new(move || poster.post(SendRequest::send(0, "y")));
            client.post(SendRequest::send(0, wrap(Bytes::from_owner(owner).into())).unsignaled());
            assert_eq!([(); 2].map(|()| server.next().into_data()), [b"x", b"y"]);
        });
    }
}

/// Sends ten messages at once to a server, after `prepare`.
fn all_ten_arrive(server: Endpoint, prepare: impl FnOnce(&Endpoint, &Endpoint)) {
    let (client, server) = Endpoint::default().joined(server, &defaults());
    (0..10).for_each(|id| server.receive(id, 1));
    prepare(&client, &server);
    client.qp.post_send_list((0..10).map(|id| SendRequest::send(id, "x"))).unwrap();
    (0..10).for_each(|id| assert_eq!(client.next().ok().unwrap().id, id));
    // The server's task has moved the bytes, and must have survived.
    client.round_trip();
    (0..10).for_each(|id| assert_eq!(server.next().ok().unwrap().id, id));
    assert!(server.cq.poll().is_none() && server.qp.state() == QpState::ReadyToSend);
}

#[test]
fn a_waker_that_panics_costs_no_completion_and_no_other_wake_up() {
    let (done, woken) = mpsc::channel();
    all_ten_arrive(Endpoint::default(), |_, server| {
        server.cq.arm(Notify::Any, &Trap::waker(|| panic!("on purpose")));
        server.cq.arm(Notify::Any, &Trap::waker(move || done.send(()).unwrap()));
    });
    woken.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_waker_that_panics_does_not_stop_a_listener() {
    let (client, server) = (Endpoint::default(), Endpoint::default());
    let listener = server.listen(&defaults());
    let _waiting = park(listener.next(), Trap::waker(|| panic!("on purpose")));
    for _ in 0..2 {
        let (client, server) = (Endpoint::on(&client.pd), Endpoint::on(&server.pd));
        iwarp_tests::endpoint::join_at(&listener, &client.qp, &defaults(), &server.qp);
    }
}

#[test]
fn a_destructor_that_panics_costs_no_completion() {
    all_ten_arrive(Endpoint::default(), |client, server| {
        let (owner, region) = (Trap::new(|| panic!("on purpose")), server.region(1));
        client.post(SendRequest::write(0, Bytes::from_owner(owner), region.remote()).unsignaled());
        client.round_trip();
    });
}

#[test]
fn a_tap_that_panics_costs_no_completion() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    let tap = Device::builder().tap(|_, _| |_, _: &[u8]| assert!(!ARMED.swap(false, Relaxed), "on purpose"));
    all_ten_arrive(Endpoint::of(tap), |_, _| ARMED.store(true, Relaxed));
    all_ten_arrive(
        Endpoint::of(Device::builder().tap(|_, _| -> fn(Role, &[u8]) { panic!("on purpose") })),
        |_, _| (),
    );
}

#[test]
fn a_tap_may_post_and_has_seen_every_byte_in_order_by_the_close() {
    in_time(|| {
        let (own, seen) = (Arc::<OnceLock<Weak<Endpoint>>>::default(), Arc::new(Mutex::new(Vec::new())));
        let (in_tap, record) = (own.clone(), seen.clone());
        let device = Device::builder().tap(move |_, _| {
            let (own, record) = (in_tap.clone(), record.clone());
            move |sender, bytes: &[u8]| {
                record.lock().unwrap().push((sender, bytes.to_vec()));
                if bytes.windows(4).any(|text| text == b"ping") {
                    own.get().unwrap().upgrade().unwrap().post(SendRequest::send(0, "pong"));
                }
            }
        });
        let (client, server) = Endpoint::default().joined(Endpoint::of(device), &defaults());
        let server = Arc::new(server);
        own.set(Arc::downgrade(&server)).unwrap();
        client.receive(0, 4);
        server.receive(0, 4);
        client.post(SendRequest::send(0, "ping").unsignaled());
        assert_eq!(client.next().into_data(), b"pong");
        client.qp.disconnect();
        finish(server.qp.closed()).unwrap();

        let seen = seen.lock().unwrap();
        let at = |text: &[u8]| {
            seen.iter().position(|(_, bytes)| bytes.windows(4).any(|four| four == text)).unwrap()
        };
        assert!(at(b"ping") < at(b"pong"));
        assert_eq!(seen[seen.len() - 2..], [(Role::Initiator, vec![]), (Role::Responder, vec![])]);
    });
}
