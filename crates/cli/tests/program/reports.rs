//! The reports of `iwarp check`, and baselines.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::ops::ControlFlow;
use std::path::Path;
use std::process::Stdio;

use iwarp_harness::check::{Baseline, Case, Level, Report, Runner};
use iwarp_harness::{Mismatch, Target};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::flaws::IGNORES_CRC;
use crate::relay::relay;
use crate::{command, iwarp, ping_server};

/// What release 0.1.0 printed for `-f 4.4/zero-crc -f 4.4/sends-crc -f 5044/3/` of a peer that ignores CRCs.
const RELEASED: &str = include_str!("../fixtures/check-0.1.0.json");
const ITS_CASES: &str = "-f 4.4/zero-crc -f 4.4/sends-crc -f 5044/3/";

fn files(folder: &Path) -> String {
    format!("--junit {0}/out.xml --html {0}/out.html", folder.display())
}

fn read(folder: &Path) -> [String; 2] {
    ["out.xml", "out.html"].map(|name| fs::read_to_string(folder.join(name)).unwrap())
}

#[test]
fn every_report_says_the_target_the_time_the_version_the_options_and_the_packets() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let (address, pcap) = (relay(server.address, IGNORES_CRC), folder.path().join("out.pcap"));
    let arguments = format!(
        "check {address} {ITS_CASES} --timeout 17 {} --pcap {}",
        files(folder.path()),
        pcap.display()
    );
    let text = iwarp(&arguments).exits(1).out;
    let report = iwarp(&format!("{arguments} --json")).exits(1).json().remove(0);
    let [junit, html] = read(folder.path());
    let century = &report["time"].as_str().unwrap()[..2];
    for form in [&text, &report.to_string(), &junit, &html] {
        for fact in [&address.to_string(), env!("CARGO_PKG_VERSION"), "timeout_s", "17.0", "tcp.port == "] {
            assert!(form.contains(fact), "{fact}: {form}");
        }
        let is_time = |word: &str| word.len() == 20 && word.starts_with(century) && word.ends_with('Z');
        assert!(form.split(['"', ' ', '>', ',', '\n']).any(is_time), "{form}");
    }
    assert!(
        html.contains(r#"<div class="sent">Send QN=0 MSN=1 len=16 crc=0x0</div>"#)
            && html.contains("RFC 5044 4.4")
    );

    // The connection that a case names is the one with its frame.
    let local = report["cases"][2]["connections"][0]["local"].as_str().unwrap();
    let decoded = iwarp(&format!("decode --json {}", pcap.display())).json();
    let has_fault = |item: &&Value| {
        item["violations"].as_array().is_some_and(|all| all.iter().any(|one| one["id"] == "crc"))
    };
    let connection = &decoded.iter().find(has_fault).unwrap()["connection"];
    assert_eq!(decoded.iter().find(|item| item["connection"] == *connection).unwrap()["client"], local);
}

#[test]
fn the_json_keeps_every_key_of_the_release() {
    let server = ping_server("");
    let now =
        iwarp(&format!("check {} {ITS_CASES} --json", relay(server.address, IGNORES_CRC))).json().remove(0);
    let then: Value = serde_json::from_str(RELEASED).unwrap();
    assert!(
        ["passed", "failed", "skipped"].iter().all(|key| now[key] == then[key]) && now["format_version"] == 1
    );
    for (now, then) in now["cases"].as_array().unwrap().iter().zip(then["cases"].as_array().unwrap()) {
        assert!(then.as_object().unwrap().keys().all(|key| now.get(key).is_some()), "{now}");
        assert!(
            ["id", "level", "result", "section", "role"].iter().all(|key| now[key] == then[key]),
            "{now}"
        );
    }
}

#[test]
fn a_baseline_lists_changes_each_way_and_fails_only_on_new_failures() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let (good, bad, file) =
        (server.address, relay(server.address, IGNORES_CRC), folder.path().join("before.json"));
    let compare =
        |address, more| iwarp(&format!("check {address} {ITS_CASES} --baseline {} {more}", file.display()));

    fs::write(&file, RELEASED).unwrap();
    assert!(compare(bad, "").exits(0).out.contains("0 newly failed, 0 fixed, 0 otherwise changed"));
    let worse = compare(bad, "-f 4.4/inverted --json").exits(1).json().remove(0);
    let change = json!({"id": "5044/4.4/inverted-crc", "before": "absent", "now": "fail MUST"});
    assert_eq!(worse["baseline"]["new_failures"], json!([change]));
    assert!(
        compare(good, "").exits(0).out.contains("fixed       5044/4.4/zero-crc: was fail MUST, now pass")
    );

    fs::write(&file, compare(good, "--json").out).unwrap();
    let worse = compare(bad, "").exits(1).out;
    assert!(worse.contains("new failure 5044/4.4/zero-crc: was pass, now fail MUST"), "{worse}");
    assert!(worse.contains(&format!("Since the baseline of {good} at ")));

    fs::write(&file, RELEASED.replace("MUST", "SHOULD")).unwrap();
    assert!(compare(bad, "").exits(1).out.contains("was fail SHOULD, now fail MUST"));
}

