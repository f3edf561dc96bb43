//! Ctrl-C in ping and perf.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};

use iwarp_tests::process::{Server, eventually};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{command, iwarp};

/// Signals the child's whole group, as a terminal does, and returns the rest of its output.
fn interrupt(child: &mut Child, mut out: impl Read) -> String {
    kill_process_group(Pid::from_child(child), Signal::INT).unwrap();
    let mut text = String::new();
    out.read_to_string(&mut text).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()), "{text}");
    text
}

#[test]
fn both_ends_of_a_ping_print_their_summary() {
    let mut server = Server::start(command("ping -s -P -p 0").process_group(0).stderr(Stdio::null()));
    let arguments = format!("ping -c -a {} -v -V", server.address);
    let mut client = command(&arguments).process_group(0).stdout(Stdio::piped()).spawn().unwrap();
    let mut out = BufReader::new(client.stdout.take().unwrap());
    out.read_line(&mut String::new()).unwrap();
    let text = interrupt(&mut client, out);
    let pings = text.lines().count();
    assert!(
        text.lines().last().unwrap().starts_with(&format!("{pings} pings of 64 bytes, data checked")),
        "{text}"
    );

    iwarp(&format!("ping -c -a {} -C 3", server.address)).exits(0);
    let out = server.child.stdout.take().unwrap();
    let text = interrupt(&mut server.child, out);
    // The server may have finished the ping that the client gave up.
    assert!(
        [3, 4].iter().any(|more| text == format!("served {} pings to 2 clients\n", pings + more)),
        "{text}"
    );
}

#[test]
fn perf_ends_its_run_and_prints_the_figures_so_far() {
    for test in ["send-bw -b -s 64 -n 1000000000000 --vs-tcp", "read-lat -a -D 1000"] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("run.pcap");
        let arguments = format!("perf {test} -e --local --json --pcap {}", file.display());
        let mut client = command(&arguments).process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        eventually(|| file.metadata().is_ok_and(|file| file.len() > 20_000));
        let out = client.stdout.take().unwrap();
        let line: serde_json::Value = serde_json::from_str(&interrupt(&mut client, out)).unwrap();
        assert!(line["interrupted"] == true && line["iterations"].as_u64() > Some(0), "{line}");
    }
}
