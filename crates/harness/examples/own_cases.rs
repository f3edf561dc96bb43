//! Runs the suite and a case of our own against `rping -s -P`: `own_cases ADDR:PORT REPORT.html`.

use std::ops::ControlFlow;
use std::process::ExitCode;

use iwarp_harness::check::{Case, Level, Report, Runner, Stop, Trial, cases};
use iwarp_harness::{Split, Target};

fn trickle(trial: &mut Trial<'_>) -> Result<(), Stop> {
    let session = trial.open()?;
    session.set_split(Split::Every(5));
    let segments = session.message().segments(3);
    Ok(session.deliver(segments)?)
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let [_, address, page] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a server's ADDR:PORT, and a file for the report".into());
    };
    let mut cases = cases();
    cases.push(Case::new(Level::Must, "acme/rx/trickle", "takes tiny segments in tiny pieces", trickle));

    let mut report = Report::new(address, cases);
    Runner::new(Target::server(address.parse()?))?.run_all(&mut report, |_| ControlFlow::Continue(()));
    println!("{report}");
    std::fs::write(page, report.html())?;
    let passed = report.totals().failed == 0 && report.incomplete().is_none();
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
