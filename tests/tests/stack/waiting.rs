//! Polling, blocking and awaiting, with and without a runtime; and tracing.

use std::io::{BufRead, BufReader};
use std::pin::pin;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use iwarp_tests::endpoint::{Endpoint, LOOPBACK, defaults, finish, join};
use iwarp_tests::process::{part_to_play, rerun_test};
use rnic_sim::{Device, Error, Notify, SendRequest};

async fn ping_pong() {
    let pd = Device::new().unwrap().create_pd();
    let (client, server) = (Endpoint::on(&pd), Endpoint::on(&pd));
    let listener = pd.device().listen(LOOPBACK, &defaults()).unwrap();
    let connecting = client.qp.connect(listener.local_addr(), &defaults());
    listener.next().await.unwrap().accept(&server.qp).unwrap();
    connecting.await.unwrap();
    for (id, (from, to)) in (0..200).zip([(&client, &server), (&server, &client)].into_iter().cycle()) {
        to.receive(id, 1);
        from.post(SendRequest::send(0, "x").unsignaled());
        assert_eq!(to.cq.next().await.ok().unwrap().id, id);
    }
    client.qp.disconnect();
    server.qp.closed().await.unwrap();
}

#[tokio::test]
async fn awaiting_in_a_runtime_of_one_thread() {
    ping_pong().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn awaiting_in_a_runtime_of_many_threads() {
    tokio::spawn(ping_pong()).await.unwrap();
}

#[test]
fn awaiting_without_tokio() {
    let mut future = pin!(ping_pong());
    while future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        std::thread::yield_now();
    }
}

#[test]
fn threads_that_block_on_one_queue_get_one_completion_each() {
    let (client, server) = Endpoint::pair();
    assert!(server.cq.wait_timeout(Duration::from_millis(1)).is_none());
    let mut ids = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| server.next().id));
        for id in 0..4 {
            server.receive(id, 0);
            client.run(SendRequest::send(0, ""));
        }
        threads.map(|thread| thread.join().unwrap())
    });
    ids.sort_unstable();
    assert_eq!(ids, [0, 1, 2, 3]);
}

#[test]
fn solicited_only_notification_passes_over_plain_sends_but_not_errors() {
    let (client, server) = Endpoint::pair();
    (0..3).for_each(|id| server.receive(id, 0));
    let (any, mut solicited) = (server.cq.notified(Notify::Any), server.cq.notified(Notify::Solicited));
    client.run(SendRequest::send(0, ""));
    finish(any);
    assert!(solicited.wait_timeout(Duration::ZERO).is_none());
    client.run(SendRequest::send(0, "").solicited());
    finish(solicited);
    let failure = server.cq.notified(Notify::Solicited);
    client.qp.abort();
    finish(failure);
}

#[test]
fn work_comes_back_when_the_runtime_shuts_down() {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (client, server) =
        (Endpoint::on(&runtime.block_on(async { Device::new() }).unwrap().create_pd()), Endpoint::default());
    client.receive(1, 1);
    join(&client.qp, &defaults(), &server.qp, &defaults());
    drop(runtime);
    assert!(matches!(client.next().result, Err(Error::Aborted)));
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn traces_name_the_layer_and_the_connection() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber =
        tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(move || writer.clone());
    // With one subscriber alone, tracing lets whichever thread comes first decide for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _guard = tracing::subscriber::set_default(subscriber.finish());
    ping_pong().await;
    let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    for layer in ["iwarp::mpa", "iwarp::ddp", "iwarp::rdmap", "iwarp::rnic"] {
        assert!(text.lines().any(|line| line.contains(layer) && line.contains("connection=")), "{layer}");
    }
}

#[test]
fn a_wait_that_is_set_aside_holds_up_no_other() {
    let (client, server) = (Endpoint::default(), Endpoint::default());
    let (listener, events) = (server.listen(&defaults()), server.pd.device().events());
    let mut aside = (listener.next(), events.next());
    assert!(aside.0.wait_timeout(Duration::ZERO).is_none() && aside.1.wait_timeout(Duration::ZERO).is_none());
    iwarp_tests::endpoint::join_at(&listener, &client.qp, &defaults(), &server.qp);
    client.qp.disconnect();
    assert!(matches!(iwarp_tests::endpoint::finish(events.next()), Some(rnic_sim::Event::QpClosed { .. })));
}

