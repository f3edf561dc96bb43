//! The worked examples of the RFCs, and properties of framing and placement.

use iwarp_ddp::{Header, Segmenter, Stag, Target, UntaggedQueue};
use iwarp_harness::{Config, Frame, Split};
use iwarp_mpa::{Decoder, Encoder, Framing, Role, crc32c};
use iwarp_rdmap::{Opcode, RemoteAddress, Segment};
use iwarp_tests::endpoint::{Endpoint, defaults, pattern};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const MARKED: Framing = Framing { crc: true, markers: true };

/// RFC 3720 B.4.
#[test]
fn crc_vectors() {
    let mut command = [0; 48];
    for (at, byte) in [(0, 1), (1, 0xc0), (16, 0x14), (22, 4), (27, 0x14), (31, 0x18), (32, 0x28), (40, 2)] {
        command[at] = byte;
    }
    assert_eq!(crc32c(&[0; 32]), 0x8a91_36aa);
    assert_eq!(crc32c(&[0xff; 32]), 0x62a8_ab43);
    assert_eq!(crc32c(&Vec::from_iter(0..32)), 0x46dd_794e);
    assert_eq!(crc32c(&Vec::from_iter((0..32).rev())), 0x113f_db5c);
    assert_eq!(crc32c(&command), 0xd996_3a56);
}

/// The first two are Figures 5 and 6 of RFC 5044. The CRC covers every other byte of each.
#[test]
fn fpdu_vectors() {
    for (offset, msn, payload, markers, len, crc) in [
        (0, 1, vec![0; 24], &[(0, 0)][..], 52, 0x5223_9983_u32),
        (492, 2, vec![0; 24], &[(20, 20)], 52, 0x8492_5898),
        (0, 1, pattern(485), &[(0, 0), (512, 508)], 520, 0x7c60_797c),
        (0, 1, pattern(1100), &[(0, 0), (512, 508), (1024, 1020)], 1136, 0xef25_4c93),
        (0, 1, pattern(484), &[(0, 0)], 512, 0x8fbf_0745),
        (512, 2, pattern(3), &[(0, 0)], 32, 0x4d42_c61a),
    ] {
        let (header, mut wire) = (Opcode::Send.untagged(msn, None), Vec::new());
        Encoder::at(MARKED, offset).encode(&[&header.encode()[..], &payload].concat(), &mut wire);
        assert_eq!((wire.len(), wire.last_chunk()), (len, Some(&crc.to_be_bytes())));
        let fpdu = Decoder::at(MARKED, offset).peek(&wire).unwrap();
        assert_eq!((fpdu.verify(), &fpdu.markers().collect::<Vec<_>>()[..]), (Ok(()), markers));
        assert_eq!(Segment::parse(&fpdu.to_vec()), Some(Segment { header, payload: &payload }));
    }
}

/// RFC 5044 4.3, Figure 4, and the keys of 7.1.1.
#[test]
fn marker_layout_and_keys() {
    let mut wire = Vec::new();
    Encoder::at(MARKED, 500).encode(&[7; 16], &mut wire);
    assert_eq!(wire[..24], [&[0, 16][..], &[7; 10], &[0, 0, 0, 12], &[7; 6], &[0, 0]].concat());
    assert_eq!(wire.len(), 28);
    assert_eq!([Role::Initiator.key(), Role::Responder.key()], [b"MPA ID Req Frame", b"MPA ID Rep Frame"]);
}

