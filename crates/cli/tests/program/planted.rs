//! The fuzzer against the server in tests/planted, which shares no code with it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Instant;

use iwarp_tests::process::Server;
use iwarp_tests::scaled;
use serde_json::Value;

use crate::{Run, command, iwarp};

pub(crate) static SERVER: LazyLock<PathBuf> = LazyLock::new(|| build(64));
static ROOMY_SERVER: LazyLock<PathBuf> = LazyLock::new(|| build(1000));

/// The server, with a buffer of this size.
fn build(size: usize) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("planted-{size}"));
    // Another test process may be running the last build.
    let built = program.with_extension(std::process::id().to_string());
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/planted"));
    cc.args(["-O1", "-Wall", "-Wextra", &format!("-DSIZE={size}"), "main.c", "server.c", "-lpthread", "-o"]);
    assert!(cc.arg(&built).status().unwrap().success());
    std::fs::rename(built, &program).unwrap();
    program
}

pub(crate) fn start(bugs: &str) -> Server {
    Server::start(Command::new(&*SERVER).args(["127.0.0.1:0", bugs]).stderr(Stdio::null()))
}

/// A server that restarts needs a fixed port, so each gets a loopback address of its own.
pub(crate) fn own_address() -> SocketAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    SocketAddr::from(([127, NEXT.fetch_add(1, Relaxed), high, low], 17_174))
}

/// Runs `iwarp fuzz`, which starts the server with these bugs.
pub(crate) fn fuzz(flags: &str, bugs: &str) -> Run {
    let address = own_address();
    Run::of(command(&format!("fuzz {address} {flags} --")).arg(&*SERVER).arg(address.to_string()).arg(bugs))
}

/// The lines of a script but for its version and role.
pub(crate) fn lines(result: &Value) -> Vec<&str> {
    result["script"].as_str().unwrap().lines().skip(2).collect()
}

/// Seeds 1 to 3 in the long form, unless the variable `IWARP_SEEDS` lists others, as in `5,6`.
fn seeds() -> Vec<usize> {
    match std::env::var("IWARP_SEEDS") {
        Ok(list) => list.split(',').map(|seed| seed.parse().expect("IWARP_SEEDS lists numbers")).collect(),
        Err(_) => (1..=scaled(1, 3)).collect(),
    }
}

/// The long form prints the table of docs/fuzz.md.
#[test]
fn each_bug_is_found_shrunk_and_replayed() {
    let list = Run::of(Command::new(&*SERVER).arg("--list")).out;
    assert!(list.lines().count() >= 15);
    for line in list.lines() {
        let [bug, signature, what] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let times = seeds().into_iter().map(|seed| {
            let (folder, start) = (tempfile::tempdir().unwrap(), Instant::now());
            let out = folder.path().display();
            // The long form is timed with the defaults. The quick one must not take a busy machine for a hang.
            let timeout = if signature.starts_with("silent") { 2 } else { scaled(10, 2) };
            let flags = format!("--timeout {timeout} --json");
            let report =
                fuzz(&format!("--seed {seed} --cases 50000 --findings 1 --out {out} {flags}"), bug).json();
            let found = &report[0]["results"][0];
            let is_right = signature
                .split(" or ")
                .any(|start| found["signature"].as_str().is_some_and(|it| it.starts_with(start)));
            assert!(is_right && found["reproduced"] == true, "{bug}: {found:#}");
            assert!(lines(found).len() <= 4, "{bug}: {found:#}");
            let replayed = fuzz(&format!("--replay {out} {flags}"), bug).exits(1).json();
            assert_eq!(replayed[0]["results"][0]["signature"], found["signature"], "{bug}");
            let time = start.elapsed();
            fuzz(&format!("--replay {out} --timeout 20"), "").exits(0);
            format!("{:.1} ({})", (time.as_secs_f64() * 10.0).ceil() / 10.0, found["case"])
        });
        println!(
            "| {what} | `{}` | {} |",
            signature.replace(" or ", "` or `"),
            times.collect::<Vec<_>>().join(" | ")
        );
    }
}

/// A wrong code shows only once an access inside the buffer has proved the right to it.
#[test]
fn a_wrong_code_is_found_within_500_cases_whatever_the_seed() {
    for seed in (77..).take(scaled(2, 20)) {
        let folder = tempfile::tempdir().unwrap();
        let flags =
            format!("--seed {seed} --cases 500 --findings 1 --timeout 20 --out {}", folder.path().display());
        assert!(fuzz(&flags, "wrong-code").exits(1).out.contains("wrong-terminate-write"), "seed {seed}");
    }
}

#[test]
fn without_bugs_there_is_no_finding() {
    let (folder, cases) = (tempfile::tempdir().unwrap(), scaled(1500, 100_000));
    let flags =
        format!("--seed 1 --cases {cases} --jobs 2 --timeout 20 --json --out {}", folder.path().display());
    let report = fuzz(&flags, "").exits(0).json().remove(0);
    let unjudged = report["not_judged"].as_u64().unwrap() as usize;
    assert!(report["cases"] == cases && (1..cases / 2).contains(&unjudged), "{report}");
}

#[test]
fn a_longer_buffer_is_measured_before_any_accusation() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("one-past.txt");
    std::fs::write(&file, "iwarp-fuzz 2\nhalf-ping\nframe read-response payload=size+1").unwrap();
    for (bug, status, verdict) in
        [("", 0, "no finding: passed"), ("response-off-by-one", 1, "overrun-response")]
    {
        let server = Server::start(Command::new(&*ROOMY_SERVER).args(["127.0.0.1:0", bug]));
        let run = iwarp(&format!("fuzz {} --timeout 20 --replay {}", server.address, file.display()));
        let out = run.exits(status).out;
        assert!(out.contains("len=1001") && out.contains(verdict), "{out}");
    }
}

#[test]
fn a_finding_keeps_the_size_that_it_was_found_with() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(Command::new(&*ROOMY_SERVER).args(["127.0.0.1:0", "odd-offset"]));
    let (flags, out) = (format!("fuzz {} --timeout 20", server.address), folder.path().display());
    iwarp(&format!("{flags} --seed 1 --size 1000 --findings 1 --out {out}")).exits(1);
    let file = folder.path().join("corrupted-echo-1.txt");
    assert!(std::fs::read_to_string(&file).unwrap().contains("\nsize 1000\n"));
    // Only a text longer than the usual 64 bytes has a second segment.
    let lines = "iwarp-fuzz 2\nsize 1000\ntext size\nhalf-ping\nframe read-response segment-size=101";
    std::fs::write(&file, lines).unwrap();
    assert!(iwarp(&format!("{flags} --replay {out}")).exits(1).out.contains("corrupted-echo: "));
}

#[test]
fn a_script_that_asks_for_terabytes_is_cut_short() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("long.txt");
    let lines = "frame write length=65535 repeat=1000\n".repeat(1000);
    std::fs::write(&file, format!("iwarp-fuzz 2\n{lines}")).unwrap();
    let run = fuzz(&format!("--timeout 20 --replay {}", file.display()), "").exits(0);
    assert!(run.out.contains("not judged, because of more than 64 MiB"), "{}", run.out);
}
