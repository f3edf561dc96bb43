//! Inputs that have broken other iWARP stacks in ordinary use, each widened to its whole kind.

use iwarp_harness::{Config, Frame, Opcode, Peer, StartupField, StartupFrame};
use iwarp_mpa::{Enhanced, Negotiated, RtrSet};
use iwarp_tests::endpoint::{Endpoint, defaults, finish, pattern};
use rnic_sim::{Access, Buffer, Cause, CompletionKind, Error, RemoteAddress, Rtr, SendRequest, Stag};

fn rtr_sets() -> impl Iterator<Item = Vec<Rtr>> {
    let all = [Rtr::Read, Rtr::Write, Rtr::Send];
    (1..8).map(move |bits| all.into_iter().filter(|rtr| bits >> *rtr as u8 & 1 == 1).collect())
}

#[test]
fn the_reply_to_chelsios_request_keeps_the_peer_to_peer_flag() {
    let server = Endpoint::default();
    server.accept_raw(&defaults(), |peer| {
        let request = Config::default().request(&[0; 32]).unwrap();
        peer.send_bytes(&StartupField::encode(&request, &[(StartupField::Enhanced, 0x8020_4001)]));
        let reply = peer.expect_startup().unwrap();
        assert_eq!(reply.encode()[16..], [0x50, 2, 0, 4, 0x80, 0x01, 0x40, 0x20]);
        peer.enter(&Negotiated::framing_only(&request, &reply)).unwrap();
        peer.read(RemoteAddress::new(Stag(1), 1), 0).unwrap();
    });
}

#[test]
fn a_responder_names_one_of_the_rtr_types_offered() {
    for offer in rtr_sets() {
        let (server, mut config) = (Endpoint::default(), Config::default());
        config.rtr = offer.iter().copied().collect();
        let reply = server.accept_raw(&defaults(), |peer| peer.initiate(&config, b"").unwrap()).1;
        assert_eq!(reply.enhanced.unwrap().rtr, offer[0].into());
    }
}

#[test]
fn an_initiator_sends_one_rtr_of_a_type_that_the_reply_names_and_never_stag_0() {
    for (offer, named) in rtr_sets().flat_map(|offer| rtr_sets().map(move |named| (offer.clone(), named))) {
        let client = Endpoint::default();
        let (mut peer, connecting) = client.dial_raw(&defaults().rtr(offer.clone()));
        let (reply, settled) = Config::default().accept(&peer.expect_startup().unwrap(), b"").unwrap();
        let rtr: RtrSet = named.iter().copied().collect();
        peer.send_startup(&StartupFrame {
            enhanced: reply.enhanced.map(|word| Enhanced { rtr, ..word }),
            ..reply
        });
        peer.set_framing(settled.send, settled.receive);
        let first = peer.receive_within(iwarp_tests::endpoint::PATIENCE);
        let segment = first.segment().unwrap();
        match (offer.iter().find(|rtr| named.contains(rtr)), segment.opcode().unwrap()) {
            (Some(Rtr::Read), Opcode::ReadRequest) => {
                let read = iwarp_harness::ReadRequest::parse(segment.payload).unwrap();
                assert!(read.len == 0 && read.sink.stag.0 != 0 && read.source.stag.0 != 0);
            }
            (Some(Rtr::Write), Opcode::Write) => assert_ne!(segment.header.encode()[2..6], [0; 4]),
            (Some(Rtr::Send), Opcode::Send) => {}
            (None, Opcode::Terminate) => continue,
            other => panic!("{other:?}"),
        }
        finish(connecting).unwrap();
        client.run(SendRequest::send(0, "next"));
        assert_eq!(peer.expect_send().unwrap(), b"next");
    }
}

#[test]
fn an_empty_message_of_the_applications_never_names_stag_0_either() {
    let (client, mut peer) = Endpoint::connecting(&defaults(), &Config::default());
    client.run(SendRequest::write(0, "", RemoteAddress::default()));
    client.post(SendRequest::read(0, Vec::new(), RemoteAddress::default()));
    assert_ne!(
        peer.receive_within(iwarp_tests::endpoint::PATIENCE).segment().unwrap().header.encode()[2..6],
        [0; 4]
    );
    assert_ne!(peer.expect_read_request().unwrap().source.stag, Stag(0));
}

