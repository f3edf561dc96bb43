//! decode's filter, verdict and summary.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use iwarp_capture::Writer;
use iwarp_harness::{Config, Field, Frame, Role};
use iwarp_mpa::{Encoder, Framing};
use iwarp_tests::tunnels::{erspan_2, ethernet, rewrite};
use serde_json::json;

use crate::{command, iwarp};

/// Two connections of one Send each way. The second one's server gives a wrong MSN.
fn record(path: &Path) {
    let (writer, mut config) = (Writer::new(File::create(path).unwrap()).unwrap(), Config::default());
    config.rtr = Default::default();
    let request = config.request(b"").unwrap();
    for (client, server, msn) in
        [("10.0.0.1:4001", "10.0.0.2:7174", 1), ("[fe80::1]:4002", "[fe80::2]:4420", 5)]
    {
        let mut recording = writer.connection(client.parse().unwrap(), server.parse().unwrap());
        recording.record(Role::Initiator, &request.encode());
        recording.record(Role::Responder, &config.accept(&request, b"").unwrap().0.encode());
        for (role, msn) in [(Role::Initiator, 1), (Role::Responder, msn)] {
            let mut encoder = Encoder::new(Framing { crc: true, markers: false });
            recording.record(role, &Frame::send([0; 200]).set(Field::Msn, msn).encode(&mut encoder));
        }
    }
}

#[test]
fn strict_fails_for_a_violation_in_the_chosen_connections() {
    let file = tempfile::NamedTempFile::new().unwrap();
    record(file.path());
    let decode = |flags: &str| format!("decode {} {flags}", file.path().display());
    let out = iwarp(&decode("")).exits(0).out;
    assert!(out.contains("MSN 5, not 1 (RFC 5041 4.3, MUST), by the server [fe80::2]:4420\n"), "{out}");
    assert!(
        out.ends_with("at fault: the server on fe80::2, for 1 of them\npackets not understood: 0\n"),
        "{out}"
    );
    for (filters, status, kept) in [
        ("", 1, &[1, 2][..]),
        ("-c 1", 0, &[1]),
        ("--connection 2", 1, &[2]),
        ("-c 10.0.0.2", 0, &[1]),
        ("-c 10.0.0.1:4001", 0, &[1]),
        ("-c :4420", 1, &[2]),
        ("-c fe80::1%absent0", 1, &[2]),
        ("-c [fe80::2%absent0]:4420 -c 1", 1, &[1, 2]),
    ] {
        let lines = iwarp(&decode(&format!("--json --strict {filters}"))).exits(status).json();
        let mut shown: Vec<_> = lines.iter().filter_map(|line| line["connection"].as_u64()).collect();
        shown.dedup();
        assert_eq!(shown, kept, "{filters}");
        assert_eq!(lines.last().unwrap()["fpdus"], 2 * kept.len());
    }
    let lines = iwarp(&decode("--json --violations")).exits(0).json();
    assert!(
        lines[0]["violations"][0]["by"] == "server"
            && lines[0]["violations"][0]["address"] == "[fe80::2]:4420"
    );
    assert!(
        iwarp(&decode("-c 10.0.0.2:4420")).exits(1).error.contains("matches none of the 2 iWARP connections")
    );

    let (unread, output) = std::io::pipe().unwrap();
    drop(unread);
    assert_eq!(
        command(&decode("--strict")).stdout(output).stderr(Stdio::null()).status().unwrap().code(),
        Some(1)
    );
}

#[test]
fn the_summary_counts_cut_headers_and_what_was_not_understood() {
    let file = tempfile::NamedTempFile::new().unwrap();
    record(file.path());
    let mirror = |frame: &[u8]| vec![erspan_2(&frame[..frame.len().min(128)]), ethernet([8, 6], &[])];
    fs::write(file.path(), rewrite(&fs::read(file.path()).unwrap(), mirror)).unwrap();
    let out = iwarp(&format!("decode --strict {}", file.path().display())).exits(0).out;
    assert!(out.contains("#2 S>C Send QN=0 MSN=5 MO=0 len=200 [cut]\n"), "{out}");
    assert!(out.ends_with("not checked: 4\npackets not understood: 14\n    14 x ARP\n"), "{out}");
    let lines = iwarp(&format!("decode --json {}", file.path().display())).exits(0).json();
    let (header, summary) =
        (lines.iter().find(|line| line["type"] == "header").unwrap(), lines.last().unwrap());
    assert!(
        header["payload_length"] == 200 && header["msn"] == 1 && summary["headers"] == 4,
        "{header} {summary}"
    );
    assert_eq!(
        summary["not_understood_reasons"],
        json!([{"reason": "ether-type", "frames": 14, "text": "ARP"}])
    );
}
