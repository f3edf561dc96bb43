//! A server in a process of its own, and what the kernel says of it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

/// Killed when it is dropped.
pub struct Server {
    pub child: Child,
    pub address: SocketAddr,
}

impl Server {
    /// Starts a program whose first line ends in the address that it listens on.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        Self { child, address: line.split_whitespace().last().expect("an address").parse().unwrap() }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn descriptors(&self) -> usize {
        descriptors(self.child.id())
    }

    pub fn resident_bytes(&self) -> usize {
        self.field("statm", 1) * rustix::param::page_size()
    }

    pub fn processor_time(&self) -> Duration {
        Duration::from_secs((self.field("stat", 13) + self.field("stat", 14)) as u64)
            / rustix::param::clock_ticks_per_second() as u32
    }

    fn field(&self, file: &str, index: usize) -> usize {
        fs::read_to_string(format!("/proc/{}/{file}", self.child.id()))
            .unwrap()
            .split(' ')
            .nth(index)
            .unwrap()
            .parse()
            .unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// `None` allows as many as the hard limit does.
pub fn limit_descriptors(count: Option<u64>) {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: count.or(maximum), maximum }).unwrap();
}

/// Waits for something that raises no event.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < crate::endpoint::PATIENCE, "it never came to hold");
        std::thread::yield_now();
    }
}

const PART: &str = "IWARP_TEST_PART";

/// A command that runs the calling test again in a new process, where [`part_to_play`] gives `part`.
pub fn rerun_test(part: impl ToString) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command.env(PART, part.to_string()).stdout(Stdio::null());
    command
}

pub fn part_to_play() -> Option<String> {
    std::env::var(PART).ok()
}

/// How long the calling thread has run.
pub fn thread_processor_time() -> Duration {
    let figures = fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(figures.split(' ').next().unwrap().parse().unwrap())
}
