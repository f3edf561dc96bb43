//! `iwarp fuzz`.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use iwarp_harness::Target;
use iwarp_harness::fuzz::Fuzzer;
use iwarp_tests::process::eventually;
use iwarp_tests::scaled;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::flaws::IGNORES_CRC;
use crate::planted::{self, SERVER, fuzz, lines, own_address};
use crate::relay::relay;
use crate::{Run, command, iwarp, ping_server};

fn write(folder: &Path, name: &str, lines: &str) -> String {
    let path = folder.join(name);
    fs::write(&path, format!("iwarp-fuzz 2\n{}", lines.replace("; ", "\n"))).unwrap();
    path.display().to_string()
}

fn results(run: Run) -> Vec<Value> {
    run.json()[0]["results"].as_array().unwrap().clone()
}

#[test]
fn the_fuzzer_finds_nothing_in_our_stack() {
    for (flags, size) in [("", 64), ("--markers --no-crc", 3000)] {
        let (server, folder, cases) =
            (ping_server(flags), tempfile::tempdir().unwrap(), scaled(500, 100_000));
        let run = iwarp(&format!(
            "fuzz {} --seed 1 --cases {cases} --size {size} --jobs 2 --timeout 20 --out {}",
            server.address,
            folder.path().display()
        ));
        assert!(run.exits(0).out.contains(&format!("{cases} cases")));
    }
}

#[test]
fn a_server_without_rfc_6581_is_fuzzed_in_revision_1() {
    let (server, address, folder) = (ping_server("--mpa-rev 1"), own_address(), tempfile::tempdir().unwrap());
    let flags = format!("--seed 1 --cases 50 --timeout 20 --json --out {}", folder.path().display());
    let mut launching = command(&format!("fuzz {address} {flags} --"));
    launching
        .arg(env!("CARGO_BIN_EXE_iwarp"))
        .args(format!("ping -s -P --mpa-rev 1 -a {address}").split(' '));
    for run in [iwarp(&format!("fuzz {} {flags}", server.address)), Run::of(&mut launching)] {
        let report = run.exits(0).json().remove(0);
        assert!(report["cases"] == 50 && report["not_judged"].as_u64() < Some(40), "{report}");
    }
}

#[test]
fn a_peer_may_refuse_the_closing_read_if_a_bad_request_fills_its_queue() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let file = write(folder.path(), "full.txt", "ord 2; frame empty-read; frame atomic");
    let run = iwarp(&format!("fuzz {} --timeout 20 --replay {file}", server.address));
    assert!(run.exits(0).out.ends_with("no finding: passed\n"));
}

#[test]
fn a_right_counts_as_granted_once_the_peer_has_honoured_it() {
    let folder = tempfile::tempdir().unwrap();
    let (inside, outside) = ("frame write buffer=sink; wait", "frame write buffer=sink to=end");
    write(folder.path(), "a.txt", &format!("half-ping; {outside}"));
    write(folder.path(), "b.txt", &format!("half-ping; {inside}; {outside}"));
    write(folder.path(), "c.txt", &format!("half-ping; {inside}; frame read-response; wait; {outside}"));
    let flags = format!("--replay {} --timeout 20 --json", folder.path().display());
    let found = results(fuzz(&flags, "wrong-code").exits(1));
    let verdicts: Vec<_> = found.iter().map(|it| it.get("signature").unwrap_or(&it["result"])).collect();
    assert_eq!(verdicts, ["passed", "wrong-terminate-write", "passed"]);
}

#[test]
fn shrinking_shows_that_a_wrong_reason_was_the_refusal_of_a_legal_frame() {
    let server = planted::start("empty-stag-zero");
    let mut target = Target::server(server.address);
    target.timeout = Duration::from_secs(20);
    let fuzzer = Fuzzer::new(target).unwrap();
    let script = "iwarp-fuzz 1\nframe empty-write stag=0\nframe send crc-flip=1".parse().unwrap();
    let run = fuzzer.run(&script);
    assert_eq!(run.finding.as_ref().unwrap().signature(), "wrong-terminate-bad-crc");
    assert_eq!(fuzzer.shrink(script, run).1.finding.unwrap().signature(), "refused-legal");
}

