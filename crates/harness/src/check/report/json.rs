//! The report as JSON, which users keep as baselines.

use serde_json::{Value, json};

use super::{Entry, Report, Totals, VERSION};
use crate::Role;
use crate::check::{Case, Verdict};

/// Keys may be added under one version. Release 0.1.0 wrote none, and counts as version 1.
pub(super) const FORMAT_VERSION: u64 = 1;

impl Report {
    /// The report as one line of JSON, which [`Baseline`](super::Baseline) reads.
    pub fn json(&self) -> String {
        let (Totals { passed, failed, failed_must, skipped }, incomplete) =
            (self.totals(), self.incomplete());
        let mut report = json!({
            "format_version": FORMAT_VERSION,
            "iwarp_version": VERSION,
            "target": self.target,
            "time": self.time(),
            "options": self.options,
            "complete": incomplete.is_none(),
            "cases": self.entries.iter().map(entry).collect::<Vec<_>>(),
            "passed": passed,
            "failed": failed,
            "failed_must": failed_must,
            "skipped": skipped,
        });
        if let Some(reason) = incomplete {
            report["error"] = reason.into();
            report["not_run"] = self.not_run.iter().map(|case| case.id.as_str()).collect();
        }
        if let Some(comparison) = self.comparison() {
            report["baseline"] = json!(comparison);
        }
        report.to_string()
    }

    /// The cases that have not been run, as one line of JSON.
    pub fn json_list(&self) -> String {
        json!({"cases": self.not_run.iter().map(case).collect::<Vec<_>>()}).to_string()
    }
}

fn case(case: &Case) -> Value {
    json!({
        "id": case.id,
        "level": case.level.to_string(),
        "section": case.section(),
        "title": case.title,
        "role": case.role.map(|role| if role == Role::Initiator { "initiator" } else { "responder" }),
        "dangerous": case.dangerous,
    })
}

fn entry(entry: &Entry) -> Value {
    let (mut object, outcome) = (case(&entry.case), &entry.outcome);
    object["level"] = outcome.level.to_string().into();
    object["result"] = entry.result().into();
    object["seconds"] = entry.time.as_secs_f64().into();
    if let Some(filter) = entry.packets() {
        let connections = outcome.connections.iter();
        object["packets"] = filter.into();
        object["connections"] =
            connections.map(|each| json!({"local": each.local, "remote": each.remote})).collect();
    }
    match &outcome.verdict {
        Verdict::Pass => {}
        Verdict::Skip(reason) => object["reason"] = json!(reason),
        Verdict::Fail(mismatch) => {
            object["rule"] = entry.rule().into();
            object["expected"] = json!(mismatch.expected);
            object["received"] = json!(mismatch.received);
            object["transcript"] = json!(outcome.transcript);
        }
    }
    object
}
