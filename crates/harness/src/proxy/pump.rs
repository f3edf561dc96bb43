//! Moves one connection's bytes between its two sockets and its [`Relay`].
//!
//! An end is read only when all that it sent before has left, so memory is bounded and a slow receiver
//! slows its sender.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use iwarp_capture::{Recording, Side, Writer};
use iwarp_mpa::Role;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;

use super::event::{Event, Observer};
use super::forwarder::Action;
use super::relay::Relay;

/// The longest that any wait lasts before the proxy looks whether it is to stop.
pub(super) const TICK: Duration = Duration::from_millis(100);
const READ_LEN: usize = 64 * 1024;
const SIDES: [Side; 2] = [Side::Client, Side::Server];

/// The TCP connection between the proxy and one end. Unless it closed both ways, dropping it resets it.
pub(super) struct Leg {
    socket: TcpStream,
    /// The end's role in the recording.
    role: Role,
    recording: Option<Recording>,
    /// Nothing is written to the end before this.
    paused_until: Instant,
    read_all: bool,
    written_all: bool,
    /// A write has failed, so the end has reset the connection.
    broken: bool,
}

impl Leg {
    pub(super) fn new(socket: TcpStream, side: Side, capture: Option<&Writer>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        // An end that vanishes must not keep its place among the connections for ever.
        SockRef::from(&socket).set_keepalive(true)?;
        let (ours, theirs) = (socket.local_addr()?, socket.peer_addr()?);
        let (role, from, to) = if side == Side::Client {
            (Role::Initiator, theirs, ours)
        } else {
            (Role::Responder, ours, theirs)
        };
        let recording = capture.map(|writer| writer.connection(from, to));
        Ok(Self {
            socket,
            role,
            recording,
            paused_until: Instant::now(),
            read_all: false,
            written_all: false,
            broken: false,
        })
    }

    fn record(&mut self, sender: Role, bytes: &[u8]) {
        self.recording.iter_mut().for_each(|recording| recording.record(sender, bytes));
    }

    /// Writes some of `bytes`, and takes that out of them. Returns whether the socket is full.
    fn write(&mut self, bytes: &mut Vec<u8>) -> bool {
        match self.socket.write(bytes) {
            Ok(len) => self.record(self.role.peer(), bytes.drain(..len).as_slice()),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                return true;
            }
            Err(_) => self.broken = true,
        }
        false
    }

    fn close(&mut self) {
        if !std::mem::replace(&mut self.written_all, true) && !self.broken {
            self.record(self.role.peer(), &[]);
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }
}

impl Drop for Leg {
    fn drop(&mut self) {
        if !(self.read_all && self.written_all) {
            reset_on_drop(&self.socket);
        }
    }
}

pub(super) fn reset_on_drop(socket: &TcpStream) {
    // If this fails, the end sees a close instead.
    let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

/// Why a direction can do no more for now.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Readable,
    Writable,
    Until(Instant),
    /// The stream has ended.
    Done,
    /// Both ends are to be reset.
    Reset,
    /// Nothing is ever to pass again.
    Stalled,
}

pub(super) struct Pump<'a> {
    pub(super) legs: [Leg; 2],
    pub(super) relay: Relay<'a>,
    pub(super) observe: Observer<'a>,
}

