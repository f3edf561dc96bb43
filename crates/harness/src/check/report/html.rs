//! The report as one page that needs no other file, no network and no script.

use std::fmt::{self, Write};

use super::{Entry, Report, Totals, VERSION, markup};
use crate::check::trial::NEXT_CONNECTION;
use crate::check::{Level, Verdict};

/// The rungs of a ladder that show without a click.
const SHOWN: usize = 24;

impl Report {
    /// The report as a self-contained web page, with a ladder diagram for each failure.
    pub fn html(&self) -> String {
        let mut page = String::new();
        self.write_page(&mut page).expect("a string takes any text");
        page
    }

    fn write_page(&self, page: &mut String) -> fmt::Result {
        let target = markup(&self.target);
        writeln!(
            page,
            r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>iWARP conformance of {target}</title>
<style>{}</style>
<h1>iWARP conformance of {target}</h1>"#,
            include_str!("page.css")
        )?;
        self.write_overview(page)?;
        self.write_changes(page)?;
        self.write_sections(page)?;
        self.write_failures(page)?;
        self.write_all_cases(page)?;
        writeln!(page, "</html>")
    }

    fn write_overview(&self, page: &mut String) -> fmt::Result {
        let (Totals { passed, failed, failed_must, skipped }, incomplete) =
            (self.totals(), self.incomplete());
        let class = match () {
            _ if failed_must > 0 || incomplete.is_some() => "must",
            _ if failed > 0 => "should",
            _ if passed > 0 => "pass",
            _ => "skip",
        };
        write!(page, r#"<p class="verdict {class}">"#)?;
        if let Some(reason) = incomplete {
            write!(page, "INCOMPLETE: {}.<br>", markup(&reason))?;
        }
        let should = failed - failed_must;
        writeln!(
            page,
            "{passed} passed, {failed_must} failed a MUST, {should} failed a SHOULD, {skipped} skipped</p>"
        )?;
        writeln!(page, "<dl><dt>Target<dd>{}", markup(&self.target))?;
        writeln!(page, "<dt>Time<dd>{}, for {:.1} s", self.time(), self.seconds())?;
        write!(page, "<dt>Tester<dd>iwarp check {VERSION}\n<dt>Options<dd>")?;
        for (name, value) in self.options() {
            write!(page, "<code>{}={}</code> ", markup(name), markup(&value))?;
        }
        writeln!(page, "</dl>")
    }

    fn write_changes(&self, page: &mut String) -> fmt::Result {
        let Some(comparison) = self.comparison() else { return Ok(()) };
        writeln!(page, "<h2>Changes</h2>\n<p>{}.</p>\n<table>", markup(&comparison.headline()))?;
        for ((what, changes), class) in comparison.groups().into_iter().zip(["must", "pass", "skip"]) {
            for change in changes {
                writeln!(page, r#"<tr><td class="{class}">{what}<td>{}"#, markup(&change.to_string()))?;
            }
        }
        writeln!(page, "</table>")
    }

    fn write_sections(&self, page: &mut String) -> fmt::Result {
        let mut sections: Vec<(String, Totals, String)> = Vec::new();
        for (index, entry) in self.entries.iter().enumerate() {
            let name = entry.case.section();
            let at = sections.iter().rposition(|(known, ..)| *known == name).unwrap_or_else(|| {
                sections.push((name, Totals::default(), String::new()));
                sections.len() - 1
            });
            let (_, totals, links) = &mut sections[at];
            totals.add(entry);
            if entry.mismatch().is_some() {
                let name = entry.case.id.rsplit('/').next().unwrap_or_default();
                write!(links, r##"<a class="{}" href="#case-{index}">{}</a> "##, class(entry), markup(name))?;
            }
        }
        writeln!(page, r#"<h2>By section</h2><table class="sections">"#)?;
        writeln!(
            page,
            "<tr><th>Section<th>Passed<th>Failed a MUST<th>Failed a SHOULD<th>Skipped<th>Failures"
        )?;
        for (name, Totals { passed, failed, failed_must, skipped }, links) in sections {
            write!(page, "<tr><td>{}", markup(&name))?;
            for cell in
                [("pass", passed), ("must", failed_must), ("should", failed - failed_must), ("skip", skipped)]
            {
                match cell {
                    (_, 0) => write!(page, "<td>"),
                    (class, count) => write!(page, r#"<td class="{class}">{count}"#),
                }?;
            }
            writeln!(page, "<td>{links}")?;
        }
        writeln!(page, "</table>")
    }

    fn write_failures(&self, page: &mut String) -> fmt::Result {
        let numbered = self.entries.iter().enumerate();
        let mut failures: Vec<_> =
            numbered.filter_map(|(at, entry)| Some((at, entry, entry.mismatch()?))).collect();
        failures.sort_by_key(|(_, entry, _)| entry.outcome.level != Level::Must);
        if !failures.is_empty() {
            writeln!(page, "<h2>Failures</h2>")?;
        }
        for (index, entry, mismatch) in failures {
            let (class, level, id) = (class(entry), entry.outcome.level, markup(&entry.case.id));
            writeln!(
                page,
                r#"<section id="case-{index}"><h3><span class="{class}">{level}</span> {id}</h3>"#
            )?;
            writeln!(page, "<dl><dt>Rule<dd>{}", markup(&entry.rule()))?;
            writeln!(page, "<dt>Expected<dd>{}", markup(&mismatch.expected))?;
            writeln!(page, "<dt>Received<dd>{}", markup(&mismatch.received))?;
            entry
                .packets()
                .map_or(Ok(()), |filter| writeln!(page, "<dt>Packets<dd><code>{filter}</code>"))?;
            writeln!(page, "</dl>")?;
            write_ladder(page, &entry.outcome.transcript)?;
            writeln!(page, "</section>")?;
        }
        Ok(())
    }

    fn write_all_cases(&self, page: &mut String) -> fmt::Result {
        writeln!(page, r#"<h2>All cases</h2><details><summary>Show them</summary><table class="cases">"#)?;
        writeln!(
            page,
            "<tr><th>Result<th>Level<th>Case<th>A correct peer<th>Packets, or why it was skipped"
        )?;
        for entry @ Entry { case, outcome, .. } in &self.entries {
            let note = if let Verdict::Skip(reason) = &outcome.verdict {
                Some(markup(reason))
            } else {
                entry.packets()
            };
            write!(page, r#"<tr><td class="{}">{}<td>{}"#, class(entry), entry.result(), outcome.level)?;
            writeln!(
                page,
                "<td>{}<td>{}<td>{}",
                markup(&case.id),
                markup(&case.title),
                note.unwrap_or_default()
            )?;
        }
        for case in &self.not_run {
            let (id, title) = (markup(&case.id), markup(&case.title));
            writeln!(page, r#"<tr><td class="must">not run<td>{}<td>{id}<td>{title}<td>"#, case.level)?;
        }
        writeln!(page, "</table></details>")
    }
}

fn class(entry: &Entry) -> &'static str {
    match (entry.mismatch(), entry.outcome.level) {
        (None, _) => entry.result(),
        (Some(_), Level::Must) => "must",
        (Some(_), Level::Should) => "should",
    }
}

fn write_ladder(page: &mut String, transcript: &[String]) -> fmt::Result {
    let (earlier, last) = transcript.split_at(transcript.len().saturating_sub(SHOWN));
    writeln!(
        page,
        r#"<div class="ends"><span>iwarp check</span><span>peer</span></div><div class="ladder">"#
    )?;
    if !earlier.is_empty() {
        writeln!(page, "<details><summary>{} earlier lines</summary>", earlier.len())?;
        write_rungs(page, earlier)?;
        writeln!(page, "</details>")?;
    }
    write_rungs(page, last)?;
    writeln!(page, "</div>")
}

fn write_rungs(page: &mut String, lines: &[String]) -> fmt::Result {
    lines.iter().try_for_each(|line| {
        let (class, text) = match line.split_once(' ') {
            Some((verb @ ("sent" | "received"), what)) => (verb, what.trim_start()),
            _ => ("note", if line == NEXT_CONNECTION { "another connection" } else { line }),
        };
        writeln!(page, r#"<div class="{class}">{}</div>"#, markup(text))
    })
}
