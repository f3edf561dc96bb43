//! The settings of connections and listeners.

use std::net::SocketAddr;
use std::time::Duration;

use rnic_sim::{ConnectionOptions, Device, Error, ProtectionDomain};
use tokio::net::{ToSocketAddrs, lookup_host};

/// How long a close waits for a peer that takes nothing. A slow receiver gets as long as a silent host.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);

/// The settings of a [`Connection`](crate::Connection), or of all that a listener accepts.
///
/// ```
/// use iwarp_endpoint::{Connection, Listener};
///
/// # #[tokio::main] async fn main() -> Result<(), iwarp_endpoint::Error> {
/// let listener = Listener::builder().private_data("welcome").bind("127.0.0.1:0").await?;
/// let client = Connection::builder()
///     .max_message(4096)
///     .wire(|wire| wire.markers(true))
///     .connect(listener.local_addr())
///     .await?;
/// assert_eq!(client.private_data(), b"welcome");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) wire: ConnectionOptions,
    device: Option<Device>,
    domain: Option<ProtectionDomain>,
    pub(crate) max_message: usize,
    pub(crate) unread_bytes: usize,
    pub(crate) retired_bytes: usize,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            wire: default_wire(),
            device: None,
            domain: None,
            max_message: 1 << 20,
            unread_bytes: 4 << 20,
            retired_bytes: 64 << 20,
        }
    }
}

impl Builder {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Up to 251 bytes that the peer's application sees as the connection opens.
    pub fn private_data(self, data: impl AsRef<[u8]>) -> Self {
        self.wire(|wire| wire.private_data(data))
    }

    /// Changes the settings of MPA and TCP, such as CRCs, read depths and timeouts.
    ///
    /// `change` starts from the defaults of [`ConnectionOptions`], except that `receive_wait` is unlimited,
    /// which is what holds a fast sender back, and `close_timeout` is 60 s. The latter bounds how long a
    /// closing connection waits for a receiver that takes nothing, before it fails.
    pub fn wire(mut self, change: impl FnOnce(ConnectionOptions) -> ConnectionOptions) -> Self {
        self.wire = change(self.wire);
        self
    }

    /// The longest message to send or receive: 1 MiB by default, and at most 4,294,967,295 bytes. Writes
    /// and Reads are not bound by it.
    ///
    /// iWARP does not tell the peer, so give both ends the same. A longer `send` fails and harms nothing,
    /// but a longer message from the peer ends the connection.
    ///
    /// Each connection allocates room for two, or up to 256 KiB for more short ones. So lower it in a server with
    /// thousands of clients.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    /// How many bytes of messages may wait for `recv` before the peer is held back: 4 MiB by default. A
    /// message counts as its length and 64 bytes more. Once the peer has closed, all that is left of its messages
    /// is taken in, so they wait for any length of time.
    ///
    /// All that the peer sends shares one TCP stream, so its Writes and Reads then wait too. The answers to this
    /// side's Reads and atomics overtake up to 32 MiB more of unread messages. Beyond that they also wait for a
    /// `recv`, and the connection fails if none comes in 60 s.
    pub fn unread_bytes(mut self, bytes: usize) -> Self {
        self.unread_bytes = bytes;
        self
    }

    /// How many bytes of [retired](crate::Loan::retire) loans a connection keeps for late Reads and atomics:
    /// 64 MiB by default.
    pub fn retired_bytes(mut self, bytes: usize) -> Self {
        self.retired_bytes = bytes;
        self
    }

    /// Uses this device, such as one with a thread or a tap of its own. By default each listener, and each
    /// connection that no listener accepted, makes one.
    pub fn device(mut self, device: &Device) -> Self {
        (self.device, self.domain) = (Some(device.clone()), None);
        self
    }

    /// Uses this protection domain and its device, so that every peer can reach the regions that you
    /// [register](ProtectionDomain::register) in it. A loan is still for one peer alone. By default each
    /// connection has a domain of its own.
    pub fn domain(mut self, domain: &ProtectionDomain) -> Self {
        (self.device, self.domain) = (Some(domain.device().clone()), Some(domain.clone()));
        self
    }

    /// Checks the settings, and gives the device to use.
    pub(crate) fn open_device(&self) -> Result<Device, Error> {
        let device = self.device.clone().map_or_else(Device::new, Ok)?;
        if self.max_message > device.limits().message_len {
            return Err(Error::InvalidArgument("max_message is at most 4,294,967,295 bytes"));
        }
        Ok(device)
    }

    /// The protection domain for a new connection.
    pub(crate) fn domain_on(&self, device: &Device) -> ProtectionDomain {
        self.domain.clone().unwrap_or_else(|| device.create_pd())
    }
}

pub(crate) fn default_wire() -> ConnectionOptions {
    ConnectionOptions::new().receive_wait(Duration::MAX).close_timeout(CLOSE_TIMEOUT)
}

/// Looks a name up without blocking the runtime.
pub(crate) async fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>, Error> {
    Ok(lookup_host(address).await?.collect())
}
