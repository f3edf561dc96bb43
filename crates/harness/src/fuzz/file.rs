//! The text form of a script.
//!
//! The first line that is not a comment gives the format's version. Each other line is a setting or a step.
//! `#` starts a comment. Version 2 only adds to version 1, and is written only where a script needs it.

use std::fmt;
use std::str::FromStr;

use super::script::{Anchor, Base, BufferName, Connection, Layout, Recipe, Script, Step, Value};
use crate::rping::TEXT_LEN;
use crate::{Field, Role, Rtr, StartupField};

const MAGIC: &str = "iwarp-fuzz";
const MAX_STEPS: usize = 1000;
pub(super) const MAX_CONNECTIONS: usize = 10_000;
const MAX_TIMES: u64 = 1_000_000;
pub(super) const MAX_REPEAT: u64 = 1000;
const MAX_LEN: u64 = u16::MAX as u64;

const ROLES: [(Role, &str); 2] = [(Role::Responder, "server"), (Role::Initiator, "client")];
const SWITCH: [(bool, &str); 2] = [(true, "on"), (false, "off")];
const RTRS: [(Option<Rtr>, &str); 4] =
    [(Some(Rtr::Read), "read"), (Some(Rtr::Write), "write"), (Some(Rtr::Send), "send"), (None, "none")];
const BARE_STEPS: [(Step, &str); 5] = [
    (Step::Wait, "wait"),
    (Step::HalfPing, "half-ping"),
    (Step::Ping, "ping"),
    (Step::Close, "close"),
    (Step::Reset, "reset"),
];
const BUFFERS: [(BufferName, &str); 7] = [
    (BufferName::Source, "source"),
    (BufferName::Sink, "sink"),
    (BufferName::Own, "own"),
    (BufferName::Open, "open"),
    (BufferName::ReadOnly, "read-only"),
    (BufferName::WriteOnly, "write-only"),
    (BufferName::Foreign, "foreign"),
];
const LAYOUTS: [(Layout, &str); 3] =
    [(Layout::Backward, "backward"), (Layout::EmptyFirst, "empty-first"), (Layout::EmptyLast, "empty-last")];
const ANCHORS: [(Anchor, &str); 4] =
    [(Anchor::Due, "due"), (Anchor::Size, "size"), (Anchor::End, "end"), (Anchor::Ird, "ird")];

/// Why a text is not a script.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    line: usize,
    problem: String,
}

