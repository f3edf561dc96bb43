//! One RDMAP stream: its life from full operation to close. The submodules hold the data path.

mod deliver;
mod inbox;
mod outbox;
mod receive;
mod run;
mod send_queue;
mod short;
mod transmit;

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{fmt, io};

use iwarp_ddp::{EncodedHeader, Header, Stag, UntaggedQueue};
use iwarp_mpa::{Decoder, Fpdu, Negotiated, Role, Rtr};
use tracing::debug;

use self::inbox::Inbox;
use self::outbox::Outbox;
use self::receive::Direct;
use self::send_queue::SendQueue;
use self::transmit::Outgoing;
use crate::host::{Ending, Host, Operation, Timeout, Unfinished};
use crate::{AtomicRequest, AtomicResponse, Cause, ReadRequest, Terminate};

/// Linux siw sometimes overlooks a first FPDU that comes right after its Reply, until more bytes
/// arrive. So an initiator that hears nothing sends an empty Write after each of these waits.
const NUDGES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(600), Duration::from_secs(2)];

/// The settings of a [`Stream`] that MPA does not negotiate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Names the connection in `tracing` events.
    pub id: u64,
    /// Stands for the sink of every Read. It grants nothing: a Response must match its Request. Not 0,
    /// which Chelsio adapters refuse.
    pub sink_stag: Stag,
    /// How long a Send may wait for a receive to be posted. Nothing is read meanwhile.
    pub receive_wait: Duration,
    /// How long the peer may take to send or answer the RTR.
    pub rtr_timeout: Duration,
    /// How long a close may go without progress.
    pub close_timeout: Duration,
    /// Size FPDUs to this many bytes instead of the MSS.
    pub fpdu_size: Option<usize>,
    /// Give each FPDU a write of its own, so that it can start a TCP segment.
    pub align_fpdus: bool,
    /// As a responder with no RTR to wait for, send before the initiator has, against RFC 5044 7.1.2.
    pub speak_first: bool,
    /// The first MSN of every queue in both directions. It is 1 unless both ends agree, to test the wrap.
    pub first_msn: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            id: 0,
            sink_stag: Stag(1),
            receive_wait: Duration::ZERO,
            rtr_timeout: Duration::from_secs(10),
            close_timeout: Duration::from_secs(10),
            fpdu_size: None,
            align_fpdus: false,
            speak_first: false,
            first_msn: 1,
        }
    }
}

/// What has crossed a stream in one direction. RTRs count like any other message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes of TCP payload after the startup frame.
    pub bytes: u64,
    /// FPDUs.
    pub fpdus: u64,
    /// Sends of all four kinds, and Immediate Data.
    pub sends: u64,
    /// Writes.
    pub writes: u64,
    /// Read Requests.
    pub reads: u64,
    /// Atomic Requests.
    pub atomics: u64,
}

impl Counters {
    #[inline]
    fn count(&mut self, opcode: crate::Opcode) {
        use crate::Opcode::*;
        match opcode {
            Write => self.writes += 1,
            ReadRequest => self.reads += 1,
            AtomicRequest => self.atomics += 1,
            ReadResponse | AtomicResponse | Terminate => {}
            _ => self.sends += 1,
        }
    }
}

/// Working memory that holds nothing between calls, so one serves any number of streams and stays in
/// the cache.
pub struct Scratch {
    staging: Box<[u8]>,
    batch: Vec<u8>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { staging: vec![0; receive::STAGING_LEN].into(), batch: Vec::new() }
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scratch").finish_non_exhaustive()
    }
}

/// The last segment of a peer's message, kept in case a Terminate has to name it.
#[derive(Clone, Copy, Debug)]
struct Origin {
    header: EncodedHeader,
    ulpdu_len: u16,
}

