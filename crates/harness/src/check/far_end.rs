//! The program at the far end, and how to tell that it still serves.

use std::time::{Duration, Instant};
use std::{io, thread};

use crate::expect::A_REPLY;
use crate::rping::Session;
use crate::{Event, Mismatch, Target};

const RETRY_AFTER: Duration = Duration::from_millis(20);

/// Why a target cannot be tested at all.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Untestable {
    /// There is no TCP connection to be had.
    #[error(transparent)]
    Connect(#[from] io::Error),
    /// A plain round of rping fails.
    #[error("a plain ping fails: {0}; the far end must be rping or the agent")]
    Ping(Mismatch),
    /// A service does not accept a connection, or does not answer an empty Read.
    #[error("a plain connection with an empty Read fails: {0}")]
    Service(Mismatch),
}

impl Untestable {
    /// Whether a responder ended the connection instead of sending its Reply.
    fn is_hang_up(&self) -> bool {
        let (Self::Ping(why) | Self::Service(why)) = self else { return false };
        [Event::Closed, Event::Reset].iter().any(|event| *why == Mismatch::new(A_REPLY, event))
    }
}

/// The revision in which `ping` works. A responder without RFC 6581 closes on an enhanced Request (RFC 6581
/// 10), so one that does so twice, and serves revision 1 in between, is tested in revision 1.
pub(crate) fn usable_revision(
    wanted: u8,
    mut ping: impl FnMut(u8) -> Result<(), Untestable>,
) -> Result<u8, Untestable> {
    let first = ping(wanted);
    if wanted < 2 || !first.as_ref().is_err_and(Untestable::is_hang_up) {
        return first.map(|()| wanted);
    }
    ping(1).or(first)?;
    Ok(if ping(wanted).is_ok() { wanted } else { 1 })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Rping,
    Agent,
    /// Anything that accepts this private data.
    Service(Vec<u8>),
}

#[derive(Debug)]
pub(super) struct FarEnd {
    pub(super) target: Target,
    pub(super) kind: Kind,
}

impl FarEnd {
    /// Some kernels crash if a connection is given up in the middle of startup. So a far end that is slow
    /// to start gets as long as one that has died.
    pub(super) fn connect(&self) -> io::Result<Session> {
        let mut session = self.open()?;
        session.startup_patience = self.target.recovery;
        Ok(session)
    }

    fn open(&self) -> io::Result<Session> {
        let Kind::Service(private_data) = &self.kind else { return self.target.open().map(Session::new) };
        // A core with a single connection needs a moment before it listens again.
        let start = Instant::now();
        loop {
            match self.target.open() {
                Err(_) if start.elapsed() < self.target.timeout && !self.target.is_cancelled() => {
                    thread::sleep(RETRY_AFTER);
                }
                opened => return opened.map(|peer| Session::with_service(peer, private_data)),
            }
        }
    }

    /// The first plain round, which settles the revision.
    pub(super) fn greet(&mut self) -> Result<(), Untestable> {
        self.target.config.revision = usable_revision(self.target.config.revision, |revision| {
            self.target.config.revision = revision;
            self.ping()
        })?;
        Ok(())
    }

    /// A plain round on a fresh connection.
    pub(super) fn ping(&self) -> Result<(), Untestable> {
        let untestable =
            if let Kind::Service(_) = self.kind { Untestable::Service } else { Untestable::Ping };
        let mut session = self.connect()?;
        session.start(&self.target.config).and_then(|_| session.ping()).map_err(untestable)
    }
}