/// RFC 5041 5.2.
#[test]
fn segmentation_vectors() {
    let tagged = |offset| Target::Tagged { stag: Stag(1), offset };
    let untagged = |offset| Target::Untagged { ulp_word: 0, queue: 0, msn: 1, offset };
    for expected in
        [[(untagged(0), 1482), (untagged(1482), 566)], [(tagged(16_384), 1486), (tagged(17_870), 562)]]
    {
        let mut segmenter = Segmenter::new(Header::new(0, expected[0].0), 2048);
        let segments =
            std::iter::from_fn(|| segmenter.next(1500)).map(|(header, range)| (header.target, range.len()));
        assert_eq!(segments.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn the_longest_message_is_segmented_and_placed_to_its_last_byte() {
    let mut segmenter = Segmenter::new(Opcode::Send.untagged(1, None), u32::MAX);
    let (header, range) = std::iter::from_fn(|| segmenter.next(64_768)).last().unwrap();
    let Target::Untagged { offset, .. } = header.target else { unreachable!() };
    assert_eq!((header.last, range.end), (true, u32::MAX as usize));
    assert_eq!(UntaggedQueue::locate(offset, range.len(), usize::MAX), Ok(range.clone()));
    assert!(UntaggedQueue::locate(offset, range.len() + 1, usize::MAX).is_err());
}

#[test]
fn the_msn_wraps_to_zero() {
    let mut queue = UntaggedQueue::at(u32::MAX);
    assert_eq!([queue.advance(), queue.advance(), queue.advance()], [u32::MAX, 0, 1]);
}

#[test]
fn the_mulpdu_has_bounds() {
    let mulpdus =
        [1, 1460, 1461, 1 << 20].map(|mss| [Framing::default(), MARKED].map(|framing| framing.mulpdu(mss)));
    assert_eq!(mulpdus, [[128, 128], [1454, 1442], [1454, 1442], [64_768, 64_768]]);
}

#[test]
fn an_fpdu_of_the_mulpdu_fits_its_segment_wherever_the_markers_fall() {
    for (mss, markers) in (140..1600).chain([4120, 8960, 65_483]).flat_map(|mss| [(mss, false), (mss, true)])
    {
        let framing = Framing { crc: false, markers };
        let length = (framing.mulpdu(mss) as u16).to_be_bytes();
        for offset in (0..512).step_by(4) {
            let start =
                if markers && offset == 0 { [&[0; 4][..], &length].concat() } else { length.to_vec() };
            assert!(Decoder::at(framing, offset).wanted(&start) <= mss);
        }
    }
}

#[test]
fn a_stream_with_markers_may_be_split_at_every_byte() {
    let (server, mut peer) = Endpoint::accepting(&defaults().markers(true), &Config::default());
    let (region, data) = (server.region(601), pattern(601));
    for cut in 0..660 {
        region.with_mut(|bytes| bytes.fill(0));
        server.receive(cut as u64, 3);
        peer.set_split(Split::At(vec![cut]));
        peer.send_all([Frame::write(region.remote(), &data), Frame::send("end")]);
        assert_eq!((server.next().into_data(), region.to_vec()), (b"end".to_vec(), data.clone()));
    }
}

/// RFC 5044 4.1 to 4.4, a word at a time.
fn model_fpdu(offset: usize, ulpdu: &[u8]) -> Vec<u8> {
    let mut body = [&(ulpdu.len() as u16).to_be_bytes()[..], ulpdu].concat();
    body.resize(body.len().next_multiple_of(4), 0);
    let (mut wire, lead) = (Vec::new(), if offset == 0 { 4 } else { 0 });
    for word in body.chunks(4).chain([&[][..]]) {
        if (offset + wire.len()).is_multiple_of(512) {
            wire.extend((wire.len().saturating_sub(lead) as u32).to_be_bytes());
        }
        wire.extend(word);
    }
    [&wire[..], &crc32c(&wire).to_le_bytes()].concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(5044), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn framing_follows_the_model_at_every_marker_position_and_split(len in 0..1300_usize) {
        let ulpdu = pattern(len);
        for offset in (0..512).step_by(4) {
            let (mut wire, decoder) = (Vec::new(), Decoder::at(MARKED, offset as u64));
            Encoder::at(MARKED, offset as u64).encode(&ulpdu, &mut wire);
            prop_assert_eq!(&wire, &model_fpdu(offset, &ulpdu));
            prop_assert!((0..wire.len()).all(|split| decoder.peek(&wire[..split]).is_none()));
            let fpdu = decoder.peek(&wire).unwrap();
            prop_assert!(fpdu.verify().is_ok() && fpdu.to_vec() == ulpdu);
        }
    }

    #[test]
    fn placement_follows_a_plain_array(writes in prop::collection::vec((0..1100_usize, 1..200_usize), 1..12)) {
        let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
        let (region, mut model) = (server.region(1000), vec![0; 1000]);
        let write = |(at, len): &(usize, usize)| Frame::write(region.remote() + *at as u64, pattern(*len));
        peer.send_all(writes.iter().map(write).chain([Frame::write(RemoteAddress::default(), [1])]));
        for (at, len) in writes.into_iter().take_while(|(at, len)| at + len <= 1000) {
            model[at..at + len].copy_from_slice(&pattern(len));
        }
        peer.expect_terminate(&[]).unwrap();
        prop_assert_eq!(region.to_vec(), model);
    }
}