impl Origin {
    /// `None` if the segment is shorter than its header.
    #[inline]
    fn of(fpdu: &Fpdu<'_>) -> Option<Self> {
        let mut head = [0; Header::UNTAGGED_LEN];
        let header = match fpdu.ulpdu_len() {
            Header::UNTAGGED_LEN.. => {
                fpdu.copy_to(0, &mut head);
                EncodedHeader::copy_from(&head)
            }
            short => {
                fpdu.copy_to(0, &mut head[..short]);
                EncodedHeader::copy_from(&head[..short])
            }
        };
        Some(Self { header: header?, ulpdu_len: fpdu.ulpdu_len() as u16 })
    }

    #[cold]
    fn fault(&self, cause: impl Into<Cause>) -> Ending {
        Ending::Violation(Terminate::about(cause.into(), self.ulpdu_len, &self.header, None))
    }

    #[cold]
    fn read_fault(&self, cause: Cause, request: &ReadRequest) -> Ending {
        Ending::Violation(Terminate::about(cause, self.ulpdu_len, &self.header, Some(request)))
    }
}

/// An entry of the inbound Read queue.
#[derive(Clone, Copy, Debug)]
enum Response {
    Read(ReadRequest, Origin),
    /// An atomic that waits behind a Read, which must not see its effect.
    Atomic(AtomicRequest, Origin),
    AtomicDone(AtomicResponse),
}

/// How far one direction of the TCP connection is on its way to closing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Half {
    Open,
    Closed,
}

/// One connection in full operation.
///
/// Call [`receive`](Self::receive) while [`wants_read`](Self::wants_read) and there may be input,
/// [`transmit`](Self::transmit) while [`wants_write`](Self::wants_write) and there may be room, and
/// [`expire`](Self::expire) at the [`deadline`](Self::deadline). Each call does a bounded amount of
/// work, and neither direction waits for the other. Close the transport once
/// [`is_finished`](Self::is_finished).
pub struct Stream<W> {
    config: Config,
    negotiated: Negotiated,

    send_queue: SendQueue<W>,
    responses: VecDeque<Response>,
    outgoing: Option<Outgoing>,
    /// Responses and requests take turns, a whole message each.
    respond_first: bool,
    send_msn: [UntaggedQueue; 4],
    mulpdu: usize,
    outbox: Outbox,
    sent: Counters,

    decoder: Decoder,
    inbox: Inbox,
    direct: Option<Direct>,
    /// The last FPDU was large enough to read straight into place, so the next may be too.
    expect_large: bool,
    receive_msn: [UntaggedQueue; 4],
    /// The receive that the Send under way is filling.
    receiving: Option<W>,
    /// How far into that receive, and into the oldest Read, bytes have been placed.
    reach: (usize, usize),
    /// Bytes of holes, less the payload that has come since.
    unfilled: usize,
    /// Per queue, a message that is nothing but an RDMAP header and may still come in pieces.
    assembling: [Vec<u8>; 4],
    mid_message: bool,
    /// The bytes of the Write under way, and of the Write that was the last whole message.
    write_len: (u32, u32),
    /// A Send is waiting for a receive, until this time if there is one.
    stalled: Option<Option<Instant>>,
    received: Counters,

    rtr_to_send: Option<Rtr>,
    rtr_read_pending: bool,
    /// The peer has sent a whole FPDU.
    heard: bool,
    rtr_deadline: Option<Instant>,
    nudges: &'static [Duration],
    nudge_at: Option<Instant>,

    closing: bool,
    /// A request that came during the close has been taken on.
    serving_late: bool,
    /// When to give up on the close, unless progress has passed this mark.
    close_deadline: Option<(Instant, u64)>,
    /// The bytes that the transport still held when the close was last due.
    last_held: usize,
    ended: bool,
    terminate_to_send: Option<Terminate>,
    input: Half,
    output: Half,
}

