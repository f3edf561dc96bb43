//! What a queue pair asks of the byte stream under it. TCP is the only carrier so far.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{io, mem};

use iwarp_mpa::Role;
use iwarp_rdmap::{Span, SpanMut};
use socket2::SockRef;
use tokio::io::unix::AsyncFd;

use super::linger::Lingering;
use super::tap::{Recording, Tap};
use super::tcp::Tcp;
use crate::sys;

/// TCP's default MSS, for a socket that will not tell its own.
const FALLBACK_MSS: usize = 536;

/// An enum rather than a trait, so that TCP pays no dynamic call.
enum Carrier {
    Tcp(Arc<Tcp>),
}

/// Why a task that follows a link should read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Due {
    /// Input has arrived.
    FreshInput,
    /// The last read may have left some.
    MoreInput,
}

/// A byte stream that never blocks. Its descriptor is readable and writable when the stream is.
pub(crate) struct Link {
    /// Tokio's watch on the descriptor. It comes first, to be dropped while the descriptor is open.
    followed: Option<AsyncFd<RawFd>>,
    carrier: Carrier,
    lingering: Option<Lingering>,
    /// The last read had room to spare.
    is_drained: bool,
    ends_segments: bool,
    heard_heartbeat: bool,
    role: Role,
    recording: Option<Arc<Recording>>,
    has_new_records: bool,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

impl Link {
    pub(crate) fn over_tcp(stream: TcpStream, role: Role, tap: Option<&Tap>) -> io::Result<Self> {
        let (local, peer) = (stream.local_addr()?, stream.peer_addr()?);
        let (initiator, responder) = if role == Role::Initiator { (local, peer) } else { (peer, local) };
        Ok(Self {
            followed: None,
            carrier: Carrier::Tcp(Arc::new(Tcp::new(stream)?)),
            lingering: None,
            is_drained: false,
            ends_segments: false,
            heard_heartbeat: false,
            role,
            recording: tap.and_then(|tap| Recording::open(tap, initiator, responder)),
            has_new_records: false,
            local,
            peer,
        })
    }

