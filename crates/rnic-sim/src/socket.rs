//! The TCP connection under a queue pair.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use iwarp_rdmap::Transport;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Device, Role};

/// TCP's default MSS, for a socket that will not tell its own.
const FALLBACK_MSS: usize = 536;

pub(crate) type Recorder = Box<dyn FnMut(Role, &[u8]) + Send>;
pub(crate) type Tap = Box<dyn Fn(SocketAddr, SocketAddr) -> Recorder + Send + Sync>;

/// Has the current tokio runtime watch `source` for input.
#[allow(deprecated, reason = "it is unsound only for a source whose descriptor changes, and ours never do")]
pub(crate) fn watch_input<T: AsFd + AsRawFd>(source: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::with_interest(source, Interest::READABLE)
}

/// A non-blocking socket, and the observer of its bytes.
pub(crate) struct Socket {
    stream: TcpStream,
    role: Role,
    recorder: Option<Recorder>,
    flags: SendFlags,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

impl Socket {
    pub(crate) fn new(device: &Device, stream: TcpStream, role: Role) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let (local, peer) = (stream.local_addr()?, stream.peer_addr()?);
        let recorder = device.0.tap.as_ref().map(|open| match role {
            Role::Initiator => open(local, peer),
            Role::Responder => open(peer, local),
        });
        Ok(Self { stream, role, recorder, flags: SendFlags::NOSIGNAL, local, peer })
    }

    pub(crate) fn options(&self) -> SockRef<'_> {
        SockRef::from(&self.stream)
    }

    /// Keeps TCP from packing later writes into the segment that ends this one.
    pub(crate) fn end_segment_with_each_write(&mut self) {
        self.flags |= SendFlags::EOR;
    }

    #[cold]
    fn record<'a>(&mut self, sender: Role, pieces: impl Iterator<Item = &'a [u8]>, mut len: usize) {
        let Some(recorder) = &mut self.recorder else { return };
        for piece in pieces {
            let piece = &piece[..piece.len().min(len)];
            len -= piece.len();
            if !piece.is_empty() {
                recorder(sender, piece);
            }
        }
    }

    fn record_fin(&mut self, sender: Role) {
        if let Some(recorder) = &mut self.recorder {
            recorder(sender, &[]);
        }
    }
}

impl Transport for Socket {
    #[inline]
    fn read(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let len = match into {
            [only] => rustix::net::recv(&self.stream, &mut **only, RecvFlags::empty())?.0,
            _ => rustix::io::readv(&self.stream, into)?,
        };
        if len == 0 {
            self.record_fin(self.role.peer());
        } else if self.recorder.is_some() {
            self.record(self.role.peer(), into.iter().map(|piece| &**piece), len);
        }
        Ok(len)
    }

    #[inline]
    fn write(&mut self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let len = match from {
            [only] => rustix::net::send(&self.stream, only, self.flags)?,
            _ => rustix::net::sendmsg(&self.stream, from, &mut SendAncillaryBuffer::default(), self.flags)?,
        };
        if self.recorder.is_some() {
            self.record(self.role, from.iter().map(|piece| &**piece), len);
        }
        Ok(len)
    }

    fn shutdown(&mut self) {
        // It fails only if the connection is already gone, which reading will report.
        if self.stream.shutdown(Shutdown::Write).is_ok() {
            self.record_fin(self.role);
        }
    }

    fn mss(&mut self) -> usize {
        self.options().tcp_mss().map_or(FALLBACK_MSS, |mss| mss as usize)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}
