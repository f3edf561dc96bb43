//! The packets that the decoder could make nothing of, by reason.

use std::fmt;

/// How many reasons are told apart, besides [`Reason::Other`].
const MAX_REASONS: usize = 31;

/// Why a packet was not understood as iWARP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The capture has this link type, which the decoder does not know.
    LinkType(i32),
    /// It has this EtherType, which is neither IP nor a known tunnel.
    EtherType(u16),
    /// It is an IEEE 802.3 frame with a length for its type, as spanning tree's are.
    Llc,
    /// It has this IP protocol, which is neither TCP nor a known tunnel.
    IpProtocol(u8),
    /// It is UDP, and not to a known tunnel's port.
    Udp,
    /// It is in an unknown version of this tunnel, or the tunnel holds something unknown.
    Tunnel(&'static str),
    /// It has more nested headers than the limit.
    TooDeep,
    /// It is an IP fragment, and the capture lacks some of the rest.
    Fragment,
    /// It ends within its headers.
    Cut,
    /// One of its headers is invalid.
    Malformed,
    /// It is TCP, in a connection that showed no MPA.
    NotMpa,
    /// The capture has too many different reasons to list.
    #[default]
    Other,
}

impl Reason {
    /// A short name that stays the same.
    pub fn id(self) -> &'static str {
        match self {
            Self::LinkType(_) => "link-type",
            Self::EtherType(_) => "ether-type",
            Self::Llc => "llc",
            Self::IpProtocol(_) => "ip-protocol",
            Self::Udp => "udp",
            Self::Tunnel(_) => "tunnel",
            Self::TooDeep => "too-deep",
            Self::Fragment => "fragment",
            Self::Cut => "cut",
            Self::Malformed => "malformed",
            Self::NotMpa => "not-mpa",
            Self::Other => "other",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::LinkType(link) => write!(f, "link type {link}, which is not supported"),
            Self::EtherType(0x0806) => f.write_str("ARP"),
            Self::EtherType(0x88cc) => f.write_str("LLDP"),
            Self::EtherType(kind) => write!(f, "EtherType {kind:#06x}, which is not IP or a known tunnel"),
            Self::Llc => f.write_str("IEEE 802.2 LLC, such as spanning tree"),
            Self::IpProtocol(1) => f.write_str("ICMP"),
            Self::IpProtocol(50) => f.write_str("IPsec ESP, which is encrypted"),
            Self::IpProtocol(58) => f.write_str("ICMPv6"),
            Self::IpProtocol(number) => write!(f, "IP protocol {number}, which is not TCP or a known tunnel"),
            Self::Udp => f.write_str("UDP, not to a known tunnel's port"),
            Self::Tunnel(name) => write!(f, "{name} of an unknown version, or with unknown contents"),
            Self::TooDeep => write!(f, "more than {} nested headers", crate::packet::MAX_HEADERS),
            Self::Fragment => f.write_str("IP fragments of packets that are not whole in the capture"),
            Self::Cut => {
                f.write_str("cut off before the end of the TCP header: capture with a longer snap length")
            }
            Self::Malformed => f.write_str("an invalid IP or TCP header"),
            Self::NotMpa => f.write_str("TCP connections in which no MPA was found"),
            Self::Other => f.write_str("other reasons"),
        }
    }
}

/// How many packets were not understood as iWARP, for each [`Reason`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unread([(Reason, u64); MAX_REASONS + 1]);

impl Unread {
    /// The packets, whatever their reason.
    pub fn total(&self) -> u64 {
        self.reasons().map(|(_, packets)| packets).sum()
    }

    /// Each reason with its packets, in the order in which they were first counted.
    pub fn reasons(&self) -> impl Iterator<Item = (Reason, u64)> + use<'_> {
        self.0.iter().copied().filter(|(_, packets)| *packets > 0)
    }

    pub(crate) fn add(&mut self, reason: Reason, packets: u64) {
        let [listed @ .., other] = &mut self.0;
        match listed.iter_mut().find(|(known, count)| *known == reason || *count == 0) {
            Some(entry) => *entry = (reason, entry.1 + packets),
            None => other.1 += packets,
        }
    }
}
