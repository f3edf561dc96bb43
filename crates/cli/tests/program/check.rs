//! `iwarp check`.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use iwarp_harness::check::{Level, Outcome, Runner, Verdict, cases};
use iwarp_harness::{Field, Target};
use iwarp_tests::process::Server;
use rnic_sim::{ConnectionOptions, Device, SendRequest};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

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
        assert_passes(
            &iwarp(&format!("check {} --json --timeout 20 --dangerous", server.address)).json()[0],
            150,
        );
    }
}

#[test]
fn our_client_passes() {
    let report = check_client("--dangerous", "");
    assert_passes(&report, 120);
    assert!(report["target"] == "the client of 127.0.0.1:0" && report["options"]["client"] == "127.0.0.1");
}

/// The report on `iwarp ping -c` in a loop.
fn check_client(flags: &str, client_flags: &str) -> Value {
    let mut check = command(&format!("check --listen 127.0.0.1:0 --json --timeout 20 {flags}"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(check.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let (port, over) = (line.rsplit(':').next().unwrap(), AtomicBool::new(false));
    let report = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                iwarp(&format!("ping -c -p {port} {client_flags}"));
            }
        });
        let output = check.wait_with_output();
        over.store(true, SeqCst);
        output.unwrap().stdout
    });
    serde_json::from_slice(&report).unwrap()
}

#[test]
fn a_revision_1_client_may_open_with_an_empty_read() {
    assert_passes(&check_client("-f 5041/7.1/stag -f 7.1.1/re", "--mpa-rev 1 --rev1-read-rtr"), 10);
}

#[test]
fn it_takes_the_wire_flags_of_ping() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let pcap = folder.path().join("run.pcap");
    let flags = "--mpa-rev 1 --rev1-read-rtr --align-fpdus --speak-first --fpdu-size 1k --no-port-mapper";
    let run = iwarp(&format!(
        "check {} -f 5041/7.1/stag -f 7.1.1/ignores --json {flags} --pcap {}",
        server.address,
        pcap.display()
    ));
    let report = &run.exits(0).json()[0];
    assert_passes(report, 8);
    assert!(report["options"]["fpdu_size"] == 1024 && report["options"]["align_fpdus"] == true);
    let decoded = iwarp(&format!("decode {}", pcap.display())).out;
    let mut fpdus = decoded.lines().filter(|line| line.contains("QN="));
    assert!(fpdus.next().unwrap().contains("Read Request"), "{decoded}");
    iwarp(&format!("fuzz {} --cases 5 --out {} {flags}", server.address, folder.path().display())).exits(0);
}

#[test]
fn dangerous_cases_are_marked_and_run_only_when_asked_for() {
    let (server, id) = (ping_server(""), "6581/9.2/terminate-for-rtr");
    assert!(iwarp(&format!("check --list -f {id}")).out.contains("only with --dangerous"));
    assert_eq!(iwarp(&format!("check --list --json -f {id}")).json()[0]["cases"][0]["dangerous"], true);
    let skipped = &iwarp(&format!("check {} -f {id} --json", server.address)).exits(2).json()[0]["cases"][0];
    assert!(
        skipped["reason"].as_str().unwrap().contains("crash a kernel") && skipped["connections"].is_null()
    );
    iwarp(&format!("check {} -f {id} --dangerous --timeout 20", server.address)).exits(0);
}

/// A service that wants private data, greets each client, and has no receive posted.
fn service() -> SocketAddr {
    let device = Device::builder().build().unwrap();
    let listener = device.listen("127.0.0.1:0", &ConnectionOptions::new()).unwrap();
    let address = listener.local_addr();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let mut clients = Vec::new();
        while let Ok(request) = runtime.block_on(listener.next()) {
            if request.peer().private_data != [0xc0, 0xff, 0xee][..] {
                let _ = request.reject("");
                continue;
            }
            let qp = device.create_pd().create_qp(&device.create_cq(4).unwrap()).unwrap();
            let _ = request.accept(&qp);
            let _ = qp.post_send(SendRequest::send(0, b"hello"));
            clients.push(qp);
        }
    });
    address
}

#[test]
fn any_service_that_accepts_takes_over_100_cases() {
    let address = service();
    let run = iwarp(&format!("check {address} --any-service --private-data 0xC0:ffee --json --timeout 20"));
    assert_passes(&run.exits(0).json()[0], 130);
    assert!(iwarp(&format!("check {address} --any-service")).exits(2).error.contains("--private-data"));
    assert!(
        iwarp(&format!("check {address} --any-service --private-data abc")).exits(2).error.contains("Odd")
    );
    assert!(iwarp(&format!("check {address}")).exits(2).error.contains("--any-service"));
}

#[test]
fn the_first_connection_waits_for_a_server_that_is_starting() {
    // A socket that is bound and does not listen keeps the port, and refuses connections.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let mut check = command(&format!("check {address} -f sends-crc --recovery 60 --timeout 20"));
    let mut check = check.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(check.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(line.starts_with("waiting up to 60s"), "{line}");
    let _server = Server::start(&mut command(&format!("ping -s -P -a {address}")));
    assert!(check.wait().unwrap().success());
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
    iwarp(&format!("check {} --timeout 0.1 --recovery 0.1", mute.local_addr().unwrap())).exits(2);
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
    let mut run = |id| runner.run(cases.iter().find(|case| case.id == id).unwrap());
    let Outcome { verdict, level, .. } = run("5040/7.2/opcode-15");
    assert!(
        matches!(verdict, Verdict::Fail(why) if why.received.contains("died") && why.received.ends_with("came back"))
    );
    // An application may exit after an error, so a death alone breaks no MUST.
    assert_eq!(level, Level::Should);
    assert_eq!(run("5040/7.2/opcode-14").verdict, Verdict::Pass);
}
