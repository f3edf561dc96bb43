//! Every rule in specs/ is shown by something that exists, or is said not to apply.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use toml::{Table, Value};

/// Adds each test under `path` as `file::function`.
fn find_tests(path: &Path, found: &mut HashSet<String>) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| find_tests(&entry.unwrap().path(), found));
    }
    let module = if path.ends_with("mod.rs") { path.parent().unwrap() } else { path }.file_stem().unwrap();
    for rest in fs::read_to_string(path).unwrap().split("#[test]").skip(1) {
        let name = rest.trim_start().strip_prefix("fn ").and_then(|rest| rest.split('(').next());
        found.extend(name.map(|name| format!("{}::{name}", module.display())));
    }
}

fn problem(rule: &Value, known: &HashSet<String>) -> Option<String> {
    let has = |key| rule.get(key).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
    let shown_by = rule.get("shown_by").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    if !has("section") || !has("text") || shown_by.is_empty() != has("not_applicable") {
        return Some("needs a section, a text, and either shown_by or not_applicable".into());
    }
    let unknown = shown_by.iter().find(|name| name.as_str().is_none_or(|name| !known.contains(name)));
    unknown.map(|name| format!("names {name}, which does not exist"))
}

#[test]
fn every_rule_is_accounted_for() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut known = HashSet::from_iter(iwarp_harness::check::cases().into_iter().map(|case| case.id));
    ["tests/tests", "crates/cli/tests"].iter().for_each(|folder| find_tests(&root.join(folder), &mut known));
    let mut problems = Vec::new();
    for rfc in [5040, 5041, 5042, 5044, 6581, 7306] {
        let file: Table =
            fs::read_to_string(root.join(format!("specs/rfc{rfc}.toml"))).unwrap().parse().unwrap();
        let rules = file["rules"].as_table().filter(|rules| !rules.is_empty()).unwrap();
        problems
            .extend(rules.iter().filter_map(|(id, rule)| Some(format!("{id} {}", problem(rule, &known)?))));
    }
    assert!(problems.is_empty(), "{problems:#?}");
}

#[test]
fn a_rule_with_no_evidence_or_with_unknown_evidence_is_a_problem() {
    for evidence in ["", "shown_by = []", "shown_by = ['gone::test']"] {
        let rule: Table = format!("section = '1'\ntext = 'A rule.'\n{evidence}").parse().unwrap();
        assert!(problem(&rule.into(), &HashSet::new()).is_some());
    }
}
