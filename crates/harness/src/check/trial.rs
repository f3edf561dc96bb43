//! What a case's script works with.

use std::net::SocketAddr;

use iwarp_mpa::{Config, Role, Rtr, StartupFrame};

use super::Level;
use super::agent::Agent;
use super::far_end::{FarEnd, Kind};
use crate::Mismatch;
use crate::rping::Session;

/// Why a script ends early. A [`Mismatch`] becomes a failure at the case's own level.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The peer broke a rule of this level. The verdict is never firmer than the case's own level.
    Fail(Level, Mismatch),
    /// The case cannot be run against this peer, for this reason.
    Skip(String),
}

impl Stop {
    /// The case cannot be run against this peer.
    pub fn skip(reason: impl Into<String>) -> Self {
        Self::Skip(reason.into())
    }

    /// The peer broke only a SHOULD.
    pub fn should(mismatch: Mismatch) -> Self {
        Self::Fail(Level::Should, mismatch)
    }
}

impl From<Mismatch> for Stop {
    fn from(mismatch: Mismatch) -> Self {
        Self::Fail(Level::Must, mismatch)
    }
}

/// The two ends of one of a case's TCP connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// This side's address.
    pub local: SocketAddr,
    /// The far end's address.
    pub remote: SocketAddr,
    /// The port of the side that connected, which tells this connection from the others in a capture.
    pub client_port: u16,
}

/// The line of a transcript that parts two connections.
pub(crate) const NEXT_CONNECTION: &str = "on another connection:";

/// One run of a case. Its connections stay open until the script ends, and make up the transcript.
#[derive(Debug)]
pub struct Trial<'a> {
    far_end: &'a FarEnd,
    sessions: Vec<Session>,
    connections: Vec<Connection>,
    /// How the next connection starts. A script may change it.
    pub config: Config,
}

impl<'a> Trial<'a> {
    pub(super) fn new(far_end: &'a FarEnd) -> Self {
        Self { far_end, sessions: Vec::new(), connections: Vec::new(), config: far_end.target.config.clone() }
    }

    /// A TCP connection on which nothing has been said.
    pub fn connect(&mut self) -> Result<&mut Session, Stop> {
        let opened = self.far_end.connect();
        let session = opened.map_err(|error| Stop::should(Mismatch::new("a TCP connection", error)))?;
        if let (Ok(local), Ok(remote)) = (session.stream().local_addr(), session.stream().peer_addr()) {
            let client = if session.role() == Role::Initiator { local } else { remote };
            self.connections.push(Connection { local, remote, client_port: client.port() });
        }
        self.sessions.push(session);
        Ok(self.latest())
    }

    /// A connection in full operation. Turning one down breaks only a SHOULD (RFC 5044 7.1.2).
    pub fn open(&mut self) -> Result<&mut Session, Stop> {
        self.start().map(|(session, _)| session)
    }

    /// The private data that the far end wants in each Request.
    pub fn private_data(&self) -> &[u8] {
        if let Kind::Service(private_data) = &self.far_end.kind { private_data } else { &[] }
    }

    /// Skips the case unless the far end speaks rping, as the agent does too.
    pub fn needs_rping(&self) -> Result<(), Stop> {
        if self.has_rping() { Ok(()) } else { Err(Stop::skip("it needs an upper layer: rping or the agent")) }
    }

    pub(super) fn has_rping(&self) -> bool {
        !matches!(self.far_end.kind, Kind::Service(_))
    }

    /// Like [`open`](Self::open), with the far end's startup frame.
    pub(super) fn start(&mut self) -> Result<(&mut Session, StartupFrame), Stop> {
        let config = self.config.clone();
        let session = self.connect()?;
        let theirs = session.start(&config).map_err(Stop::should)?;
        // Only a Read RTR is answered. After another type, wait until the far end has taken it, since
        // some kernels do not survive an error that arrives together with the RTR.
        let rtr = theirs.enhanced.filter(|word| word.peer_to_peer && word.ird > 0).map(|word| word.rtr);
        if session.role() == Role::Initiator
            && rtr.is_some_and(|rtr| config.rtr.common(rtr) != Some(Rtr::Read))
        {
            session.first_read().map_err(Stop::should)?;
        }
        Ok((session, theirs))
    }

    /// A connection to rping or the agent, in full operation.
    pub(super) fn open_rping(&mut self) -> Result<&mut Session, Stop> {
        self.needs_rping()?;
        self.open()
    }

    /// A connection on which the far end sends markers. One that refuses fails a single case.
    pub(super) fn open_with_markers(&mut self) -> Result<&mut Session, Stop> {
        self.config.markers = true;
        self.open().map_err(|_| Stop::skip("the peer does not send markers: see 5044/4.3/sends-markers"))
    }

    /// A connection on which this side sends markers, which is for the far end to ask.
    pub(super) fn open_sending_markers(&mut self) -> Result<&mut Session, Stop> {
        match self.start()? {
            (session, theirs) if theirs.markers => Ok(session),
            _ => Err(Stop::skip("the peer does not ask for markers")),
        }
    }

    pub(super) fn agent(&mut self) -> Result<Agent<'_>, Stop> {
        if self.far_end.kind != Kind::Agent {
            return Err(Stop::skip("it needs the agent: see iwarp check --agent"));
        }
        let config = self.config.clone();
        Agent::new(self.connect()?, &config).map_err(Stop::should)
    }

    pub(super) fn first(&mut self) -> &mut Session {
        self.sessions.first_mut().expect("a script connects first")
    }

    pub(super) fn latest(&mut self) -> &mut Session {
        self.sessions.last_mut().expect("a script connects first")
    }

    /// Closes the connections, and returns what was said on them.
    pub(super) fn finish(self) -> (Vec<String>, Vec<Connection>) {
        let transcripts: Vec<_> = self.sessions.iter().map(|session| session.transcript().to_vec()).collect();
        (transcripts.join(&NEXT_CONNECTION.to_string()), self.connections)
    }
}
