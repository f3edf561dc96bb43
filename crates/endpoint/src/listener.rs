//! Listeners: one that accepts everybody, and one that asks first.

use std::fmt;
use std::net::SocketAddr;

use rnic_sim::{Access, ConnectRequest, ConnectionOptions, Device, Error};
use tokio::net::ToSocketAddrs;

use crate::acceptor::Acceptor;
use crate::builder::{Builder, resolve};
use crate::connection::Connection;
use crate::driver::Owner;
use crate::loan::Loan;

impl Builder {
    /// Listens on the first of `address`es that can be bound, and accepts every client.
    pub async fn bind(&self, address: impl ToSocketAddrs) -> Result<Listener, Error> {
        let ScreeningListener { listener, device, settings } = self.bind_screening(address).await?;
        let accept = move |request| Incoming::new(request, &device, &settings)?.accept();
        Ok(Listener(Acceptor::start(listener, accept)))
    }

    /// Like [`bind`](Self::bind), but you see each client's request first, and accept or reject it.
    pub async fn bind_screening(&self, address: impl ToSocketAddrs) -> Result<ScreeningListener, Error> {
        let (addresses, device) = (resolve(address).await?, self.open_device()?);
        let listener = device.listen(&addresses[..], &self.wire)?;
        Ok(ScreeningListener { listener, device, settings: self.clone() })
    }
}

/// Accepts [`Connection`]s.
///
/// Handshakes run side by side in the background, so a client that stalls or dies holds up no other. Up to
/// 128 finished ones wait for [`accept`](Self::accept). Dropping the listener closes those, and leaves open
/// the connections that `accept` has returned.
pub struct Listener(Acceptor<Connection>);

impl Listener {
    /// Listens with the default settings. Port 0 takes a free port.
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self, Error> {
        Builder::new().bind(address).await
    }

    /// Settings to listen with.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The next client. No client can make this fail: it fails only once the listener's runtime has stopped.
    /// Dropping the future loses no client.
    pub async fn accept(&self) -> Result<Connection, Error> {
        self.0.next().await
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local_addr", &self.local_addr()).finish()
    }
}

/// A listener that shows each client's request before answering it, from [`Builder::bind_screening`].
///
/// ```
/// # async fn serve() -> Result<(), iwarp_endpoint::Error> {
/// let listener = iwarp_endpoint::Listener::builder().bind_screening("127.0.0.1:0").await?;
/// loop {
///     let incoming = listener.next().await?;
///     if incoming.private_data() != b"version 2" {
///         incoming.reject("this server speaks version 2").ok();
///     } else if let Ok(connection) = incoming.accept() {
///         tokio::spawn(async move { connection.send("welcome").await });
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct ScreeningListener {
    listener: rnic_sim::Listener,
    device: Device,
    settings: Builder,
}

impl ScreeningListener {
    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// The next client, whose `connect` waits for your answer. It fails only once the listener's runtime has
    /// stopped. Dropping the future loses no client.
    pub async fn next(&self) -> Result<Incoming, Error> {
        loop {
            match Incoming::new(self.listener.next().await?, &self.device, &self.settings) {
                Ok(incoming) => return Ok(incoming),
                Err(error) => tracing::debug!(target: "iwarp::endpoint", %error, "cannot accept"),
            }
        }
    }
}

/// A client that waits for an answer. Dropping it rejects the client.
pub struct Incoming {
    request: ConnectRequest,
    owner: Owner,
    wire: ConnectionOptions,
}

impl Incoming {
    fn new(request: ConnectRequest, device: &Device, settings: &Builder) -> Result<Self, Error> {
        let owner = Owner::start(&settings.domain_on(device), settings)?;
        Ok(Self { request, owner, wire: settings.wire.clone() })
    }

    /// The bytes that the client's application gave.
    pub fn private_data(&self) -> &[u8] {
        &self.request.peer().private_data
    }

    /// The client's TCP address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.request.peer_addr()
    }

    /// [Lends](Connection::lend) memory already, so that [`accept_with`](Self::accept_with) can give the
    /// client its address.
    pub fn lend(&self, bytes: Vec<u8>, access: Access) -> Result<Loan, Error> {
        Loan::new(&self.owner.0.qp, &self.owner.0.retired, bytes, access)
    }

    /// Accepts the client. It fails if the client has gone.
    pub fn accept(self) -> Result<Connection, Error> {
        let peer = self.request.peer().clone();
        self.request.accept_with(&self.owner.0.qp, &self.wire)?;
        Connection::new(self.owner, peer)
    }

    /// Accepts with up to 251 bytes of private data for this client, in place of the listener's.
    pub fn accept_with(self, private_data: impl AsRef<[u8]>) -> Result<Connection, Error> {
        Self { wire: self.wire.private_data(private_data), ..self }.accept()
    }

    /// Rejects the client, which finds these bytes, at most 251, in its [`Error::Rejected`].
    pub fn reject(self, reason: impl AsRef<[u8]>) -> Result<(), Error> {
        self.request.reject(reason)
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.request).finish()
    }
}