#[test]
fn a_baseline_opens_as_windows_saves_it_and_a_bad_one_is_explained() {
    let pretty =
        format!("\u{feff}{:#}", serde_json::from_str::<Value>(RELEASED).unwrap()).replace('\n', "\r\n");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| pretty.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for bytes in [pretty.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let mut report = Report::new("", []);
        report.compare_with(Baseline::parse(&bytes).unwrap());
        assert!(report.to_string().contains("3 not run"));
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("before.json");
    for (text, cause) in [
        ("", "it is empty"),
        (&RELEASED[..200], "EOF while parsing"),
        (r#"{"format_version": 2, "cases": 7}"#, "format version 2"),
        (&iwarp("check --list --json").out, "missing field `result`"),
    ] {
        fs::write(&file, text).unwrap();
        let error = iwarp(&format!("check 127.0.0.1:0 --baseline {}", file.display())).exits(2).error;
        assert!(error.contains(cause) && error.contains("before.json"), "{error}");
    }
}

#[test]
fn a_run_that_is_cut_short_writes_reports_that_are_not_green() {
    let (server, folder) = (ping_server(""), tempfile::tempdir().unwrap());
    let assert_not_green = || {
        let [junit, html] = read(folder.path());
        assert!(
            junit.contains(r#"errors="1""#) && junit.contains(r#"<error message="interrupted after"#),
            "{junit}"
        );
        assert!(html.contains(r#"<p class="verdict must">INCOMPLETE: interrupted after"#));
    };
    for signal in [Signal::INT, Signal::TERM] {
        let mut check = command(&format!("check {} --timeout 20 {}", server.address, files(folder.path())));
        let mut check = check.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(check.stdout.take().unwrap()).lines().map(Result::unwrap);
        lines.find(|line| line.contains("pass")).unwrap();
        kill_process(Pid::from_child(&check), signal).unwrap();
        assert!(lines.last().unwrap().starts_with("INCOMPLETE: interrupted after"));
        assert_eq!(check.wait().unwrap().code(), Some(2));
        assert_not_green();
    }

    // A signal also ends a long wait, even the one for the first Reply.
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut check = command(&format!(
        "check {} --timeout 9999 --json {}",
        mute.local_addr().unwrap(),
        files(folder.path())
    ));
    let check = check.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let _connection = mute.accept().unwrap();
    kill_process(Pid::from_child(&check), Signal::TERM).unwrap();
    let report: Value = serde_json::from_slice(&check.wait_with_output().unwrap().stdout).unwrap();
    assert!(report["complete"] == false && report["not_run"].as_array().unwrap().len() > 200);
    assert_not_green();
}

#[test]
fn a_users_case_joins_the_reports_and_a_peers_text_stays_text() {
    const HOSTILE: &str = "</div><script>alert(\"&\")</script>\x1b[2J\0\u{202e}";
    let own = Case::new(Level::Should, "acme/rx/greeting", "greets politely", |trial| {
        let session = trial.open()?;
        session.ping()?;
        session.send_bytes(b"<img src=x>");
        Err(Mismatch::new("a greeting", HOSTILE).into())
    });
    let (server, mut report) = (ping_server(""), Report::new(HOSTILE, [own]));
    Runner::new(Target::server(server.address)).unwrap().run_all(&mut report, |_| ControlFlow::Continue(()));
    assert!(report.incomplete().is_none() && (report.totals().failed, report.totals().failed_must) == (1, 0));

    let case = &serde_json::from_str::<Value>(&report.json()).unwrap()["cases"][0];
    assert!(case["received"] == HOSTILE && case["section"] == "acme rx");
    assert!(report.to_string().contains(r"</script>\u{1b}[2J\0\u{202e}"));
    for markup in [report.html(), report.junit()] {
        assert!(
            markup.contains(r"&lt;/div&gt;&lt;script&gt;alert(&quot;&amp;&quot;)&lt;/script&gt;\u{1b}[2J")
        );
        assert!(!markup.contains("<script") && !markup.contains("<img") && !markup.contains(['\x1b', '\0']));
    }
}
