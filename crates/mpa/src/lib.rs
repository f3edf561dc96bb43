//! Marker PDU Aligned framing (RFC 5044, RFC 6581): the layer of iWARP that sits on TCP.
//!
//! A connection opens with two [`StartupFrame`]s, whose contents a [`Config`] turns into
//! [`Negotiated`] parameters. After them an [`Encoder`] and a [`Decoder`] carry each direction's
//! records as FPDUs. Nothing here touches a socket or a clock.
//!
//! ```
//! use iwarp_mpa::{Config, Decoder, Encoder};
//!
//! let (initiator, responder) = (Config::default(), Config::default());
//! let request = initiator.request(b"hello")?;
//! let (reply, responder_side) = responder.accept(&request, b"")?;
//! let initiator_side = initiator.conclude(&request, &reply)?;
//!
//! let mut wire = Vec::new();
//! Encoder::new(initiator_side.send).encode(b"a record", &mut wire);
//! let fpdu = Decoder::new(responder_side.receive).peek(&wire).expect("a whole FPDU");
//! fpdu.verify()?;
//! assert_eq!(fpdu.to_vec(), b"a record");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod decoder;
mod encoder;
mod framing;
mod negotiate;
pub mod portmap;
mod startup;

pub use decoder::{Decoder, Fpdu, FpduError};
pub use encoder::{Encoder, FpduWriter};
pub use framing::{
    CRC_LEN, Framing, LENGTH_LEN, MARKER_INTERVAL, MARKER_LEN, MAX_MULPDU, MIN_MULPDU, pad_len,
};
pub use iwarp_crc::crc32c;
pub use negotiate::{Config, MAX_READ_DEPTH, Negotiated, NegotiationError, SAFE_PRIVATE_DATA};
pub use startup::{Enhanced, MAX_PRIVATE_DATA, Role, Rtr, RtrSet, StartupError, StartupFrame};