#[test]
fn a_write_longer_than_a_turn_and_the_send_that_announces_it_go_without_a_poll() {
    let (client, server) = Endpoint::pair();
    let region = server.region(300_000);
    server.receive(0, 4);
    client.post(SendRequest::write(0, vec![0; 300_000], region.remote()));
    client.post(SendRequest::send(1, "done"));
    assert_eq!(client.qp.counters().sent.sends, 1);
}

#[tokio::test]
#[should_panic = "Use `.await`, or make the device with"]
async fn blocking_the_only_thread_of_the_runtime_panics_with_advice() {
    let _ = Device::new().unwrap().listen(LOOPBACK, &defaults()).unwrap().next().wait();
}

/// Another thread or a peer may still end these waits, so they must not panic.
#[test]
fn a_wait_that_may_be_blocking_its_runtime_prints_advice() {
    if let Some(wait) = part_to_play() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let device = runtime.block_on(async { Device::new() }).unwrap();
        match &*wait {
            "inside" => _ = runtime.block_on(async { device.create_growing_cq().wait() }),
            _ => _ = device.listen(LOOPBACK, &defaults()).unwrap().next().wait(),
        }
        return;
    }
    let children = ["inside", "outside"].map(|wait| rerun_test(wait).stderr(Stdio::piped()).spawn().unwrap());
    for mut child in children {
        let (stderr, (said, heard)) = (child.stderr.take().unwrap(), std::sync::mpsc::channel());
        std::thread::spawn(move || said.send(BufReader::new(stderr).lines().next()));
        let advice = heard.recv_timeout(iwarp_tests::endpoint::PATIENCE);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(advice.unwrap().unwrap().unwrap().contains("Use `.await`, or make the device with"));
    }
}

#[tokio::test]
async fn blocking_is_fine_on_another_thread_or_with_a_runtime_of_the_devices_own() {
    let (client, server) = (Endpoint::default(), Endpoint::on(&Device::new().unwrap().create_pd()));
    let listener = server.listen(&defaults());
    let connecting = client.qp.connect(listener.local_addr(), &defaults());
    tokio::task::spawn_blocking(move || listener.next().wait())
        .await
        .unwrap()
        .unwrap()
        .accept(&server.qp)
        .unwrap();
    connecting.wait().unwrap();
}

#[tokio::test]
async fn a_thread_that_blocks_its_runtime_for_a_completion_serves_the_other_end_too() {
    let [client, server] = [(); 2].map(|()| Endpoint::on(&Device::new().unwrap().create_pd()));
    let listener = server.listen(&defaults());
    let connecting = client.qp.connect(listener.local_addr(), &defaults());
    listener.next().await.unwrap().accept(&server.qp).unwrap();
    connecting.await.unwrap();
    let region = server.region(8 << 20);
    assert_eq!(
        client.run(SendRequest::read(0, vec![1; 8 << 20], region.remote())).into_data(),
        vec![0; 8 << 20]
    );
}

#[tokio::test]
async fn a_name_is_looked_up_in_the_background() {
    let (client, server) = (Endpoint::default(), Endpoint::default());
    let listener = server.listen(&defaults());
    let connecting =
        client.qp.connect_by_name(&format!("localhost:{}", listener.local_addr().port()), &defaults());
    listener.next().await.unwrap().accept(&server.qp).unwrap();
    connecting.await.unwrap();
    let other = Endpoint::on(&client.pd);
    assert!(matches!(other.qp.connect_by_name("no port", &defaults()).await, Err(Error::Io(_))));
}

#[test]
fn a_listeners_wait_ends_when_it_is_dropped() {
    let listener = Endpoint::default().listen(&defaults());
    let mut next = listener.next();
    assert!(next.wait_timeout(Duration::ZERO).is_none());
    drop(listener);
    assert!(matches!(finish(next), Err(Error::Aborted)));
}

#[test]
fn a_waker_that_is_armed_twice_is_woken_once_for_the_wider_of_its_wishes() {
    struct Count(std::sync::atomic::AtomicUsize);
    impl std::task::Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
    }
    for wishes in [[Notify::Any, Notify::Solicited], [Notify::Solicited, Notify::Any], [Notify::Any; 2]] {
        let ((client, server), count) = (Endpoint::pair(), Arc::new(Count(0.into())));
        let waker = Waker::from(count.clone());
        wishes.into_iter().for_each(|wish| server.cq.arm(wish, &waker));
        for id in 0..2 {
            server.receive(id, 0);
            client.run(SendRequest::send(0, ""));
        }
        drop(waker);
        iwarp_tests::process::eventually(|| Arc::strong_count(&count) == 1);
        assert_eq!(count.0.load(std::sync::atomic::Ordering::Relaxed), 1);
    }
}