impl<W: crate::Buffer> Stream<W> {
    /// A stream whose startup frames have just been exchanged.
    pub fn new(negotiated: Negotiated, config: Config, now: Instant) -> Self {
        let initiator = negotiated.role == Role::Initiator;
        let rtr_read_pending = initiator && negotiated.rtr == Some(Rtr::Read);
        let awaits_rtr = rtr_read_pending || !initiator && negotiated.rtr.is_some();
        debug!(target: "iwarp::mpa", connection = config.id, ?negotiated, "full operation");
        Self {
            send_queue: SendQueue::default(),
            responses: VecDeque::new(),
            outgoing: None,
            respond_first: true,
            send_msn: [UntaggedQueue::at(config.first_msn); 4],
            mulpdu: iwarp_mpa::MIN_MULPDU,
            outbox: Outbox::new(negotiated.send),
            sent: Counters::default(),
            decoder: Decoder::new(negotiated.receive),
            inbox: Inbox::default(),
            direct: None,
            expect_large: false,
            receive_msn: [UntaggedQueue::at(config.first_msn); 4],
            receiving: None,
            reach: (0, 0),
            unfilled: 0,
            assembling: Default::default(),
            mid_message: false,
            write_len: (0, 0),
            stalled: None,
            received: Counters::default(),
            rtr_to_send: negotiated.rtr.filter(|_| initiator),
            rtr_read_pending,
            heard: false,
            rtr_deadline: now.checked_add(config.rtr_timeout).filter(|_| awaits_rtr),
            nudges: if initiator { &NUDGES } else { &[] },
            nudge_at: None,
            closing: false,
            serving_late: false,
            close_deadline: None,
            last_held: usize::MAX,
            ended: false,
            terminate_to_send: None,
            input: Half::Open,
            output: Half::Open,
            config,
            negotiated,
        }
    }

    /// What the startup frames settled.
    pub fn negotiated(&self) -> &Negotiated {
        &self.negotiated
    }

    /// What has been sent and received, in that order.
    pub fn counters(&self) -> (Counters, Counters) {
        (Counters { bytes: self.outbox.written(), ..self.sent }, self.received)
    }

    /// Queues a request for the next [`transmit`](Self::transmit). With `fence` it waits for the
    /// Reads and atomics before it. Once the stream is closing, it comes back flushed in its turn.
    ///
    /// # Panics
    /// If the buffer is longer than a DDP message, or this is a Read or an atomic and the ORD is 0.
    #[inline]
    pub fn post(&mut self, host: &mut impl Host<Work = W>, operation: Operation, fence: bool, work: W) {
        assert!(work.len() <= iwarp_ddp::MAX_MESSAGE_LEN);
        assert!(self.negotiated.ord > 0 || !send_queue::awaits_response(&operation));
        if self.ended {
            return host.send_done(work, Err(Unfinished::Flushed));
        }
        self.send_queue.push(operation, fence, work, !self.closing);
    }

    /// Whether [`receive`](Self::receive) has a use for input.
    #[inline]
    pub fn wants_read(&self) -> bool {
        self.input == Half::Open && self.stalled.is_none()
    }

    /// Whether [`transmit`](Self::transmit) has something to do.
    #[inline(always)]
    pub fn wants_write(&self) -> bool {
        self.output == Half::Open && (self.is_blocked() || self.has_message() || self.ready_to_shut_down())
    }

    /// How many requests have not been framed to their end.
    #[inline]
    pub fn unsent(&self) -> u64 {
        self.send_queue.unsent()
    }

    /// How many Reads and atomics have been framed and wait for their responses.
    #[inline]
    pub fn unanswered(&self) -> usize {
        self.send_queue.unanswered()
    }

