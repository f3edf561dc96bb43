//! Wraps a capture's frames in the tunnels of mirror ports and overlays. `tests/interop/tshark.sh` has
//! Wireshark check each of them.

const IPV4: [u8; 2] = [0x08, 0x00];
const ETHERNET_LEN: usize = 14;

/// Makes an Ethernet frame of another that holds IPv4.
pub type Wrap = fn(&[u8]) -> Vec<u8>;

/// Each tunnel, under the protocols that Wireshark must find between the outer Ethernet header and the
/// inner IP header. What follows a space only tells variants apart.
pub const TUNNELS: &[(&str, Wrap)] = &[
    ("ip:gre:erspan:eth I", |frame| ipv4(47, &[&[0, 0, 0x88, 0xbe], frame])),
    ("ip:gre:erspan:eth II", erspan_2),
    ("ip:gre:erspan:eth III", |frame| ipv4(47, &[&erspan_3([0, 0]), frame])),
    ("ip:gre:erspan:eth III with a subheader", |frame| {
        ipv4(47, &[&erspan_3([0, 1]), &[0x0c, 0, 0, 1, 0, 0, 0, 2], frame])
    }),
    ("ip:gre", |frame| ipv4(47, &[&[0, 0], &IPV4, &frame[ETHERNET_LEN..]])),
    ("ipv6:gre:eth with every option", |frame| ipv6(47, &[&[0xb0, 0, 0x65, 0x58], &[1; 12], frame])),
    ("ip:udp:gre", |frame| udp(4754, &[&[0, 0], &IPV4, &frame[ETHERNET_LEN..]])),
    ("ip in IP", |frame| ipv4(4, &[&frame[ETHERNET_LEN..]])),
    ("ip:udp:vxlan:eth", vxlan),
    ("ip:udp with VXLAN-GPE", |frame| udp(4790, &[&[0x0c, 0, 0, 1, 0, 0, 7, 0], &frame[ETHERNET_LEN..]])),
    ("ip:udp:geneve:eth", geneve),
    ("ip:udp:geneve with IP inside", |frame| {
        udp(6081, &[&[0, 0], &IPV4, &[0, 0, 7, 0], &frame[ETHERNET_LEN..]])
    }),
    ("mpls", mpls),
    ("mpls:eth on label 258, with a control word", |frame| {
        ethernet([0x88, 0x47], &[&[0, 0x10, 0x21, 64], &[0, 0, 0, 1], frame])
    }),
    ("ip:gre:mpls", |frame| ipv4(47, &[&[0, 0, 0x88, 0x47], &LAST_LABEL, &frame[ETHERNET_LEN..]])),
    ("ip:udp:mpls", |frame| udp(6635, &[&LAST_LABEL, &frame[ETHERNET_LEN..]])),
    ("mpls:ip:gre:erspan:eth:vlan:ip:udp:geneve:eth:ip:udp:vxlan:eth", |frame| {
        mpls(&erspan_2(&ethernet([0x81, 0], &[&[0, 9], &geneve(&vxlan(frame))[12..]])))
    }),
];

const LAST_LABEL: [u8; 4] = [0, 0x10, 0x11, 64];

/// ERSPAN type II.
pub fn erspan_2(frame: &[u8]) -> Vec<u8> {
    ipv4(47, &[&[0x10, 0, 0x88, 0xbe, 0, 0, 0, 1], &[0x10, 0, 0, 1, 0, 0, 0, 0], frame])
}

/// ERSPAN type III with no Ethernet header inside. Wireshark 4.0 names that frame type, but goes no further.
pub fn erspan_3_of_ip(frame: &[u8]) -> Vec<u8> {
    ipv4(47, &[&erspan_3([2 << 2, 0]), &frame[ETHERNET_LEN..]])
}

/// GRE's header and ERSPAN's, which ends in these two bytes.
fn erspan_3(last: [u8; 2]) -> Vec<u8> {
    [&[0x10, 0, 0x22, 0xeb, 0, 0, 0, 1][..], &[0x20, 0, 0, 1, 1, 2, 3, 4, 0, 0], &last].concat()
}

fn vxlan(frame: &[u8]) -> Vec<u8> {
    udp(4789, &[&[0x08, 0, 0, 0, 0, 0, 7, 0], frame])
}

/// With one option of 8 bytes.
fn geneve(frame: &[u8]) -> Vec<u8> {
    udp(6081, &[&[2, 0, 0x65, 0x58, 0, 0, 7, 0], &[0xff, 0xf0, 1, 1, 9, 9, 9, 9], frame])
}

fn mpls(frame: &[u8]) -> Vec<u8> {
    ethernet([0x88, 0x47], &[&[0, 0x20, 0x10, 64], &LAST_LABEL, &frame[ETHERNET_LEN..]])
}

/// An Ethernet frame with this EtherType.
pub fn ethernet(kind: [u8; 2], parts: &[&[u8]]) -> Vec<u8> {
    [&[2, 0, 0, 0, 0, 8, 2, 0, 0, 0, 0, 9][..], &kind, &parts.concat()].concat()
}

/// An Ethernet frame with an IPv4 packet of this protocol.
pub fn ipv4(protocol: u8, parts: &[&[u8]]) -> Vec<u8> {
    let (body, rest) = (parts.concat(), [0, 0, 0, 0, 64, protocol, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2]);
    ethernet(IPV4, &[&[0x45, 0], &length(20 + body.len()), &rest, &body])
}

fn ipv6(protocol: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    ethernet([0x86, 0xdd], &[&[0x60, 0, 0, 0], &length(body.len()), &[protocol, 64], &[0xfd; 32], &body])
}

/// An Ethernet frame with a UDP datagram to this port.
pub fn udp(port: u16, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    ipv4(17, &[&[0xc0, 0], &port.to_be_bytes(), &length(8 + body.len()), &[0, 0], &body])
}

fn length(len: usize) -> [u8; 2] {
    u16::try_from(len).unwrap().to_be_bytes()
}

/// A frame that holds IPv4, as fragments with identifier `id` and `len` bytes of payload each.
pub fn fragments(frame: &[u8], id: u16, len: usize) -> Vec<Vec<u8>> {
    let (header, payload) = frame[ETHERNET_LEN..].split_at(20);
    let fragment = |(index, piece): (usize, &[u8])| {
        let more = if (index + 1) * len < payload.len() { 0x2000 } else { 0 };
        let place = length(index * len / 8 + more);
        ethernet(
            IPV4,
            &[&header[..2], &length(20 + piece.len()), &id.to_be_bytes(), &place, &header[8..], piece],
        )
    };
    payload.chunks(len).enumerate().map(fragment).collect()
}

/// A little-endian pcap file, with each frame replaced by those that `change` makes of it.
pub fn rewrite(file: &[u8], mut change: impl FnMut(&[u8]) -> Vec<Vec<u8>>) -> Vec<u8> {
    let (mut out, mut rest) = (file[..24].to_vec(), &file[24..]);
    while let Some(head) = rest.split_off(..16) {
        let len = u32::from_le_bytes(head[8..12].try_into().unwrap());
        for frame in change(rest.split_off(..len as usize).unwrap()) {
            let len = (frame.len() as u32).to_le_bytes();
            out.extend([&head[..8], &len, &len, &frame].concat());
        }
    }
    out
}
