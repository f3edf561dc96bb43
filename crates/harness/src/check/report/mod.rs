//! The results of a run, in the forms that people and programs read.

mod baseline;
mod html;
mod json;
mod junit;
mod text;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use self::baseline::Comparison;
pub use self::baseline::{Baseline, BaselineError};
use super::{Case, Level, Outcome, Verdict};
use crate::Mismatch;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// One case of a [`Report`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry {
    /// What was tried.
    pub case: Case,
    /// How it went.
    pub outcome: Outcome,
    /// How long it took.
    pub time: Duration,
}

impl Entry {
    /// `pass`, `fail` or `skip`.
    pub fn result(&self) -> &'static str {
        match self.outcome.verdict {
            Verdict::Pass => "pass",
            Verdict::Fail(_) => "fail",
            Verdict::Skip(_) => "skip",
        }
    }

    fn mismatch(&self) -> Option<&Mismatch> {
        if let Verdict::Fail(mismatch) = &self.outcome.verdict { Some(mismatch) } else { None }
    }

    /// A Wireshark display filter for the case's packets, if it made a connection.
    fn packets(&self) -> Option<String> {
        let ports = self.outcome.connections.iter().map(|each| format!("tcp.port == {}", each.client_port));
        ports.reduce(|all, next| format!("{all} || {next}"))
    }

    /// The rule that the case goes by, in a sentence or two.
    fn rule(&self) -> String {
        let Case { title, grounds, .. } = &self.case;
        let grounds = grounds.as_ref().map_or(String::new(), |grounds| format!(" {grounds}."));
        format!("By {}, a correct peer {title}.{grounds}", self.case.section())
    }
}

/// How many cases went each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Those that passed.
    pub passed: usize,
    /// Those that failed, at either level.
    pub failed: usize,
    /// Those of the failed that broke a MUST.
    pub failed_must: usize,
    /// Those that were skipped.
    pub skipped: usize,
}

impl Totals {
    fn add(&mut self, entry: &Entry) {
        match entry.outcome.verdict {
            Verdict::Pass => self.passed += 1,
            Verdict::Skip(_) => self.skipped += 1,
            Verdict::Fail(_) => {
                self.failed += 1;
                self.failed_must += usize::from(entry.outcome.level == Level::Must);
            }
        }
    }
}

/// The cases of a run, and how those went that [have been run](super::Runner::run_all).
///
/// It displays as the failures and a summary, with terminal colours in the alternate form (`{:#}`).
#[derive(Debug)]
pub struct Report {
    target: String,
    started: SystemTime,
    options: BTreeMap<String, Value>,
    baseline: Option<Baseline>,
    pub(super) entries: Vec<Entry>,
    pub(super) not_run: VecDeque<Case>,
    /// Why the cases were not all tried, where there is more to say than that the run stopped.
    pub(super) cut_short: Option<String>,
}

impl Report {
    /// A report, dated now, of `cases` that are yet to run against the far end named `target`.
    pub fn new(target: impl Display, cases: impl IntoIterator<Item = Case>) -> Self {
        Self {
            target: target.to_string(),
            started: SystemTime::now(),
            options: BTreeMap::new(),
            baseline: None,
            entries: Vec::new(),
            not_run: cases.into_iter().collect(),
            cut_short: None,
        }
    }

    /// Records a setting of the run, such as a firmware version. The runner adds its own.
    pub fn set_option(&mut self, name: &str, value: impl serde::Serialize) {
        self.options.insert(name.into(), serde_json::to_value(value).unwrap_or_default());
    }

    /// Makes every form of the report list what has changed since `baseline`.
    pub fn compare_with(&mut self, baseline: Baseline) {
        self.baseline = Some(baseline);
    }

    /// Says why the run ended early.
    pub fn cut_short(&mut self, reason: impl Display) {
        self.cut_short = Some(reason.to_string());
    }

    /// The cases that have been run.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// How many of them went each way.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.entries.iter().for_each(|entry| totals.add(entry));
        totals
    }

    /// How many failures the baseline lacks, or has only at a weaker level. Without one, all are new.
    pub fn new_failures(&self) -> usize {
        self.comparison().map_or(self.totals().failed, |comparison| comparison.new_failures.len())
    }

    /// Why the run says nothing about some of its cases, if it was cut short.
    pub fn incomplete(&self) -> Option<String> {
        let (run, left) = (self.entries.len(), self.not_run.len());
        match (self.cut_short.as_deref(), left) {
            (reason, 0) => reason.map(Into::into),
            (reason, _) => {
                Some(format!("{} after {run} cases of {}", reason.unwrap_or("stopped"), run + left))
            }
        }
    }

    fn comparison(&self) -> Option<Comparison<'_>> {
        self.baseline.as_ref().map(|baseline| baseline.compare(&self.entries))
    }

    fn time(&self) -> String {
        humantime::format_rfc3339_seconds(self.started).to_string()
    }

    fn seconds(&self) -> f64 {
        self.entries.iter().map(|entry| entry.time).sum::<Duration>().as_secs_f64()
    }

    fn failures(&self) -> impl Iterator<Item = (&Entry, &Mismatch)> {
        self.entries.iter().filter_map(|entry| Some((entry, entry.mismatch()?)))
    }

    /// Each option with its value in words.
    fn options(&self) -> impl Iterator<Item = (&str, String)> {
        let shown = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        self.options.iter().map(move |(name, value)| (name.as_str(), shown(value)))
    }
}

/// Spells out the characters that would act on a terminal, reorder a line, or break an XML file.
fn printable(text: &str) -> String {
    let is_plain = |c: char| matches!(c, '"' | '\'' | '\\') || c.escape_debug().len() == 1;
    text.chars().map(|c| if is_plain(c) { c.to_string() } else { c.escape_debug().to_string() }).collect()
}

/// Text for HTML or XML, in an element or a double-quoted attribute.
fn markup(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