    /// Reads into the spans in order. 0 means that the peer has closed its side.
    #[inline(always)]
    pub(crate) fn read(&mut self, into: &mut [SpanMut<'_>]) -> io::Result<usize> {
        let Carrier::Tcp(tcp) = &self.carrier;
        let result = tcp.read(into);
        self.is_drained = match &result {
            Ok(input) => input.len < into.iter().map(SpanMut::len).sum(),
            Err(error) => sys::socket::would_block(error),
        };
        let input = result?;
        self.heard_heartbeat |= input.ends_with_heartbeat;
        self.record(self.role.peer(), into.iter().map(SpanMut::as_span), input.len);
        Ok(input.len)
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, from: &[Span<'_>]) -> io::Result<usize> {
        let Carrier::Tcp(tcp) = &self.carrier;
        let len = tcp.write(from, self.ends_segments)?;
        self.record(self.role, from.iter().copied(), len);
        Ok(len)
    }

    /// Closes the sending side, after all that was written.
    pub(crate) fn half_close(&mut self) {
        let Carrier::Tcp(tcp) = &self.carrier;
        if tcp.half_close().is_ok() {
            self.record(self.role, [], 0);
        }
    }

    /// Makes dropping the link discard what is unsent, and tell the peer so.
    pub(crate) fn reset_on_drop(&self) {
        let Carrier::Tcp(tcp) = &self.carrier;
        tcp.reset_on_close();
    }

    /// Has the process's exit wait until the peer has what was written, or makes no progress for `patience`.
    pub(crate) fn linger_at_exit(&mut self, patience: Duration) {
        let Carrier::Tcp(tcp) = &self.carrier;
        self.lingering = Some(Lingering::new(tcp.clone(), patience));
    }

    /// Waits in the same way now, on another thread, and then closes the link.
    pub(crate) fn linger_in_background(mut self) {
        if let Some(lingering) = self.lingering.take().filter(|_| self.unacknowledged() > 0) {
            lingering.in_background();
        }
    }

    /// The bytes that were written, and that the peer has not acknowledged.
    pub(crate) fn unacknowledged(&self) -> usize {
        let Carrier::Tcp(tcp) = &self.carrier;
        tcp.unacknowledged()
    }

    /// Whether the link has failed because the peer took no data.
    pub(crate) fn has_timed_out(&self) -> bool {
        let Carrier::Tcp(tcp) = &self.carrier;
        tcp.has_timed_out()
    }

    /// Whether bytes wait to be read.
    pub(crate) fn has_input(&self) -> bool {
        sys::socket::has_input(self.as_fd())
    }

    /// Whether a heartbeat has been read since the last call.
    #[inline]
    pub(crate) fn take_heartbeat(&mut self) -> bool {
        mem::take(&mut self.heard_heartbeat)
    }

    /// How many messages the peer had taken at its latest heartbeat.
    pub(crate) fn peer_progress(&self) -> u64 {
        let Carrier::Tcp(tcp) = &self.carrier;
        tcp.peer_progress()
    }

    /// Whether the peer's host acknowledges packets, whether or not its application reads them.
    pub(crate) fn peer_answers(&self) -> bool {
        sys::socket::peer_answers(self.as_fd())
    }

    /// Fails the link once the peer has taken no data for `timeout`.
    pub(crate) fn set_peer_timeout(&self, timeout: Duration) -> io::Result<()> {
        sys::socket::set_user_timeout(self.as_fd(), timeout)
    }

    pub(crate) fn mss(&self) -> usize {
        SockRef::from(self).tcp_mss().map_or(FALLBACK_MSS, |mss| mss as usize)
    }

    /// Keeps TCP from packing later writes into the segment that ends each one.
    pub(crate) fn end_segment_with_each_write(&mut self) {
        self.ends_segments = true;
    }

    /// Has the current tokio runtime watch for input, or stop doing so.
    pub(crate) fn follow(&mut self, on: bool) {
        if on != self.followed.is_some() {
            self.followed =
                on.then(|| sys::wait::watch_input_and_urgent_data(self.as_raw_fd()).ok()).flatten();
        }
    }

    /// Is ready when a read is due, or with `None` if tokio cannot tell.
    #[inline]
    pub(crate) fn poll_input(&mut self, cx: &mut Context<'_>) -> Poll<Option<Due>> {
        let Some(followed) = &self.followed else { return Poll::Ready(None) };
        if !self.is_drained {
            return Poll::Ready(Some(Due::MoreInput));
        }
        // Tokio reports only edges, but keeps reporting a FIN or a reset.
        let Ok(mut ready) = ready!(followed.poll_read_ready(cx)) else { return Poll::Ready(None) };
        ready.clear_ready();
        self.is_drained = false;
        // A read stops short at urgent data, so room to spare would no longer show that the socket is empty.
        Poll::Ready((!sys::wait::has_urgent_data(followed)).then_some(Due::FreshInput))
    }

    pub(crate) fn recording(&self) -> Option<&Arc<Recording>> {
        self.recording.as_ref()
    }

    /// The recording, if it has grown since the last call. Show it once no lock is held.
    #[inline]
    pub(crate) fn take_new_records(&mut self) -> Option<Arc<Recording>> {
        mem::take(&mut self.has_new_records).then(|| self.recording.clone())?
    }

    #[inline]
    fn record<'a>(&mut self, sender: Role, spans: impl IntoIterator<Item = Span<'a>>, len: usize) {
        if let Some(recording) = &self.recording {
            recording.record(sender, spans, len);
            self.has_new_records = true;
        }
    }
}

impl AsFd for Link {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        let Carrier::Tcp(tcp) = &self.carrier;
        tcp.as_fd()
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
