//! The results of a search or a replay: as text, as JSON and as JUnit XML.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use iwarp_harness::fuzz::{Demise, Finding, Replayed, Report, Run, Script, Totals};
use serde_json::{Value, json};

use super::store::caveat;
use crate::say;

const JSON_VERSION: u32 = 1;
/// The lines of a target's standard error that the terminal shows. The saved finding has more.
const SHOWN: usize = 8;

enum Outcome {
    Passed,
    NotJudged(String),
    NotRun(&'static str),
    Found(Finding),
}

/// A finding that was saved, or a file that was replayed.
pub(super) struct Entry {
    path: PathBuf,
    script: Script,
    outcome: Outcome,
    transcript: Vec<String>,
    demise: Option<Demise>,
    /// How long the replay took, or the search until then.
    time: Duration,
    /// For a new finding: the number of cases that it took, and whether it replays.
    found: Option<(u64, Replayed)>,
}

impl Entry {
    fn new(path: &Path, script: &Script, outcome: Outcome) -> Self {
        let (transcript, demise, time, found) = Default::default();
        Self { path: path.into(), script: script.clone(), outcome, transcript, demise, time, found }
    }

    pub(super) fn found(path: PathBuf, report: Report, case: u64, time: Duration) -> Self {
        Self {
            found: Some((case, report.replayed)),
            ..Self::replayed(&path, &report.script, report.run, time)
        }
    }

    pub(super) fn replayed(path: &Path, script: &Script, run: Run, time: Duration) -> Self {
        let outcome = run.finding.map(Outcome::Found).or(run.unjudged.map(Outcome::NotJudged));
        let entry = Self::new(path, script, outcome.unwrap_or(Outcome::Passed));
        Self { transcript: run.transcript, demise: run.demise, time, ..entry }
    }

    pub(super) fn other_role(path: &Path, script: &Script) -> Self {
        Self::new(path, script, Outcome::NotJudged("a far-end line for the other role".into()))
    }

    pub(super) fn not_run(path: &Path, script: &Script, reason: &'static str) -> Self {
        Self::new(path, script, Outcome::NotRun(reason))
    }

    /// The file's name may be another's text too.
    fn name(&self) -> String {
        let shown = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
        self.path.to_string_lossy().chars().map(shown).collect()
    }

    fn result(&self) -> &'static str {
        match self.outcome {
            Outcome::Passed => "passed",
            Outcome::NotJudged(_) => "not-judged",
            Outcome::NotRun(_) => "not-run",
            Outcome::Found(_) => "finding",
        }
    }

    fn verdict(&self) -> String {
        match &self.outcome {
            Outcome::Passed => "passed".into(),
            Outcome::NotJudged(what) => format!("not judged, because of {what}"),
            Outcome::NotRun(reason) => format!("not run, because {reason}"),
            Outcome::Found(finding) => finding.to_string(),
        }
    }

    fn stderr(&self) -> &[String] {
        self.demise.as_ref().map_or(&[], |demise| &demise.stderr)
    }

    pub(super) fn print_found(&self) -> Result<()> {
        let (case, replayed) = self.found.unwrap_or((0, Replayed::NotTried));
        say!("case {case}: {}", self.verdict())?;
        // A sanitizer's report names the bug at its top, and ends in a long legend.
        let stderr = self.stderr();
        let first = stderr.iter().position(|line| line.contains("Sanitizer"));
        let shown = stderr.iter().skip(first.unwrap_or(stderr.len().saturating_sub(SHOWN))).take(SHOWN);
        { shown }.try_for_each(|line| say!("  | {}", line.chars().take(200).collect::<String>()))?;
        match self.script.connections() {
            1 => say!("  saved as {}", self.name())?,
            count => say!("  saved as {}, with {count} connections", self.name())?,
        }
        caveat(replayed).iter().try_for_each(|caveat| say!("  it {caveat}"))
    }

    pub(super) fn print_replayed(&self, in_full: bool) -> Result<()> {
        if !in_full {
            return say!("{}: {}", self.name(), self.verdict());
        }
        self.transcript.iter().try_for_each(|line| say!("{line}"))?;
        self.stderr().iter().try_for_each(|line| say!("| {line}"))?;
        match self.outcome {
            Outcome::Passed | Outcome::NotJudged(_) => say!("no finding: {}", self.verdict()),
            _ => say!("{}", self.verdict()),
        }
    }

    fn json(&self) -> Value {
        let mut object = json!({
            "file": self.path.to_string_lossy(),
            "result": self.result(),
            "seconds": self.time.as_secs_f64(),
            "script": self.script.to_string(),
            "connections": self.script.connections(),
        });
        match &self.outcome {
            Outcome::Passed => {}
            Outcome::NotJudged(what) => object["reason"] = json!(what),
            Outcome::NotRun(reason) => object["reason"] = json!(reason),
            Outcome::Found(finding) => {
                (object["signature"], object["detail"]) = (json!(finding.signature()), json!(finding.detail));
                (object["level"], object["transcript"]) =
                    (json!(finding.level.to_string()), json!(self.transcript));
            }
        }
        if let Some(Demise { status, signal, stderr, .. }) = &self.demise {
            (object["status"], object["signal"], object["stderr"]) =
                (json!(status), json!(signal), json!(stderr));
        }
        if let Some((case, replayed)) = self.found {
            let reproduced = (replayed != Replayed::NotTried).then_some(replayed == Replayed::Reproduced);
            (object["case"], object["reproduced"]) = (json!(case), json!(reproduced));
        }
        object
    }

