//! Captures as mirror ports and taps make them: in tunnels, in fragments, cut short and compressed.

use std::io::Write;

use iwarp_capture::{Item, Reason, Side, decode};
use iwarp_harness::Frame;
use iwarp_mpa::Framing;
use iwarp_tests::tunnels::{TUNNELS, Wrap, erspan_2, erspan_3_of_ip, ethernet, fragments, ipv4, udp};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::traffic::{Payload, Traffic};
use super::{AT, Packet, WRITES, pcap, plain, raw, read, usual};

fn frames(packets: &[Packet]) -> Vec<Vec<u8>> {
    raw(packets).iter().map(|ip| ethernet([8, 0], &[ip])).collect()
}

fn file(snap: usize, frames: &[Vec<u8>]) -> Vec<u8> {
    pcap(0xa1b2_c3d4, u32::to_le_bytes, 1, snap, frames)
}

fn unread(file: &[u8]) -> Vec<(Reason, u64)> {
    decode(file, |_| Ok(())).unwrap().unread.reasons().collect()
}

/// The line for each FPDU, whole or cut.
fn lines(file: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    decode(file, |record| {
        assert_eq!(record.violations, []);
        lines.extend(matches!(record.item, Item::Fpdu(_) | Item::Header(_)).then(|| record.item.to_string()));
        Ok(())
    })
    .unwrap();
    lines
}

#[test]
fn every_tunnel_is_read_alone_and_round_another() {
    let frames = frames(&usual());
    for (name, wrap) in TUNNELS.iter().chain(&[("ERSPAN III of IP", erspan_3_of_ip as Wrap)]) {
        for inside in [frames.clone(), frames.iter().map(|frame| erspan_2(frame)).collect()] {
            let file = file(9999, &inside.iter().map(|frame| wrap(frame)).collect::<Vec<_>>());
            assert_eq!((read(&file), unread(&file)), ((WRITES, vec![]), vec![]), "{name}");
        }
    }
}

#[test]
fn a_pseudowire_needs_no_control_word_even_if_its_mac_address_looks_like_ip() {
    for first in [0x00, 0x02, 0x45, 0x60] {
        let wrap = |frame: &Vec<u8>| ethernet([0x88, 0x47], &[&[0, 0x10, 0x11, 64, first], &frame[1..]]);
        let file = file(9999, &frames(&usual()).iter().map(wrap).collect::<Vec<_>>());
        assert_eq!(read(&file), (WRITES, vec![]), "{first:#x}");
    }
}

#[test]
fn fragments_are_put_together_in_any_order() {
    let mut pieces: Vec<_> =
        (1..).zip(frames(&usual())).flat_map(|(id, frame)| fragments(&erspan_2(&frame), id, 600)).collect();
    pieces[4..].chunks_mut(7).for_each(<[_]>::reverse);
    assert_eq!((read(&file(9999, &pieces)), unread(&file(9999, &pieces))), ((WRITES, vec![]), vec![]));
    pieces.remove(20);
    assert_eq!(unread(&file(9999, &pieces)), [(Reason::Fragment, 2)]);
}

#[test]
fn each_packet_that_is_not_understood_is_counted_with_its_reason() {
    let good = frames(&usual());
    let nested = |depth| (0..depth).fold(good[0].clone(), |frame, _| ipv4(4, &[&frame[14..]]));
    let tcp = |length: u8| ipv4(6, &[&[0, 80, 1, 1], &[0; 8], &[length, 0x10], &[0; 6], b"GET /"]);
    for (frame, reason) in [
        (ethernet([0x89, 0x15], &[]), Reason::EtherType(0x8915)),
        (ethernet([0, 38], &[]), Reason::Llc),
        (ipv4(50, &[]), Reason::IpProtocol(50)),
        (udp(4791, &[]), Reason::Udp),
        (ipv4(47, &[&[0, 1, 0x88, 0x0b]]), Reason::Tunnel("GRE")),
        (ipv4(47, &[&[0x10, 0, 0x88, 0xbe, 0, 0, 0, 0, 0x70]]), Reason::Tunnel("ERSPAN")),
        (nested(63), Reason::TooDeep),
        (erspan_2(&good[0])[..70].to_vec(), Reason::Cut),
        (tcp(0x10), Reason::Malformed),
        (tcp(0x50), Reason::NotMpa),
    ] {
        let file = file(9999, &[&good[..], &[frame.clone(), frame, nested(62)]].concat());
        assert_eq!((read(&file).0, unread(&file)), (WRITES, vec![(reason, 2)]));
    }
    assert_eq!(
        unread(&pcap(0xa1b2_c3d4, u32::to_le_bytes, 147, 99, &good[..3])),
        [(Reason::LinkType(147), 3)]
    );
    let many: Vec<_> = (0..100).map(|kind| ethernet([0x70, kind], &[])).collect();
    assert_eq!(unread(&file(99, &many)).last(), Some(&(Reason::Other, 69)));
}

