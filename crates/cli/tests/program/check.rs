//! `iwarp check`.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use iwarp_harness::check::{Runner, Verdict, cases};
use iwarp_harness::{Field, Target};
use serde_json::Value;

use crate::flaws::IGNORES_CRC;
use crate::relay::{Flaw, relay};
use crate::{command, iwarp, ping_server};

#[track_caller]
fn assert_passes(report: &Value, at_least: u64) {
    let failed: Vec<_> =
        report["cases"].as_array().unwrap().iter().filter(|case| case["result"] == "fail").collect();
    assert!(
        failed.is_empty() && report["passed"].as_u64().unwrap() >= at_least,
        "{failed:#?} {}",
        report["passed"]
    );
}

#[test]
fn our_server_passes() {
    for flags in ["", "--markers --no-crc"] {
        let server = ping_server(flags);
        assert_passes(&iwarp(&format!("check {} --json --timeout 20", server.address)).json()[0], 150);
    }
}

#[test]
fn our_client_passes() {
    let mut check = command("check --listen 127.0.0.1:0 --json --timeout 20")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(check.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let (port, over) = (line.rsplit(':').next().unwrap(), AtomicBool::new(false));
    let report = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                iwarp(&format!("ping -c -p {port}"));
            }
        });
        let output = check.wait_with_output();
        over.store(true, SeqCst);
        output.unwrap().stdout
    });
    assert_passes(&serde_json::from_slice(&report).unwrap(), 120);
}

#[test]
fn ids_are_distinct_and_can_be_listed_and_filtered() {
    let listed = iwarp("check --list").exits(0).out;
    let ids = HashSet::<_>::from_iter(listed.lines().map(|line| line.split(' ').next().unwrap()));
    assert!(ids.len() == cases().len() && ids.len() >= 150);
    assert_eq!(iwarp("check --list -f 5044/4.4/zero").exits(0).out.lines().count(), 1);
    assert!(iwarp("check --list -f nonsense").exits(2).error.contains("no case's id contains"));
}

#[test]
fn a_failure_shows_its_evidence_and_exits_with_1_and_no_peer_with_2() {
    let server = ping_server("");
    let report = iwarp(&format!("check {} -f 4.4/zero-crc", relay(server.address, IGNORES_CRC))).exits(1).out;
    for text in [
        "RFC 5044 4.4",
        "sent     Send QN=0 MSN=1 len=16 crc=0x0",
        "expected: a Terminate",
        "received: Read Request",
        "1 failed (1 MUST",
    ] {
        assert!(report.contains(text), "{report}");
    }
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    iwarp(&format!("check {} --timeout 0.1", mute.local_addr().unwrap())).exits(2);
    iwarp("check 127.0.0.1:0 --recovery 0.2").exits(2);
    iwarp("fuzz").exits(2);
}

#[test]
fn a_peer_that_dies_is_reported_and_the_run_goes_on_once_it_is_back() {
    static DEAD: AtomicBool = AtomicBool::new(false);
    // Opcode 15 kills it, and it refuses the next connection's first Send.
    let fragile = Flaw::Takes(
        |frame| match frame.get(Field::Opcode) {
            Some(15) => DEAD.swap(true, SeqCst),
            opcode => opcode == Some(3) && DEAD.swap(false, SeqCst),
        },
        |frame| vec![frame.set(Field::DdpVersion, 0)],
    );
    let (server, cases) = (ping_server(""), cases());
    let mut runner = Runner::new(Target::server(relay(server.address, fragile))).unwrap();
    let mut run = |id| runner.run(cases.iter().find(|case| case.id == id).unwrap()).verdict;
    assert!(
        matches!(run("5040/7.2/opcode-15"), Verdict::Fail(why) if why.received.contains("died") && why.received.ends_with("came back"))
    );
    assert_eq!(run("5040/7.2/opcode-14"), Verdict::Pass);
}
