//! Holds the manual's table of the rules of `iwarp run --strict`, and their tests, to the verbs library's source.

use std::fs;
use std::path::Path;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// Each rule's name, the error that it gives if any, its breach and what an adapter does.
fn rules(source: &str) -> Vec<(&str, Option<&str>, &str, &str)> {
    let pieces = Vec::from_iter(source.split_once("\nrules! {").unwrap().1.split('"'));
    let rules = Vec::from_iter(pieces.chunks_exact(6).map(|row| {
        let errno = row[2].trim().strip_prefix("Some(").and_then(|rest| rest.strip_suffix("),"));
        (row[1], errno, row[3], row[5])
    }));
    assert!(rules.len() > 20, "the rules were not recognized");
    rules
}

#[test]
fn the_manual_lists_every_rule_in_its_own_words() {
    let (source, manual) = (read("../crates/verbs/src/strict/rules.rs"), read("../docs/verbs.md"));
    let table = manual.lines().skip_while(|line| !line.starts_with("| rule |")).skip(2);
    let (rules, rows) = (rules(&source), Vec::from_iter(table.take_while(|line| line.starts_with('|'))));
    for (name, errno, breach, adapter) in &rules {
        let ending = errno.map_or(String::new(), |errno| format!(" `{errno}` |"));
        let row = format!("| `{name}` | {breach} | {adapter} |{ending}");
        assert!(rows.iter().any(|line| line.starts_with(&row)), "docs/verbs.md lacks the row\n{row}");
    }
    assert_eq!(rows.len(), rules.len(), "docs/verbs.md lists a rule that does not exist");
}

#[test]
fn every_rule_has_a_case_among_the_contract_tests() {
    let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("interop/contract")).unwrap();
    let paths = files.map(|file| file.unwrap().path()).filter(|path| path.is_file());
    let (cases, source) = (String::from_iter(paths.map(read)), read("../crates/verbs/src/strict/rules.rs"));
    let names = rules(&source).into_iter().map(|(name, ..)| name);
    let untested = Vec::from_iter(names.filter(|name| !cases.contains(&format!("[{name}]"))));
    assert!(untested.is_empty(), "no case looks for the line of {untested:?}");
}
