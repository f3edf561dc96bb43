//! Finds the TCP segment in a captured frame.

use std::net::SocketAddr;

use etherparse::{LaxIpSlice, TcpSlice, ip_number};

use crate::file::Frame;

const VLAN_TYPES: [u16; 3] = [0x8100, 0x88a8, 0x9100];
const IP_TYPES: [u16; 2] = [0x0800, 0x86dd];

pub(crate) struct Packet<'a> {
    pub(crate) from: SocketAddr,
    pub(crate) to: SocketAddr,
    pub(crate) tcp: TcpSlice<'a>,
    /// Bytes of payload that the snap length cut off.
    pub(crate) snapped: usize,
}

pub(crate) enum Skipped {
    UnknownLinkType,
    NotTcp,
}

pub(crate) fn parse<'a>(frame: &Frame<'a>) -> Result<Packet<'a>, Skipped> {
    // Where the link header keeps its EtherType, if it has one, and where it ends.
    let (ether_type, header_len) = match frame.link_type {
        1 => (Some(12), 14),
        113 => (Some(14), 16),
        276 => (Some(0), 20),
        0 | 108 => (None, 4),
        12 | 14 | 101 | 228 | 229 => (None, 0),
        _ => return Err(Skipped::UnknownLinkType),
    };
    ip_packet(frame.bytes, ether_type, header_len)
        .and_then(|ip| tcp_packet(ip, frame.len - frame.bytes.len()))
        .ok_or(Skipped::NotTcp)
}

fn ip_packet(bytes: &[u8], ether_type: Option<usize>, mut start: usize) -> Option<&[u8]> {
    let field = |at: usize| bytes.get(at..)?.first_chunk().map(|field| u16::from_be_bytes(*field));
    if let Some(at) = ether_type {
        let mut ether_type = field(at)?;
        while VLAN_TYPES.contains(&ether_type) {
            ether_type = field(start + 2)?;
            start += 4;
        }
        IP_TYPES.contains(&ether_type).then_some(())?;
    }
    bytes.get(start..)
}

fn tcp_packet(bytes: &[u8], uncaptured: usize) -> Option<Packet<'_>> {
    let (ip, _) = LaxIpSlice::from_slice(bytes).ok()?;
    let payload = ip.payload();
    if payload.ip_number != ip_number::TCP || payload.fragmented {
        return None;
    }
    // Segmentation offload leaves the IP length at 0.
    let stated = match &ip {
        LaxIpSlice::Ipv4(ip) => Some(usize::from(ip.header().total_len())).filter(|len| *len > 0),
        LaxIpSlice::Ipv6(ip) => Some(40 + usize::from(ip.header().payload_length())).filter(|len| *len > 40),
    };
    let snapped = stated.map_or(uncaptured, |len| len.saturating_sub(bytes.len()));
    let tcp = TcpSlice::from_slice(payload.payload).ok()?;
    let (from, to) = ((ip.source_addr(), tcp.source_port()), (ip.destination_addr(), tcp.destination_port()));
    Some(Packet { from: from.into(), to: to.into(), tcp, snapped })
}
