//! A stream joined to its socket.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use iwarp_rdmap::Stream;
use rustix::event::epoll::EventFlags;

use super::host::Host;
use super::worker::{self, TURN};
use crate::QpCounters;
use crate::pending::Task;
use crate::socket::Socket;
use crate::work::Work;

/// Posts this close together are a burst. It is less than any round trip, and about one system call.
const BURST_GAP: Duration = Duration::from_micros(2);
/// The first posts of a burst go at once, so that a Write and the Send that announces it never wait.
const UNDELAYED_POSTS: u8 = 2;
/// A burst is sent once it has this many bytes, beyond which waiting saves little: a whole turn.
const BURST_BYTES: usize = TURN;
/// About what framing adds to a small message.
const FRAMING_BYTES: usize = 24;
/// A stream that holds more spare memory than this gives it back after an idle period.
const SPARE_BYTES: usize = 4096;
const IDLE_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Link {
    pub(super) stream: Stream<Work>,
    pub(super) socket: Socket,
    /// What epoll watches the socket for.
    pub(super) interest: EventFlags,
    /// Whether epoll should watch for input at all; a poller reads a hot socket unasked.
    pub(super) watched: bool,
    /// Both directions have closed in good order, which epoll would report without end.
    hung_up: bool,
    /// The task that calls back, and when it next will.
    pub(super) timer: Option<(Instant, Task)>,
    /// The timers of startup may still be running.
    pub(super) starting: bool,
    /// When to see whether the stream has been idle, and its byte count at the last look.
    idle_check: Option<(Instant, u64)>,
    /// When the last post was sent, and how many came in a row.
    last_post: Option<(Instant, u8)>,
    /// The bytes that a burst holds back.
    pub(super) deferred: usize,
}

impl Link {
    pub(super) fn new(stream: Stream<Work>, socket: Socket) -> Box<Self> {
        let interest = EventFlags::empty();
        Box::new(Self {
            stream,
            socket,
            interest,
            watched: true,
            hung_up: false,
            timer: None,
            starting: true,
            idle_check: None,
            last_post: None,
            deferred: 0,
        })
    }

    /// Returns whether anything came.
    #[inline]
    pub(super) fn receive(&mut self, host: &mut Host<'_>) -> bool {
        let came = worker::with(|worker| worker.receive(&mut self.stream, host, &mut self.socket));
        if came {
            // A reply then goes out without a look at the clock.
            self.last_post = None;
        }
        came
    }

    #[inline]
    pub(super) fn transmit(&mut self, host: &mut Host<'_>) {
        self.deferred = 0;
        if self.stream.wants_write() {
            worker::with(|worker| worker.transmit(&mut self.stream, host, &mut self.socket));
        }
    }

    /// Sends a request of `len` bytes that was just posted, unless it can wait for the rest of its
    /// burst. `defer` is asked to come back for the first one that waits. Returns whether it sent.
    #[inline]
    pub(super) fn send_or_defer(
        &mut self,
        host: &mut Host<'_>,
        len: usize,
        defer: impl FnOnce() -> bool,
    ) -> bool {
        // Earlier requests wait for a turn or for room, and this one will follow them.
        if self.interest.contains(EventFlags::OUT) && self.stream.unsent() > UNDELAYED_POSTS.into() {
            return false;
        }
        let bytes = self.deferred + len + FRAMING_BYTES;
        let in_a_row = match self.last_post {
            _ if self.deferred > 0 => UNDELAYED_POSTS,
            Some((at, count)) if at.elapsed() < BURST_GAP => count,
            _ => 0,
        };
        if in_a_row >= UNDELAYED_POSTS && bytes < BURST_BYTES && (self.deferred > 0 || defer()) {
            self.deferred = bytes;
            return false;
        }
        self.transmit(host);
        self.last_post = Some((Instant::now(), in_a_row.saturating_add(1)));
        true
    }

    #[inline]
    pub(super) fn wanted_interest(&self) -> EventFlags {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.watched && self.stream.wants_read());
        interest.set(EventFlags::OUT, self.stream.wants_write());
        interest.set(EventFlags::ERR, self.stream.is_stalled() && !self.hung_up);
        interest
    }

    /// A stream that waits for a receive reads nothing, and so would not learn that its peer has gone.
    #[cold]
    pub(super) fn on_hang_up(&mut self, host: &mut Host<'_>) {
        match self.socket.options().take_error() {
            Ok(None) => self.hung_up = true,
            Ok(Some(error)) | Err(error) => self.stream.fail(host, error),
        }
    }

    pub(super) fn counters(&self) -> QpCounters {
        let (sent, received) = self.stream.counters();
        QpCounters { sent, received }
    }

    #[inline]
    pub(super) fn bytes_moved(&self) -> u64 {
        let (sent, received) = self.stream.counters();
        sent.bytes + received.bytes
    }

    /// When [`expire`](Self::expire) is next due.
    #[inline]
    pub(super) fn deadline(&mut self) -> Option<Instant> {
        if self.idle_check.is_none() && self.stream.spare_capacity() > SPARE_BYTES {
            self.idle_check = Some((Instant::now() + IDLE_PERIOD, self.bytes_moved()));
        }
        [self.stream.deadline(), self.idle_check.map(|(at, _)| at)].into_iter().flatten().min()
    }

    pub(super) fn expire(&mut self, host: &mut Host<'_>) {
        let finished = self.stream.is_finished();
        self.stream.expire(host, crate::sys::unacknowledged(self.socket.as_fd()));
        if self.stream.is_finished() && !finished {
            // Time ran out. A peer that has stopped reading would never get to our FIN, but it sees a reset.
            let _ = self.socket.options().set_linger(Some(Duration::ZERO));
        }
        if let Some((_, bytes)) = self.idle_check.take_if(|(at, _)| *at <= Instant::now())
            && bytes == self.bytes_moved()
        {
            self.stream.trim();
        }
    }
}
