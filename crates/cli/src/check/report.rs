//! The results as a tree, as JSON and as JUnit XML.

use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use iwarp_harness::Role;
use iwarp_harness::check::{Case, Level, Outcome, Verdict};
use serde_json::{Value, json};

use crate::say;

const HEADING: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();
/// The lines of a transcript that a failure shows in the terminal.
const SHOWN: usize = 12;

pub(super) struct Entry {
    pub(super) case: Case,
    pub(super) outcome: Outcome,
    pub(super) time: Duration,
}

impl Entry {
    fn result(&self) -> &'static str {
        match self.outcome.verdict {
            Verdict::Pass => "pass",
            Verdict::Fail(_) => "fail",
            Verdict::Skip(_) => "skip",
        }
    }

    fn style(&self) -> Style {
        match (&self.outcome.verdict, self.case.level) {
            (Verdict::Pass, _) => AnsiColor::Green.on_default(),
            (Verdict::Skip(_), _) => AnsiColor::Cyan.on_default(),
            (_, Level::Must) => AnsiColor::Red.on_default().bold(),
            (_, Level::Should) => AnsiColor::Yellow.on_default().bold(),
        }
    }
}

pub(super) struct Totals {
    pub(super) passed: usize,
    pub(super) failed: usize,
    skipped: usize,
}

impl Totals {
    pub(super) fn of(entries: &[Entry]) -> Self {
        let count = |result| entries.iter().filter(|entry| entry.result() == result).count();
        Self { passed: count("pass"), failed: count("fail"), skipped: count("skip") }
    }
}

/// Prints cases under their RFC and section.
#[derive(Default)]
pub(super) struct Tree(String, String);

impl Tree {
    fn enter(&mut self, case: &Case) -> Result<()> {
        let section = case.section();
        let (rfc, number) = section.rsplit_once(' ').unwrap_or_default();
        if self.0 != rfc {
            say!("{HEADING}{rfc}{HEADING:#}")?;
        }
        if self.1 != section {
            say!("  {HEADING}section {number}{HEADING:#}")?;
        }
        *self = Self(rfc.into(), section.clone());
        Ok(())
    }

    pub(super) fn add(&mut self, entry: &Entry) -> Result<()> {
        let (Entry { case, outcome, .. }, style) = (entry, entry.style());
        self.enter(case)?;
        let reason =
            if let Verdict::Skip(reason) = &outcome.verdict { format!(": {reason}") } else { String::new() };
        say!(
            "    {style}{}{style:#} {:6} {} {FAINT}({}{reason}){FAINT:#}",
            entry.result(),
            case.level,
            case.title,
            case.id
        )
    }
}

pub(super) fn list(cases: &[Case], as_json: bool) -> Result<()> {
    if as_json {
        return say!("{}", json!({"cases": cases.iter().map(describe).collect::<Vec<_>>()}));
    }
    cases.iter().try_for_each(|case| {
        let only = if case.role == Some(Role::Initiator) { " (with --listen)" } else { "" };
        say!("{:48} {:6} {}{only}", case.id, case.level, case.title)
    })
}

pub(super) fn summary(entries: &[Entry]) -> Result<()> {
    let mut musts = 0;
    for entry @ Entry { case, outcome, .. } in entries {
        let (Verdict::Fail(mismatch), style) = (&outcome.verdict, entry.style()) else { continue };
        musts += usize::from(case.level == Level::Must);
        say!(
            "\n{style}fail{style:#} {}: by {}, a peer {} be one that {}",
            case.id,
            case.section(),
            case.level,
            case.title
        )?;
        let earlier = outcome.transcript.len().saturating_sub(SHOWN);
        if earlier > 0 {
            say!("     {FAINT}({earlier} earlier lines; --json has them){FAINT:#}")?;
        }
        outcome.transcript[earlier..].iter().try_for_each(|line| say!("     {FAINT}{line}{FAINT:#}"))?;
        say!("     expected: {}\n     received: {}", mismatch.expected, mismatch.received)?;
    }
    let (Totals { passed, failed, skipped }, seconds) = (Totals::of(entries), seconds(entries));
    let levels =
        if failed > 0 { format!(" ({musts} MUST, {} SHOULD)", failed - musts) } else { String::new() };
    say!(
        "\n{HEADING}{} cases in {seconds:.1} s: {passed} passed, {failed} failed{levels}, {skipped} skipped{HEADING:#}",
        entries.len()
    )
}

fn seconds(entries: &[Entry]) -> f64 {
    entries.iter().map(|entry| entry.time).sum::<Duration>().as_secs_f64()
}

fn describe(case: &Case) -> Value {
    let role = case.role.map(|role| if role == Role::Initiator { "initiator" } else { "responder" });
    json!({"id": case.id, "level": case.level.to_string(), "section": case.section(), "title": case.title, "role": role})
}

pub(super) fn json(entries: &[Entry]) -> Value {
    let case = |entry: &Entry| {
        let mut object = describe(&entry.case);
        (object["result"], object["seconds"]) = (entry.result().into(), entry.time.as_secs_f64().into());
        match &entry.outcome.verdict {
            Verdict::Pass => {}
            Verdict::Skip(reason) => object["reason"] = reason.as_str().into(),
            Verdict::Fail(mismatch) => {
                (object["expected"], object["received"]) =
                    (mismatch.expected.as_str().into(), mismatch.received.as_str().into());
                object["transcript"] = json!(entry.outcome.transcript);
            }
        }
        object
    };
    let Totals { passed, failed, skipped } = Totals::of(entries);
    json!({"cases": entries.iter().map(case).collect::<Vec<_>>(), "passed": passed, "failed": failed, "skipped": skipped})
}

pub(super) fn junit(entries: &[Entry]) -> String {
    let escape = |text: &str| {
        text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
    };
    let case = |Entry { case, outcome, time }: &Entry| {
        let body = match &outcome.verdict {
            Verdict::Pass => String::new(),
            Verdict::Skip(reason) => format!("<skipped message=\"{}\"/>", escape(reason)),
            Verdict::Fail(mismatch) => {
                let (message, transcript) =
                    (escape(&mismatch.to_string()), escape(&outcome.transcript.join("\n")));
                format!("<failure type=\"{}\" message=\"{message}\">{transcript}</failure>", case.level)
            }
        };
        format!(
            "    <testcase classname=\"{}\" name=\"{}\" time=\"{:.3}\">{body}</testcase>\n",
            case.section(),
            case.id,
            time.as_secs_f64()
        )
    };
    let Totals { failed, skipped, .. } = Totals::of(entries);
    let counts = format!(
        "tests=\"{}\" failures=\"{failed}\" errors=\"0\" skipped=\"{skipped}\" time=\"{:.3}\"",
        entries.len(),
        seconds(entries)
    );
    let cases: String = entries.iter().map(case).collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  <testsuite name=\"iwarp check\" {counts}>\n{cases}  </testsuite>\n</testsuites>\n"
    )
}