#[test]
fn it_starts_a_client_for_each_case_and_finds_nothing_in_ours() {
    let (address, folder, cases) = (own_address(), tempfile::tempdir().unwrap(), scaled(100, 10_000));
    let flags = format!("--seed 1 --cases {cases} --timeout 20 --out {}", folder.path().display());
    let mut fuzzer = command(&format!("fuzz --listen {address} --no-port-mapper {flags} --"));
    fuzzer.arg(env!("CARGO_BIN_EXE_iwarp")).args([
        "ping",
        "-c",
        "-V",
        "-S",
        "100",
        "-a",
        &address.to_string(),
    ]);
    assert!(Run::of(&mut fuzzer).exits(0).out.contains(&format!("{cases} cases")));
}

#[test]
fn a_connection_that_one_client_leaves_behind_is_not_taken_for_the_next_ones() {
    let (address, folder) = (own_address(), tempfile::tempdir().unwrap());
    let flags = format!("--seed 1 --cases 5 --timeout 20 --recovery 1 --out {}", folder.path().display());
    let script = r#""$0" ping -c -a "$1"; : <>"/dev/tcp/${1/://}""#;
    let mut fuzzer = command(&format!("fuzz --listen {address} --no-port-mapper {flags} --"));
    fuzzer.args(["bash", "-c", script, env!("CARGO_BIN_EXE_iwarp"), &address.to_string()]);
    assert!(Run::of(&mut fuzzer).exits(0).out.contains("5 cases"));
}

#[test]
fn a_finding_is_shrunk_saved_with_its_capture_and_replayed() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let (faulty, file) = (relay(server.address, IGNORES_CRC), folder.path().join("accepted-bad-crc-1.txt"));
    iwarp(&format!("fuzz {faulty} --seed 1 --cases 400 --out {}", folder.path().display())).exits(1);
    let saved = fs::read_to_string(&file).unwrap();
    assert!(saved.contains("\niwarp-fuzz 1\n") && saved.matches("\nframe ").count() == 1, "{saved}");
    assert!(iwarp(&format!("decode {}", file.with_extension("pcap").display())).out.contains("BAD CRC"));
    assert!(
        iwarp(&format!("fuzz {faulty} --replay {}", file.display()))
            .exits(1)
            .out
            .contains("accepted-bad-crc")
    );
    let fixed = iwarp(&format!("fuzz {} --replay {}", server.address, file.display())).exits(0);
    assert!(fixed.out.ends_with("no finding: passed\n"));
}

#[test]
fn it_warns_and_leaves_out_the_kinds_that_it_is_told_to() {
    let folder = tempfile::tempdir().unwrap();
    let run = |flags| {
        let out = folder.path().display();
        fuzz(
            &format!("--seed 1 --cases 400 --timeout 20 --out {out} {flags}"),
            "write-before-start,zero-depth",
        )
    };
    let all = run("").exits(1);
    assert!(
        all.error.contains("warning: fuzzing can crash")
            && all.out.contains("died-peer")
            && all.out.contains("overrun-write"),
        "{}",
        all.out
    );
    run("--skip write,startup").exits(0);
    assert!(run("--skip crcs").exits(2).error.contains("read-response"));
}

