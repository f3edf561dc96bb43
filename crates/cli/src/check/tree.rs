//! The cases in a terminal: as a list, and as a tree that grows while they run.

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use iwarp_harness::Role;
use iwarp_harness::check::{Case, Entry, Level, Verdict};

use crate::say;

const HEADING: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();

/// Prints cases under their RFC and section.
#[derive(Default)]
pub(super) struct Tree {
    rfc: String,
    section: String,
}

impl Tree {
    fn enter(&mut self, case: &Case) -> Result<()> {
        let section = case.section();
        let (rfc, number) = section.rsplit_once(' ').unwrap_or_default();
        if self.rfc != rfc {
            say!("{HEADING}{rfc}{HEADING:#}")?;
        }
        if self.section != section {
            say!("  {HEADING}section {number}{HEADING:#}")?;
        }
        *self = Self { rfc: rfc.into(), section };
        Ok(())
    }

    pub(super) fn add(&mut self, entry: &Entry) -> Result<()> {
        let Entry { case: case @ Case { id, title, .. }, outcome, .. } = entry;
        self.enter(case)?;
        let (style, reason) = match (&outcome.verdict, outcome.level) {
            (Verdict::Pass, _) => (AnsiColor::Green.on_default(), String::new()),
            (Verdict::Skip(reason), _) => (AnsiColor::Cyan.on_default(), format!(": {reason}")),
            (_, Level::Must) => (AnsiColor::Red.on_default().bold(), String::new()),
            (_, Level::Should) => (AnsiColor::Yellow.on_default().bold(), String::new()),
        };
        say!(
            "    {style}{}{style:#} {:6} {title} {FAINT}({id}{reason}){FAINT:#}",
            entry.result(),
            outcome.level
        )
    }
}

pub(super) fn list(cases: &[Case]) -> Result<()> {
    cases.iter().try_for_each(|case| {
        let only = if case.role == Some(Role::Initiator) { " (with --listen)" } else { "" };
        let dangerous = if case.dangerous { " (only with --dangerous)" } else { "" };
        say!("{:48} {:6} {}{only}{dangerous}", case.id, case.level, case.title)
    })
}
