//! A connection, and its operations.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use rnic_sim::{
    Access, Atomic, Buffer, Completion, ConnectionInfo, Error, PeerInfo, QpCounters, RemoteAddress,
    SendRequest,
};
use tokio::net::ToSocketAddrs;

use crate::builder::{Builder, resolve};
use crate::driver::{Driver, Owner};
use crate::loan::Loan;
use crate::message::{Message, Payload, SendOptions};

/// One end of an iWARP connection. Clones share it, and any number of tasks can use it at once.
///
/// Operations that are awaited one after another reach the peer in that order. So a Send that follows a Write
/// tells the peer that the Write has landed. Up to 256 operations are under way at a time, and more wait.
///
/// An operation that the peer refuses, such as a Write outside a loan, ends the whole connection, and every
/// operation then gives that error. After a clean close they give [`Error::Closed`].
///
/// Dropping the last clone closes the connection in good order, in the background. To learn that the peer has
/// everything, await [`shutdown`](Self::shutdown).
#[derive(Clone)]
pub struct Connection(Arc<Established>);

struct Established {
    owner: Owner,
    info: ConnectionInfo,
    peer: PeerInfo,
}

impl Builder {
    /// Connects to the first of `address`es that answers. A peer that refuses gives [`Error::Rejected`],
    /// with its reason. Dropping the future abandons the attempt.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> Result<Connection, Error> {
        let addresses = resolve(address).await?;
        let owner = Owner::start(&self.domain_on(&self.open_device()?), self)?;
        let connecting = owner.0.qp.connect(&addresses[..], &self.wire);
        Connection::new(owner, connecting.await?)
    }
}

impl Connection {
    /// Connects with the default settings. See [`Builder::connect`].
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self, Error> {
        Builder::new().connect(address).await
    }

    /// Settings to connect with.
    pub fn builder() -> Builder {
        Builder::new()
    }

    pub(crate) fn new(owner: Owner, peer: PeerInfo) -> Result<Self, Error> {
        let info = owner.0.qp.info().ok_or(Error::NotConnected)?;
        Ok(Self(Arc::new(Established { owner, info, peer })))
    }

    /// Sends a message, for the peer's [`recv`](Self::recv). It returns once TCP has the bytes, so it waits
    /// while the peer is behind.
    ///
    /// An adapter does not hold a sender back: it terminates the connection if it has no receive posted. With
    /// such a peer, keep within the number of messages that its protocol allows.
    ///
    /// A message over [`Builder::max_message`] is not sent. It gives [`Error::MessageTooLong`], and the
    /// connection goes on.
    pub async fn send(&self, data: impl Into<Payload>) -> Result<(), Error> {
        self.send_with(data, SendOptions::new()).await
    }

    /// Like [`send`](Self::send), with a Solicited Event, an STag to invalidate, or both.
    pub async fn send_with(&self, data: impl Into<Payload>, options: SendOptions) -> Result<(), Error> {
        let data = data.into();
        let (len, limit) = (data.buffer.len(), self.driver().max_message);
        if len > limit {
            return Err(Error::MessageTooLong { len, limit });
        }
        self.transmit(data, |id, data| options.request(id, data)).await
    }

    /// The peer's next message, or `None` after a clean close. The messages that arrived before a close or a
    /// failure come first. Each message goes to one caller, and dropping the future loses none.
    pub async fn recv(&self) -> Result<Option<Message>, Error> {
        match self.driver().inbox.take().await {
            Err(Error::Closed) => Ok(None),
            taken => taken.map(Some),
        }
    }

    /// Lets this connection's peer use `bytes` in the ways that `access` names. It takes the same time at any
    /// size.
    pub fn lend(&self, bytes: Vec<u8>, access: Access) -> Result<Loan, Error> {
        Loan::new(&self.driver().qp, &self.driver().retired, bytes, access)
    }

    /// Writes to the peer's memory. It returns once TCP has the bytes, and the peer's application is not
    /// told.
    pub async fn write(&self, data: impl Into<Payload>, to: RemoteAddress) -> Result<(), Error> {
        self.transmit(data.into(), |id, data| SendRequest::write(id, data, to)).await
    }

    /// Like [`write`](Self::write), and then gives the peer a message with this
    /// [`immediate`](Message::immediate) value. The peer must support RFC 7306, which Linux siw does not.
    pub async fn write_with_immediate(
        &self,
        data: impl Into<Payload>,
        to: RemoteAddress,
        immediate: u64,
    ) -> Result<(), Error> {
        self.transmit(data.into(), |id, data| SendRequest::write_with_immediate(id, data, to, immediate))
            .await
    }

