//! An earlier report, and what has changed since.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::json::FORMAT_VERSION;
use super::{Entry, printable};
use crate::check::{Level, Verdict};

/// The results of an earlier run, read from its [JSON](super::Report::json).
#[derive(Clone, Debug)]
pub struct Baseline {
    target: Option<String>,
    time: Option<String>,
    results: HashMap<String, State>,
}

/// Why a file is no baseline.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BaselineError {
    /// It is not a report, for this reason.
    #[error("it is not the output of a run of iwarp check --json: {0}")]
    NotAReport(String),
    /// A later release wrote it, in this version of the format.
    #[error("it has format version {0}, and this iwarp reads up to {FORMAT_VERSION}: use a later release")]
    Version(u64),
}

#[derive(Deserialize)]
struct Versioned {
    format_version: Option<u64>,
}

#[derive(Deserialize)]
struct Saved {
    target: Option<String>,
    time: Option<String>,
    cases: Vec<SavedCase>,
}

#[derive(Deserialize)]
struct SavedCase {
    id: String,
    result: SavedResult,
    level: SavedLevel,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SavedResult {
    Pass,
    Fail,
    Skip,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum SavedLevel {
    Must,
    Should,
}

/// How a case went, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Pass,
    Skip,
    Absent,
    FailShould,
    FailMust,
}

impl State {
    fn of(entry: &Entry) -> Self {
        match (&entry.outcome.verdict, entry.outcome.level) {
            (Verdict::Pass, _) => Self::Pass,
            (Verdict::Skip(_), _) => Self::Skip,
            (Verdict::Fail(_), Level::Should) => Self::FailShould,
            (Verdict::Fail(_), Level::Must) => Self::FailMust,
        }
    }

    fn name(self) -> &'static str {
        ["pass", "skip", "absent", "fail SHOULD", "fail MUST"][self as usize]
    }
}

impl Baseline {
    /// Reads a report of this or any earlier release, in UTF-8 or in the UTF-16 that PowerShell saves.
    pub fn parse(bytes: &[u8]) -> Result<Self, BaselineError> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let unreadable = |error: serde_json::Error| BaselineError::NotAReport(printable(&error.to_string()));
        let Versioned { format_version } = serde_json::from_str(&text).map_err(unreadable)?;
        if let Some(version) = format_version.filter(|version| *version > FORMAT_VERSION) {
            return Err(BaselineError::Version(version));
        }
        let Saved { target, time, cases } = serde_json::from_str(&text).map_err(unreadable)?;
        let mut results = HashMap::new();
        for SavedCase { id, result, level } in cases {
            let state = match (result, level) {
                (SavedResult::Pass, _) => State::Pass,
                (SavedResult::Skip, _) => State::Skip,
                (SavedResult::Fail, SavedLevel::Should) => State::FailShould,
                (SavedResult::Fail, SavedLevel::Must) => State::FailMust,
            };
            if results.insert(id.clone(), state).is_some_and(|other| other != state) {
                return Err(BaselineError::NotAReport(format!("it has two results for {}", printable(&id))));
            }
        }
        Ok(Self { target, time, results })
    }

    pub(super) fn compare<'a>(&'a self, entries: &'a [Entry]) -> Comparison<'a> {
        let run: HashSet<_> = entries.iter().map(|entry| &entry.case.id).collect();
        let mut comparison = Comparison {
            target: self.target.as_deref(),
            time: self.time.as_deref(),
            not_run: self.results.keys().filter(|id| !run.contains(id)).count(),
            ..Comparison::default()
        };
        for entry in entries {
            let before = self.results.get(&entry.case.id).copied().unwrap_or(State::Absent);
            let now = State::of(entry);
            let group = match (before, now) {
                _ if before == now => continue,
                (_, State::FailShould | State::FailMust) if now > before => &mut comparison.new_failures,
                (State::FailShould | State::FailMust, State::Pass) => &mut comparison.fixed,
                _ => &mut comparison.other_changes,
            };
            group.push(Change { id: &entry.case.id, before: before.name(), now: now.name() });
        }
        comparison
    }
}

/// The cases whose result differs from the baseline's. The fields' names are keys of the JSON report.
#[derive(Default, Serialize)]
pub(super) struct Comparison<'a> {
    target: Option<&'a str>,
    time: Option<&'a str>,
    pub(super) new_failures: Vec<Change<'a>>,
    fixed: Vec<Change<'a>>,
    other_changes: Vec<Change<'a>>,
    /// How many of the baseline's cases this run lacks.
    not_run: usize,
}

#[derive(Serialize)]
pub(super) struct Change<'a> {
    id: &'a str,
    before: &'static str,
    now: &'static str,
}

impl Comparison<'_> {
    pub(super) fn groups(&self) -> [(&'static str, &[Change<'_>]); 3] {
        [("new failure", &self.new_failures), ("fixed", &self.fixed), ("changed", &self.other_changes)]
    }

    pub(super) fn headline(&self) -> String {
        let source = self.target.zip(self.time).map(|(target, time)| format!(" of {target} at {time}"));
        let [new, fixed, other] = self.groups().map(|(_, changes)| changes.len());
        format!(
            "Since the baseline{}: {new} newly failed, {fixed} fixed, {other} otherwise changed, {} not run",
            source.unwrap_or_default(),
            self.not_run
        )
    }
}

impl fmt::Display for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: was {}, now {}", self.id, self.before, self.now)
    }
}
