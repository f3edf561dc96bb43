//! A target that the fuzzer starts itself, and whose end it can describe.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::outcome::Demise;

/// Enough for a sanitizer's report.
const MAX_STDERR: usize = 16 << 10;
/// A process that has left the target's group may hold its standard error open for ever.
const STDERR_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Process {
    command: Command,
    running: Option<Running>,
}

#[derive(Debug)]
struct Running {
    child: Child,
    stderr: Arc<Mutex<VecDeque<u8>>>,
    /// Disconnects at the end of standard error.
    ended: Receiver<()>,
}

impl Process {
    pub(super) fn new(mut command: Command) -> Self {
        // In a group of its own it gets no Ctrl-C, which would look like a crash, and its children die with it.
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
        Self { command, running: None }
    }

    pub(super) fn restart(&mut self) -> io::Result<()> {
        self.stop();
        let mut child = self.command.spawn().map_err(|error| {
            io::Error::other(format!("cannot start {}: {error}", self.command.get_program().display()))
        })?;
        let (stderr, (end, ended)) = (Arc::<Mutex<VecDeque<u8>>>::default(), mpsc::channel());
        let (mut pipe, tail) = (child.stderr.take().expect("stderr is piped"), stderr.clone());
        self.running = Some(Running { child, stderr, ended });
        thread::Builder::new().spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(len @ 1..) = pipe.read(&mut chunk) {
                let mut tail = tail.lock().unwrap_or_else(PoisonError::into_inner);
                tail.extend(&chunk[..len]);
                let excess = tail.len().saturating_sub(MAX_STDERR);
                tail.drain(..excess);
            }
            drop(end);
        })?;
        Ok(())
    }

    /// Whether it ends within `wait`. It is not reaped, so its group's number stays its own.
    pub(super) fn ends_within(&self, wait: Duration) -> bool {
        let Some(running) = &self.running else { return true };
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let start = Instant::now();
        while matches!(waitid(WaitId::Pid(Pid::from_child(&running.child)), options), Ok(None)) {
            if start.elapsed() >= wait {
                return false;
            }
            thread::sleep(Duration::from_micros(200).max(start.elapsed() / 8));
        }
        true
    }

    /// Kills what is left of it.
    pub(super) fn stop(&mut self) -> Option<Demise> {
        let had_ended = self.ends_within(Duration::ZERO);
        let Running { mut child, stderr, ended } = self.running.take()?;
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.kill();
        let status = child.wait().ok().filter(|_| had_ended);
        let _ = ended.recv_timeout(STDERR_WAIT);
        let mut stderr = stderr.lock().unwrap_or_else(PoisonError::into_inner);
        Some(Demise {
            status: status.map_or(Demise::STILL_RUNNING.into(), |status| status.to_string()),
            signal: status.and_then(|status| status.signal()),
            stderr: String::from_utf8_lossy(stderr.make_contiguous()).lines().map(printable).collect(),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

fn printable(line: &str) -> String {
    let shown = |c: char| match c {
        ' '..='~' => c.to_string(),
        '\t' => "    ".into(),
        _ => c.escape_debug().to_string(),
    };
    line.chars().map(shown).collect()
}

impl Demise {
    pub(super) const STILL_RUNNING: &str = "still running";

    /// Whether a client's end was a crash. A client that merely lost its connection exits with an error too.
    pub(super) fn is_crash(&self) -> bool {
        self.signal.is_some()
            || self.stderr.iter().any(|line| line.contains("Sanitizer") || line.contains("panicked at"))
    }

    /// What stays the same when one bug strikes twice: the status, and the top of a stack trace or else the
    /// last line, less the numbers that are not lines of source.
    pub(super) fn fingerprint(&self) -> String {
        let is_frame =
            |line: &&String| ["#0 ", "#1 ", "#2 "].iter().any(|start| line.trim_start().starts_with(start));
        let is_place = |line: &&String| is_frame(line) || line.contains("panicked at");
        let mut telling: Vec<_> = self.stderr.iter().filter(is_place).take(3).collect();
        if telling.is_empty() {
            telling.extend(self.stderr.iter().rfind(|line| !line.trim().is_empty()));
        }
        let is_source = |word: &str| {
            word.split_once(':')
                .is_some_and(|(file, _)| file.contains('.') && file.ends_with(char::is_alphabetic))
        };
        let words = telling.into_iter().flat_map(|line| line.split_whitespace());
        let steady = words.filter(|word| is_source(word) || !word.contains(|c: char| c.is_ascii_digit()));
        steady.fold(self.status.clone(), |all, word| all + " " + word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demise_of(script: &str) -> Demise {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        let mut process = Process::new(command);
        process.restart().unwrap();
        assert!(process.ends_within(Duration::from_secs(600)));
        process.stop().unwrap()
    }

    #[test]
    fn only_the_end_of_stderr_is_kept_and_it_stays_text() {
        let demise = demise_of(r"seq 100000 >&2; printf '\033[2J\rframe send\377\0' >&2; kill -SEGV $$");
        assert_eq!(demise.signal, Some(11));
        assert_eq!(demise.stderr.last().unwrap(), "\\u{1b}[2J\\rframe send\u{fffd}\\0");
        assert!((2000..3000).contains(&demise.stderr.len()));
    }

    #[test]
    fn a_fingerprint_keeps_places_and_drops_addresses() {
        let of = |text: &str| demise_of(&format!("printf '{text}' >&2; exit 1")).fingerprint();
        let report = |pid, line| {
            of(&format!("=={pid}==ERROR\\n  #0 0x5{pid} in place a.c:{line}\\n=={pid}==ABORTING"))
        };
        assert_eq!(report(17, 20), report(18, 20));
        assert_ne!(report(17, 20), report(17, 21));
        assert_eq!(of("lost 127.0.0.1:5001"), of("lost 127.0.0.1:5002"));
    }
}
