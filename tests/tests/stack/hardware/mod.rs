//! Our defaults against the stand-ins, and proof that the stand-ins are strict.

mod model;

use std::net::TcpListener;
use std::thread;

use iwarp_harness::{
    Config, Event, Field, Frame, Opcode, Peer, ReadRequest, Split, StartupField, StartupFrame,
};
use iwarp_tests::endpoint::{Endpoint, LOOPBACK, defaults, finish, pattern};
use rnic_sim::{Atomic, Cause, ConnectionOptions, RemoteAddress, SendRequest, Stag};

use self::model::Model::{self, *};
use self::model::Refusal::{self, *};
use self::model::{MSS, StandIn};

const MODELS: [Model; 4] = [Cxgb4, Irdma, Qedr, WindowsT4];
const THEIRS: RemoteAddress = RemoteAddress::new(Stag(0x100), 0x7f00_0000_0000);

/// The defaults on an Ethernet link; for Windows, what docs/hardware.md says.
fn options(model: Model) -> ConnectionOptions {
    defaults().mss(Some(MSS)).rev1_read_rtr(model == WindowsT4).smb_direct_depths(model == WindowsT4)
}

/// Send, Write and Read in both directions, and then a Terminate of ours.
fn exchange(ours: &Endpoint, mut theirs: StandIn) {
    let (data, region) = (pattern(20_000), ours.region(20_000));
    ours.receive(0, 20_000);
    ours.run(SendRequest::send(0, data.clone()));
    ours.run(SendRequest::write(0, data.clone(), THEIRS));
    ours.post(SendRequest::read(0, vec![0; 20_000], THEIRS));
    assert!(theirs.message(Opcode::Send) == data && theirs.message(Opcode::Write) == data);
    let read = ReadRequest::parse(&theirs.message(Opcode::ReadRequest)).unwrap();
    theirs.peer.serve(&read, &data);
    assert!(ours.next().into_data() == data);

    let frames = [
        Frame::write(region.remote(), &data),
        Frame::send(&data),
        Frame::read(THEIRS, 20_000, region.remote()),
    ];
    theirs.peer.send_all(frames.into_iter().flat_map(|frame| frame.segments(1400)));
    assert!(ours.next().into_data() == data && theirs.message(Opcode::ReadResponse) == data);
    let _ = theirs.peer.send(Frame::write(THEIRS, [0]));
    theirs.message(Opcode::Terminate);
    assert_eq!(theirs.peer.receive(), Event::Closed);
}

#[test]
fn our_defaults_connect_to_every_model() {
    for (model, align) in MODELS.into_iter().flat_map(|model| [(model, false), (model, true)]) {
        let (ours, listener) = (Endpoint::default(), TcpListener::bind(LOOPBACK).unwrap());
        let connecting = ours.qp.connect(listener.local_addr().unwrap(), &options(model).align_fpdus(align));
        let accept = || {
            let mut theirs = StandIn::new(model, Peer::new(listener.accept().unwrap().0).unwrap());
            theirs.respond().map(|()| theirs)
        };
        if model == WindowsT4 {
            assert_eq!(accept().err(), Some(Revision));
        }
        let theirs = accept().unwrap();
        finish(connecting).unwrap();
        exchange(&ours, theirs);
    }
}

#[test]
fn every_model_connects_to_our_defaults() {
    for model in MODELS {
        let ours = Endpoint::default();
        let listener = ours.listen(&options(model));
        let mut theirs = StandIn::new(model, Peer::connect(listener.local_addr()).unwrap());
        let initiating = thread::spawn(move || theirs.initiate().map(|()| theirs));
        finish(listener.next()).unwrap().accept(&ours.qp).unwrap();
        exchange(&ours, initiating.join().unwrap().unwrap());
    }
}

