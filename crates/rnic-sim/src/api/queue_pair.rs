//! Making and connecting queue pairs.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::task::Waker;

use crate::cm::connect::{Route, connect};
use crate::cm::options::ConnectionOptions;
use crate::context::ProtectionDomain;
use crate::cq::queue::CompletionQueue;
use crate::pending::Pending;
use crate::qp::config::Config;
use crate::qp::handle::QueuePair;
use crate::srq::SharedReceiveQueue;
use crate::types::error::Error;
use crate::types::info::PeerInfo;
use crate::types::limits::LIMITS;

const DEFAULT_DEPTH: usize = 256;

/// The settings of a [`QueuePair`], from [`ProtectionDomain::qp_builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct QpBuilder(Config);

impl QpBuilder {
    pub(super) fn new(pd: &ProtectionDomain, cq: &CompletionQueue) -> Self {
        Self(Config {
            pd: pd.clone(),
            send_cq: cq.clone(),
            recv_cq: cq.clone(),
            srq: None,
            send_depth: DEFAULT_DEPTH,
            recv_depth: DEFAULT_DEPTH,
            number: None,
            on_missing_receive: None,
        })
    }

    /// Completes receives on a queue of their own.
    pub fn recv_cq(mut self, cq: &CompletionQueue) -> Self {
        self.0.recv_cq = cq.clone();
        self
    }

    /// Takes receives from a shared queue, in place of a receive queue of its own.
    pub fn srq(mut self, srq: &SharedReceiveQueue) -> Self {
        self.0.srq = Some(srq.clone());
        self
    }

    /// How many requests the send queue holds. 0 is allowed.
    pub fn send_depth(mut self, depth: usize) -> Self {
        self.0.send_depth = depth;
        self
    }

    /// How many requests the receive queue holds. 0 is allowed.
    pub fn recv_depth(mut self, depth: usize) -> Self {
        self.0.recv_depth = depth;
        self
    }

    /// Chooses the low 32 bits of the queue pair's [`id`](QueuePair::id), which stays unique. A queue pair that
    /// replaces another can so keep its number, as a reset does in verbs.
    pub fn number(mut self, number: u32) -> Self {
        self.0.number = Some(number);
        self
    }

    /// Wakes `waker` the first time that a Send arrives and finds no receive, whether or not the Send may
    /// [wait](ConnectionOptions::receive_wait). The waker runs on the thread that moves the bytes, with no lock held.
    pub fn on_missing_receive(mut self, waker: Waker) -> Self {
        self.0.on_missing_receive = Some(waker);
        self
    }

    /// Creates the queue pair.
    pub fn build(&self) -> Result<QueuePair, Error> {
        let Config { pd, send_cq, recv_cq, srq, send_depth, recv_depth, .. } = &self.0;
        if *send_depth.max(recv_depth) > LIMITS.queue_depth {
            return Err(Error::InvalidArgument("a queue holds at most 1,048,576 requests"));
        }
        let mut devices =
            [send_cq.device(), recv_cq.device()].into_iter().chain(srq.as_ref().map(|srq| srq.device()));
        if !devices.all(|device| device.is(pd.device())) {
            return Err(Error::InvalidArgument(
                "the queues and the protection domain are of different devices",
            ));
        }
        QueuePair::new(self.0.clone())
    }
}

impl QueuePair {
    /// Connects, as the MPA initiator, to the first of `address`es that takes a TCP connection. Gives what the
    /// peer's Reply said. A host name is looked up before this returns, which blocks; in async code, use
    /// [`connect_by_name`](Self::connect_by_name).
    ///
    /// If it fails, or the result is dropped early, the queue pair enters the error state. Only
    /// [`Error::InvalidArgument`] leaves it idle.
    pub fn connect(
        &self,
        address: impl ToSocketAddrs,
        options: &ConnectionOptions,
    ) -> Pending<Result<PeerInfo, Error>> {
        connect(&self.0, Route::Addresses(address.to_socket_addrs().map(Iterator::collect)), options)
    }

    /// Like [`connect`](Self::connect), to `"HOST:PORT"`. The name is looked up in the background, within the
    /// options' [`timeout`](ConnectionOptions::timeout).
    pub fn connect_by_name(
        &self,
        host_and_port: &str,
        options: &ConnectionOptions,
    ) -> Pending<Result<PeerInfo, Error>> {
        connect(&self.0, Route::Name(host_and_port.into()), options)
    }

    /// Like [`connect`](Self::connect), from a TCP socket that is bound and not yet connected. It is for a caller that
    /// must know its port beforehand. The socket's address replaces the options' [`source`](ConnectionOptions::source).
    pub fn connect_from(
        &self,
        socket: OwnedFd,
        address: SocketAddr,
        options: &ConnectionOptions,
    ) -> Pending<Result<PeerInfo, Error>> {
        connect(&self.0, Route::Bound(socket, address), options)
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
        connect(&self.0, Route::Stream(stream), options)
    }
}
