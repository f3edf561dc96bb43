//! Each future is dropped at each of its polls.

use std::collections::HashSet;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use iwarp_endpoint::{Access, Builder, Connection, Error, Listener, Stream, StreamListener};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::{narrow, on_both_runtimes, pair, pair_with, pattern};

/// Points 0 to 7 cover more polls than any operation needs when its wake-ups are not spurious.
const POINTS: usize = 8;

/// Drops `future` at a point of its life, unless it has finished by then. Point 0 is before the first poll,
/// 1 is right after it, 2 is after the wake-up that follows, 3 is right after the second poll, and so on.
async fn drop_at<T>(point: usize, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut now) = (pin!(future), 0);
    let outcome = poll_fn(|cx| {
        if now == point {
            return Poll::Ready(None);
        }
        let poll = future.as_mut().poll(cx).map(Some);
        now += 2;
        if poll.is_pending() && now - 1 == point { Poll::Ready(None) } else { poll }
    });
    outcome.await
}

/// Drops one future after another, each a point later, until one finishes.
async fn retry<F: Future>(mut start: impl FnMut() -> F) -> F::Output {
    for point in 0.. {
        if let Some(output) = drop_at(point, start()).await {
            return output;
        }
    }
    unreachable!()
}

fn numbered(n: usize) -> Vec<u8> {
    [&n.to_be_bytes()[..], &pattern(n, 20_000)].concat()
}

#[test]
fn a_cancelled_recv_loses_no_message() {
    on_both_runtimes(async || {
        // One receiver, a few, and a crowd, which is woken in another way.
        for receivers in [1, 4, 40] {
            let (client, server) = pair().await;
            let mut tasks = JoinSet::new();
            for server in vec![server; receivers] {
                tasks.spawn(async move {
                    while let Some(message) = retry(|| server.recv()).await.unwrap() {
                        server.send(message).await.unwrap();
                    }
                });
            }
            // With one message under way, a wake-up that is lost with its future hangs the test.
            for n in 0..300usize {
                client.send(n.to_be_bytes()).await.unwrap();
                assert_eq!(retry(|| client.recv()).await.unwrap().unwrap(), n.to_be_bytes());
            }
            client.shutdown().await.unwrap();
            tasks.join_all().await;
        }
    });
}

#[test]
fn a_cancelled_send_arrives_whole_or_not_at_all() {
    on_both_runtimes(async || {
        let (client, server) = pair_with(narrow()).await;
        // More tasks than the send queue holds, so that some are dropped while they wait for room.
        let mut tasks = JoinSet::new();
        for task in 0..400 {
            let client = client.clone();
            tasks.spawn(async move {
                let mut finished = Vec::new();
                for n in task * POINTS..(task + 1) * POINTS {
                    let outcome = drop_at((n + task) % POINTS, client.send(numbered(n))).await;
                    finished.extend(outcome.map(|result| result.map(|()| n).unwrap()));
                }
                finished
            });
        }
        let receiver = tokio::spawn(async move {
            let mut arrived = HashSet::new();
            while let Some(message) = server.recv().await.unwrap() {
                let n = usize::from_be_bytes(message[..8].try_into().unwrap());
                assert!(message == numbered(n) && arrived.insert(n));
            }
            arrived
        });
        let finished: HashSet<_> = tasks.join_all().await.into_iter().flatten().collect();
        client.shutdown().await.unwrap();
        let arrived = receiver.await.unwrap();
        assert!(arrived.is_superset(&finished));
        let (after_post, before_post) = (arrived.len() - finished.len(), 400 * POINTS - arrived.len());
        assert!(after_post > 0 && before_post > 400, "{after_post}, {before_post}");
    });
}

#[test]
fn cancelled_one_sided_operations_give_no_other_a_wrong_answer() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let source = server.lend(pattern(0, 20_000), Access::REMOTE_READ).unwrap();
        let sink = server.lend(vec![0; 20_000], Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        let counter = server.lend(vec![0; 8], Access::REMOTE_ATOMIC).unwrap();
        let (source_at, sink_at, counter_at) = (source.remote(), sink.remote(), counter.remote());
        let mut last_count = 0;
        // Enough rounds that a place lost with each cancellation would use up the send queue.
        for point in (0..POINTS).cycle().take(40 * POINTS) {
            let outcomes = [
                drop_at(point, client.read(source_at, 20_000)).await.map(|result| result.map(drop)),
                drop_at(point, client.read_into(source_at, vec![0; 9])).await.map(|result| result.map(drop)),
                drop_at(point, client.write(pattern(point, 20_000), sink_at)).await,
                drop_at(point, client.write_with_immediate([], sink_at, 1)).await,
                drop_at(point, client.send_immediate(2)).await,
                drop_at(point, client.fetch_add(counter_at, 1)).await.map(|result| result.map(drop)),
                drop_at(point, client.compare_swap(counter_at, !0, 0)).await.map(|result| result.map(drop)),
            ];
            outcomes.into_iter().flatten().for_each(Result::unwrap);
            assert_eq!(client.read(source_at + point as u64, 3).await.unwrap(), pattern(point, 3));
            let count = client.fetch_add(counter_at, 1).await.unwrap() + 1;
            assert!((1..=2).contains(&(count - std::mem::replace(&mut last_count, count))));
            assert!(sink.with(|bytes| bytes == pattern(bytes[0].into(), 20_000) || bytes == [0; 20_000]));
        }
    });
}

