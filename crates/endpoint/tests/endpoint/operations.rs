//! Each operation, and each way to end.

use std::net::SocketAddr;

use iwarp_endpoint::rnic_sim::{RecvRequest, SendRequest};
use iwarp_endpoint::*;

use crate::{on_both_runtimes, pair, pair_with, pattern};

/// The shapes that this API was promised in. It is only compiled: `the_sample_runs` has the same steps.
#[expect(unused)]
#[rustfmt::skip]
async fn sample(address: SocketAddr, bytes: &[u8], at: RemoteAddress) -> Result<(), Error> {
    let listener = Listener::bind("127.0.0.1:0").await?;       // listener.local_addr()
    let server = listener.accept().await?;
    let client = Connection::connect(address).await?;          // Clone + Send + Sync; owns its queues

    client.send(bytes).await?;                                 // waits for room
    let message = server.recv().await?;                        // Option: None after a clean close; derefs to [u8]
    let loan = server.lend(vec![0; 4096], Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    client.write(bytes, loan.remote()).await?;
    let data = client.read(loan.remote(), 4096).await?;
    let before = client.fetch_add(at, 1).await?;               // and compare_swap
    client.shutdown().await?;
    Ok(())
}

#[test]
fn the_sample_runs() {
    fn shareable<T: Clone + Send + Sync + 'static>(_: &T) {}
    let steps = async || {
        let listener = Listener::bind("localhost:0").await?;
        let client = Connection::connect(listener.local_addr()).await?;
        let server = listener.accept().await?;
        shareable(&client);
        assert_eq!((client.local_addr(), client.peer_addr()), (server.peer_addr(), server.local_addr()));

        client.send(b"hello").await?;
        assert_eq!(server.recv().await?.as_deref(), Some(&b"hello"[..]));
        let loan = server.lend(vec![0; 4096], Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        client.write(pattern(1, 4096), loan.remote()).await?;
        assert_eq!(client.read(loan.remote(), 4096).await?, pattern(1, 4096));
        assert_eq!(client.read_into(loan.remote() + 5, vec![0; 3]).await?, [6, 7, 8]);
        let word = server.lend(7u64.to_ne_bytes().into(), Access::REMOTE_ATOMIC)?;
        assert_eq!(client.fetch_add(word.remote(), 1).await?, 7);
        assert_eq!(client.compare_swap(word.remote(), 7, 20).await?, 8);
        assert_eq!(client.compare_swap(word.remote(), 8, 30).await?, 8);
        assert_eq!(word.revoke(), 30u64.to_ne_bytes());
        client.shutdown().await?;
        assert!(server.recv().await?.is_none() && client.recv().await?.is_none());
        assert!(matches!(server.send("late").await, Err(Error::Closed)));
        Ok::<_, Error>(())
    };
    // Spawning shows that every future is `Send`.
    on_both_runtimes(async || tokio::spawn(steps()).await.unwrap().unwrap());
}

#[test]
fn bytes_come_in_any_usual_form() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let (text, loan) = (String::from("abc"), client.lend(b"-abc-".into(), Access::LOCAL).unwrap());
        let forms: [Payload; 9] = [
            text.as_str().into(),
            text.as_bytes().into(),
            (&text).into(),
            text.clone().into(),
            text.clone().into_bytes().into(),
            Bytes::from(text.clone()).into(),
            (*b"abc").into(),
            b"abc".into(),
            loan.slice(1..4).unwrap(),
        ];
        for form in forms {
            client.send(form).await.unwrap();
            server.send(server.recv().await.unwrap().unwrap()).await.unwrap();
            assert_eq!(client.recv().await.unwrap().unwrap(), "abc");
        }
    });
}

#[test]
fn all_four_sends_and_immediate_data_arrive_as_such() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        for (solicited, invalidates) in [(false, false), (true, false), (false, true), (true, true)] {
            let loan = server.lend(vec![0; 8], Access::REMOTE_WRITE).unwrap();
            let stag = invalidates.then_some(loan.remote().stag);
            let options = stag.map_or(SendOptions::new(), |stag| SendOptions::new().invalidate(stag));
            client.send_with("x", if solicited { options.solicited() } else { options }).await.unwrap();
            let message = server.recv().await.unwrap().unwrap();
            assert_eq!((message.is_solicited(), message.invalidated()), (solicited, stag));
            assert_eq!((message.immediate(), message.written(), loan.is_valid()), (None, 0, !invalidates));
        }
        let loan = server.lend(vec![0; 5], Access::REMOTE_WRITE).unwrap();
        client.write_with_immediate("hello", loan.remote(), 7).await.unwrap();
        client.send_immediate(u64::MAX).await.unwrap();
        for (immediate, written) in [(7, 5), (u64::MAX, 0)] {
            let message = server.recv().await.unwrap().unwrap();
            assert_eq!(
                (message.immediate(), message.written(), message.len()),
                (Some(immediate), written, 0)
            );
        }
        assert_eq!(loan.to_vec(), b"hello");
    });
}