impl Pump<'_> {
    /// Runs until the connection ends or `stop` gives true.
    pub(super) fn run(mut self, stop: &dyn Fn() -> bool) -> io::Result<()> {
        let mut buffer = vec![0; READ_LEN];
        while !stop() {
            let (mut flags, mut timeout) = ([PollFlags::empty(); 2], TICK);
            let mut done = 0;
            for sender in SIDES {
                match self.write(sender) {
                    Wait::Readable => flags[sender as usize] |= PollFlags::IN,
                    Wait::Writable => flags[sender.peer() as usize] |= PollFlags::OUT,
                    Wait::Until(time) => {
                        timeout = timeout.min(time.saturating_duration_since(Instant::now()))
                    }
                    Wait::Done => done += 1,
                    Wait::Reset => return Ok(()),
                    Wait::Stalled => return self.await_hangups(stop),
                }
            }
            if done == SIDES.len() {
                break;
            }
            self.wait(flags, timeout)?;
            for sender in SIDES {
                if flags[sender as usize].contains(PollFlags::IN) {
                    self.read(sender, &mut buffer);
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, sender: Side, buffer: &mut [u8]) {
        let leg = &mut self.legs[sender as usize];
        let (event, last) = match leg.socket.read(buffer) {
            Ok(len @ 1..) => {
                leg.record(leg.role, &buffer[..len]);
                return self.relay.feed(sender, &buffer[..len]);
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
            // After a write has met the reset, a read finds only the end of the stream.
            Ok(_) if !leg.broken => {
                leg.record(leg.role, &[]);
                (Event::Closed, Action::Close)
            }
            _ => (Event::Reset, Action::Reset),
        };
        leg.read_all = true;
        (self.observe)(sender, event);
        self.relay.finish(sender, last);
    }

    /// Does what is due of `sender`'s stream.
    fn write(&mut self, sender: Side) -> Wait {
        let [client, server] = &mut self.legs;
        let (from, to) = if sender == Side::Client { (client, server) } else { (server, client) };
        let actions = self.relay.actions(sender);
        loop {
            let now = Instant::now();
            if now < to.paused_until {
                return Wait::Until(to.paused_until);
            }
            match actions.pop_front() {
                // The receiver closed, and then refused what came after.
                None if to.broken && to.read_all && !to.written_all && from.written_all => {
                    (self.observe)(sender.peer(), Event::Reset);
                    return Wait::Reset;
                }
                None if from.read_all => return Wait::Done,
                None => return Wait::Readable,
                Some(Action::Send(mut bytes)) if !bytes.is_empty() && !to.broken => {
                    let full = to.write(&mut bytes);
                    actions.push_front(Action::Send(bytes));
                    if full {
                        return Wait::Writable;
                    }
                }
                Some(Action::Send(_)) => {}
                Some(Action::Pause(time)) => to.paused_until = now + time,
                Some(Action::Stall(Some(time))) => {
                    (to.paused_until, from.paused_until) = (now + time, from.paused_until.max(now + time));
                }
                Some(Action::Stall(None)) => return Wait::Stalled,
                Some(Action::Close) => to.close(),
                Some(Action::Reset) => return Wait::Reset,
            }
        }
    }

    /// Reads and writes nothing until both ends have given up.
    fn await_hangups(&self, stop: &dyn Fn() -> bool) -> io::Result<()> {
        let mut flags = [PollFlags::RDHUP; 2];
        while flags != [PollFlags::empty(); 2] && !stop() {
            let ready = self.wait(flags, TICK)?;
            flags = [0, 1].map(|leg| if ready[leg] { PollFlags::empty() } else { flags[leg] });
        }
        Ok(())
    }

    /// Waits for either leg's `flags`, and returns which legs are ready.
    fn wait(&self, flags: [PollFlags; 2], timeout: Duration) -> io::Result<[bool; 2]> {
        // A socket that has failed is always ready, so one that nothing is wanted of is left out.
        let wanted = || (0..2).filter(|leg| !flags[*leg].is_empty());
        let mut sockets: Vec<_> =
            wanted().map(|leg| PollFd::new(&self.legs[leg].socket, flags[leg])).collect();
        wait_for(&mut sockets, timeout)?;
        let mut ready = [false; 2];
        wanted().zip(sockets).for_each(|(leg, socket)| ready[leg] = !socket.revents().is_empty());
        Ok(ready)
    }
}

pub(super) fn wait_for(sockets: &mut [PollFd<'_>], timeout: Duration) -> io::Result<()> {
    match poll(sockets, Some(&Timespec::try_from(timeout).map_err(io::Error::other)?)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
