//! The TCP connection under a queue pair.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use iwarp_rdmap::Transport;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Device, Role};

/// TCP's default MSS, for a socket that will not tell its own.
const FALLBACK_MSS: usize = 536;
/// The MSS grows as a connection warms up. Once it has been the same this many times, it is asked for only
/// once in as many.
const STEADY_MSS: u32 = 8;
/// This many reads of `BULK_LEN` or more, with no write between, mean that data flows one way.
const ONE_WAY_AFTER: u32 = 3;
pub(crate) const BULK_LEN: usize = 16 * 1024;
/// Linux sizes the window by what is read in one round trip, which on a short path may be less than the peer
/// writes at once. That costs up to a third of the rate, so such a flow is given room for this much.
const BULK_WINDOW: i32 = 4 << 20;
/// But only if it brings this many such reads within this time. A slower flow would only send more ACKs.
const FAST: (u32, Duration) = (8, Duration::from_millis(2));

pub(crate) type Recorder = Box<dyn FnMut(Role, &[u8]) + Send>;
pub(crate) type Tap = Box<dyn Fn(SocketAddr, SocketAddr) -> Recorder + Send + Sync>;

/// Has the current tokio runtime watch `source` for input.
#[allow(deprecated, reason = "it is unsound only for a source whose descriptor changes, and ours never do")]
pub(crate) fn watch_input<T: AsRawFd>(source: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::with_interest(source, Interest::READABLE)
}

/// What a task that follows a socket learns of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    /// Some has arrived.
    Fresh,
    /// The last read may have left some.
    More,
}

/// A non-blocking socket, and the observer of its bytes.
pub(crate) struct Socket {
    /// Tokio's watch on `stream`. It comes first, to be dropped while the descriptor is open.
    followed: Option<AsyncFd<RawFd>>,
    /// The last read had room to spare.
    drained: bool,
    stream: TcpStream,
    role: Role,
    recorder: Option<Recorder>,
    flags: SendFlags,
    /// The MSS, and how often it has been used since it changed.
    mss: (usize, u32),
    bulk_reads: u32,
    /// Until the window is widened: since when bulk reads have been counted, and their number.
    pace: Option<(Instant, u32)>,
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
        Ok(Self {
            followed: None,
            drained: false,
            stream,
            role,
            recorder,
            flags: SendFlags::NOSIGNAL,
            mss: (0, 0),
            bulk_reads: 0,
            pace: Some((Instant::now(), 0)),
            local,
            peer,
        })
    }

    pub(crate) fn options(&self) -> SockRef<'_> {
        SockRef::from(&self.stream)
    }

    /// Keeps TCP from packing later writes into the segment that ends this one.
    pub(crate) fn end_segment_with_each_write(&mut self) {
        self.flags |= SendFlags::EOR;
    }

    /// Has the current tokio runtime watch for input, until [`unfollow`](Self::unfollow).
    pub(crate) fn follow(&mut self) {
        self.followed = watch_input(self.stream.as_raw_fd()).ok();
    }

    pub(crate) fn unfollow(&mut self) {
        self.followed = None;
    }

    /// Ready when a read is due, or with `None` if tokio does not watch the socket.
    #[inline]
    pub(crate) fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Option<Input>> {
        let Some(followed) = &self.followed else { return Poll::Ready(None) };
        if !self.drained {
            return Poll::Ready(Some(Input::More));
        }
        // Tokio reports only edges, but keeps reporting a FIN or a reset.
        Poll::Ready(ready!(followed.poll_read_ready(cx)).ok().map(|mut ready| {
            ready.clear_ready();
            self.drained = false;
            Input::Fresh
        }))
    }

    #[inline]
    fn note_bulk_read(&mut self) {
        self.bulk_reads = self.bulk_reads.saturating_add(1);
        if self.bulk_reads == ONE_WAY_AFTER {
            // Startup is request and reply, so Linux holds ACKs back for replies to carry. With none coming, the
            // end of each message would stay in the sender's queue until it had left the cache.
            let _ = self.options().set_tcp_quickack(true);
        }
        if self.bulk_reads >= ONE_WAY_AFTER && self.pace.is_some() {
            self.widen_if_fast(Instant::now());
        }
    }

    fn widen_if_fast(&mut self, now: Instant) {
        self.pace = self.pace.and_then(|(since, reads)| match now - since < FAST.1 {
            true => (reads + 1 < FAST.0).then_some((since, reads + 1)),
            false => Some((now, 1)),
        });
        if self.pace.is_none() {
            crate::sys::grow_receive_buffer(self.as_fd(), BULK_WINDOW);
        }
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
        let result = match into {
            [only] => rustix::net::recv(&self.stream, &mut **only, RecvFlags::empty()).map(|(len, _)| len),
            _ => rustix::io::readv(&self.stream, into),
        };
        self.drained = match result {
            Ok(len) => len < into.iter().map(|piece| piece.len()).sum(),
            Err(error) => error == Errno::AGAIN,
        };
        let len = result?;
        if len >= BULK_LEN {
            self.note_bulk_read();
        }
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
        self.bulk_reads = 0;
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
        let (last, uses) = self.mss;
        let mss = match uses < STEADY_MSS || uses.is_multiple_of(STEADY_MSS) {
            true => self.options().tcp_mss().map_or(FALLBACK_MSS, |mss| mss as usize),
            false => last,
        };
        self.mss = (mss, if mss == last { uses.wrapping_add(1) } else { 0 });
        mss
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

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    /// A blocking socket, and its peer.
    fn pair() -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Socket::new(&Device::new().unwrap(), stream, Role::Initiator).unwrap();
        socket.options().set_nonblocking(false).unwrap();
        (socket, listener.accept().unwrap().0)
    }

    #[test]
    fn a_change_of_the_mss_is_soon_seen_however_long_it_was_steady() {
        for steady in 0..3 * STEADY_MSS {
            let (mut socket, _peer) = pair();
            let mss = socket.mss();
            (0..steady).for_each(|_| assert_eq!(socket.mss(), mss));
            socket.mss.0 += 1;
            let stale = (0..=STEADY_MSS).take_while(|_| socket.mss() != mss).count() as u32;
            assert!(stale < if steady < STEADY_MSS { 1 } else { STEADY_MSS });
        }
    }

    #[test]
    fn a_one_way_flow_gets_prompt_acks() {
        let (mut socket, mut peer) = pair();
        socket.options().set_tcp_quickack(false).unwrap();
        while socket.bulk_reads < ONE_WAY_AFTER {
            peer.write_all(&[0; BULK_LEN]).unwrap();
            socket.read(&mut [IoSliceMut::new(&mut [0; BULK_LEN])]).unwrap();
        }
        assert!(socket.options().tcp_quickack().unwrap());
    }

    #[test]
    fn only_a_fast_flow_gets_a_wide_window_and_one_byte_still_wakes_its_reader() {
        let (mut socket, mut peer) = pair();
        let limits = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_rmem").unwrap();
        let most: usize = limits.split_whitespace().last().unwrap().parse().unwrap();
        let (start, narrow) = (Instant::now(), socket.options().recv_buffer_size().unwrap());
        (1..100).for_each(|read| socket.widen_if_fast(start + read * FAST.1 / 4));
        assert_eq!(socket.options().recv_buffer_size().unwrap(), narrow);
        (0..FAST.0).for_each(|_| socket.widen_if_fast(start + 100 * FAST.1));
        assert!(socket.options().recv_buffer_size().unwrap() >= (most / 2).min(BULK_WINDOW as usize));
        peer.write_all(&[0]).unwrap();
        let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&patience)), Ok(1));
    }
}
