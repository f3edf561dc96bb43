//! What a case's script works with.

use iwarp_mpa::{Config, StartupFrame};

use super::agent::Agent;
use crate::rping::Session;
use crate::{Mismatch, Target};

/// Why a script ends early.
pub(super) enum Stop {
    Fail(Mismatch),
    Skip(&'static str),
}

impl From<Mismatch> for Stop {
    fn from(mismatch: Mismatch) -> Self {
        Self::Fail(mismatch)
    }
}

/// One run of a case. It keeps the connections, for their transcripts.
pub(super) struct Trial<'a> {
    target: &'a Target,
    pub(super) has_agent: bool,
    sessions: Vec<Session>,
    /// How the next connection starts. A script may change it.
    pub(super) config: Config,
}

impl<'a> Trial<'a> {
    pub(super) fn new(target: &'a Target, has_agent: bool) -> Self {
        Self { target, has_agent, sessions: Vec::new(), config: target.config.clone() }
    }

    /// A TCP connection on which nothing has been said.
    pub(super) fn connect(&mut self) -> Result<&mut Session, Stop> {
        let peer = self.target.open().map_err(|error| Mismatch::new("a TCP connection", error))?;
        self.sessions.push(Session::new(peer));
        Ok(self.latest())
    }

    /// A connection in full operation, and the far end's startup frame.
    pub(super) fn start(&mut self) -> Result<(&mut Session, StartupFrame), Stop> {
        let config = self.config.clone();
        let session = self.connect()?;
        let theirs = session.start(&config)?;
        Ok((session, theirs))
    }

    pub(super) fn open(&mut self) -> Result<&mut Session, Stop> {
        self.start().map(|(session, _)| session)
    }

    /// A connection on which the far end sends markers. One that refuses fails a single case.
    pub(super) fn open_with_markers(&mut self) -> Result<&mut Session, Stop> {
        self.config.markers = true;
        self.open().map_err(|_| Stop::Skip("the peer does not send markers: see 5044/4.3/sends-markers"))
    }

    /// A connection on which this side sends markers, which is for the far end to ask.
    pub(super) fn open_sending_markers(&mut self) -> Result<&mut Session, Stop> {
        match self.start()? {
            (session, theirs) if theirs.markers => Ok(session),
            _ => Err(Stop::Skip("the peer does not ask for markers")),
        }
    }

    pub(super) fn agent(&mut self) -> Result<Agent<'_>, Stop> {
        if !self.has_agent {
            return Err(Stop::Skip("it needs the agent: see iwarp check --agent"));
        }
        let config = self.config.clone();
        Ok(Agent::new(self.connect()?, &config)?)
    }

    pub(super) fn latest(&mut self) -> &mut Session {
        self.sessions.last_mut().expect("a script connects first")
    }

    /// A connection in full operation that the script keeps for itself, beside others.
    pub(super) fn detached(&mut self) -> Result<Session, Stop> {
        self.open()?;
        Ok(self.sessions.remove(self.sessions.len() - 1))
    }

    /// Closes the connections, and returns what was said on them.
    pub(super) fn finish(self) -> Vec<String> {
        let heading = |index: usize| (index > 0).then(|| "on another connection:".to_string());
        let lines = self.sessions.iter().enumerate();
        lines
            .flat_map(|(index, session)| heading(index).into_iter().chain(session.transcript().to_vec()))
            .collect()
    }
}
