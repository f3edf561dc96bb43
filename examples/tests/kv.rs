//! rdma-kv, end to end.

use std::io::{Seek, Write};
use std::process::Command;

use iwarp_tests::endpoint::pattern;
use iwarp_tests::process::Server;

const PROGRAM: &str = env!("CARGO_BIN_EXE_rdma-kv");

fn start() -> Server {
    Server::start(Command::new(PROGRAM).args(["serve", "-a", "127.0.0.1:0"]))
}

fn client(server: &Server, by: &str, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>, String> {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
    let flags = ["-a", &server.address.to_string(), "--by", by];
    let output = Command::new(PROGRAM).args(flags).args(arguments).stdin(stdin).output().unwrap();
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[test]
fn what_one_transport_stores_the_other_finds() {
    let server = start();
    for (writer, reader) in [("fetch", "send"), ("send", "fetch")] {
        // 231 bytes just fill the first Read.
        for len in [0, 1, 231, 232, 1 << 20] {
            client(&server, writer, &["put", "key"], &pattern(len)).unwrap();
            assert!(client(&server, reader, &["get", "key"], b"").unwrap() == pattern(len));
        }
        assert!(client(&server, reader, &["get", "other"], b"").unwrap_err().contains("no such key"));
        let too_long = client(&server, writer, &["put", "key"], &pattern((1 << 20) + 1));
        assert!(too_long.unwrap_err().contains("at most 1 MiB"));
    }
}

#[test]
fn clients_of_both_kinds_are_served_at_once() {
    let server = &start();
    std::thread::scope(|scope| {
        for by in ["fetch", "fetch", "send"] {
            scope.spawn(move || {
                let report = client(server, by, &["bench", "-n", "100", "-s", "5000"], b"").unwrap();
                assert_eq!(String::from_utf8(report).unwrap().contains(" 0.00 Reads"), by == "send");
            });
        }
    });
}
