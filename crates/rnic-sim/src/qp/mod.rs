//! Queue pairs, as the application sees them.

mod engine;
mod host;
mod link;
mod worker;

use std::fmt;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub(crate) use self::engine::Engine;
use crate::device::LIMITS;
use crate::{
    CompletionQueue, ConnectionInfo, ConnectionOptions, Counters, Error, PeerInfo, Pending, ProtectionDomain,
    RecvRequest, Refused, SendRequest, SharedReceiveQueue, cm,
};

const DEFAULT_DEPTH: usize = 256;

/// Where a queue pair is in its life. It carries one connection, and never goes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpState {
    /// Not connected yet. Receives can be posted.
    Idle,
    /// A connect is under way.
    Connecting,
    /// Connected.
    ReadyToSend,
    /// One side has begun a graceful close. Work that is under way goes on.
    Closing,
    /// Closed in good order. Whatever is posted completes with [`Error::Closed`].
    Closed,
    /// Failed. Whatever is posted completes with [`QueuePair::error`].
    Error,
}

/// What has crossed a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpCounters {
    /// Towards the peer.
    pub sent: Counters,
    /// From the peer.
    pub received: Counters,
}

/// The settings of a [`QueuePair`], from [`ProtectionDomain::qp_builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct QpBuilder {
    pd: ProtectionDomain,
    send_cq: CompletionQueue,
    recv_cq: CompletionQueue,
    srq: Option<SharedReceiveQueue>,
    send_depth: usize,
    recv_depth: usize,
}

impl QpBuilder {
    pub(crate) fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Self {
        let (send_cq, recv_cq) = (cq.clone(), cq.clone());
        Self {
            pd: pd.clone(),
            send_cq,
            recv_cq,
            srq: None,
            send_depth: DEFAULT_DEPTH,
            recv_depth: DEFAULT_DEPTH,
        }
    }

    /// Completes receives on a queue of their own.
    pub fn recv_cq(mut self, cq: &CompletionQueue) -> Self {
        self.recv_cq = cq.clone();
        self
    }

    /// Takes receives from a shared queue, in place of a receive queue of its own.
    pub fn srq(mut self, srq: &SharedReceiveQueue) -> Self {
        self.srq = Some(srq.clone());
        self
    }

    /// How many requests the send queue holds. 0 is allowed.
    pub fn send_depth(mut self, depth: usize) -> Self {
        self.send_depth = depth;
        self
    }

    /// How many requests the receive queue holds. 0 is allowed.
    pub fn recv_depth(mut self, depth: usize) -> Self {
        self.recv_depth = depth;
        self
    }

    /// Creates the queue pair.
    pub fn build(&self) -> Result<QueuePair, Error> {
        if self.send_depth.max(self.recv_depth) > LIMITS.queue_depth {
            return Err(Error::InvalidArgument("a queue holds at most 1,048,576 requests"));
        }
        let queues =
            [Some(self.send_cq.device()), Some(self.recv_cq.device()), self.srq.as_ref().map(|s| s.device())];
        if !queues.into_iter().flatten().all(|device| device.is(self.pd.device())) {
            return Err(Error::InvalidArgument(
                "the queues and the protection domain are of different devices",
            ));
        }
        let engine = Engine::new(self.clone())?;
        self.pd.0.queue_pairs.fetch_add(1, SeqCst);
        Ok(QueuePair(engine))
    }
}

/// One end of a connection: a send queue and a receive queue.
///
/// Dropping it is an [`abort`](Self::abort): its work completes, and the socket closes in the
/// background.
pub struct QueuePair(pub(crate) Arc<Engine>);

#[expect(clippy::result_large_err, reason = "a refusal returns the request, and must not allocate")]
impl QueuePair {
    /// The number by which completions, events and traces name it. Unique in the process.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Its protection domain.
    pub fn pd(&self) -> &ProtectionDomain {
        &self.0.setup.pd
    }

    /// Connects, as the MPA initiator, to the first of `address`es that takes a TCP connection. A host
    /// name is looked up before this returns. Gives what the peer's Reply said.
    ///
    /// If it fails, or the result is dropped early, the queue pair enters the error state. Only
    /// [`Error::InvalidArgument`] leaves it idle.
    pub fn connect(
        &self,
        address: impl ToSocketAddrs,
        options: &ConnectionOptions,
    ) -> Pending<Result<PeerInfo, Error>> {
        cm::connect(&self.0, cm::Route::Dial(address.to_socket_addrs().map(Iterator::collect)), options)
    }

