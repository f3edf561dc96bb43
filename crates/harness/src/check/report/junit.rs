//! The report as JUnit XML.

use super::{Entry, Report, Totals, VERSION, markup};
use crate::check::Verdict;

impl Report {
    /// The report as JUnit XML. A run that was cut short has one more test, which ends in an error.
    pub fn junit(&self) -> String {
        let (Totals { failed, skipped, .. }, incomplete) = (self.totals(), self.incomplete());
        let errors = usize::from(incomplete.is_some());
        let mut lines = vec![
            r#"<?xml version="1.0" encoding="UTF-8"?>"#.into(),
            "<testsuites>".into(),
            format!(
                r#"  <testsuite name="iwarp check" tests="{}" failures="{failed}" errors="{errors}" skipped="{skipped}" time="{:.3}" timestamp="{}">"#,
                self.entries.len() + errors,
                self.seconds(),
                self.time(),
            ),
            "    <properties>".into(),
        ];
        let mut properties = vec![("target", self.target.clone()), ("iwarp_version", VERSION.into())];
        properties.extend(self.options());
        properties.extend(self.comparison().map(|comparison| ("changes", comparison.headline())));
        lines.extend(properties.iter().map(|(name, value)| {
            format!(r#"      <property name="{}" value="{}"/>"#, markup(name), markup(value))
        }));
        lines.push("    </properties>".into());
        lines.extend(self.entries.iter().map(test_case));
        lines.extend(incomplete.map(|reason| {
            let error = format!(r#"<error message="{}"/>"#, markup(&reason));
            format!(r#"    <testcase classname="iwarp check" name="complete">{error}</testcase>"#)
        }));
        lines.push("  </testsuite>\n</testsuites>\n".into());
        lines.join("\n")
    }
}

fn test_case(entry: &Entry) -> String {
    let Entry { case, outcome, time } = entry;
    let mut body = match &outcome.verdict {
        Verdict::Pass => String::new(),
        Verdict::Skip(reason) => format!(r#"<skipped message="{}"/>"#, markup(reason)),
        Verdict::Fail(mismatch) => {
            let transcript: Vec<_> = outcome.transcript.iter().map(|line| markup(line)).collect();
            let (level, message) = (outcome.level, markup(&mismatch.to_string()));
            format!(r#"<failure type="{level}" message="{message}">{}</failure>"#, transcript.join("\n"))
        }
    };
    body.extend(entry.packets().map(|filter| format!("<system-out>packets: {filter}</system-out>")));
    let (section, id, seconds) = (markup(&case.section()), markup(&case.id), time.as_secs_f64());
    format!(r#"    <testcase classname="{section}" name="{id}" time="{seconds:.3}">{body}</testcase>"#)
}
