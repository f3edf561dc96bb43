//! `iwarp fuzz`: damaged traffic for an implementation of the user's own.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressStyle};
use iwarp_harness::fuzz::{Fault, Finding, Fuzzer, Kind, Run, Script};

use crate::{Exit, say, target, wire};

const MAX_FILE: u64 = 1 << 20;
/// Without a terminal, progress is a line this often.
const PROGRESS_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("far-end").required(true),
    after_help = "It can crash the far end: aim it only at your own. Exits with 0 if it found nothing, 1 if it did, and 2 if it could not test."
)]
pub(crate) struct Args {
    /// The same seed gives the same cases [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Stop after this many cases [default: 10,000, or no limit with --time]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    cases: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "SECONDS", value_parser = wire::seconds)]
    time: Option<Duration>,
    /// Start at most this many cases a second
    #[arg(long, value_name = "CASES", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Leave out these kinds of case
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', value_parser = kind(), conflicts_with = "replay")]
    skip: Vec<Kind>,
    /// Where to save findings
    #[arg(long, value_name = "DIR", default_value = "iwarp-findings")]
    out: PathBuf,
    /// Run a saved finding again
    #[arg(long, value_name = "FILE", conflicts_with_all = ["seed", "cases", "time", "rate"])]
    replay: Option<PathBuf>,
    #[command(flatten)]
    target: target::Args,
}

fn kind() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.iter().map(|kind| kind.name()))
        .try_map(|name| Kind::ALL.iter().copied().find(|kind| kind.name() == name).ok_or("no such kind"))
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let attempt = || -> Result<bool> {
        let script = args
            .replay
            .as_ref()
            .map(|path| load(path).with_context(|| format!("cannot read {}", path.display())))
            .transpose()?;
        eprintln!(
            "iwarp: warning: fuzzing can crash {}, and its whole host if the stack is in a kernel or an adapter. \
             Aim it only at your own; --skip leaves out kinds of case.",
            args.target.name()
        );
        let capture = args.target.startup.capture()?;
        let fuzzer = args.target.open(&capture, Fuzzer::new)?;
        let found = match script {
            Some(script) => replay(&fuzzer, &script)?,
            None => fuzz(&fuzzer, args)?,
        };
        capture.check().map(|()| found)
    };
    let found = attempt().with_context(|| Exit(2, format!("cannot test {}", args.target.name())))?;
    Ok(u8::from(found).into())
}

fn fuzz(fuzzer: &Fuzzer, args: &Args) -> Result<bool> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let limit = args.cases.unwrap_or(if args.time.is_some() { u64::MAX } else { 10_000 });
    let interrupted = target::catch_interrupt()?;
    say!("seed {seed}")?;
    let progress = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{spinner} {pos} cases in {elapsed}, {per_sec} {msg}")?);
    let (start, mut seen, mut cases) = (Instant::now(), HashSet::new(), 0);
    let mut reported = start;
    while cases < limit && !interrupted() && args.time.is_none_or(|time| start.elapsed() < time) {
        let began = Instant::now();
        let script = fuzzer.script(seed, cases).without(&args.skip);
        cases += 1;
        let run = fuzzer.run(&script);
        if let Some(finding) = run.finding.clone() {
            if seen.insert(finding.signature()) {
                let (script, run) = fuzzer.shrink(script, run);
                let finding = run.finding.as_ref().unwrap_or(&finding);
                progress.suspend(|| {
                    say!("case {cases}: {finding}")?;
                    match save(&script, &run, finding, &args.out) {
                        Ok(path) => say!("  saved as {}", path.display()),
                        Err(error) => say!("{script}")
                            .and(Err(error.context(format!("cannot save that in {}", args.out.display())))),
                    }
                })?;
                progress.set_message(format!("{} findings", seen.len()));
            }
            if finding.fault == Fault::Died && !fuzzer.recover() {
                progress.suspend(|| say!("the peer did not come back"))?;
                break;
            }
        }
        progress.inc(1);
        if progress.is_hidden() && reported.elapsed() >= PROGRESS_EVERY {
            eprintln!("{cases} cases, {} findings", seen.len());
            reported = Instant::now();
        }
        if let Some(rate) = args.rate {
            std::thread::sleep((Duration::from_secs(1) / rate).saturating_sub(began.elapsed()));
        }
    }
    progress.finish_and_clear();
    say!("{cases} cases in {:.1} s, {} findings", start.elapsed().as_secs_f64(), seen.len())?;
    Ok(!seen.is_empty())
}

/// Writes the script under a name that is not taken, with its capture beside it.
fn save(script: &Script, run: &Run, finding: &Finding, directory: &Path) -> Result<PathBuf> {
    fs::create_dir_all(directory)?;
    let mut names = (1..).map(|number| directory.join(format!("{}-{number}.txt", finding.signature())));
    let (path, mut file) = loop {
        let path = names.next().context("no free name")?;
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            file => break (path, file?),
        }
    };
    write!(file, "# {finding}\n# Run it again with: iwarp fuzz HOST:PORT --replay FILE\n{script}")?;
    run.transcript.iter().try_for_each(|line| writeln!(file, "# {line}"))?;
    fs::write(path.with_extension("pcap"), &run.capture)?;
    Ok(path)
}

fn replay(fuzzer: &Fuzzer, script: &Script) -> Result<bool> {
    ensure!(
        script.far_end() == fuzzer.far_end(),
        "the finding is for a peer in the other role: see its far-end line and --listen"
    );
    let run = fuzzer.run(script);
    run.transcript.iter().try_for_each(|line| say!("{line}"))?;
    say!("{}", run.finding.as_ref().map_or("no finding".into(), Finding::to_string))?;
    Ok(run.finding.is_some())
}

/// Reads UTF-8, or the UTF-16 that Windows tools write.
fn load(path: &Path) -> Result<Script> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE, "it is over 1 MiB, so it is not a saved finding");
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into(),
    };
    Ok(text.parse()?)
}
