//! `iwarp check`: the conformance suite against one peer.

mod tree;

use std::fs::File;
use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use iwarp_harness::check::{AGENT_SOURCE, Baseline, Case, Report, Runner, cases};
use iwarp_harness::{Role, Target};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::tree::Tree;
use crate::interrupt::Interrupt;
use crate::{Exit, say, target};

/// A report in which every case fails with the longest transcript has about 30 MiB.
const MAX_BASELINE: u64 = 256 << 20;
const UNTESTED: u8 = 2;

/// Turns the report into the contents of a file.
type Form = fn(&Report) -> String;

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("far-end"),
    group = clap::ArgGroup::new("task").args(["server", "listen", "list", "agent"]).required(true).multiple(true),
    after_help = "It sends damaged traffic, which a faulty peer may not survive: test a machine that you can reboot.\n\n\
                  Exits with 0 if no case failed, 1 if some did, and 2 if it could not test or was cut short."
)]
pub(crate) struct Args {
    /// Run only the cases whose id contains this, such as 5044/4.4 or crc; may be repeated
    #[arg(short, long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Leave out the cases whose id contains this, such as one that crashes the peer; may be repeated
    #[arg(short = 'x', long, value_name = "TEXT")]
    exclude: Vec<String>,
    /// Also run the cases that are known to crash a kernel or its listener
    #[arg(long)]
    dangerous: bool,
    /// Test any server that accepts, such as an NVMe target, with the cases that need no upper layer
    #[arg(long, conflicts_with = "listen")]
    any_service: bool,
    /// The private data that the service wants in each MPA Request
    #[arg(long, value_name = "HEX", requires = "any_service", value_parser = private_data)]
    private_data: Option<Box<[u8]>>,
    /// List the cases, and run none
    #[arg(long)]
    list: bool,
    /// Print the C source of the agent, for the cases that rping cannot serve
    #[arg(long, exclusive = true)]
    agent: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write the results as one web page, to send on
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// List what has changed since this earlier output of --json, and exit with 1 only for new failures
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    #[command(flatten)]
    target: target::Args,
}

pub(crate) fn run(args: &Args) -> Result<ExitCode> {
    if args.agent {
        return say!("{}", AGENT_SOURCE.trim_end()).map(|()| ExitCode::SUCCESS);
    }
    check(args)
        .with_context(|| Exit(UNTESTED, format!("cannot test {}", args.target.name()).trim_end().into()))
}

fn choose(args: &Args) -> Result<Vec<Case>> {
    let role = if args.target.listen.is_some() { Role::Initiator } else { Role::Responder };
    let in_role =
        |case: &Case| args.target.name().is_empty() || case.role.is_none_or(|needed| needed == role);
    let mut chosen: Vec<_> = cases().into_iter().filter(in_role).collect();
    for filter in args.filter.iter().chain(&args.exclude) {
        ensure!(
            chosen.iter().any(|case| case.id.contains(filter)),
            "no case's id contains {filter:?}; see iwarp check --list"
        );
    }
    let named = |case: &Case, texts: &[String]| texts.iter().any(|text| case.id.contains(text));
    chosen
        .retain(|case| (args.filter.is_empty() || named(case, &args.filter)) && !named(case, &args.exclude));
    Ok(chosen)
}

fn check(args: &Args) -> Result<ExitCode> {
    let chosen = choose(args)?;
    if args.list {
        if args.json { say!("{}", Report::new("", chosen).json_list()) } else { tree::list(&chosen) }?;
        return Ok(ExitCode::SUCCESS);
    }
    let whose = if args.target.listen.is_some() { "the client of " } else { "" };
    let mut report = Report::new(format_args!("{whose}{}", args.target.name()), chosen);
    report.set_option("arguments", arguments());
    if let Some(path) = &args.baseline {
        report.compare_with(
            load(path).with_context(|| format!("cannot read the baseline {}", path.display()))?,
        );
    }
    let interrupt = Interrupt::catch(&[SIGINT, SIGTERM])?;
    // The files are made first, so that a bad path costs no run, and an old report does not stand for this one.
    let forms: [(_, Form); 2] = [(&args.junit, Report::junit), (&args.html, Report::html)];
    let mut files = Vec::new();
    for (path, form) in forms.iter().filter_map(|(path, form)| Some((path.as_ref()?, form))) {
        files.push((File::create(path).with_context(|| cannot_write(path))?, path, form));
    }

    let mut ran = run_cases(args, &mut report, &interrupt);
    match &ran {
        _ if interrupt.has_come() => {
            report.cut_short("interrupted");
            ran = Ok(());
        }
        Err(error) => report.cut_short(format_args!("stopped ({error:#})")),
        Ok(()) => {}
    }
    let write = |(mut file, path, form): (File, &PathBuf, &Form)| {
        file.write_all(form(&report).as_bytes()).with_context(|| cannot_write(path))
    };
    let written: Vec<_> = files.into_iter().map(write).collect();
    if ran.is_ok() || !report.entries().is_empty() {
        if args.json { say!("{}", report.json()) } else { say!("\n{report:#}") }?;
    }
    written.into_iter().chain([ran]).collect::<Result<()>>()?;
    match report.incomplete() {
        _ if report.new_failures() > 0 && !interrupt.has_come() => Ok(ExitCode::FAILURE),
        Some(reason) => bail!(reason),
        None if report.totals().skipped == report.entries().len() => bail!("every case was skipped"),
        None => Ok(ExitCode::SUCCESS),
    }
}

fn run_cases(args: &Args, report: &mut Report, interrupt: &Interrupt) -> Result<()> {
    let capture = args.target.startup.capture()?;
    let mut runner = args.target.open(&capture, |mut target: Target| {
        ensure!(!interrupt.has_come(), "interrupted");
        let interrupt = interrupt.clone();
        target.cancel_when(move || interrupt.has_come());
        Ok(match args.any_service {
            true => Runner::any_service(target, args.private_data.as_deref().unwrap_or_default())?,
            false => Runner::new(target)?,
        })
    })?;
    runner.allow_dangerous(args.dangerous);
    let (mut tree, mut printed) = (Tree::default(), Ok(()));
    runner.run_all(report, |entry| {
        printed = if args.json { Ok(()) } else { tree.add(entry) };
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    printed.and_then(|()| capture.check())
}

/// What follows `iwarp` on the command line.
fn arguments() -> String {
    std::env::args_os().skip(1).collect::<Vec<_>>().join(" ".as_ref()).to_string_lossy().into()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn load(path: &Path) -> Result<Baseline> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BASELINE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BASELINE, "it is over 256 MiB, so it is not a report");
    ensure!(!bytes.is_empty(), "it is empty; save the new report under another name than the baseline's");
    Ok(Baseline::parse(&bytes)?)
}

/// Hexadecimal digits, as Wireshark or a manual shows them: spaces, colons and a leading 0x do not count.
fn private_data(text: &str) -> Result<Box<[u8]>, String> {
    let digits = text.trim().trim_start_matches("0x").replace(|c: char| c == ':' || c.is_whitespace(), "");
    hex::decode(digits)
        .map(Into::into)
        .map_err(|error| format!("{error}; give bytes such as 0000 0100 or 00:00:01:00"))
}
