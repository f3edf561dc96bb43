//! A raw iWARP peer for testing other implementations.
//!
//! A [`Peer`] sends exactly what it is told: any [`Frame`], with any [`Field`] set to any value, cut into
//! TCP segments as a [`Split`] says. Its `expect` methods state what must come back. The conformance suite
//! in [`check`] and the fuzzer in [`fuzz`] are built on it.
//!
//! ```
//! use iwarp_harness::{Cause, Config, Field, Frame, Peer, Split};
//! # let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
//! # let address = listener.local_addr()?;
//! # let far_end = std::thread::spawn(move || {
//! #     let mut peer = Peer::new(listener.accept().unwrap().0).unwrap();
//! #     peer.respond(&Config::default(), b"").unwrap();
//! #     peer.expect_send().unwrap();
//! #     peer.send(Frame::terminate(Cause::MSN_RANGE));
//! # });
//!
//! let mut peer = Peer::connect(address)?;
//! peer.initiate(&Config::default(), b"")?;
//! peer.set_split(Split::Every(7));
//! peer.send(Frame::send(b"out of turn").set(Field::Msn, 9));
//! peer.expect_terminate(&[Cause::MSN_RANGE])?;
//! # far_end.join().unwrap();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

pub mod check;
mod expect;
mod field;
mod frame;
pub mod fuzz;
mod lawful;
mod peer;
mod portmap;
pub mod proxy;
mod rping;
mod target;

pub use iwarp_ddp::Stag;
pub use iwarp_mpa::{Config, Role, Rtr, StartupFrame};
pub use iwarp_rdmap::{Atomic, Cause, Opcode, ReadRequest, RemoteAddress, Terminate};

pub use expect::{Message, Mismatch};
pub use field::{Field, StartupField};
pub use frame::Frame;
pub use peer::{Event, Peer, Split};
pub use target::Target;