    /// Whether the transport refused bytes that are still waiting.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        !self.outbox.is_clear()
    }

    /// Whether a Send waits for a receive. Call [`receive`](Self::receive) after posting one.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.stalled.is_some()
    }

    /// Whether a direction waits for memory that was busy.
    #[inline]
    pub fn is_paused(&self) -> bool {
        false
    }

    /// Tells the stream that busy memory may be free again. Follow it with `receive` and `transmit`.
    pub fn resume(&mut self) {}

    /// Tells the stream that the transport has reported a FIN, a reset or an error.
    pub fn peer_hung_up(&mut self, _host: &mut impl Host<Work = W>) {}

    /// Queues one empty Write, if the stream may send and has nothing else to send.
    pub fn heartbeat(&mut self) {
        if self.may_send() && !self.ended && self.output == Half::Open && !self.wants_write() {
            self.rtr_to_send = Some(Rtr::Write);
        }
    }

    /// Whether either side has begun a graceful close.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.closing
    }

    /// Whether the stream has no more use for the transport.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.ended && self.input == Half::Closed && self.output == Half::Closed
    }

    /// Closes gracefully: finishes the work posted so far, closes the sending side, and keeps
    /// receiving until the peer closes its own (RFC 5041 6.2.1).
    pub fn close(&mut self, host: &mut impl Host<Work = W>) {
        if self.ended || self.closing {
            return;
        }
        debug!(target: "iwarp::rdmap", connection = self.config.id, "closing");
        self.closing = true;
        self.start_close_timer(host.now());
    }

    /// Flushes all work now, and closes after the FPDUs already framed. With a `cause`, a Terminate
    /// follows them. So it does if requests are left unsent, or the peer would see a clean close.
    pub fn abort(&mut self, host: &mut impl Host<Work = W>, cause: Option<Cause>) {
        if !self.ended {
            let unsent = (self.send_queue.unsent() > 0).then_some(Cause::LOCAL_CATASTROPHIC);
            self.terminate_to_send = cause.or(unsent).map(Terminate::new);
            self.end(host, Ending::Aborted);
        }
    }

    /// Ends the stream for an error that the transport reported while nothing was reading it.
    pub fn fail(&mut self, host: &mut impl Host<Work = W>, error: io::Error) {
        self.give_up(host, Ending::Transport(error));
    }

    /// When [`expire`](Self::expire) is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let timers =
            [self.rtr_deadline, self.nudge_at, self.stalled.flatten(), self.close_deadline.map(|c| c.0)];
        timers.into_iter().flatten().min()
    }

    /// Acts on the timers that are due. Follow it with `receive` and `transmit`. `held` is how many bytes
    /// the transport has taken and the peer has not acknowledged; 0 if that is not known.
    pub fn expire(&mut self, host: &mut impl Host<Work = W>, held: usize) {
        let now = host.now();
        if self.nudge_at.take_if(|at| *at <= now).is_some() && !self.wants_write() && !self.closing {
            debug!(target: "iwarp::mpa", connection = self.config.id, "nothing heard: sending an empty Write");
            self.rtr_to_send = Some(Rtr::Write);
        }
        if self.rtr_deadline.take_if(|at| *at <= now).is_some() {
            self.give_up(host, Ending::TimedOut(Timeout::Rtr));
        }
        if let Some((_, mark)) = self.close_deadline.take_if(|(at, _)| *at <= now) {
            // A slow link may take long over what the transport already has. The count must keep falling.
            let draining = (1..std::mem::replace(&mut self.last_held, held)).contains(&held);
            match !self.ended && (draining || self.close_progress() != mark) {
                true => self.start_close_timer(now),
                false => self.give_up(host, Ending::TimedOut(Timeout::Close)),
            }
        }
    }

    /// Bytes of heap that [`trim`](Self::trim) could free once the stream is idle.
    #[inline]
    pub fn spare_capacity(&self) -> usize {
        self.inbox.capacity() + self.outbox.capacity() + self.send_queue.capacity()
    }

    /// Gives back the memory that a busy spell left behind.
    pub fn trim(&mut self) {
        self.inbox.trim();
        self.outbox.trim();
        self.send_queue.trim();
        self.responses.shrink_to_fit();
    }

    fn start_close_timer(&mut self, now: Instant) {
        self.close_deadline =
            now.checked_add(self.config.close_timeout).map(|at| (at, self.close_progress()));
    }

    /// Changes only with work that this side owed or asked for, so a peer cannot prolong a close at will.
    fn close_progress(&self) -> u64 {
        let sent = match self.serving_late && !self.send_queue.is_drained() {
            true => self.outgoing.map_or(0, |outgoing| outgoing.request_bytes_framed()),
            false => self.outbox.written(),
        };
        sent + self.send_queue.progress()
    }

    /// A responder may not speak before the initiator has (RFC 5044 7.1.2).
    #[inline]
    fn may_send(&self) -> bool {
        self.heard
            || self.negotiated.role == Role::Initiator
            || (self.config.speak_first && self.negotiated.rtr.is_none())
    }

    #[inline]
    fn ready_to_shut_down(&self) -> bool {
        // After the peer's FIN, work that waits for the peer would wait forever.
        let work_done = || self.input == Half::Closed || self.send_queue.is_drained();
        (self.ended || self.closing && work_done()) && !self.has_message() && self.outbox.is_clear()
    }

    /// Ends the stream and hands back all work. Only the first ending counts (RFC 5040 7.1). Input is
    /// still drained, since closing on unread bytes would reset the connection and lose the Terminate.
    #[cold]
    fn end(&mut self, host: &mut impl Host<Work = W>, ending: Ending) {
        if self.ended {
            return;
        }
        debug!(target: "iwarp::rdmap", connection = self.config.id, ?ending, "ended");
        self.send_queue.retire(host, self.outbox.written());
        match &ending {
            Ending::Violation(terminate) => self.terminate_to_send = Some(terminate.clone()),
            Ending::LocalFailure => self.terminate_to_send = Some(Terminate::new(Cause::LOCAL_CATASTROPHIC)),
            Ending::Terminated(terminate) => self.send_queue.blame(terminate),
            _ => {}
        }
        let receive_failed = match &ending {
            Ending::Violation(terminate) => terminate
                .header()
                .is_some_and(|header| matches!(header.target, iwarp_ddp::Target::Untagged { queue: 0, .. })),
            Ending::LocalFailure => !self.send_queue.has_failure(),
            _ => false,
        };
        // Even a bad first FPDU shows that the initiator can receive, so it may be told what was wrong.
        self.heard |= matches!(ending, Ending::Violation(_));
        self.ended = true;
        (self.outgoing, self.direct, self.stalled, self.rtr_to_send) = (None, None, None, None);
        (self.rtr_deadline, self.nudge_at) = (None, None);
        self.responses = VecDeque::new();
        self.inbox = Inbox::default();
        self.start_close_timer(host.now());

        host.ended(ending);
        self.send_queue.flush(host);
        if let Some(work) = self.receiving.take() {
            host.receive_done(
                work,
                Err(if receive_failed { Unfinished::Failed } else { Unfinished::Flushed }),
            );
        }
    }

    /// Ends the stream without waiting for the transport any longer.
    #[cold]
    fn give_up(&mut self, host: &mut impl Host<Work = W>, ending: Ending) {
        self.end(host, ending);
        (self.input, self.output, self.close_deadline) = (Half::Closed, Half::Closed, None);
    }

    /// Moves on once a direction has closed or failed.
    #[cold]
    fn settle(&mut self, host: &mut impl Host<Work = W>, error: Option<io::Error>) {
        // A failed write is reported only once the input is spent: a Terminate may explain it.
        if self.input == Half::Closed || self.stalled.is_some() {
            match self.outbox.take_error().or(error) {
                Some(error) => self.give_up(host, Ending::Transport(error)),
                None if self.input == Half::Closed && self.output == Half::Closed => {
                    self.give_up(host, Ending::Closed);
                }
                None => {}
            }
        }
    }
}

impl<W> fmt::Debug for Stream<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("negotiated", &self.negotiated)
            .field("closing", &self.closing)
            .field("ended", &self.ended)
            .finish_non_exhaustive()
    }
}
