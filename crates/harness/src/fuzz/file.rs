//! The text form of a script.
//!
//! The first line that is not a comment gives the format's version. Each other line is a setting, or a
//! frame with its changes. `#` starts a comment.

use std::fmt;
use std::str::FromStr;

use super::script::{Base, Script, Step};
use crate::rping::TEXT_LEN;
use crate::{Field, Role, Rtr, StartupField};

const MAGIC: &str = "iwarp-fuzz";
const VERSION: u64 = 1;
const MAX_STEPS: usize = 1000;
const ROLES: [(Role, &str); 2] = [(Role::Responder, "server"), (Role::Initiator, "client")];
const SWITCH: [(bool, &str); 2] = [(true, "on"), (false, "off")];
const RTRS: [(Option<Rtr>, &str); 4] =
    [(Some(Rtr::Read), "read"), (Some(Rtr::Write), "write"), (Some(Rtr::Send), "send"), (None, "none")];

/// Why a text is not a script.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    line: usize,
    problem: String,
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{MAGIC} {VERSION}")?;
        writeln!(f, "far-end {}\nrevision {}", name(&ROLES, self.far_end), self.revision)?;
        writeln!(f, "crc {}\nmarkers {}", name(&SWITCH, self.crc), name(&SWITCH, self.markers))?;
        writeln!(f, "rtr {}\nird {}\nwarm-up {}", name(&RTRS, self.rtr), self.ird, self.warm_up)?;
        writeln!(f, "reading {}\nsplit {}", name(&SWITCH, self.reading), self.split)?;
        self.startup
            .iter()
            .try_for_each(|(field, value)| writeln!(f, "startup {}={value:#x}", field.name()))?;
        for step in &self.steps {
            write!(f, "frame {}", name(&Base::ALL, step.base))?;
            for (key, value) in [("length", step.length), ("segments", step.segments)] {
                value.map_or(Ok(()), |value| write!(f, " {key}={value}"))?;
            }
            step.changes.iter().try_for_each(|(field, value)| write!(f, " {}={value:#x}", field.name()))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl FromStr for Script {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").to_lowercase();
        let mut script = None;
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let content = line.split('#').next().unwrap_or_default();
            let words: Vec<_> = content
                .split(|c: char| c.is_whitespace() || c == '=')
                .filter(|word| !word.is_empty())
                .collect();
            let result = match (&mut script, &words[..]) {
                (_, []) => Ok(()),
                (Some(script), [key, rest @ ..]) => apply(script, key, rest),
                (None, [MAGIC, version]) if number(version, u64::MAX) == Ok(VERSION) => {
                    script = Some(Script::plain(Role::Responder));
                    Ok(())
                }
                (None, [MAGIC, version]) => {
                    Err(format!("format version {} needs a later iwarp", quoted(version)))
                }
                (None, _) => {
                    Err(format!("this is not a saved finding, which starts with \"{MAGIC} {VERSION}\""))
                }
            };
            result.map_err(|problem| ParseError { line: index + 1, problem })?;
        }
        script.ok_or(ParseError { line: 1, problem: "the file is empty".into() })
    }
}