#[test]
fn zstd_and_lz4_are_read_in_several_frames_and_as_far_as_they_go() {
    fn lz4(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
        bytes.chunks(9000).for_each(|block| encoder.write_all(block).and_then(|()| encoder.flush()).unwrap());
        encoder.finish().unwrap()
    }
    fn zstd(bytes: &[u8]) -> Vec<u8> {
        compress_to_vec(bytes, CompressionLevel::Fastest)
    }
    let file = plain(&usual());
    for pack in [lz4, zstd] {
        let (whole, halves) = (pack(&file), [pack(&file[..40_000]), pack(&file[40_000..])].concat());
        assert_eq!([read(&whole), read(&halves)], [(WRITES, vec![]), (WRITES, vec![])]);
        assert!(matches!(read(&halves[..halves.len() - 30]), (10..WRITES, notes) if notes[0] == "cut-off"));
        assert_eq!(read(&[&whole[..], b"something else"].concat()), (WRITES, vec!["damaged"]));
        assert!(decode(&pack(&whole)[..], |_| Ok(())).unwrap_err().to_string().contains("doubly-compressed"));
    }
    let mut packed = [&b"\x50\x2a\x4d\x18\x02\0\0\0ab"[..], &zstd(&file)].concat();
    assert_eq!(read(&packed), (WRITES, vec![]));
    // Only the checksum is missing, and then only the checksum is wrong.
    assert_eq!(read(&packed[..packed.len() - 4]), (WRITES, vec!["cut-off"]));
    *packed.last_mut().unwrap() ^= 1;
    assert_eq!(read(&packed), (WRITES, vec!["damaged"]));
    let huge_window = decode(&b"\x28\xb5\x2f\xfd\x00\xa8\x01\0\0"[..], |_| Ok(())).unwrap_err();
    assert!(huge_window.to_string().contains("window of 2048 MiB is over the limit of 128"));
}

#[test]
fn a_short_snap_length_still_shows_every_header() {
    // The same words, but for those that need the whole message.
    let header = |line: &String| line.split(' ').take(3).collect::<Vec<_>>().join(" ");
    for (seed, (crc, markers)) in (0..).zip([(true, false), (true, true), (false, true), (false, false)]) {
        let traffic = Traffic::aligned(seed, Framing { crc, markers }, Payload::Random);
        let frames: Vec<_> = traffic.packets.iter().map(|packet| ethernet([8, 0], &[&packet.ip()])).collect();
        let whole: Vec<_> = lines(&file(9999, &frames)).iter().map(header).collect();
        let by_switch: Vec<_> = frames.iter().map(|frame| erspan_2(&frame[..frame.len().min(96)])).collect();
        for cut in [file(96, &frames), file(9999, &by_switch)] {
            let shown = lines(&cut);
            assert!(shown.iter().any(|line| line.ends_with("[cut]")));
            assert_eq!(shown.iter().map(header).collect::<Vec<_>>(), whole, "{crc} {markers}");
        }
        assert_eq!(lines(&file(64, &frames)).len(), 0, "10 bytes do not even hold a startup frame");
        if !markers {
            assert!(lines(&file(96, &frames[20..])).len() > whole.len() - 20, "a late start");
        }
    }
}

#[test]
fn damage_to_any_header_is_survived() {
    for seed in 0..iwarp_tests::scaled(300, 10_000) as u64 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (framing, wrap) =
            (Framing { crc: rng.bool(), markers: rng.bool() }, rng.choice(TUNNELS).unwrap().1);
        let mut traffic = Traffic::start(seed, framing, Payload::Random);
        for side in [Side::Client, Side::Server].repeat(6) {
            traffic.send(side, vec![Frame::write(AT, vec![0; rng.usize(..700)])]);
        }
        let mut frames: Vec<_> =
            traffic.packets.iter().map(|packet| wrap(&ethernet([8, 0], &[&packet.ip()]))).collect();
        for _ in 0..rng.usize(1..12) {
            let frame = &mut frames[rng.usize(..traffic.packets.len())];
            let at = rng.usize(..frame.len().min(160));
            frame[at] = if rng.bool() { rng.u8(..) } else { frame[at] ^ 1 << rng.u8(..8) };
        }
        let file = file(if rng.bool() { 9999 } else { rng.usize(..300) }, &frames);
        iwarp_tests::fuzz::capture(&file);
        let mut packed = compress_to_vec(&file[..file.len().min(900)], CompressionLevel::Fastest);
        let at = rng.usize(..packed.len());
        packed[at] = rng.u8(..);
        iwarp_tests::fuzz::capture(&packed);
    }
}
