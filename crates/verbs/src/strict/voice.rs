//! Checking a rule, and saying so once when it is broken.
//!
//! Nothing here takes a lock, so it is safe in a child of `fork`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::{env, io};

use super::rules::Rule;

/// More calls than can break any one rule.
const CALLS_PER_RULE: usize = 16;

/// Whether `iwarp run --strict` started the program.
#[inline]
pub(crate) fn is_on() -> bool {
    const UNKNOWN: u8 = 2;
    static SETTING: AtomicU8 = AtomicU8::new(UNKNOWN);
    if SETTING.load(Relaxed) == UNKNOWN {
        SETTING.store(is_asked_for().into(), Relaxed);
    }
    SETTING.load(Relaxed) == 1
}

#[cold]
fn is_asked_for() -> bool {
    env::var_os("IWARP_STRICT").is_some_and(|value| value == "1")
}

/// Checks that `call` keeps `rule`. If it does not, this says so, and under `--strict` gives the adapter's error.
#[inline]
pub(crate) fn check(holds: bool, call: &str, rule: Rule) -> io::Result<()> {
    if holds {
        return Ok(());
    }
    report(call, rule);
    rule.errno().filter(|_| is_on()).map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(errno)))
}

/// Says that `call` broke `rule`, unless that has been said.
#[cold]
pub(crate) fn report(call: &str, rule: Rule) {
    if is_news(call, rule) {
        say(call, rule, "");
    }
}

fn is_news(call: &str, rule: Rule) -> bool {
    /// For each rule, a checksum of the name of each call that has broken it, and then zeros.
    static SAID: [[AtomicU32; CALLS_PER_RULE]; Rule::COUNT] =
        [const { [const { AtomicU32::new(0) }; CALLS_PER_RULE] }; Rule::COUNT];
    let mark = iwarp_crc::crc32c(call.as_bytes()).max(1);
    for slot in &SAID[rule as usize] {
        match slot.compare_exchange(0, mark, Relaxed, Relaxed) {
            Ok(_) => return true,
            Err(earlier) if earlier == mark => break,
            Err(_) => {}
        }
    }
    false
}

/// Prints the rule's line, with `particulars` after the breach.
pub(super) fn say(call: &str, rule: Rule, particulars: &str) {
    let (name, breach, adapter) = rule.words();
    let line = format!("iwarp: {call}: {breach}{particulars}; on hardware {adapter} [{name}]\n");
    // One bare system call is not a point at which a thread can be cancelled.
    let _ = rustix::io::write(io::stderr(), line.as_bytes());
}
