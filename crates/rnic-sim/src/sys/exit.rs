//! The end of the process.

use std::io::Write;
use std::sync::OnceLock;
use std::{fmt, io};

static HOOK: OnceLock<fn()> = OnceLock::new();

extern "C" fn run_hook() {
    HOOK.get().inspect(|hook| hook());
}

// An ELF destructor runs after every `atexit` handler and C++ destructor, which may still send.
// SAFETY: the section holds pointers to C functions that take nothing, and this is one.
#[unsafe(link_section = ".fini_array")]
#[used]
static DESTRUCTOR: extern "C" fn() = run_hook;

/// Has `hook` run when the process calls `exit` or returns from `main`. Only the first hook is kept.
pub(crate) fn at_exit(hook: fn()) {
    HOOK.get_or_init(|| hook);
}

/// Prints up to 200 bytes to standard error with no lock and no allocation, as a signal handler may.
pub(crate) fn print_without_locks(text: fmt::Arguments<'_>) {
    let mut line = io::Cursor::new([0; 200]);
    let _ = line.write_fmt(text);
    let _ = rustix::io::write(io::stderr(), &line.get_ref()[..line.position() as usize]);
}