    fn junit(&self) -> String {
        let message = escape(&self.verdict());
        let body = match &self.outcome {
            Outcome::Passed => String::new(),
            Outcome::NotJudged(_) => format!("<skipped message=\"{message}\"/>"),
            Outcome::NotRun(_) => format!("<error message=\"{message}\"/>"),
            Outcome::Found(finding) => format!(
                "<failure type=\"{}\" message=\"{message}\">{}</failure><system-err>{}</system-err>",
                finding.signature(),
                escape(&format!("{}\n{}", self.script, self.transcript.join("\n"))),
                escape(&self.stderr().join("\n"))
            ),
        };
        testcase(&self.name(), self.time, &body)
    }
}

pub(super) struct Results {
    target: String,
    pub(super) entries: Vec<Entry>,
    /// The seed and the totals, unless this was a replay.
    pub(super) search: Option<(u64, Totals)>,
    pub(super) is_one_file: bool,
    pub(super) time: Duration,
    pub(super) interrupted: bool,
}

impl Results {
    pub(super) fn new(target: &str) -> Self {
        let (entries, search, time) = Default::default();
        Self { target: target.into(), entries, search, is_one_file: false, time, interrupted: false }
    }

    fn count(&self, result: &str) -> usize {
        self.entries.iter().filter(|entry| entry.result() == result).count()
    }

    pub(super) fn has_findings(&self) -> bool {
        self.count("finding") > 0
    }

    pub(super) fn has_gaps(&self) -> bool {
        self.count("not-run") > 0
    }

    pub(super) fn summarize(&self) -> Result<()> {
        let (seconds, findings) = (self.time.as_secs_f64(), self.count("finding"));
        match &self.search {
            Some((_, totals)) => {
                if totals.is_gone {
                    say!(
                        "the peer did not come back; with -- COMMAND it is started again, and findings are shrunk"
                    )?;
                }
                let Totals { unjudged, states, kept, deaths, .. } = totals;
                let deaths =
                    if *deaths > 0 { format!("; the peer died {deaths} times") } else { String::new() };
                say!("{unjudged} cases could not be judged; {states} states, {kept} cases kept{deaths}")?;
                say!("{} cases in {seconds:.1} s, {findings} findings", totals.cases)
            }
            None if self.is_one_file => Ok(()),
            None => say!(
                "{} files in {seconds:.1} s: {} passed, {findings} findings, {} not judged, {} not run",
                self.entries.len(),
                self.count("passed"),
                self.count("not-judged"),
                self.count("not-run")
            ),
        }
    }

    pub(super) fn json(&self) -> Value {
        let mut object = json!({
            "version": JSON_VERSION,
            "iwarp": env!("CARGO_PKG_VERSION"),
            "target": self.target,
            "seconds": self.time.as_secs_f64(),
            "interrupted": self.interrupted,
            "findings": self.count("finding"),
            "results": self.entries.iter().map(Entry::json).collect::<Vec<_>>(),
        });
        match self.search {
            Some((seed, Totals { cases, unjudged, states, kept, deaths, is_gone, .. })) => {
                (object["seed"], object["cases"], object["not_judged"]) =
                    (seed.into(), cases.into(), unjudged.into());
                (object["states"], object["kept"]) = (states.into(), kept.into());
                (object["deaths"], object["gone"]) = (deaths.into(), is_gone.into());
            }
            None => {
                (object["cases"], object["not_judged"]) =
                    (self.entries.len().into(), self.count("not-judged").into())
            }
        }
        object
    }

    /// A search is one test that passes, or a failed test for each finding.
    pub(super) fn junit(&self) -> String {
        let mut cases: Vec<_> = self.entries.iter().map(Entry::junit).collect();
        let mut errors = self.count("not-run");
        if let Some((seed, totals)) = self.search.filter(|_| cases.is_empty() || self.interrupted) {
            errors += usize::from(self.interrupted);
            let body = match self.interrupted {
                true => format!("<error message=\"interrupted after {} cases\"/>", totals.cases),
                false => format!("<system-out>seed {seed}: {}</system-out>", progress(&totals, self.time)),
            };
            cases.push(testcase("search", self.time, &body));
        }
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"iwarp fuzz\" tests=\"{}\" \
             failures=\"{}\" errors=\"{errors}\" skipped=\"{}\" time=\"{:.3}\">\n{}  </testsuite>\n</testsuites>\n",
            cases.len(),
            self.count("finding"),
            self.count("not-judged"),
            self.time.as_secs_f64(),
            cases.concat()
        )
    }
}

pub(super) fn progress(totals: &Totals, time: Duration) -> String {
    let (Totals { cases, unjudged, states, findings, .. }, seconds) = (totals, time.as_secs_f64());
    let rate = *cases as f64 / seconds;
    format!(
        "{cases} cases, {findings} findings, {rate:.0} cases a second, {states} states, {unjudged} not judged"
    )
}

fn testcase(name: &str, time: Duration, body: &str) -> String {
    let (name, seconds) = (escape(name), time.as_secs_f64());
    format!(
        "    <testcase classname=\"iwarp fuzz\" name=\"{name}\" time=\"{seconds:.3}\">{body}</testcase>\n"
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