    /// Gives the peer a message with this [`immediate`](Message::immediate) value and no bytes. The peer must
    /// support RFC 7306.
    pub async fn send_immediate(&self, immediate: u64) -> Result<(), Error> {
        self.run(|id| SendRequest::immediate(id, immediate)).await.map(drop)
    }

    /// Reads `len` bytes of the peer's memory. It allocates them first, so check a length that came from the
    /// peer.
    pub async fn read(&self, from: RemoteAddress, len: usize) -> Result<Vec<u8>, Error> {
        let limit = self.driver().qp.pd().device().limits().message_len;
        if len > limit {
            return Err(Error::MessageTooLong { len, limit });
        }
        // The buffer is made once there is room, so that Reads which wait take no memory.
        self.run(|id| SendRequest::read(id, vec![0; len], from)).await.map(Completion::into_data)
    }

    /// Like [`read`](Self::read), into a buffer that is used again. It fills the whole length of `buffer`,
    /// and gives it back.
    pub async fn read_into(&self, from: RemoteAddress, buffer: Vec<u8>) -> Result<Vec<u8>, Error> {
        self.run(|id| SendRequest::read(id, buffer, from)).await.map(Completion::into_data)
    }

    /// Adds to a word of the peer's, wrapping, and returns its old value. See [`atomic`](Self::atomic).
    pub async fn fetch_add(&self, at: RemoteAddress, add: u64) -> Result<u64, Error> {
        self.atomic(at, Atomic::fetch_add(add)).await
    }

    /// Sets a word of the peer's to `new` if it is `expected`, and returns its old value. See
    /// [`atomic`](Self::atomic).
    pub async fn compare_swap(&self, at: RemoteAddress, expected: u64, new: u64) -> Result<u64, Error> {
        self.atomic(at, Atomic::compare_swap(expected, new)).await
    }

    /// Does any atomic operation, masked ones too, and returns the word's old value.
    ///
    /// The word is 8 aligned bytes in the peer's byte order, lent with [`Access::REMOTE_ATOMIC`]. The peer
    /// must support RFC 7306, which Linux siw does not.
    pub async fn atomic(&self, at: RemoteAddress, operation: Atomic) -> Result<u64, Error> {
        let done = self.run(|id| SendRequest::atomic(id, at, operation)).await?;
        Ok(done.original.expect("an atomic that succeeds has a result"))
    }

    /// Closes the connection in good order, for all clones, and waits for the peer's end to close too. The
    /// operations that are under way finish first. `Ok` means that the peer's stack has taken them all.
    ///
    /// iWARP has no half-close, so the peer can send no more either, but [`recv`](Self::recv) still gives
    /// what it had sent. This side keeps up to 64 MiB more of those messages than it usually would, so that
    /// the close need not wait for a `recv`. The close does wait for a peer that is behind, and fails after 60 s
    /// without progress. Once this future has been polled, the close goes on without it.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.driver().disconnect();
        self.closed().await
    }

    /// Waits until the connection has ended, for whatever reason. `Ok` means a clean close.
    pub async fn closed(&self) -> Result<(), Error> {
        self.driver().qp.closed().await
    }

    /// Ends the connection at once with a Terminate, so that the peer sees an error. The operations that are
    /// under way fail with [`Error::Aborted`].
    pub fn terminate(&self) {
        self.driver().qp.terminate();
    }

    /// The bytes that the peer's application gave as the connection opened.
    pub fn private_data(&self) -> &[u8] {
        &self.0.peer.private_data
    }

    /// This side's TCP address.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.info.local_addr
    }

    /// The peer's TCP address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.info.peer_addr
    }

    /// What the two ends negotiated.
    pub fn info(&self) -> &ConnectionInfo {
        &self.0.info
    }

    /// What has crossed the connection so far.
    pub fn counters(&self) -> QpCounters {
        self.driver().qp.counters()
    }

    fn driver(&self) -> &Driver {
        &self.0.owner.0
    }

    fn run(&self, make: impl FnOnce(u64) -> SendRequest) -> impl Future<Output = Result<Completion, Error>> {
        self.driver().requests.run(&self.driver().qp, None, make)
    }

    /// Like [`run`](Self::run), for a request that carries bytes of the application's.
    async fn transmit(
        &self,
        data: Payload,
        make: impl FnOnce(u64, Buffer) -> SendRequest,
    ) -> Result<(), Error> {
        let (Payload { buffer, hold }, driver) = (data, self.driver());
        driver.requests.run(&driver.qp, hold, |id| make(id, buffer)).await.map(drop)
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("local_addr", &self.local_addr())
            .field("peer_addr", &self.peer_addr())
            .field("state", &self.driver().qp.state())
            .finish()
    }
}