#[test]
fn a_send_over_the_limit_gives_both_sizes_and_harms_nothing() {
    on_both_runtimes(async || {
        let (client, server) = pair_with(Builder::new().max_message(1000)).await;
        let text = client.send(vec![0; 1001]).await.unwrap_err().to_string();
        assert!(text.contains("1001") && text.contains("1000"), "{text}");
        let text = client.read(RemoteAddress::default(), 1 << 50).await.unwrap_err().to_string();
        assert!(text.contains("1125899906842624") && text.contains("4294967295"), "{text}");
        for len in [1000, 0] {
            client.send(pattern(0, len)).await.unwrap();
            assert_eq!(server.recv().await.unwrap().unwrap(), pattern(0, len));
        }
        let error = Builder::new().max_message(usize::MAX).bind("127.0.0.1:0").await.unwrap_err();
        assert!(error.to_string().contains("max_message"), "{error}");
    });
}

#[test]
fn a_message_over_the_receivers_limit_ends_the_connection_with_both_sizes() {
    on_both_runtimes(async || {
        let listener = Listener::builder().max_message(1000).bind("127.0.0.1:0").await.unwrap();
        let client = Connection::connect(listener.local_addr()).await.unwrap();
        client.send(vec![0; 1234]).await.unwrap();
        let text = listener.accept().await.unwrap().recv().await.unwrap_err().to_string().replace(',', "");
        assert!(["1234", "1000", "max_message"].iter().all(|part| text.contains(part)), "{text}");
        assert!(matches!(client.recv().await, Err(Error::Terminated(_))));
    });
}

#[test]
fn terminate_gives_the_peer_an_error_even_when_nothing_is_under_way() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        client.terminate();
        assert!(matches!(server.recv().await, Err(Error::Terminated(_))));
        assert!(matches!(client.recv().await, Err(Error::Aborted)));
    });
}

#[test]
fn a_refused_post_gives_its_place_back() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let foreign = server.lend(vec![0], Access::LOCAL).unwrap();
        for _ in 0..1000 {
            assert!(matches!(client.send(foreign.slice(..).unwrap()).await, Err(Error::InvalidArgument(_))));
        }
        client.send("fine").await.unwrap();
        assert_eq!(server.recv().await.unwrap().unwrap(), "fine");
    });
}

#[test]
fn the_peer_can_be_a_plain_queue_pair() {
    on_both_runtimes(async || {
        let listener = Listener::builder().private_data("reply").bind("127.0.0.1:0").await.unwrap();
        let device = Device::new().unwrap();
        let cq = device.create_cq(4).unwrap();
        let qp = device.create_pd().create_qp(&cq).unwrap();
        qp.post_recv(RecvRequest::new(0, vec![0; 4])).unwrap();
        let connecting = qp.connect(listener.local_addr(), &ConnectionOptions::new().private_data("request"));
        assert_eq!(connecting.await.unwrap().private_data, b"reply");
        let server = listener.accept().await.unwrap();
        assert_eq!(server.private_data(), b"request");
        qp.post_send(SendRequest::send(0, "ping").unsignaled()).unwrap();
        assert_eq!(server.recv().await.unwrap().unwrap(), "ping");
        server.send("pong").await.unwrap();
        assert_eq!(cq.next().await.into_data(), b"pong");
        server.shutdown().await.unwrap();
        assert_eq!((qp.counters().received.sends, qp.counters().received.writes), (1, 0));
    });
}

#[test]
fn a_refused_operation_fails_both_ends_after_the_earlier_messages() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let loan = server.lend(vec![0; 8], Access::REMOTE_READ).unwrap();
        client.send("first").await.unwrap();
        assert!(matches!(client.read(loan.remote(), 9).await, Err(Error::Terminated(_))));
        assert!(matches!(client.recv().await, Err(Error::Terminated(_))));
        assert_eq!(server.recv().await.unwrap().unwrap(), "first");
        assert!(matches!(server.recv().await, Err(Error::Violation(_))));
        assert!(matches!(server.shutdown().await, Err(Error::Violation(_))));
    });
}

#[test]
fn dropping_the_last_clone_closes_behind_the_messages() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let clone = client.clone();
        drop(client);
        for n in 0..50 {
            clone.send(pattern(n, 20_000)).await.unwrap();
        }
        drop(clone);
        server.closed().await.unwrap();
        for n in 0..50 {
            assert_eq!(server.recv().await.unwrap().unwrap(), pattern(n, 20_000));
        }
        assert!(server.recv().await.unwrap().is_none());
    });
}

#[test]
fn a_connection_that_outlives_its_runtime_fails_and_does_not_hang() {
    for own_thread in [false, true] {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (listener, client) = runtime.block_on(async {
            let settings = Builder::new().device(&Device::builder().own_runtime(own_thread).build().unwrap());
            let listener = settings.bind("127.0.0.1:0").await.unwrap();
            let client = settings.connect(listener.local_addr()).await.unwrap();
            (listener, client)
        });
        drop(runtime);
        on_both_runtimes(async || {
            while listener.accept().await.is_ok() {}
            assert!(client.send("x").await.is_err());
            assert!(!matches!(client.recv().await, Ok(Some(_))));
        });
    }
}
