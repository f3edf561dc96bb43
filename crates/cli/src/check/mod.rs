//! `iwarp check`: the conformance suite against one peer.

mod report;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use iwarp_harness::Role;
use iwarp_harness::check::{AGENT_SOURCE, Case, Runner, cases};

use self::report::{Entry, Totals, Tree};
use crate::{Exit, say, target};

const UNTESTED: u8 = 2;

#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("far-end"),
    group = clap::ArgGroup::new("task").args(["server", "listen", "list", "agent"]).required(true).multiple(true),
    after_help = "Some cases crash the kernel of a Linux siw host: test a machine that you can reboot.\n\n\
                  Exits with 0 if no case failed, 1 if some did, and 2 if it could not test."
)]
pub(crate) struct Args {
    /// Run only the cases whose id contains this, such as 5044/4.4 or crc; may be repeated
    #[arg(short, long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Leave out the cases whose id contains this, such as one that crashes the peer; may be repeated
    #[arg(short = 'x', long, value_name = "TEXT")]
    exclude: Vec<String>,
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

fn check(args: &Args) -> Result<ExitCode> {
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
    if args.list {
        return report::list(&chosen, args.json).map(|()| ExitCode::SUCCESS);
    }

    let create =
        |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let (junit, capture) = (args.junit.as_ref().map(create).transpose()?, args.target.startup.capture()?);
    let mut runner = args.target.open(&capture, Runner::new)?;
    let (mut tree, mut entries) = (Tree::default(), Vec::new());
    let interrupted = target::catch_interrupt()?;
    for case in chosen.into_iter().take_while(|_| !interrupted()) {
        let start = Instant::now();
        let entry = Entry { outcome: runner.run(&case), time: start.elapsed(), case };
        if !args.json {
            tree.add(&entry)?;
        }
        entries.push(entry);
    }
    if args.json { say!("{}", report::json(&entries)) } else { report::summary(&entries) }?;
    junit
        .map_or(Ok(()), |mut file| file.write_all(report::junit(&entries).as_bytes()))
        .context("cannot write the JUnit file")?;
    capture.check()?;
    ensure!(!interrupted(), "interrupted after {} cases", entries.len());
    Ok(match Totals::of(&entries) {
        Totals { failed: 1.., .. } => ExitCode::FAILURE,
        Totals { passed: 0, .. } => anyhow::bail!("every case was skipped"),
        _ => ExitCode::SUCCESS,
    })
}