#[test]
fn a_cancelled_accept_loses_no_client() {
    on_both_runtimes(async || {
        let listener = retry(|| Listener::bind("localhost:0")).await.unwrap();
        let screening = Builder::new().bind_screening("127.0.0.1:0").await.unwrap();
        let streams = retry(|| StreamListener::bind("localhost:0")).await.unwrap();
        for _ in 0..10 {
            let client = tokio::spawn(Connection::connect(listener.local_addr()));
            let server = retry(|| listener.accept()).await.unwrap();
            assert_eq!(server.peer_addr(), client.await.unwrap().unwrap().local_addr());

            let client = tokio::spawn(Connection::connect(screening.local_addr()));
            let server = retry(|| screening.next()).await.unwrap().accept().unwrap();
            assert_eq!(server.peer_addr(), client.await.unwrap().unwrap().local_addr());

            let client = tokio::spawn(Stream::connect(streams.local_addr()));
            let server = retry(|| streams.accept()).await.unwrap();
            assert_eq!(server.peer_addr(), client.await.unwrap().unwrap().local_addr());
        }
    });
}

#[test]
fn a_cancelled_connect_leaves_no_connection_open() {
    on_both_runtimes(async || {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let streams = StreamListener::bind("127.0.0.1:0").await.unwrap();
        for _ in 0..10 {
            let client = retry(|| Connection::connect(listener.local_addr())).await.unwrap();
            client.send("finished").await.unwrap();
            while !matches!(listener.accept().await.unwrap().recv().await, Ok(Some(_))) {}

            let mut client = retry(|| Stream::connect(streams.local_addr())).await.unwrap();
            client.write_u8(1).await.unwrap();
            while streams.accept().await.unwrap().read_u8().await.is_err() {}
        }
    });
}

#[test]
fn a_cancelled_shutdown_has_not_begun_or_goes_on() {
    on_both_runtimes(async || {
        for point in 0..POINTS {
            let (client, server) = pair().await;
            assert!(drop_at(point % 2, client.closed()).await.is_none());
            client.send("before").await.unwrap();
            drop_at(point, client.shutdown()).await.transpose().unwrap();
            assert_eq!(server.recv().await.unwrap().unwrap(), "before");
            match client.send("after").await {
                Ok(()) if point == 0 => assert_eq!(server.recv().await.unwrap().unwrap(), "after"),
                Err(Error::Closed) if point > 0 => assert!(server.recv().await.unwrap().is_none()),
                other => panic!("{other:?} at point {point}"),
            }
            retry(|| client.shutdown()).await.unwrap();
        }
    });
}

#[test]
fn cancelled_reads_and_writes_of_a_stream_lose_and_repeat_no_byte() {
    on_both_runtimes(async || {
        let settings = Stream::builder().window(3000);
        let listener = settings.bind("127.0.0.1:0").await.unwrap();
        let mut client = settings.connect(listener.local_addr()).await.unwrap();
        let mut server = listener.accept().await.unwrap();
        let writer = tokio::spawn(async move {
            let (all, mut points) = (pattern(0, 500_000), (0..POINTS).cycle());
            let mut rest = &all[..];
            while !rest.is_empty() {
                let point = points.next().unwrap();
                rest = &rest[drop_at(point, client.write(rest)).await.map_or(0, Result::unwrap)..];
                drop_at(point, client.flush()).await.transpose().unwrap();
            }
            while drop_at(points.next().unwrap(), client.shutdown()).await.is_none() {}
        });
        let mut received = Vec::new();
        for point in (0..POINTS).cycle() {
            if drop_at(point, server.read_buf(&mut received)).await.map(Result::unwrap) == Some(0) {
                break;
            }
        }
        assert!(received == pattern(0, 500_000));
        writer.await.unwrap();
    });
}
