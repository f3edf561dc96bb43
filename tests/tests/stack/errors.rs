//! Errors say what went wrong and what to do, and fit Rust's conventions.

use std::error::Error as _;
use std::io;

use iwarp_tests::endpoint::Endpoint;
use rnic_sim::{Cause, Error, SendRequest, Stage};

#[test]
fn a_missing_or_short_receive_gives_the_sizes_and_advice_at_both_ends() {
    for (receive, found, advice) in [
        (None, "no receive", "receive_wait"),
        (Some(0), "a receive of 0", "not its capacity"),
        (Some(64), "a receive of 64", "as long as the Send"),
    ] {
        let (client, server) = Endpoint::pair();
        receive.inspect(|len| server.receive(0, *len));
        client.post(SendRequest::send(0, vec![0; 100]));
        let (sender, receiver) = (client.failure(), server.failure());
        // `?` in `main` prints the second form.
        for text in [format!("{receiver}"), format!("{receiver:?}")] {
            assert!(["100 bytes", found, advice].iter().all(|part| text.contains(part)), "{text}");
        }
        for text in [format!("{sender}"), format!("{sender:?}")] {
            assert!(text.contains("100 bytes") && text.contains(advice) && !text.contains('['), "{text}");
        }
    }
}

#[test]
fn an_io_error_is_the_source() {
    let error = Error::from(io::Error::from_raw_os_error(104));
    assert_eq!(error.source().unwrap().downcast_ref::<io::Error>().unwrap().raw_os_error(), Some(104));
    assert!(Error::Closed.source().is_none());
}

#[test]
fn an_error_converts_to_the_nearest_io_error_and_back() {
    for (error, kind) in [
        (Error::ConnectionRefused, io::ErrorKind::ConnectionRefused),
        (Error::TimedOut(Stage::Close), io::ErrorKind::TimedOut),
        (Error::QueueFull, io::ErrorKind::WouldBlock),
        (Error::Truncated, io::ErrorKind::UnexpectedEof),
        (io::Error::from(io::ErrorKind::AddrInUse).into(), io::ErrorKind::AddrInUse),
    ] {
        let converted = io::Error::from(error.clone());
        assert_eq!((converted.kind(), converted.to_string()), (kind, error.to_string()));
        assert!(converted.downcast::<Error>().is_ok());
    }
}

#[test]
fn terminate_tells_the_peer_even_when_nothing_is_cut_off() {
    let (client, server) = Endpoint::pair();
    client.qp.terminate();
    assert_eq!(server.failure().cause(), Some(Cause::LOCAL_CATASTROPHIC));
}