    /// Like [`connect`](Self::connect), on a connection that has carried other data so far (RFC 5044
    /// 7.1). All that the peer sent on it must have been read. There is no retry with revision 1.
    ///
    /// To go on using TCP after a rejection, keep a [`TcpStream::try_clone`]. It is left non-blocking.
    pub fn connect_on(
        &self,
        stream: TcpStream,
        options: &ConnectionOptions,
    ) -> Pending<Result<PeerInfo, Error>> {
        cm::connect(&self.0, cm::Route::Stream(stream), options)
    }

    /// Posts a request. On an idle queue it goes out at once; the later requests of a burst wait for
    /// the next poll, or a few milliseconds at most, and then share a system call.
    #[inline]
    pub fn post_send(&self, request: SendRequest) -> Result<(), Refused<SendRequest>> {
        self.0.post_send(request)
    }

    /// Posts requests in order, and sends them together. At the first refusal it stops, and returns that
    /// request and all after it.
    pub fn post_send_list(
        &self,
        list: impl IntoIterator<Item = SendRequest>,
    ) -> Result<(), Refused<Vec<SendRequest>>> {
        let outcome = post_each(list, |request| self.0.queue_send(request));
        self.0.flush();
        outcome
    }

    /// How many more requests the send queue takes now.
    pub fn send_room(&self) -> usize {
        self.0.setup.send_depth.saturating_sub(self.0.send_slots.used())
    }

    /// Posts a receive. Post them before connecting if the peer may send at once.
    #[inline]
    pub fn post_recv(&self, request: RecvRequest) -> Result<(), Refused<RecvRequest>> {
        self.0.post_recv(request, true)
    }

    /// Posts receives in order. At the first refusal it stops, and returns that request and all after it.
    pub fn post_recv_list(
        &self,
        list: impl IntoIterator<Item = RecvRequest>,
    ) -> Result<(), Refused<Vec<RecvRequest>>> {
        let outcome = post_each(list, |request| self.0.post_recv(request, false));
        self.0.use_receives();
        outcome
    }

    /// Begins a graceful close: what is posted is finished, and what is posted later is flushed. The peer
    /// needs no help from its application. Safe to repeat, in any state.
    pub fn disconnect(&self) {
        self.0.disconnect();
    }

    /// Enters the error state now, and flushes all work. If that cuts off a request, the peer gets a
    /// Terminate; if all were sent, it sees a clean close.
    pub fn abort(&self) {
        self.0.fail(Error::Aborted, None);
    }

    /// Resolves once the connection is over and its socket closed, so that the peer has any Terminate.
    /// `Ok` means a clean close. Dropping the result changes nothing.
    pub fn closed(&self) -> Pending<Result<(), Error>> {
        let engine = self.0.clone();
        Pending::new(async move {
            match engine.finished().await {
                Error::Closed => Ok(()),
                error => Err(error),
            }
        })
    }

    /// Where it is in its life.
    pub fn state(&self) -> QpState {
        self.0.state()
    }

    /// Why it is in the error state, if it is.
    pub fn error(&self) -> Option<Error> {
        self.0.ending().filter(|error| !matches!(error, Error::Closed))
    }

    /// The addresses and negotiated parameters, once it has connected.
    pub fn info(&self) -> Option<ConnectionInfo> {
        self.0.info()
    }

    /// What has crossed it so far.
    pub fn counters(&self) -> QpCounters {
        self.0.counters()
    }
}

fn post_each<R>(
    list: impl IntoIterator<Item = R>,
    post: impl FnMut(R) -> Result<(), Refused<R>>,
) -> Result<(), Refused<Vec<R>>> {
    let mut list = list.into_iter();
    let Err(Refused { error, request }) = list.try_for_each(post) else { return Ok(()) };
    Err(Refused { error, request: std::iter::once(request).chain(list).collect() })
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.abort();
        self.pd().0.queue_pairs.fetch_sub(1, SeqCst);
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("id", &self.id()).field("state", &self.state()).finish()
    }
}