#[test]
fn empty_messages_are_taken_with_any_stag() {
    let (_server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
    for (source, sink) in [(0, 0), (1, 1), (2, 2), (0x1234, 0xabcd), (!0, !0)] {
        let [source, sink] = [source, sink].map(|stag| RemoteAddress::new(Stag(stag), stag.into()));
        peer.send_all([Frame::write(source, []), Frame::read(sink, 0, source)]);
        peer.expect_read_response(sink, 0).unwrap();
    }
}

#[test]
fn a_terminate_of_any_length_is_the_peers_last_word() {
    for len in 0..60 {
        let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
        let _ = peer.send(Frame::untagged(Opcode::Terminate, vec![0; len]));
        peer.close();
        assert!(
            matches!(server.failure(), Error::Terminated(terminate) if terminate.as_bytes().len() == len)
        );
        peer.expect_close().unwrap();
    }
}

#[test]
fn an_immediate_reject_arrives_once_with_or_without_data() {
    for (revision, data) in [(1, ""), (1, "busy"), (2, ""), (2, "busy")].into_iter().cycle().take(40) {
        let (client, server) = (Endpoint::default(), Endpoint::default());
        let (listener, events) = (server.listen(&defaults()), client.pd.device().events());
        let connecting = client.qp.connect(listener.local_addr(), &defaults().revision(revision));
        finish(listener.next()).unwrap().reject(data).unwrap();
        assert!(
            matches!(finish(connecting), Err(Error::Rejected(peer)) if peer.private_data == data.as_bytes() && peer.ird.is_some() == (revision == 2))
        );
        drop(client);
        assert!(finish(events.next()).is_some() && finish(events.next()).is_none());
    }
}

#[test]
fn each_ord_is_bounded_by_the_other_sides_ird_and_zero_is_legal() {
    let depths = || [0, 1, 32].into_iter().flat_map(|ird| [0, 1, 32].map(|ord| (ird, ord)));
    for (asked, answered) in depths().flat_map(|asked| depths().map(move |answered| (asked, answered))) {
        let options = |(ird, ord)| defaults().read_depths(ird, ord);
        let (client, server) = Endpoint::pair_with(&options(asked), &options(answered));
        for (ours, theirs, wanted) in [(&client, &server, asked.1), (&server, &client, answered.1)] {
            let (ord, region) = (ours.qp.info().unwrap().ord, theirs.region(1));
            assert!(ord <= wanted && ord <= theirs.qp.info().unwrap().ird);
            assert_eq!(
                ours.qp.post_send(SendRequest::read(0, vec![0], region.remote()).unsignaled()).is_ok(),
                ord > 0
            );
            theirs.receive(0, 0);
            ours.run(SendRequest::write(0, "w", region.remote()));
            ours.run(SendRequest::send(0, ""));
            assert!(theirs.next().result.is_ok() && region.to_vec() == b"w");
        }
        assert_eq!(server.qp.info().unwrap().ord, answered.1.min(asked.0));
    }
}

#[test]
fn smb_direct_depths_go_big_endian_and_come_in_either_order() {
    for (header, ord) in [([0, 0, 0, 3, 0, 0, 0, 1], 3), ([0x20, 0, 0, 0, 1, 0, 0, 0], 16)] {
        let (server, mut config) = (Endpoint::default(), Config::default());
        config.revision = 1;
        let options = defaults().smb_direct_depths(true).read_depths(0, 16);
        let (mut peer, reply) = server.accept_raw(&options, |peer| peer.initiate(&config, &header).unwrap());
        assert_eq!(
            (reply.private_data, server.qp.info().unwrap().ord),
            (vec![0, 0, 0, 1, 0, 0, 0, ord as u8], ord)
        );
        peer.read(RemoteAddress::default(), 0).unwrap();
    }
}

#[test]
fn no_fpdu_is_longer_than_the_mss_unless_asked_and_longer_ones_are_taken() {
    for (mss, markers, size) in
        [(1460, false, None), (1448, true, None), (4120, false, None), (1460, false, Some(9000))]
    {
        let mut config = Config::default();
        config.markers = markers;
        let (client, mut peer) = Endpoint::connecting(&defaults().mss(Some(mss)).fpdu_size(size), &config);
        client.post(SendRequest::send(0, pattern(100_000)));
        let longest = peer.expect(&[Opcode::Send]).unwrap().longest_ulpdu + if markers { 18 } else { 6 };
        let limit = size.unwrap_or(mss.into());
        assert!((limit - 20..=limit).contains(&longest), "{longest} for {limit}");
        client.next();
        client.receive(0, 65_517);
        let _ = peer.send(Frame::send(pattern(65_517)));
        assert!(client.next().into_data() == pattern(65_517));
    }
}

#[test]
fn small_sends_from_any_kind_of_buffer_and_across_a_page_boundary_arrive_intact() {
    let (client, server) = Endpoint::pair();
    let data = pattern(3 * 4096);
    let region = client.pd.register(data.clone(), Access::LOCAL).unwrap();
    let boundary = 4096 + region.with(|bytes| bytes.as_ptr().align_offset(4096));
    assert!(client.pd.device().limits().inline >= 72);
    for (len, before) in (0..80).flat_map(|len| [0, 1, 7, 33].map(|before| (len, before))) {
        let range = boundary - before..boundary - before + len;
        for buffer in [region.slice(range.clone()).unwrap(), Buffer::inline(&data[range.clone()])] {
            server.receive(0, 80);
            client.run(SendRequest::send(0, buffer));
            assert_eq!(server.next().into_data(), data[range.clone()]);
        }
    }
}

#[test]
fn each_send_has_its_opcode_and_even_an_empty_one_takes_an_msn() {
    let (client, mut peer) = Endpoint::connecting(&defaults(), &Config::default());
    for (msn, (opcode, solicited, stag)) in
        (1..).zip([(3, false, None), (4, false, Some(Stag(5))), (5, true, None), (6, true, Some(Stag(5)))])
    {
        let request =
            stag.map_or(SendRequest::send(0, ""), |stag| SendRequest::send_with_invalidate(0, "", stag));
        client.run(if solicited { request.solicited() } else { request });
        let message = peer.expect(&[Opcode::ALL[opcode]]).unwrap();
        assert_eq!((message.header, message.longest_ulpdu), (Opcode::ALL[opcode].untagged(msn, stag), 18));
    }
}

#[test]
fn unsignaled_work_completes_only_on_failure_and_a_read_needs_no_remote_rights() {
    let (client, server) = Endpoint::pair();
    let source = server.pd.register(pattern(8), Access::REMOTE_READ).unwrap();
    let sink = client.pd.register(vec![0; 8], Access::LOCAL).unwrap();
    client.post(SendRequest::read(1, sink.slice(..).unwrap(), source.remote()).unsignaled());
    assert_eq!((client.run(SendRequest::write(2, "", source.remote())).id, sink.to_vec()), (2, pattern(8)));
    client.post(SendRequest::read(3, vec![0; 9], source.remote()).unsignaled());
    assert!(matches!(client.next(), done if done.id == 3 && done.result.is_err()));
}

#[test]
fn a_send_beyond_the_receives_is_never_lost_silently() {
    for receives in [0, 1, 100] {
        let (client, server) = Endpoint::pair();
        (0..receives).for_each(|id| server.receive(id, 0));
        (0..=receives).for_each(|id| client.post(SendRequest::send(id, "")));
        assert_eq!(client.failure().cause(), Some(Cause::NO_BUFFER));
        (0..receives).for_each(|_| server.next().result.unwrap());
    }
}

#[test]
fn a_receive_has_no_fields_left_over_from_the_one_before() {
    let (client, server) = Endpoint::pair();
    let region = server.region(4);
    assert!(client.pd.device().limits().rfc7306);
    for (request, fields) in [
        (
            SendRequest::write_with_immediate(0, "abcd", region.remote(), 7).solicited(),
            (CompletionKind::RecvImmediate, 4, true, Some(7), None),
        ),
        (SendRequest::immediate(0, 8), (CompletionKind::RecvImmediate, 0, false, Some(8), None)),
        (
            SendRequest::send_with_invalidate(0, "ab", region.stag()),
            (CompletionKind::Recv, 2, false, None, Some(region.stag())),
        ),
        (SendRequest::send(0, "a"), (CompletionKind::Recv, 1, false, None, None)),
    ] {
        server.receive(0, 2);
        client.run(request);
        let done = server.next();
        assert_eq!((done.kind, done.len, done.solicited, done.immediate, done.invalidated), fields);
    }
}

#[test]
fn too_many_pieces_are_refused_at_the_post() {
    let (client, server) = Endpoint::pair();
    let (most, list) =
        (client.pd.device().limits().sge, |count| Buffer::list((0..count).map(|_| "x".into())));
    assert!(client.qp.post_send(SendRequest::send(0, list(most + 1))).is_err());
    server.receive(0, most);
    client.run(SendRequest::send(0, list(most)));
    assert_eq!(server.next().len, most);
}

#[test]
fn work_posted_in_the_error_state_is_flushed_in_order_as_what_it_is() {
    let (client, _peer) = Endpoint::connecting(&defaults(), &Config::default());
    client.post(SendRequest::read(0, vec![0], RemoteAddress::default()));
    client.qp.abort();
    client.post(SendRequest::write(1, "", RemoteAddress::default()).unsignaled());
    client.receive(2, 0);
    let done = [(); 3].map(|()| client.next()).map(|done| (done.id, done.kind, done.flushed));
    assert_eq!(
        done,
        [(0, CompletionKind::Read, true), (1, CompletionKind::Write, true), (2, CompletionKind::Recv, true)]
    );
}

#[test]
fn disconnect_is_safe_in_every_state_and_completed_work_comes_before_the_flush() {
    let idle = Endpoint::default();
    idle.qp.disconnect();
    finish(idle.qp.closed()).unwrap();
    for end in [Peer::close, Peer::reset_on_drop] {
        let (server, mut peer) = Endpoint::accepting(&defaults(), &Config::default());
        (0..2).for_each(|id| server.receive(id, 4));
        let _ = peer.send(Frame::send("last"));
        end(&mut peer);
        drop(peer);
        let clean = finish(server.qp.closed()).is_ok();
        (0..3).for_each(|_| server.qp.disconnect());
        assert_eq!((server.next().into_data(), server.next().flushed), (b"last".to_vec(), true));
        assert!(server.cq.poll().is_none() && server.qp.error().is_none() == clean);
    }
}