fn apply(script: &mut Script, key: &str, words: &[&str]) -> Result<(), String> {
    match (key, words) {
        ("far-end", [word]) => script.far_end = named(&ROLES, word)?,
        ("revision", [word]) => script.revision = named(&[(1, "1"), (2, "2")], word)?,
        ("crc", [word]) => script.crc = named(&SWITCH, word)?,
        ("markers", [word]) => script.markers = named(&SWITCH, word)?,
        ("rtr", [word]) => script.rtr = named(&RTRS, word)?,
        ("ird", [word]) => script.ird = number(word, iwarp_mpa::MAX_READ_DEPTH.into())? as u16,
        ("warm-up", [word]) => script.warm_up = number(word, TEXT_LEN as u64)? as usize,
        ("reading", [word]) => script.reading = named(&SWITCH, word)?,
        ("split", [word]) => script.split = number(word, u32::MAX.into())? as usize,
        ("startup", [field, value]) => {
            let field = named(
                &StartupField::ALL.iter().map(|field| (*field, field.name())).collect::<Vec<_>>(),
                field,
            )?;
            script.startup.push((field, number(value, u64::MAX >> (64 - field.width()))?));
        }
        ("frame", _) if script.steps.len() == MAX_STEPS => {
            return Err(format!("a script has at most {MAX_STEPS} frames"));
        }
        ("frame", [base, changes @ ..]) => script.steps.push(step(base, changes)?),
        _ => return Err(format!("{} is not a setting, or has the wrong number of values", quoted(key))),
    }
    Ok(())
}

fn step(base: &str, words: &[&str]) -> Result<Step, String> {
    let mut step = Step { base: named(&Base::ALL, base)?, length: None, segments: None, changes: Vec::new() };
    for pair in words.chunks(2) {
        match *pair {
            ["length", value] => step.length = Some(number(value, u16::MAX.into())? as usize),
            ["segments", value] => step.segments = Some(number(value, u16::MAX.into())? as usize),
            [field, value] => {
                let field =
                    named(&Field::ALL.iter().map(|field| (*field, field.name())).collect::<Vec<_>>(), field)?;
                step.changes.push((field, number(value, u64::MAX >> (64 - field.width()))?));
            }
            _ => return Err(format!("{} has no value", quoted(pair[0]))),
        }
    }
    Ok(step)
}

fn name<T: PartialEq>(table: &[(T, &'static str)], value: T) -> &'static str {
    table.iter().find(|(entry, _)| *entry == value).map_or("", |(_, name)| name)
}

fn named<T: Copy>(table: &[(T, &str)], word: &str) -> Result<T, String> {
    let names = || table.iter().map(|(_, name)| *name).collect::<Vec<_>>().join(", ");
    let entry = table.iter().find(|(_, name)| *name == word);
    entry.map(|(value, _)| *value).ok_or_else(|| format!("{} is not one of: {}", quoted(word), names()))
}

fn number(word: &str, max: u64) -> Result<u64, String> {
    let value = word.strip_prefix("0x").map_or_else(|| word.parse(), |hex| u64::from_str_radix(hex, 16));
    value
        .ok()
        .filter(|value| *value <= max)
        .ok_or_else(|| format!("{} is not a number from 0 to {max}", quoted(word)))
}

fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(40).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_script_survives_saving() {
        for index in 0..2000 {
            let script = crate::fuzz::generate::script(7, index, Role::Responder, &crate::Config::default());
            assert_eq!(script.to_string().parse(), Ok(script));
        }
    }

    #[test]
    fn version_1_reads_as_people_save_and_type_it() {
        let text =
            "\u{feff}# a note\r\n\r\nIWARP-FUZZ 1\r\n  crc\tOFF  # why\r\nframe send msn = 0X10 length=20";
        let step =
            Step { base: Base::Message, length: Some(20), segments: None, changes: vec![(Field::Msn, 16)] };
        assert_eq!(
            text.parse(),
            Ok(Script { crc: false, steps: vec![step], ..Script::plain(Role::Responder) })
        );
    }

    #[test]
    fn errors_name_the_line_and_the_value() {
        for (text, error) in [
            ("", "line 1: the file is empty"),
            ("iwarp-fuzz 2", "line 1: format version \"2\" needs a later iwarp"),
            ("iwarp-fuzz 1\n\nframe send last=2", "line 3: \"2\" is not a number from 0 to 1"),
            ("iwarp-fuzz 1\ncrc \x1b", "line 2: \"\\u{1b}\" is not one of: on, off"),
        ] {
            assert_eq!(text.parse::<Script>().unwrap_err().to_string(), error);
        }
    }
}