impl Script {
    fn fits_version_1(&self) -> bool {
        let old_step = |step: &Step| match step {
            Step::Frame(Recipe {
                buffer: None, payload: None, layout: None, repeat: None, changes, ..
            }) => changes.iter().all(|(_, value)| value.anchor.is_none()),
            _ => false,
        };
        matches!(&self.connections[..], [Connection { times: 1, agent: false, ord: None, size: TEXT_LEN, steps, .. }]
            if steps.iter().all(old_step))
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = if self.fits_version_1() { 1 } else { 2 };
        writeln!(f, "{MAGIC} {version}\nfar-end {}", name(&ROLES, &self.far_end))?;
        for connection in &self.connections {
            match connection.times {
                1 if self.connections.len() == 1 => {}
                1 => writeln!(f, "connection")?,
                times => writeln!(f, "connection times={times}")?,
            }
            connection.settings().iter().try_for_each(|(key, value)| writeln!(f, "{key} {value}"))?;
            for (field, value) in &connection.startup {
                writeln!(f, "startup {}={value:#x}", field.name())?;
            }
            for step in &connection.steps {
                f.write_str(&step.head())?;
                for (key, value) in step.keys() {
                    let key = if version == 1 && key == "segment-size" { "segments" } else { key };
                    write!(f, " {key}={value}")?;
                }
                if let Step::Text(len) = step {
                    write!(f, " {len}")?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

impl Connection {
    /// The settings that differ from their defaults.
    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        let all = |connection: &Self| {
            [
                ("agent", name(&SWITCH, &connection.agent).into()),
                ("revision", connection.revision.to_string()),
                ("crc", name(&SWITCH, &connection.crc).into()),
                ("markers", name(&SWITCH, &connection.markers).into()),
                ("rtr", name(&RTRS, &connection.rtr).into()),
                ("ird", connection.ird.to_string()),
                ("ord", connection.ord.map(|ord| ord.to_string()).unwrap_or_default()),
                ("size", connection.size.to_string()),
                ("warm-up", connection.warm_up.to_string()),
                ("reading", name(&SWITCH, &connection.reading).into()),
                ("split", connection.split.to_string()),
            ]
        };
        let defaults = all(&Self::PLAIN);
        all(self).into_iter().filter(|setting| !defaults.contains(setting)).collect()
    }
}

impl Step {
    /// The words that its line starts with.
    pub(super) fn head(&self) -> String {
        match self {
            Self::Frame(recipe) => format!("frame {}", name(&Base::ALL, &recipe.base)),
            Self::Text(_) => "text".into(),
            bare => name(&BARE_STEPS, bare).into(),
        }
    }

    /// The keys on its line, with their values.
    pub(super) fn keys(&self) -> Vec<(&'static str, String)> {
        let Self::Frame(recipe) = self else { return Vec::new() };
        let keys = [
            ("buffer", recipe.buffer.map(|buffer| name(&BUFFERS, &buffer).into())),
            ("payload", recipe.payload.map(|len| len.to_string())),
            ("length", recipe.length.map(|len| len.to_string())),
            ("segment-size", recipe.segment_size.map(|len| len.to_string())),
            ("layout", recipe.layout.map(|layout| name(&LAYOUTS, &layout).into())),
            ("repeat", recipe.repeat.map(|count| count.to_string())),
        ];
        let changes = recipe.changes.iter().map(|(field, value)| match value.anchor {
            None => (field.name(), format!("{:#x}", value.number)),
            Some(_) => (field.name(), value.to_string()),
        });
        keys.into_iter().filter_map(|(key, value)| Some((key, value?))).chain(changes).collect()
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(anchor) = &self.anchor else { return self.number.fmt(f) };
        f.write_str(name(&ANCHORS, anchor))?;
        match self.number as i64 {
            0 => Ok(()),
            near @ -0xffff..=0xffff => write!(f, "{near:+}"),
            far @ ..0 => write!(f, "-{:#x}", far.unsigned_abs()),
            far => write!(f, "+{far:#x}"),
        }
    }
}

impl FromStr for Script {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").to_lowercase();
        let mut parser = None::<Parser>;
        for (index, line) in text.split(['\n', '\r']).enumerate() {
            let content = line.split('#').next().unwrap_or_default();
            let words: Vec<_> = content
                .split(|c: char| c.is_whitespace() || c == '=')
                .filter(|word| !word.is_empty())
                .collect();
            let result = match (&mut parser, &words[..]) {
                (_, []) => Ok(()),
                (Some(parser), [key, rest @ ..]) => parser.line(key, rest),
                (None, [MAGIC, version]) => match number(version, 2) {
                    Ok(version @ 1..) => {
                        let script = Script::of(Role::Responder, Connection::PLAIN);
                        parser = Some(Parser { version, script, has_connection: false });
                        Ok(())
                    }
                    _ if !version.parse::<u64>().is_ok_and(|version| version > 2) => {
                        Err(format!("{} is no format version: write 1 or 2", quoted(version)))
                    }
                    _ => Err(format!("format version {} needs a later iwarp", quoted(version))),
                },
                (None, _) => {
                    Err(format!("this is not a saved finding, which starts with \"{MAGIC}\" and a version"))
                }
            };
            result.map_err(|problem| ParseError { line: index + 1, problem })?;
        }
        parser.map(|parser| parser.script).ok_or(ParseError { line: 1, problem: "the file is empty".into() })
    }
}

struct Parser {
    version: u64,
    script: Script,
    /// Whether a line has yet said anything of the first connection.
    has_connection: bool,
}

impl Parser {
    fn line(&mut self, key: &str, words: &[&str]) -> Result<(), String> {
        if let ("far-end", [word]) = (key, words) {
            return named(&ROLES, word).map(|role| self.script.far_end = role);
        }
        let connections = &mut self.script.connections;
        if std::mem::replace(&mut self.has_connection, true) && key == "connection" {
            if connections.len() == MAX_CONNECTIONS {
                return Err(format!("a script has at most {MAX_CONNECTIONS} connection lines"));
            }
            connections.push(Connection::PLAIN);
        }
        let connection = connections.last_mut().expect("a script has a connection");
        let is_new = apply(connection, key, words)?;
        if connection.steps.len() > MAX_STEPS {
            return Err(format!("a connection has at most {MAX_STEPS} frames and other steps"));
        }
        match is_new && self.version == 1 {
            true => Err(format!("this line needs version 2: start the file with \"{MAGIC} 2\"")),
            false => Ok(()),
        }
    }
}

/// Returns whether the line uses something that version 1 lacks.
fn apply(connection: &mut Connection, key: &str, words: &[&str]) -> Result<bool, String> {
    let depth = |word| number(word, iwarp_mpa::MAX_READ_DEPTH.into()).map(|depth| depth as u16);
    match (key, words) {
        ("revision", [word]) => connection.revision = named(&[(1, "1"), (2, "2")], word)?,
        ("crc", [word]) => connection.crc = named(&SWITCH, word)?,
        ("markers", [word]) => connection.markers = named(&SWITCH, word)?,
        ("rtr", [word]) => connection.rtr = named(&RTRS, word)?,
        ("ird", [word]) => connection.ird = depth(word)?,
        ("warm-up", [word]) => connection.warm_up = number(word, TEXT_LEN as u64)? as usize,
        ("reading", [word]) => connection.reading = named(&SWITCH, word)?,
        ("split", [word]) => connection.split = number(word, u32::MAX.into())? as usize,
        ("startup", [field, value]) => {
            let fields: Vec<_> = StartupField::ALL.iter().map(|field| (*field, field.name())).collect();
            let field = named(&fields, field)?;
            connection.startup.push((field, number(value, u64::MAX >> (64 - field.width()))?));
        }
        ("frame", [base, keys @ ..]) => {
            let (recipe, is_new) = recipe(base, keys)?;
            connection.steps.push(Step::Frame(recipe));
            return Ok(is_new);
        }
        _ => {
            match (key, words, named(&BARE_STEPS, key)) {
                ("connection", [], _) => {}
                ("connection", ["times", word], _) => match number(word, MAX_TIMES)? {
                    0 => return Err("a connection is made at least once".into()),
                    times => connection.times = times as u32,
                },
                ("agent", [word], _) => connection.agent = named(&SWITCH, word)?,
                ("ord", [word], _) => connection.ord = Some(depth(word)?),
                ("size", [word], _) => connection.size = TEXT_LEN.max(number(word, MAX_LEN)? as usize),
                ("text", [word], _) => connection.steps.push(Step::Text(value(word, MAX_LEN)?)),
                (_, [], Ok(step)) => connection.steps.push(step),
                _ => {
                    return Err(format!(
                        "{} is not a setting or a step, or has the wrong number of values",
                        quoted(key)
                    ));
                }
            }
            return Ok(true);
        }
    }
    Ok(false)
}

/// Also returns whether the recipe uses something that version 1 lacks.
fn recipe(base: &str, words: &[&str]) -> Result<(Recipe, bool), String> {
    let (mut recipe, mut is_new) = (Recipe::plain(named(&Base::ALL, base)?), false);
    for pair in words.chunks(2) {
        is_new |= ["buffer", "payload", "segment-size", "layout", "repeat"].contains(&pair[0]);
        match *pair {
            ["buffer", word] => recipe.buffer = Some(named(&BUFFERS, word)?),
            ["payload", word] => recipe.payload = Some(value(word, MAX_LEN)?),
            ["length", word] => recipe.length = Some(number(word, MAX_LEN)? as usize),
            ["segments" | "segment-size", word] => {
                recipe.segment_size = Some(number(word, MAX_LEN)? as usize)
            }
            ["layout", word] => recipe.layout = Some(named(&LAYOUTS, word)?),
            ["repeat", word] => recipe.repeat = Some(value(word, MAX_REPEAT)?),
            [field, word] => {
                let fields: Vec<_> = Field::ALL.iter().map(|field| (*field, field.name())).collect();
                let field = named(&fields, field)?;
                let value = value(word, u64::MAX >> (64 - field.width()))?;
                is_new |= value.anchor.is_some();
                recipe.changes.push((field, value));
            }
            _ => return Err(format!("{} has no value", quoted(pair[0]))),
        }
    }
    Ok((recipe, is_new))
}

/// A number up to `max`, or an anchor with an optional distance, such as `end-1`.
fn value(word: &str, max: u64) -> Result<Value, String> {
    if !word.starts_with(char::is_alphabetic) {
        return number(word, max).map(Value::from);
    }
    let (anchor, distance) = word.split_at(word.find(['+', '-']).unwrap_or(word.len()));
    let anchor = named(&ANCHORS, anchor).map_err(|problem| format!("{problem}; nor is it a number"))?;
    let number = match distance.split_at_checked(1) {
        None => 0,
        Some(("-", digits)) => number(digits, u64::MAX)?.wrapping_neg(),
        Some((_, digits)) => number(digits, u64::MAX)?,
    };
    Ok(Value { anchor: Some(anchor), number })
}

fn name<T: PartialEq>(table: &[(T, &'static str)], value: &T) -> &'static str {
    table.iter().find(|(entry, _)| entry == value).map_or("", |(_, name)| name)
}

fn named<T: Clone>(table: &[(T, &str)], word: &str) -> Result<T, String> {
    let names = || table.iter().map(|(_, name)| *name).collect::<Vec<_>>().join(", ");
    let entry = table.iter().find(|(_, name)| *name == word);
    entry
        .map(|(value, _)| value.clone())
        .ok_or_else(|| format!("{} is not one of: {}", quoted(word), names()))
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
    use crate::fuzz::dice::Dice;
    use crate::fuzz::generate::Generator;
    use crate::fuzz::service::Profile;

    #[test]
    fn every_script_survives_saving() {
        let profile = Profile { has_agent: true, ..Profile::new(Role::Responder, &crate::Config::default()) };
        for index in 0..2000 {
            let mut generator = Generator::new(Dice::seeded(7, index), &profile);
            let mut script = Script::of(Role::Responder, generator.connection());
            if index % 4 == 0 {
                let mutant = generator.mutate(&script.connections[0], &script.connections[0]);
                script.connections.push(Connection { times: index as u32 % 3 + 1, ..mutant });
            }
            assert_eq!(script.to_string().parse(), Ok(script));
        }
    }

    #[test]
    fn version_1_reads_as_people_save_and_type_it() {
        let text =
            "\u{feff}# a note\r\n\r\nIWARP-FUZZ 1\r\n  crc\tOFF  # why\r\nframe send msn = 0X10 length=20";
        let changes = vec![(Field::Msn, 16.into())];
        let steps = vec![Step::Frame(Recipe { length: Some(20), changes, ..Recipe::plain(Base::Message) })];
        let script = Script::of(Role::Responder, Connection { crc: false, steps, ..Connection::PLAIN });
        assert_eq!(text.parse(), Ok(script));
    }

    #[test]
    fn the_oldest_version_that_can_hold_a_script_is_written() {
        let saved = |text: &str| text.parse::<Script>().unwrap().to_string();
        assert_eq!(
            saved("iwarp-fuzz 2\nframe send segment-size=2"),
            "iwarp-fuzz 1\nfar-end server\nframe send segments=2\n"
        );
        assert_eq!(
            saved("iwarp-fuzz 2\nframe send segments=2 mo=end-0x1"),
            "iwarp-fuzz 2\nfar-end server\nframe send segment-size=2 mo=end-1\n"
        );
    }

    #[test]
    fn errors_name_the_line_and_the_value() {
        let needs_2 = "line 2: this line needs version 2: start the file with \"iwarp-fuzz 2\"";
        for (text, error) in [
            ("", "line 1: the file is empty"),
            ("iwarp-fuzz 3", "line 1: format version \"3\" needs a later iwarp"),
            ("iwarp-fuzz 1\n\nframe send last=2", "line 3: \"2\" is not a number from 0 to 1"),
            ("iwarp-fuzz 1\ncrc \x1b", "line 2: \"\\u{1b}\" is not one of: on, off"),
            ("iwarp-fuzz 1.0", "line 1: \"1.0\" is no format version: write 1 or 2"),
            ("iwarp-fuzz 1\nping", needs_2),
            ("iwarp-fuzz 1\nframe send msn=due+1", needs_2),
            ("iwarp-fuzz 2\ntext é-", "line 2: \"é\" is not one of: due, size, end, ird; nor is it a number"),
        ] {
            assert_eq!(text.parse::<Script>().unwrap_err().to_string(), error);
        }
    }

    #[test]
    fn the_manual_lists_every_word() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/fuzz.md")).unwrap();
        fn names<'a, T>(table: &[(T, &'a str)]) -> Vec<&'a str> {
            table.iter().map(|(_, name)| *name).collect()
        }
        let tables =
            [names(&Base::ALL), names(&BARE_STEPS), names(&BUFFERS), names(&LAYOUTS), names(&ANCHORS)]
                .concat();
        let fields = Field::ALL.iter().map(|field| field.name());
        let startup = StartupField::ALL.iter().map(|field| field.name());
        let kinds = crate::fuzz::Kind::ALL.iter().map(|kind| kind.name());
        for word in fields.chain(startup).chain(kinds).chain(tables) {
            assert!(manual.contains(&format!("`{word}`")), "{word}");
        }
    }
}
