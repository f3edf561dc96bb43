//! What a proxy tells its caller.

use std::net::SocketAddr;
use std::{fmt, io};

use iwarp_capture::Side;
use iwarp_mpa::{FpduError, Framing, StartupFrame};

use super::Fault;
use crate::Frame;

/// An [`Event`], and whom it concerns.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Report<'a> {
    /// The connection's number, from 1, in the order of arrival.
    pub connection: u64,
    /// The end that sent what is reported, or whose TCP connection with the proxy is meant.
    pub side: Side,
    /// What happened.
    pub event: Event<'a>,
}

/// Something that happened on a connection. It displays as one line.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The end at this address is connected to the proxy.
    Connected(SocketAddr),
    /// The end sent this startup frame.
    Startup(&'a StartupFrame),
    /// The startup frames have settled the framing between the proxy and the end.
    #[non_exhaustive]
    Framing {
        /// The framing of what the end sends.
        sends: Framing,
        /// The framing of what the end receives.
        receives: Framing,
    },
    /// The end sent an FPDU. It is shown as it arrived, before any fault.
    #[non_exhaustive]
    Fpdu {
        /// Its number among the end's FPDUs, from 1.
        number: u64,
        /// Its contents.
        frame: &'a Frame,
        /// What is wrong with its CRC or its markers.
        damage: Option<FpduError>,
    },
    /// A fault was due at one of the end's FPDUs.
    #[non_exhaustive]
    Fault {
        /// The FPDU's number.
        number: u64,
        /// The fault.
        fault: &'a Fault,
        /// What the fault did or, as an error, why it could do nothing.
        outcome: Result<&'a str, &'a str>,
    },
    /// The end sent this many bytes that are not MPA. They pass unchanged.
    Unframed(usize),
    /// The end closed its side.
    Closed,
    /// The end reset its connection.
    Reset,
    /// The proxy cannot go on with the connection, and resets it.
    Failed(&'a io::Error),
}

impl Event<'_> {
    /// A short name that stays the same.
    pub fn id(&self) -> &'static str {
        match self {
            Self::Connected(_) => "connected",
            Self::Startup(_) => "startup",
            Self::Framing { .. } => "framing",
            Self::Fpdu { .. } => "fpdu",
            Self::Fault { .. } => "fault",
            Self::Unframed(_) => "unframed",
            Self::Closed => "closed",
            Self::Reset => "reset",
            Self::Failed(_) => "failed",
        }
    }
}

impl fmt::Display for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connected(address) => write!(f, "connected with {address}"),
            Self::Startup(frame) => frame.fmt(f),
            Self::Framing { sends, receives } => {
                let markers = match (sends.markers, receives.markers) {
                    (false, false) => "no markers",
                    (true, false) => "markers from it",
                    (false, true) => "markers to it",
                    (true, true) => "markers both ways",
                };
                write!(f, "framing with this end: CRC {}, {markers}", if sends.crc { "on" } else { "off" })
            }
            Self::Fpdu { number, frame, damage: None } => write!(f, "FPDU {number}: {frame}"),
            Self::Fpdu { number, frame, damage: Some(damage) } => {
                write!(f, "FPDU {number}: {frame}, damaged: {damage}")
            }
            Self::Fault { number, fault, outcome: Ok(did) } => {
                write!(f, "FAULT {fault} at FPDU {number}: {did}")
            }
            Self::Fault { number, fault, outcome: Err(why) } => {
                write!(f, "{fault} does nothing at FPDU {number}: {why}")
            }
            Self::Unframed(len) => write!(f, "{len} bytes that are not MPA"),
            Self::Closed => f.write_str("TCP FIN"),
            Self::Reset => f.write_str("TCP reset"),
            Self::Failed(error) => write!(f, "failed: {error}"),
        }
    }
}

/// Gets a connection's events.
pub(super) type Observer<'a> = &'a dyn Fn(Side, Event<'_>);
