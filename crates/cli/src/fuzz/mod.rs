//! `iwarp fuzz`: unusual and damaged traffic for an implementation of the user's own.

mod report;
mod store;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressStyle};
use iwarp_harness::Target;
use iwarp_harness::fuzz::{Campaign, Fault, Fuzzer, Kind, Script, Update};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::report::{Entry, Results};
use self::store::Corpus;
use crate::interrupt::Interrupt;
use crate::{Exit, say, target, wire};

/// Without a terminal, progress is a line this often.
const PROGRESS_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("far-end").required(true),
    after_help = "It can crash the far end: aim it only at your own. Exits with 0 if it found nothing, 1 if it did, and 2 if it could not test."
)]
pub(crate) struct Args {
    /// The same seed gives the same cases, with one job [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Stop after this many cases [default: 10,000, or no limit with --time]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    cases: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "SECONDS", value_parser = wire::seconds)]
    time: Option<Duration>,
    /// Stop after this many findings
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    findings: Option<u16>,
    /// Keep this many connections open at once
    #[arg(short, long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    jobs: u16,
    /// Start at most this many cases a second
    #[arg(long, value_name = "CASES", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Leave out these kinds of case
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', value_parser = kind())]
    skip: Vec<Kind>,
    /// Let pings go up to this size, which the server must take: rping's -S
    #[arg(short = 'S', long, default_value_t = 64, value_parser = wire::bytes_in(64..=65_535), conflicts_with = "listen")]
    size: usize,
    /// Take up the cases that earlier runs have kept in this folder, and add to them
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// Where to save findings
    #[arg(long, value_name = "DIR", default_value = "iwarp-findings")]
    out: PathBuf,
    /// Run a saved finding again, or all in a folder
    #[arg(
        long,
        value_name = "FILE|DIR",
        conflicts_with_all = ["seed", "cases", "time", "findings", "jobs", "rate", "skip", "corpus"]
    )]
    replay: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    target: target::Args,
    /// Start the far end with this command, and again when it dies; with --listen, once for each case
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn kind() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.iter().map(|kind| kind.name()))
        .try_map(|name| Kind::ALL.iter().copied().find(|kind| kind.name() == name).ok_or("no such kind"))
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    let found = test(args).with_context(|| Exit(2, format!("cannot test {}", args.target.name())))?;
    Ok(u8::from(found).into())
}

/// Returns whether there are findings.
fn test(args: &Args) -> Result<bool> {
    let starts_clients = args.target.listen.is_some() && !args.command.is_empty();
    ensure!(args.jobs == 1 || !starts_clients, "a client that is started for each case allows only one job");
    let saved = args.replay.as_deref().map(store::load_all).transpose()?;
    let corpus = args.corpus.as_deref().map(Corpus::open).transpose()?;
    let create =
        |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let (junit, capture) = (args.junit.as_ref().map(create).transpose()?, args.target.startup.capture()?);
    eprintln!(
        "iwarp: warning: fuzzing can crash {}, and its whole host if the stack is in a kernel or an adapter. \
         Aim it only at your own; --skip leaves out kinds of case.",
        args.target.name()
    );

    // A terminal that hangs up must not leave the target behind, but a run under nohup must go on.
    let hangup = io::stderr().is_terminal().then_some(SIGHUP);
    let interrupt = Interrupt::catch(&[SIGINT, SIGTERM].into_iter().chain(hangup).collect::<Vec<_>>())?;
    let fuzzer = args.target.open(&capture, |mut target: Target| {
        let interrupt = interrupt.clone();
        ensure!(!interrupt.has_come(), "interrupted");
        target.cancel_when(move || interrupt.has_come());
        let [program, arguments @ ..] = &args.command[..] else { return Ok(Fuzzer::new(target)?) };
        let mut command = Command::new(program);
        command.args(arguments);
        Ok(Fuzzer::launch(target, command)?)
    })?;
    let (fuzzer, start) = (fuzzer.with_buffer_size(args.size), Instant::now());
    let mut results = Results::new(args.target.name());
    match saved {
        Some(saved) => replay(&fuzzer, &saved, args, &mut results, &interrupt)?,
        None => search(&fuzzer, corpus, args, &mut results)?,
    }
    (results.time, results.interrupted) = (start.elapsed(), interrupt.has_come());
    if args.json { say!("{}", results.json()) } else { results.summarize() }?;
    junit
        .map_or(Ok(()), |mut file| file.write_all(results.junit().as_bytes()))
        .context("cannot write the JUnit file")?;
    capture.check()?;
    let found = results.has_findings();
    ensure!(found || !results.has_gaps(), "not every file was replayed");
    Ok(found)
}