#[test]
fn in_revision_1_the_models_open_with_an_empty_read_or_wait_for_one() {
    for model in [Cxgb4, Irdma] {
        let ours = Endpoint::default();
        let listener = ours.listen(&options(model));
        let mut theirs = StandIn::new(model, Peer::connect(listener.local_addr()).unwrap());
        let initiating = thread::spawn(move || theirs.initiate_in(1).map(|()| theirs));
        finish(listener.next()).unwrap().accept(&ours.qp).unwrap();
        let theirs = initiating.join().unwrap().unwrap();
        assert!(theirs.peer.transcript()[1].contains("Read Request"));
        exchange(&ours, theirs);
    }
    let mut revision_1 = config(Cxgb4);
    revision_1.revision = 1;
    let seen = provoke(Cxgb4, false, |peer| {
        peer.initiate(&revision_1, b"").unwrap();
        let _ = peer.send(Frame::send("data"));
    });
    assert_eq!(seen.0, RtrType);
}

#[test]
fn an_adapters_terminates_reach_the_application_by_name() {
    let too_long: (_, fn(&mut StandIn), _) =
        (2000, |theirs| drop(theirs.next()), "an FPDU's CRC is wrong (MPA 2/3/0x02");
    for (len, react, name) in [too_long, (8, StandIn::refuse_stag, "no RFC defines (RDMAP 0/2/0x00")] {
        let (ours, listener) = (Endpoint::default(), TcpListener::bind(LOOPBACK).unwrap());
        let connecting = ours.qp.connect(listener.local_addr().unwrap(), &defaults().fpdu_size(Some(4096)));
        let mut theirs = StandIn::new(Irdma, Peer::new(listener.accept().unwrap().0).unwrap());
        theirs.respond().unwrap();
        finish(connecting).unwrap();
        ours.post(SendRequest::write(0, pattern(len), THEIRS));
        react(&mut theirs);
        theirs.peer.close();
        let error = finish(ours.qp.closed()).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn the_default_request_is_the_one_that_suits_them_all() {
    let client = Endpoint::default();
    let (mut peer, _connecting) = client.dial_raw(&defaults());
    assert_eq!(peer.expect_startup().unwrap().encode()[16..], [0x50, 2, 0, 4, 0x80, 32, 0x40, 32]);
}

/// Runs a stand-in against a script until it gives up. Returns why, and how the script saw that.
fn provoke(model: Model, initiates: bool, script: impl FnOnce(&mut Peer)) -> (Refusal, Option<Cause>) {
    let listener = TcpListener::bind(LOOPBACK).unwrap();
    let (near, far) = (
        Peer::connect(listener.local_addr().unwrap()).unwrap(),
        Peer::new(listener.accept().unwrap().0).unwrap(),
    );
    let (theirs, mut peer) = if initiates { (near, far) } else { (far, near) };
    let running = thread::spawn(move || {
        let mut theirs = StandIn::new(model, theirs);
        let started = if initiates { theirs.initiate() } else { theirs.respond() };
        started
            .err()
            .unwrap_or_else(|| std::iter::repeat_with(|| theirs.next()).find_map(Result::err).unwrap())
    });
    script(&mut peer);
    let seen = match peer.receive() {
        Event::Reset => None,
        event => Some(rnic_sim::Terminate::from_bytes(event.segment().unwrap().payload).cause()),
    };
    (running.join().unwrap(), seen)
}

fn config(model: Model) -> Config {
    let (mut config, windows) = (Config::default(), model == WindowsT4);
    (config.revision, config.rev1_read_rtr, config.smb_direct_depths) =
        (if windows { 1 } else { 2 }, windows, windows);
    config
}

#[test]
fn the_models_reset_on_the_requests_that_the_adapters_do() {
    let changed =
        |model, field, value| StartupField::encode(&config(model).request(b"").unwrap(), &[(field, value)]);
    let plain = |model| config(model).request(b"").unwrap();
    for (model, bytes, why) in [
        (Cxgb4, changed(Cxgb4, StartupField::Revision, 3), Revision),
        (Cxgb4, StartupFrame { private_data: vec![0; 252], ..plain(Cxgb4) }.encode(), PrivateData),
        (Cxgb4, [plain(Cxgb4).encode(), vec![0; 4]].concat(), BytesAfterFrame),
        (Irdma, changed(Irdma, StartupField::Revision, 0), Revision),
        (Irdma, changed(Irdma, StartupField::Enhanced, 0x0001_0001), NoPeerToPeer),
        (Irdma, changed(Irdma, StartupField::Enhanced, 0xc001_0001), RtrType),
        (Irdma, plain(Irdma).encode()[..20].to_vec(), FrameInPieces),
        (WindowsT4, plain(Cxgb4).encode(), Revision),
        (WindowsT4, StartupFrame { private_data: Vec::new(), ..plain(WindowsT4) }.encode(), Depths),
        (WindowsT4, StartupFrame { crc: false, ..plain(WindowsT4) }.encode(), NoCrc),
    ] {
        assert_eq!(provoke(model, false, |peer| peer.send_bytes(&bytes)), (why, None), "{model:?}");
    }
}

#[test]
fn the_models_refuse_the_replies_that_the_adapters_do() {
    for (model, word, expected) in [
        (Cxgb4, 0x0001_0020, (RtrType, Some(Cause::new(2, 3, 7)))),
        (Cxgb4, 0x8001_c020, (RtrType, Some(Cause::new(2, 3, 7)))),
        (Cxgb4, 0x8001_4021, (Depths, Some(Cause::new(2, 3, 6)))),
        (Irdma, 0x0001_0001, (NoPeerToPeer, None)),
        (Irdma, 0x8001_4011, (Depths, None)),
        (Irdma, 0x8000_4001, (Depths, None)),
        (Qedr, 0x8001_0001, (RtrType, Some(Cause::NO_MATCHING_RTR))),
        (Qedr, 0x8001_4021, (Depths, Some(Cause::INSUFFICIENT_IRD))),
    ] {
        let seen = provoke(model, true, |peer| {
            let (reply, settled) = Config::default().accept(&peer.expect_startup().unwrap(), b"").unwrap();
            peer.send_bytes(&StartupField::encode(&reply, &[(StartupField::Enhanced, word)]));
            peer.set_framing(settled.send, settled.receive);
        });
        assert_eq!(seen, expected, "{model:?} {word:#x}");
    }
    let bare = provoke(WindowsT4, true, |peer| {
        let reply = Config::default().accept(&peer.expect_startup().unwrap(), b"").unwrap().0;
        peer.send_startup(&reply);
    });
    assert_eq!(bare, (Depths, None));
}

#[test]
fn the_models_terminate_on_the_fpdus_that_the_adapters_do() {
    let (zero, long) = (RemoteAddress::default(), Frame::send([0; MSS as usize - 23]));
    for (model, frame, why) in [
        (Cxgb4, Frame::write(zero, []), StagZero),
        (Cxgb4, Frame::read(zero, 0, THEIRS), StagZero),
        (Cxgb4, Frame::send([0; 17_000]), FpduTooLong),
        (Cxgb4, Frame::atomic(1, THEIRS, Atomic::fetch_add(1)), Unsupported),
        (Irdma, long.clone(), FpduTooLong),
        (Irdma, Frame::send([]).set(Field::Crc, 0), NoCrc),
        (Irdma, Frame::terminate(Cause::CRC).set(Field::Msn, 2), BadTerminate),
        (Qedr, long, FpduTooLong),
        (Qedr, Frame::immediate(1), Unsupported),
        (WindowsT4, Frame::write(zero, []), StagZero),
    ] {
        let (refusal, cause) = provoke(model, false, |peer| {
            peer.initiate(&config(model), b"").unwrap();
            let _ = peer.send(frame);
        });
        assert!(refusal == why && cause.is_some(), "{model:?}: {refusal:?}");
    }
}

#[test]
fn the_chelsio_models_insist_on_their_rtr() {
    let (mut both, mut none) = (config(Cxgb4), config(WindowsT4));
    (both.rtr, none.rev1_read_rtr) =
        ([rnic_sim::Rtr::Read, rnic_sim::Rtr::Write].into_iter().collect(), false);
    for (model, config, first) in
        [(Cxgb4, both, Frame::read(THEIRS, 0, THEIRS)), (WindowsT4, none, Frame::send("data"))]
    {
        let seen = provoke(model, false, |peer| {
            let request = config.request(b"").unwrap();
            peer.set_split(if model == Cxgb4 { Split::Every(9) } else { Split::Whole });
            peer.send_startup(&request);
            let settled = config.conclude(&request, &peer.expect_startup().unwrap()).unwrap();
            peer.set_framing(settled.send, settled.receive);
            let _ = peer.send(first);
        });
        assert_eq!(seen, (RtrType, Some(Cause::LOCAL_CATASTROPHIC)));
    }
}
