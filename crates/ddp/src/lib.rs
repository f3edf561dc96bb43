//! Direct Data Placement (RFC 5041): the layer of iWARP that says where each byte belongs.
//!
//! A [`Segmenter`] cuts a message into segments, each with a [`Header`]. At the data sink a
//! [`TaggedBuffer`] or an [`UntaggedQueue`] turns a header into the range of the buffer that the
//! payload may fill, or into the [`Error`] to report. Nothing here holds payload or does I/O.
//!
//! ```
//! use iwarp_ddp::{Header, Segmenter, Stag, TaggedBuffer, Target};
//!
//! let message = Header::new(0x40, Target::Tagged { stag: Stag(7), offset: 16_384 });
//! let mut segmenter = Segmenter::new(message, 2048);
//! let buffer = TaggedBuffer { base: 16_384, len: 4096 };
//! let mut placed = Vec::new();
//! while let Some((header, payload)) = segmenter.next(1500) {
//!     let Target::Tagged { offset, .. } = header.target else { unreachable!() };
//!     placed.push(buffer.locate(offset, payload.len())?);
//! }
//! assert_eq!(placed, [0..1486, 1486..2048]);
//! # Ok::<(), iwarp_ddp::Error>(())
//! ```
#![forbid(unsafe_code)]

mod header;
mod placement;
mod segmenter;

pub use header::{EncodedHeader, Header, Stag, Target, VERSION};
pub use placement::{Error, TaggedBuffer, UntaggedQueue};
pub use segmenter::{MAX_MESSAGE_LEN, Segmenter};