fn search(
    fuzzer: &Fuzzer,
    corpus: Option<(Corpus, Vec<Script>)>,
    args: &Args,
    results: &mut Results,
) -> Result<()> {
    let mut campaign = Campaign::new(args.seed.unwrap_or_else(|| fastrand::u32(..).into()));
    campaign.cases = args.cases.unwrap_or(if args.time.is_some() { u64::MAX } else { campaign.cases });
    (campaign.time, campaign.findings) = (args.time, args.findings.map(usize::from));
    (campaign.jobs, campaign.rate, campaign.skip) = (args.jobs.into(), args.rate, args.skip.clone());
    let (corpus, inherited) = corpus.unzip();
    campaign.corpus = inherited.unwrap_or_default();
    if !args.json {
        say!("seed {}", campaign.seed)?;
    }
    let progress =
        ProgressBar::no_length().with_style(ProgressStyle::with_template("{spinner} {elapsed}: {msg}")?);
    let (start, mut reported) = (Instant::now(), Instant::now());
    let totals = campaign.run(fuzzer, |update| {
        match update {
            Update::Progress(totals) if !progress.is_hidden() => {
                progress.set_message(report::progress(&totals, start.elapsed()));
            }
            Update::Progress(totals) if reported.elapsed() >= PROGRESS_EVERY => {
                eprintln!("{}", report::progress(&totals, start.elapsed()));
                reported = Instant::now();
            }
            Update::Kept(script) => corpus.iter().try_for_each(|corpus| corpus.add(&script))?,
            Update::Finding(found, case) => {
                let path = store::save(&found, &args.out).or_else(|error| {
                    progress.suspend(|| say!("case {case}: {}\n{}", found.finding, found.script))?;
                    Err(error.context(format!("cannot save that in {}", args.out.display())))
                })?;
                let entry = Entry::found(path, *found, case, start.elapsed());
                if !args.json {
                    progress.suspend(|| entry.print_found())?;
                }
                results.entries.push(entry);
            }
            _ => {}
        }
        anyhow::Ok(())
    });
    progress.finish_and_clear();
    results.search = Some((campaign.seed, totals?));
    Ok(())
}

fn replay(
    fuzzer: &Fuzzer,
    saved: &[(PathBuf, Script)],
    args: &Args,
    results: &mut Results,
    interrupt: &Interrupt,
) -> Result<()> {
    results.is_one_file = args.replay.as_deref().is_some_and(Path::is_file);
    ensure!(
        saved.iter().any(|(_, script)| script.far_end() == fuzzer.far_end()),
        "the finding is for a peer in the other role: see its far-end line and --listen"
    );
    let (mut is_up, mut has_died) = (true, false);
    for (index, (path, script)) in saved.iter().enumerate() {
        // What one finding leaves behind must not be blamed on the next.
        if is_up && index > 0 && (has_died || !args.command.is_empty()) {
            is_up = fuzzer.refresh();
        }
        let start = Instant::now();
        let run = (is_up && script.far_end() == fuzzer.far_end()).then(|| fuzzer.run(script));
        let entry = match run {
            _ if interrupt.has_come() => Entry::not_run(path, script, "the run was interrupted"),
            _ if !is_up => Entry::not_run(path, script, "the peer did not come back"),
            None => Entry::other_role(path, script),
            Some(run) => {
                has_died = run.finding.as_ref().is_some_and(|finding| finding.fault == Fault::Died);
                Entry::replayed(path, script, run, start.elapsed())
            }
        };
        if !args.json {
            entry.print_replayed(results.is_one_file)?;
        }
        results.entries.push(entry);
    }
    Ok(())
}
