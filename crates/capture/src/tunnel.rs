//! The headers that switches, taps and overlays put round a packet.
//!
//! Each function gets the bytes from its header on, and returns the header's length and what follows it.

use crate::Reason;

/// The kind of header that comes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Ethernet,
    /// Whatever this EtherType names.
    EtherType(u16),
    Ip,
    /// Whatever this IP protocol names.
    Protocol(u8),
    /// ERSPAN type II or III.
    Erspan,
    Mpls,
    Vxlan,
    Geneve,
    Gre,
}

pub(crate) type Step = Result<(usize, Next), Reason>;

const ERSPAN_I_OR_II: u16 = 0x88be;
const ERSPAN_III: u16 = 0x22eb;

fn head<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Reason> {
    bytes.first_chunk().copied().ok_or(Reason::Cut)
}

fn ether_type(high: u8, low: u8) -> Next {
    Next::EtherType(u16::from_be_bytes([high, low]))
}

/// The header of a capture's link type.
pub(crate) fn link(link_type: i32, bytes: &[u8]) -> Step {
    match link_type {
        1 => ethernet(bytes),
        // Linux cooked capture, versions 1 and 2.
        113 => head::<16>(bytes).map(|[.., high, low]| (16, ether_type(high, low))),
        276 => head::<20>(bytes).map(|[high, low, ..]| (20, ether_type(high, low))),
        // BSD loopback.
        0 | 108 => Ok((4, Next::Ip)),
        12 | 14 | 101 | 228 | 229 => Ok((0, Next::Ip)),
        _ => Err(Reason::LinkType(link_type)),
    }
}

pub(crate) fn ethernet(bytes: &[u8]) -> Step {
    head::<14>(bytes).map(|[.., high, low]| (14, ether_type(high, low)))
}

/// What an EtherType names. A VLAN tag is the only such header that is passed here.
pub(crate) fn by_ether_type(kind: u16, bytes: &[u8]) -> Step {
    match kind {
        0x0800 | 0x86dd => Ok((0, Next::Ip)),
        0x8100 | 0x88a8 | 0x9100 => head(bytes).map(|[_, _, high, low]| (4, ether_type(high, low))),
        0x8847 | 0x8848 => Ok((0, Next::Mpls)),
        // Transparent Ethernet bridging, in GRE and Geneve.
        0x6558 => Ok((0, Next::Ethernet)),
        ..0x0600 => Err(Reason::Llc),
        _ => Err(Reason::EtherType(kind)),
    }
}

/// What an IP protocol other than TCP names.
pub(crate) fn by_protocol(protocol: u8, bytes: &[u8]) -> Step {
    match protocol {
        4 | 41 => Ok((0, Next::Ip)),
        17 => udp(bytes),
        47 => Ok((0, Next::Gre)),
        137 => Ok((0, Next::Mpls)),
        _ => Err(Reason::IpProtocol(protocol)),
    }
}

fn udp(bytes: &[u8]) -> Step {
    let [_, _, high, low, ..] = head::<8>(bytes)?;
    let next = match u16::from_be_bytes([high, low]) {
        // The second is VXLAN-GPE's, and the third is what Linux uses unless told otherwise.
        4789 | 4790 | 8472 => Next::Vxlan,
        6081 => Next::Geneve,
        4754 => Next::Gre,
        6635 => Next::Mpls,
        _ => return Err(Reason::Udp),
    };
    Ok((8, next))
}

/// RFC 2784, with the key and sequence number of RFC 2890.
pub(crate) fn gre(bytes: &[u8]) -> Step {
    let [flags, version, high, low] = head(bytes)?;
    let [checksum, routing, key, sequence] = [0x80, 0x40, 0x20, 0x10].map(|flag| flags & flag != 0);
    if routing || version & 7 != 0 {
        return Err(Reason::Tunnel("GRE"));
    }
    let next = match u16::from_be_bytes([high, low]) {
        // Type I has no header of its own. Only the lack of a sequence number tells it from type II.
        ERSPAN_I_OR_II if !sequence => Next::Ethernet,
        ERSPAN_I_OR_II | ERSPAN_III => Next::Erspan,
        kind => Next::EtherType(kind),
    };
    Ok((4 + 4 * (usize::from(checksum) + usize::from(key) + usize::from(sequence)), next))
}

/// Types II and III of draft-foschiano-erspan, whose version fields are 1 and 2.
pub(crate) fn erspan(bytes: &[u8]) -> Step {
    match head::<1>(bytes)?[0] >> 4 {
        1 => Ok((8, Next::Ethernet)),
        2 => {
            let [.., frame_type, flags] = head::<12>(bytes)?;
            let len = if flags & 1 == 0 { 12 } else { 20 };
            match frame_type >> 2 & 0x1f {
                0 => Ok((len, Next::Ethernet)),
                2 => Ok((len, Next::Ip)),
                _ => Err(Reason::Tunnel("ERSPAN")),
            }
        }
        _ => Err(Reason::Tunnel("ERSPAN")),
    }
}

/// RFC 7348. With flag P, of the generic protocol extension, the fourth byte names the contents.
pub(crate) fn vxlan(bytes: &[u8]) -> Step {
    let [flags, _, _, contents, ..] = head::<8>(bytes)?;
    match (flags & 0x04 != 0, contents) {
        (false, _) | (true, 3) => Ok((8, Next::Ethernet)),
        (true, 1 | 2) => Ok((8, Next::Ip)),
        (true, 5) => Ok((8, Next::Mpls)),
        _ => Err(Reason::Tunnel("VXLAN")),
    }
}

/// RFC 8926 3.4.
pub(crate) fn geneve(bytes: &[u8]) -> Step {
    match head(bytes)? {
        [option_words @ ..0x40, _, high, low] => {
            Ok((8 + 4 * usize::from(option_words), ether_type(high, low)))
        }
        _ => Err(Reason::Tunnel("Geneve")),
    }
}

/// One label (RFC 3032). Nothing names what follows the last, so its first bytes must tell.
pub(crate) fn mpls(bytes: &[u8]) -> Step {
    let [_, _, bottom, _] = head(bytes)?;
    let inner = &bytes[4..];
    let is_ethernet = |at: usize| {
        let frame = inner.get(at..).unwrap_or_default();
        let Ok((len, Next::EtherType(kind))) = ethernet(frame) else { return false };
        by_ether_type(kind, &frame[len..]).is_ok()
    };
    match head::<1>(inner)?[0] >> 4 {
        _ if bottom & 1 == 0 => Ok((4, Next::Mpls)),
        // A pseudowire may open with a control word, whose first four bits are zero (RFC 4385 3).
        0 if is_ethernet(4) => Ok((8, Next::Ethernet)),
        // A MAC address can start as an IP header does, but then the IP length does not fit.
        4 | 6 if ip_length_fits(inner) || !is_ethernet(0) => Ok((4, Next::Ip)),
        _ if is_ethernet(0) => Ok((4, Next::Ethernet)),
        _ => Err(Reason::Tunnel("MPLS")),
    }
}

fn ip_length_fits(packet: &[u8]) -> bool {
    let len = match *packet {
        [0x45..=0x4f, _, high, low, ..] => u16::from_be_bytes([high, low]).into(),
        [0x60..=0x6f, _, _, _, high, low, ..] => 40 + usize::from(u16::from_be_bytes([high, low])),
        _ => return false,
    };
    len == packet.len()
}
