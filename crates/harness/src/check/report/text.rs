//! The report for a terminal.

use std::fmt;

use anstyle::{AnsiColor, Style};

use super::{Report, Totals, VERSION, printable};
use crate::check::Level;

/// The lines of a transcript that a failure shows.
const SHOWN: usize = 12;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [heading, faint, must, should] = [
            Style::new().bold(),
            Style::new().dimmed(),
            AnsiColor::Red.on_default().bold(),
            AnsiColor::Yellow.on_default().bold(),
        ]
        .map(|style| if f.alternate() { style } else { Style::new() });

        for (entry, mismatch) in self.failures() {
            let (level, transcript) = (entry.outcome.level, &entry.outcome.transcript);
            let style = if level == Level::Must { must } else { should };
            writeln!(f, "{style}fail {level}{style:#} {}", printable(&entry.case.id))?;
            writeln!(f, "     {}", printable(&entry.rule()))?;
            let earlier = transcript.len().saturating_sub(SHOWN);
            if earlier > 0 {
                writeln!(f, "     {faint}({earlier} earlier lines; --json and --html have them){faint:#}")?;
            }
            for line in &transcript[earlier..] {
                writeln!(f, "     {faint}{}{faint:#}", printable(line))?;
            }
            writeln!(f, "     expected: {}", printable(&mismatch.expected))?;
            writeln!(f, "     received: {}", printable(&mismatch.received))?;
            entry.packets().map_or(Ok(()), |filter| writeln!(f, "     packets:  {filter}"))?;
            writeln!(f)?;
        }
        if let Some(comparison) = self.comparison() {
            writeln!(f, "{heading}{}{heading:#}", printable(&comparison.headline()))?;
            for (what, changes) in comparison.groups() {
                for change in changes {
                    writeln!(f, "  {what:11} {}", printable(&change.to_string()))?;
                }
            }
            writeln!(f)?;
        }

        let options: Vec<_> = self.options().map(|(name, value)| format!("{name}={value}")).collect();
        writeln!(f, "iwarp {VERSION} checked {} at {}", printable(&self.target), self.time())?;
        writeln!(f, "{faint}options: {}{faint:#}", printable(&options.join("; ")))?;
        let Totals { passed, failed, failed_must, skipped } = self.totals();
        write!(f, "{heading}{} cases in {:.1} s: ", self.entries.len(), self.seconds())?;
        write!(f, "{passed} passed, {failed} failed")?;
        if failed > 0 {
            write!(f, " ({failed_must} MUST, {} SHOULD)", failed - failed_must)?;
        }
        write!(f, ", {skipped} skipped{heading:#}")?;
        self.incomplete().map_or(Ok(()), |why| write!(f, "\n{must}INCOMPLETE: {}{must:#}", printable(&why)))
    }
}
