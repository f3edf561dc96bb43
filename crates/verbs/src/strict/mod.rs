//! The validation layer, which tells a program when it does what an adapter would refuse.
//!
//! By default the call works, and the first breach of each [`Rule`] prints a line. Under `iwarp run --strict` the call
//! also fails. This module imports nothing else of the crate, so that every layer can call it.

mod rules;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::{env, fmt, io};

pub(crate) use self::rules::Rule;

/// Whether `iwarp run --strict` started the program.
#[inline]
pub(crate) fn is_on() -> bool {
    const UNKNOWN: u8 = 2;
    // A `LazyLock` could be copied by `fork` while another thread initializes it.
    static SETTING: AtomicU8 = AtomicU8::new(UNKNOWN);
    if SETTING.load(Relaxed) == UNKNOWN {
        SETTING.store(env::var_os("IWARP_STRICT").is_some_and(|value| value == "1").into(), Relaxed);
    }
    SETTING.load(Relaxed) == 1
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

/// Says that `call` broke `rule`, unless that rule has had its line.
#[cold]
pub(crate) fn report(call: &str, rule: Rule) {
    report_with(call, rule, format_args!(""));
}

/// Like [`report`], with particulars that follow the rule's own words.
#[cold]
fn report_with(call: &str, rule: Rule, particulars: fmt::Arguments<'_>) {
    static REPORTED: AtomicU64 = AtomicU64::new(0);
    let bit = 1 << rule as u32;
    if REPORTED.load(Relaxed) & bit != 0 || REPORTED.fetch_or(bit, Relaxed) & bit != 0 {
        return;
    }
    let (name, breach, adapter) = rule.words();
    let line = format!("iwarp: {call}: {breach}{particulars}; on hardware {adapter} [{name}]\n");
    // One bare system call takes no lock, and is not a point at which a thread can be cancelled.
    let _ = rustix::io::write(io::stderr(), line.as_bytes());
}