/// Each `.sent` file has the bytes that the first release sent for its script, to the same server.
#[test]
fn files_of_version_1_send_the_bytes_that_they_always_did() {
    let (server, tap) = (planted::start(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, (record, records)) = (tap.local_addr().unwrap(), mpsc::channel());
    thread::spawn(move || {
        for mut near in tap.incoming().flatten() {
            let mut far = TcpStream::connect(server.address).unwrap();
            let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
            let (mut sent, mut chunk) = (Vec::new(), [0; 4096]);
            while let Ok(len @ 1..) = near.read(&mut chunk) {
                sent.extend(&chunk[..len]);
                let _ = far.write_all(&chunk[..len]);
            }
            let _ = far.shutdown(Shutdown::Write);
            let _ = record.send(sent);
        }
    });
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/findings")).unwrap();
    let files: Vec<_> =
        files.map(|file| file.unwrap().path()).filter(|path| path.extension().unwrap() == "txt").collect();
    assert!(files.len() >= 10);
    for file in files {
        Run::of(command(&format!("fuzz {address} --timeout 20 --replay")).arg(&file)).exits(0);
        // Three connections come before the script's, and a ping follows it.
        let sent = records.iter().take(5).collect::<Vec<_>>().remove(3);
        // What follows only finishes the ping that is under way, to read its data back.
        assert!(sent.starts_with(&fs::read(file.with_extension("sent")).unwrap()), "{}", file.display());
    }
}

#[test]
fn distinct_crashes_stay_distinct_and_carry_their_signal_and_stderr() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--seed 24252 --cases 700 --timeout 10 --json --out {}", folder.path().display());
    // The first two die of the same signal, and without a word.
    let run = fuzz(&flags, "three-steps,send-without-receive,read-queue-overflow").exits(1);
    let (deaths, found) = (run.json()[0]["deaths"].as_u64().unwrap(), results(run));
    let has = |signal: i32, word: &str| {
        found.iter().find(|it| it["signal"] == signal && lines(it).concat().contains(word)).expect(word)
    };
    has(11, "empty-write");
    assert!(found.iter().any(|it| it["signal"] == 11 && !lines(it).concat().contains("empty-write")));
    let aborted = has(6, "empty-read");
    assert_eq!(aborted["stderr"][0], "the Read queue's canary is dead");
    assert!(fs::read_to_string(aborted["file"].as_str().unwrap()).unwrap().contains("# | the Read queue's"));
    assert!(found.iter().all(|it| it["reproduced"] == true) && deaths > 2 * found.len() as u64, "{found:#?}");
}

#[test]
fn a_crash_that_cannot_be_replayed_is_marked_and_keeps_its_history() {
    let (server, folder) = (planted::start("leaked-slot"), tempfile::tempdir().unwrap());
    let run =
        iwarp(&format!("fuzz {} --seed 1 --recovery 0.2 --out {}", server.address, folder.path().display()));
    let (out, file) = (run.exits(1).out, folder.path().join("died-peer-1.txt"));
    assert!(out.contains("could not be replayed") && out.contains("did not come back"), "{out}");
    assert!(fs::read_to_string(&file).unwrap().contains("# This finding could not be replayed"));
    fuzz(&format!("--replay {}", file.with_extension("history").display()), "leaked-slot").exits(1);
}

#[test]
fn a_crash_that_does_not_reproduce_is_marked() {
    let (address, folder) = (own_address(), tempfile::tempdir().unwrap());
    // Only the first server has the bug.
    let script = r#"[ -e "$2" ] && exec "$0" "$1"; : >"$2"; exec "$0" "$1" zero-depth"#;
    let mut fuzzer =
        command(&format!("fuzz {address} --seed 1 --findings 1 --json --out {}", folder.path().display()));
    fuzzer
        .args(["--", "sh", "-c", script])
        .arg(&*SERVER)
        .arg(address.to_string())
        .arg(folder.path().join("started"));
    let found = results(Run::of(&mut fuzzer).exits(1)).remove(0);
    assert_eq!((&found["signal"], &found["reproduced"]), (&8.into(), &false.into()));
    assert!(fs::read_to_string(found["file"].as_str().unwrap()).unwrap().contains("did not reproduce"));
}

