//! `iwarp fuzz`.

use std::fs;

use iwarp_tests::scaled;

use crate::flaws::IGNORES_CRC;
use crate::relay::relay;
use crate::{iwarp, ping_server};

#[test]
fn the_fuzzer_finds_nothing_in_our_stack() {
    for flags in ["", "--markers --no-crc"] {
        let (server, folder, cases) =
            (ping_server(flags), tempfile::tempdir().unwrap(), scaled(1000, 100_000));
        let run = iwarp(&format!(
            "fuzz {} --seed 1 --cases {cases} --timeout 20 --out {}",
            server.address,
            folder.path().display()
        ));
        assert!(run.exits(0).out.contains(&format!("{cases} cases")));
    }
}

#[test]
fn a_finding_is_shrunk_saved_with_its_capture_and_replayed() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let (faulty, file) = (relay(server.address, IGNORES_CRC), folder.path().join("accepted-bad-crc-1.txt"));
    iwarp(&format!("fuzz {faulty} --seed 1 --cases 400 --out {}", folder.path().display())).exits(1);
    let saved = fs::read_to_string(&file).unwrap();
    assert!(saved.contains("\niwarp-fuzz 1\n") && saved.matches("\nframe ").count() == 1, "{saved}");
    assert!(
        iwarp(&format!("decode {}", file.with_extension("pcap").display())).exits(0).out.contains("BAD CRC")
    );
    assert!(
        iwarp(&format!("fuzz {faulty} --replay {}", file.display()))
            .exits(1)
            .out
            .contains("accepted-bad-crc")
    );
    iwarp(&format!("fuzz {} --replay {}", server.address, file.display())).exits(0);
}

#[test]
fn it_warns_and_leaves_out_the_kinds_that_it_is_told_to() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let faulty = relay(server.address, IGNORES_CRC);
    let run = |flags| {
        iwarp(&format!("fuzz {faulty} --seed 1 --cases 400 --out {} {flags}", folder.path().display()))
    };
    assert!(run("").exits(1).error.contains("warning: fuzzing can crash"));
    run("--skip framing,startup --timeout 20").exits(0);
    assert!(run("--skip crcs").exits(2).error.contains("read-response"));
}
