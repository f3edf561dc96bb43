//! The datagrams of the iWARP port mapper.
//!
//! An adapter shares its address with the host's TCP stack, so Linux's `iwpmd` moves each hardware
//! listener to a spare port, and tells whoever asks on UDP port 3935.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nom::Parser;
use nom::number::complete::{be_u8, be_u16, be_u64, be_u128};

/// The UDP port on which port mappers listen.
pub const PORT: u16 = 3935;
/// The length of a request, the longest message.
pub const MAX_LEN: usize = 64;

const ANSWER_LEN: usize = 48;

/// What a message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Where does this listener really listen?
    Request,
    /// At the accepting address of this message.
    Accept,
    /// The Accept arrived.
    Ack,
    /// No such listener is known.
    Reject,
}

/// A port mapper datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// What it says.
    pub kind: Kind,
    /// Zero in a request, and echoed.
    pub time: u8,
    /// Chosen by the asker, not zero, and echoed.
    pub handle: u64,
    /// The connecting side, as its application knows it.
    pub connecting: SocketAddr,
    /// The listener: as asked for in a request, and its real address in an Accept.
    pub accepting: SocketAddr,
}

impl Message {
    /// Parses a datagram, or gives `None` if it is not one of this protocol.
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        if datagram.len() != ANSWER_LEN && datagram.len() < MAX_LEN {
            return None;
        }
        let fields: nom::IResult<_, _, ()> =
            (be_u8, be_u8, be_u16, be_u16, be_u16, be_u64, be_u128, be_u128).parse(datagram);
        let (_, (magic, time, _mapped_port, accepting_port, connecting_port, handle, from, to)) =
            fields.ok()?;
        let address = |bits: u128| match magic & 0x0f {
            4 => Some(IpAddr::V4(Ipv4Addr::from((bits >> 96) as u32))),
            6 => Some(IpAddr::V6(bits.into())),
            _ => None,
        };
        Some(Self {
            kind: *[Kind::Request, Kind::Accept, Kind::Ack, Kind::Reject].get(usize::from(magic >> 4))?,
            time,
            handle,
            connecting: SocketAddr::new(address(from)?, connecting_port),
            accepting: SocketAddr::new(address(to)?, accepting_port),
        })
    }

    /// The datagram. A request says that the connecting side is not mapped.
    pub fn encode(&self) -> Vec<u8> {
        let address = |of: SocketAddr| match of.ip() {
            IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let request = self.kind == Kind::Request;
        let mapped_port = if request { self.connecting.port() } else { 0 };
        let mut out = vec![(self.kind as u8) << 4 | if self.accepting.is_ipv4() { 4 } else { 6 }, self.time];
        out.extend(
            [mapped_port, self.accepting.port(), self.connecting.port()].map(u16::to_be_bytes).as_flattened(),
        );
        out.extend(self.handle.to_be_bytes());
        out.extend(address(self.connecting));
        out.extend(address(self.accepting));
        if request {
            out.extend(address(self.connecting));
        }
        out
    }
}
