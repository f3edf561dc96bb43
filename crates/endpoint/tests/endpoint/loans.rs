//! The two ways to end a loan.

use std::pin::pin;
use std::time::Duration;

use iwarp_endpoint::{Access, Builder, Connection, Error, SendOptions};

use crate::{narrow, on_both_runtimes, pair, pair_with, pattern, poll_once};

/// A message goes there and back, behind all that `from` has written.
async fn assert_alive(from: &Connection, to: &Connection) {
    from.send("ping").await.unwrap();
    to.send(to.recv().await.unwrap().unwrap()).await.unwrap();
    assert_eq!(from.recv().await.unwrap().unwrap(), "ping");
}

#[test]
fn a_call_that_times_out_survives_its_late_answer() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let mut late = None;
        let call = async {
            let loan = client.lend(vec![0; 200_000], Access::REMOTE_WRITE).unwrap();
            late = Some(loan.remote());
            client.recv().await
        };
        tokio::time::timeout(Duration::from_millis(1), call).await.unwrap_err();
        let next = client.lend(vec![0; 200_000], Access::REMOTE_WRITE).unwrap();
        server.write(pattern(1, 200_000), late.unwrap()).await.unwrap();
        assert_alive(&server, &client).await;
        assert!(next.revoke() == [0; 200_000]);
    });
}

#[test]
fn a_loan_may_end_while_a_cancelled_send_still_needs_its_bytes() {
    const LEN: usize = 4 << 20;
    on_both_runtimes(async || {
        for access in [Access::LOCAL, Access::REMOTE_WRITE, Access::REMOTE_READ] {
            for revokes in [false, true] {
                let (client, server) = pair_with(narrow().max_message(LEN).retired_bytes(0)).await;
                // These use up the server's receives, so that the long message has to wait.
                for _ in 0..3 {
                    client.send("").await.unwrap();
                }
                let loan = client.lend(pattern(0, LEN), access).unwrap();
                assert!(poll_once(pin!(client.send(loan.slice(..).unwrap()))).is_pending());
                if revokes {
                    assert!(loan.revoke() == pattern(0, LEN));
                } else {
                    loan.retire();
                }
                for len in [0, 0, 0, LEN] {
                    assert!(server.recv().await.unwrap().unwrap() == pattern(0, len));
                }
                assert_alive(&client, &server).await;
            }
        }
    });
}

#[test]
fn a_slice_neither_weakens_a_revoke_nor_outlasts_its_operation() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let bytes = vec![1; 4];
        let (address, loan) = (bytes.as_ptr(), server.lend(bytes, Access::REMOTE_WRITE).unwrap());
        server.send(loan.slice(..).unwrap()).await.unwrap();
        let bytes = loan.revoke();
        assert_eq!(bytes.as_ptr(), address, "the bytes were copied");

        let loan = server.lend(vec![1; 4], Access::REMOTE_WRITE).unwrap();
        let (at, _slice) = (loan.remote(), loan.slice(..).unwrap());
        assert_eq!(loan.revoke(), [1; 4]);
        client.write("late", at).await.unwrap();
        assert!(matches!(client.read(at, 0).await, Err(Error::Terminated(_))));
    });
}

#[test]
fn a_late_reply_may_invalidate_a_retired_loan() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        for access in [Access::REMOTE_WRITE, Access::REMOTE_READ] {
            let stag = client.lend(vec![0; 8], access).unwrap().remote().stag;
            server.send_with("late", SendOptions::new().invalidate(stag)).await.unwrap();
            assert_eq!(client.recv().await.unwrap().unwrap().invalidated(), Some(stag));
        }
    });
}

#[test]
fn late_writes_are_harmless_even_when_no_bytes_are_kept() {
    on_both_runtimes(async || {
        let (client, server) = pair_with(Builder::new().retired_bytes(0)).await;
        let lend = |access| server.lend(vec![0; 50_000_000], access).unwrap().remote();
        let both = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let retired: Vec<_> = [Access::REMOTE_WRITE, both].repeat(100).into_iter().map(lend).collect();
        for at in retired {
            client.write(pattern(0, 70_000), at + 40_000_000).await.unwrap();
        }
        assert_alive(&client, &server).await;
    });
}

#[test]
fn a_connection_forgets_its_oldest_retired_loans() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let retire = |_| server.lend(vec![0], Access::REMOTE_WRITE).unwrap().remote();
        let retired: Vec<_> = (0..=32_768).map(retire).collect();
        client.write([1], retired[1]).await.unwrap();
        assert_alive(&client, &server).await;
        client.write([1], retired[0]).await.unwrap();
        assert!(matches!(client.closed().await, Err(Error::Terminated(_))));
    });
}

#[test]
fn a_revoked_loan_terminates_a_late_peer() {
    on_both_runtimes(async || {
        let (client, server) = pair().await;
        let loan = server.lend(vec![1; 4], Access::REMOTE_WRITE).unwrap();
        let at = loan.remote();
        assert_eq!(loan.revoke(), [1; 4]);
        client.write("late", at).await.unwrap();
        assert!(matches!(client.closed().await, Err(Error::Terminated(_))));
    });
}

#[test]
fn late_reads_get_the_true_bytes_within_the_budget_and_never_false_ones() {
    on_both_runtimes(async || {
        let (client, server) = pair_with(Builder::new().retired_bytes(2000)).await;
        let retired = [0, 1, 2]
            .map(|n| server.lend(pattern(n, 1000)[..].into(), Access::REMOTE_READ).unwrap().remote());
        for n in [1, 2] {
            assert_eq!(client.read(retired[n], 1000).await.unwrap(), pattern(n, 1000));
        }
        assert!(matches!(client.read(retired[0], 1000).await, Err(Error::Terminated(_))));
    });
}

#[test]
fn a_retired_loan_grants_no_more_than_it_did() {
    on_both_runtimes(async || {
        for (access, len) in [(Access::REMOTE_WRITE, 9), (Access::REMOTE_READ, 8)] {
            let (client, server) = pair().await;
            let at = server.lend(vec![0; 8], access).unwrap().remote();
            client.write(vec![0; len], at).await.unwrap();
            assert!(matches!(client.closed().await, Err(Error::Terminated(_))));
        }
    });
}