#[test]
fn a_folder_replays_as_a_regression_suite() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path();
    write(path, "a<1>.txt", "ird 0");
    write(path, "b.txt", "half-ping; frame read-response segment-size=7 layout=backward");
    write(path, "c.txt", "frame send msn=due+1");
    write(path, "d.txt", "half-ping; frame read-response payload=size+1");
    fs::write(path.join(".d.txt"), "an editor's leavings").unwrap();
    let flags =
        format!("--replay {} --timeout 20 --junit {}", path.display(), path.join("junit.xml").display());
    let found = results(fuzz(&format!("{flags} --json"), "zero-depth,response-off-by-one").exits(1));
    let verdicts: Vec<_> = found.iter().map(|it| it.get("signature").unwrap_or(&it["result"])).collect();
    assert_eq!(verdicts, ["died-peer", "passed", "not-judged", "overrun-response"]);
    let junit = fs::read_to_string(path.join("junit.xml")).unwrap();
    assert!(
        junit.contains(r#"tests="4" failures="2" errors="0" skipped="1""#)
            && junit.contains("a&lt;1&gt;.txt")
    );
    assert!(fuzz(&flags, "").exits(0).out.contains("3 passed, 0 findings, 1 not judged"));
    let empty = tempfile::tempdir().unwrap();
    assert!(fuzz(&format!("--replay {}", empty.path().display()), "").exits(2).error.contains("no findings"));
}

#[test]
fn a_later_run_takes_up_the_corpus_and_a_seed_repeats() {
    let (server, folder) = (planted::start(""), tempfile::tempdir().unwrap());
    let run = |corpus: &str, flags: &str| {
        let corpus = folder.path().join(corpus);
        iwarp(&format!("fuzz {} --timeout 20 --json --corpus {} {flags}", server.address, corpus.display()))
    };
    let states = |run: Run| run.exits(0).json()[0]["states"].as_u64().unwrap();
    let names = |corpus: &str| {
        let names = fs::read_dir(folder.path().join(corpus)).unwrap().map(|file| file.unwrap().file_name());
        names.collect::<std::collections::BTreeSet<_>>()
    };
    let first = states(run("one", "--seed 1 --cases 500"));
    states(run("two", "--seed 1 --cases 500"));
    assert!(names("one").len() > 20 && names("one") == names("two"));
    assert!(
        states(run("one", "--seed 2 --cases 1")) > first * 3 / 4
            && states(run("new", "--seed 2 --cases 1")) < 20
    );
    fs::write(folder.path().join("one/FORMAT"), "iwarp-corpus 2").unwrap();
    assert!(run("one", "").exits(2).error.contains("later iwarp"));
}

#[test]
fn a_command_that_does_not_serve_is_explained() {
    let failing = |command: &str| iwarp(&format!("fuzz {} -- {command}", own_address())).exits(2).error;
    assert!(failing("/no/such/program").contains("cannot start /no/such/program"));
    assert!(fuzz("", "no-such-bug").exits(2).error.contains("| usage:"));
    let server = planted::start("");
    assert!(iwarp(&format!("fuzz {} -- true", server.address)).exits(2).error.contains("already listens"));
}

#[test]
fn a_signal_ends_the_run_with_its_report_and_without_the_target() {
    let (address, folder) = (own_address(), tempfile::tempdir().unwrap());
    let (corpus, junit) = (folder.path().join("corpus"), folder.path().join("junit.xml"));
    let flags =
        format!("--time 600 --timeout 20 --json --corpus {} --junit {}", corpus.display(), junit.display());
    let mut fuzzer = command(&format!("fuzz {address} {flags} --"));
    fuzzer.arg(&*SERVER).arg(address.to_string()).stdout(Stdio::piped()).stderr(Stdio::null());
    let child = fuzzer.spawn().unwrap();
    eventually(|| fs::read_dir(&corpus).is_ok_and(|files| files.count() > 5));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let report: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!((&report["interrupted"], &report["findings"]), (&true.into(), &0.into()));
    assert!(
        fs::read_to_string(junit).unwrap().contains(r#"errors="1""#) && TcpStream::connect(address).is_err()
    );
}
