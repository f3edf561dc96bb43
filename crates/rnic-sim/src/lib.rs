//! A software RNIC: iWARP queue pairs over ordinary TCP sockets, on Linux, without root.
//!
//! The nouns are those of verbs, made safe: posting takes ownership of a [`Buffer`], and the
//! [`Completion`] gives it back.
//!
//! ```
//! use rnic_sim::{Access, ConnectionOptions, Device, RemoteAddress, SendRequest};
//!
//! let device = Device::new()?;
//! let (pd, cq) = (device.create_pd(), device.create_cq(16)?);
//! let (client, server) = (pd.create_qp(&cq)?, pd.create_qp(&cq)?);
//!
//! // The server exposes some memory, and says where in its MPA Reply.
//! let region = pd.register(vec![0; 5], Access::REMOTE_WRITE)?;
//! let advert = ConnectionOptions::new().private_data(region.remote().to_bytes());
//! let listener = device.listen("127.0.0.1:0", &advert)?;
//! let connecting = client.connect(listener.local_addr(), &ConnectionOptions::new());
//! listener.next().wait()?.accept(&server)?;
//! let target = RemoteAddress::from_bytes(&connecting.wait()?.private_data).expect("an address");
//!
//! client.post_send(SendRequest::write(1, "hello", target))?;
//! cq.wait().result?;
//! client.disconnect();
//! server.closed().wait()?;
//! assert_eq!(region.to_vec(), b"hello");
//! # Ok::<(), rnic_sim::Error>(())
//! ```
//!
//! # Waiting
//!
//! A [`CompletionQueue`] can be polled, blocked on or awaited, and whoever does so moves the bytes.
//! Everything else that takes time returns a [`Pending`], to `.await` or to [`wait`](Pending::wait) on.
//! A tokio task serves the peer's Writes, Reads and atomics while the application is elsewhere.
//!
//! # Tracing
//!
//! Events have the targets `iwarp::mpa`, `iwarp::ddp`, `iwarp::rdmap` and `iwarp::rnic`. Their field
//! `connection` is the [`QueuePair::id`].
#![deny(unsafe_code)]

mod cm;
mod cq;
mod device;
mod error;
mod event;
#[cfg(all(test, shuttle))]
mod interleavings;
mod memory;
mod pending;
mod qp;
mod reactor;
mod socket;
mod srq;
mod sync;
mod sys;
mod work;

pub use iwarp_ddp::Stag;
pub use iwarp_mpa::{Role, Rtr};
pub use iwarp_rdmap::{Atomic, Cause, Counters, Layer, RemoteAddress, Terminate};

pub use cm::{ConnectRequest, ConnectionInfo, ConnectionOptions, Listener, PeerInfo};
pub use cq::{CompletionQueue, Notify};
pub use device::{Device, DeviceBuilder, Limits};
pub use error::{Blame, Error, Refused, Stage};
pub use event::{Event, Events};
pub use memory::{Access, Buffer, MemoryRegion, MemoryWindow, ProtectionDomain, RegionOptions};
pub use pending::Pending;
pub use qp::{QpBuilder, QpCounters, QpState, QueuePair};
pub use srq::SharedReceiveQueue;
pub use work::{Completion, CompletionKind, RecvRequest, SendRequest};
