//! The proxy, judged by what its two ends see.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use iwarp_harness::{Cause, Config, Event, Field, Frame, Peer, RemoteAddress, Stag};
use iwarp_mpa::{Encoder, Framing, Negotiated};
use iwarp_tests::process::Server;
use rustix::process::Signal;

use crate::{command, iwarp, ping_server};

const PATIENCE: Duration = Duration::from_secs(60);
/// How long something that must not come is waited for.
const QUIET: Duration = Duration::from_millis(200);
const CRC: Framing = Framing { crc: true, markers: false };
const PLAIN: Framing = Framing { crc: false, markers: false };

fn start(to: SocketAddr, flags: &str) -> Server {
    Server::start(command(&format!("proxy --listen 0 --to {to} {flags}")).stderr(Stdio::null()))
}

/// The rest of the proxy's output, once it has exited.
fn output(proxy: &mut Server) -> String {
    let mut text = String::new();
    proxy.child.stdout.take().unwrap().read_to_string(&mut text).unwrap();
    text
}

struct Rig {
    proxy: Server,
    client: Peer,
    server: Peer,
}

impl Rig {
    /// Two ends that have said nothing yet.
    fn connect(flags: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = start(listener.local_addr().unwrap(), &format!("-n 1 -q {flags}"));
        let mut client = Peer::connect(proxy.address).unwrap();
        let mut server = Peer::new(listener.accept().unwrap().0).unwrap();
        [&mut client, &mut server].into_iter().for_each(|peer| peer.set_timeout(PATIENCE));
        Self { proxy, client, server }
    }

    /// Two ends in full operation, each having asked for its `wishes`, and what each takes to be settled.
    fn asking(flags: &str, wishes: [Framing; 2]) -> (Self, [Negotiated; 2]) {
        let mut rig = Self::connect(flags);
        let [client, server] = wishes.map(|wish| {
            let mut config = Config::default();
            (config.crc, config.markers, config.rtr) = (wish.crc, wish.markers, Default::default());
            config
        });
        let request = client.request(b"hello").unwrap();
        rig.client.send_startup(&request);
        let received = rig.server.expect_startup().unwrap();
        let (reply, servers) = server.accept(&received, b"there").unwrap();
        rig.server.send_startup(&reply);
        let reply = rig.client.expect_startup().unwrap();
        assert!(
            received.private_data == b"hello" && reply.private_data == b"there" && reply.crc >= request.crc
        );
        let clients = client.conclude(&request, &reply).unwrap();
        rig.client.set_framing(clients.send, clients.receive);
        rig.server.set_framing(servers.send, servers.receive);
        (rig, [clients, servers])
    }

    /// The client has sent Sends 1 to 3.
    fn after_three(flags: &str) -> Self {
        let mut rig = Self::asking(flags, [CRC; 2]).0;
        rig.client.send_all((1..=3).map(send));
        rig
    }

    fn output(self) -> String {
        let Self { mut proxy, client, server } = self;
        drop((client, server));
        output(&mut proxy)
    }
}

/// Long enough to have a marker in it.
fn send(msn: u64) -> Frame {
    Frame::send(vec![msn as u8; 601]).set(Field::Msn, msn)
}

fn fpdu(frame: Frame) -> Event {
    Event::Fpdu(frame.ulpdu().to_vec())
}

fn bytes(peer: &Peer, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    peer.stream()
        .set_read_timeout(Some(PATIENCE))
        .and_then(|()| peer.stream().read_exact(&mut bytes))
        .unwrap();
    bytes
}

#[test]
fn fpdus_are_dropped_doubled_and_reordered_in_either_direction_and_any_framing() {
    for (kind, expected) in [("drop", &[1, 3][..]), ("double", &[1, 2, 2, 3]), ("reorder", &[1, 3, 2])] {
        for (framing, from_server) in
            [(CRC, false), (Framing { crc: true, markers: true }, true), (PLAIN, true)]
        {
            let place = if from_server { "server:2" } else { "2" };
            let mut rig = Rig::asking(&format!("--fault {kind}@{place}"), [framing; 2]).0;
            for (peer, faulty) in [(&mut rig.client, !from_server), (&mut rig.server, from_server)] {
                peer.send_all((1..=if faulty { 3 } else { 2 }).map(send));
                peer.close();
            }
            for (peer, faulty) in [(&mut rig.server, !from_server), (&mut rig.client, from_server)] {
                for msn in if faulty { expected } else { &[1, 2] } {
                    assert_eq!(peer.receive(), fpdu(send(*msn)), "{kind} {framing:?}");
                }
                assert_eq!(peer.receive(), Event::Closed);
            }
        }
    }
}

#[test]
fn a_bad_crc_hits_one_fpdu_or_says_why_it_cannot() {
    let mut rig = Rig::after_three("--fault bad-crc@2 --fault drop@9");
    assert_eq!(rig.server.receive(), fpdu(send(1)));
    assert!(matches!(rig.server.receive(), Event::Malformed(reason) if reason.starts_with("CRC is")));
    assert_eq!(rig.server.receive(), fpdu(send(3)));
    let out = rig.output();
    assert!(out.contains("#1 client FAULT bad-crc@2 at FPDU 2: flipped bit"), "{out}");
    assert!(
        out.ends_with("3 from clients and 0 from the server, faults: 1, seed: 0\nnever acted: drop@9\n"),
        "{out}"
    );

    let mut rig = Rig::asking("--fault bad-crc@1", [PLAIN; 2]).0;
    let sent = rig.client.send(send(1));
    assert_eq!(rig.server.receive(), fpdu(sent));
    assert!(rig.output().contains("does nothing at FPDU 1: the receiver does not use CRCs"));
}

#[test]
fn a_field_is_changed_under_a_good_crc() {
    let mut rig = Rig::after_three("--fault msn=0x99@2 --fault opcode=5@2 --fault stag@3");
    assert_eq!(rig.server.receive(), fpdu(send(1)));
    assert_eq!(rig.server.receive(), fpdu(send(2).set(Field::Msn, 0x99).set(Field::Opcode, 5)));
    let Event::Fpdu(third) = rig.server.receive() else { panic!("no FPDU") };
    let stag = Frame::raw(&third).get(Field::Stag).unwrap();
    assert!(stag != 0 && third == send(3).set(Field::Stag, stag).ulpdu());

    let rig = Rig::after_three("--fault ulpdu-length=7@1");
    assert_eq!(bytes(&rig.server, 2), [0, 7]);
}

#[test]
fn a_delay_holds_one_direction_and_a_stall_holds_both() {
    for (fault, other_way) in
        [("delay=1000", fpdu(send(1))), ("stall=1000", Event::Silence), ("stall", Event::Silence)]
    {
        let mut rig = Rig::after_three(&format!("--fault {fault}@2"));
        assert_eq!(rig.server.receive(), fpdu(send(1)));
        // The proxy's own line says when the fault has begun.
        rig.proxy.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let _ = rig.server.send(send(1));
        assert_eq!(
            rig.client.receive_within(if other_way == Event::Silence { QUIET } else { PATIENCE }),
            other_way
        );
        assert_eq!(rig.server.receive_within(QUIET), Event::Silence);
        if fault == "stall" {
            assert!(rig.output().contains("connections: 1,"), "the proxy lets go when both ends have");
        }
    }
    for fault in ["delay=300ms", "stall=0.3"] {
        let mut rig = Rig::asking(&format!("--fault {fault}@1"), [CRC; 2]).0;
        let start = Instant::now();
        rig.client.send_all([send(1), send(2)]);
        assert_eq!(rig.server.receive(), fpdu(send(1)));
        assert!(start.elapsed() >= Duration::from_millis(300) && rig.server.receive() == fpdu(send(2)));
    }
}

#[test]
fn a_split_falls_at_any_byte() {
    let wire = send(1).encode(&mut Encoder::new(CRC));
    for at in [1, 19, 622, wire.len() - 1] {
        let mut rig = Rig::after_three(&format!("--fault split={at}:1000@1"));
        assert_eq!(bytes(&rig.server, at), wire[..at]);
        rig.server.stream().set_read_timeout(Some(QUIET / 4)).unwrap();
        assert_eq!(rig.server.stream().read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_eq!(rig.server.receive_within(QUIET / 4), Event::Silence);
    }
    let mut rig = Rig::after_three("--fault split@1+ --fault split=5@2 --fault split=4k@3");
    (1..=3).for_each(|msn| assert_eq!(rig.server.receive(), fpdu(send(msn))));
    assert!(rig.output().contains("split=4k@3 does nothing at FPDU 3: it has only 628 bytes"));
}

#[test]
fn a_terminate_or_a_reset_ends_the_connection_at_its_fpdu() {
    let mut rig = Rig::after_three("--fault terminate=0/2/0x06@2");
    assert_eq!(rig.server.receive(), fpdu(send(1)));
    rig.server.expect_terminate(&[Cause::UNEXPECTED_OPCODE]).unwrap();
    assert!(rig.server.receive() == Event::Closed && rig.server.violations().is_empty());

    let mut rig = Rig::after_three("--fault reset@2");
    assert_eq!([rig.server.receive(), rig.server.receive()], [fpdu(send(1)), Event::Reset]);
    assert_eq!(rig.client.receive(), Event::Reset);
}

#[test]
fn markers_and_crcs_are_added_and_removed_for_each_end() {
    const MARKERS: Framing = Framing { crc: false, markers: true };
    // What the client and the server ask for, and then how each of them sends.
    for (flags, wishes, sends) in [
        ("--add-markers", [PLAIN, PLAIN], [MARKERS, MARKERS]),
        ("--add-markers server", [PLAIN, PLAIN], [PLAIN, MARKERS]),
        ("--remove-markers", [MARKERS, MARKERS], [PLAIN, PLAIN]),
        ("--remove-markers client", [MARKERS, MARKERS], [PLAIN, MARKERS]),
        ("--add-crc", [PLAIN, PLAIN], [CRC, CRC]),
        ("--add-crc server", [PLAIN, PLAIN], [PLAIN, CRC]),
        ("--add-crc client", [PLAIN, PLAIN], [CRC, PLAIN]),
        ("--remove-crc", [CRC, PLAIN], [CRC, PLAIN]),
        ("--remove-crc", [PLAIN, CRC], [PLAIN, CRC]),
        ("--remove-crc server", [CRC, PLAIN], [CRC, PLAIN]),
    ] {
        let (mut rig, settled) = Rig::asking(flags, wishes);
        assert_eq!(settled.map(|settled| settled.send), sends, "{flags}");
        for peer in [&mut rig.client, &mut rig.server] {
            peer.send_all((1..=3).map(send));
        }
        for (peer, (wish, sends)) in [&rig.client, &rig.server].into_iter().zip(wishes.into_iter().zip(sends))
        {
            let mut encoder = Encoder::new(Framing { crc: sends.crc, markers: wish.markers });
            let expected: Vec<u8> = (1..=3).flat_map(|msn| send(msn).encode(&mut encoder)).collect();
            assert_eq!(bytes(peer, expected.len()), expected, "{flags}");
        }
    }
}

#[test]
fn a_new_framing_never_hides_damage() {
    let mut rig = Rig::asking("--add-markers", [CRC; 2]).0;
    let _ = rig.client.send(send(1).set(Field::CrcFlip, 4));
    assert!(matches!(rig.server.receive(), Event::Malformed(reason) if reason.starts_with("CRC is")));

    let mut rig = Rig::asking("--remove-crc", [CRC, PLAIN]).0;
    let _ = rig.client.send(send(1).set(Field::CrcFlip, 4));
    assert_eq!(rig.server.receive(), Event::Reset);
}

#[test]
fn without_faults_every_byte_and_every_ending_passes() {
    let framing = Framing { crc: true, markers: true };
    let (mut rig, mut encoder) = (Rig::asking("", [framing; 2]).0, Encoder::new(framing));
    let flaws = [Field::Pad, Field::CrcFlip, Field::MarkerFlip].map(|field| send(1).set(field, 0xf0));
    let wire =
        [flaws.iter().flat_map(|frame| frame.encode(&mut encoder)).collect(), b"\x01\x00half".to_vec()]
            .concat();
    rig.client.send_bytes(&wire);
    rig.client.close();
    assert_eq!((bytes(&rig.server, wire.len()), rig.server.receive()), (wire, Event::Closed));
    let _ = rig.server.send(send(1));
    assert_eq!(rig.client.receive(), fpdu(send(1)), "the other half stays open");

    let mut rig = Rig::connect("--add-crc --fault drop@1");
    rig.server.send_bytes(b"220 ready");
    rig.client.send_bytes(b"GET /");
    assert!(bytes(&rig.client, 9) == b"220 ready" && bytes(&rig.server, 5) == b"GET /");
    rig.server.reset_on_drop();
    drop(rig.server);
    assert_eq!(rig.client.receive(), Event::Reset);
}

#[test]
fn a_seed_repeats_a_run() {
    let run = |seed: u64| {
        let faults = "--fault drop@30% --fault stag@30% --fault bad-crc@30% --fault drop@server:50%";
        let mut rig = Rig::asking(&format!("--seed {seed} {faults}"), [CRC; 2]).0;
        for peer in [&mut rig.server, &mut rig.client] {
            peer.send_all((1..=30).map(send));
            peer.close();
        }
        [rig.server, rig.client].map(|mut peer| {
            std::iter::repeat_with(|| peer.receive())
                .take_while(|event| *event != Event::Closed)
                .take(31)
                .collect::<Vec<_>>()
        })
    };
    let first = run(7);
    assert!(first.iter().all(|events| (5..30).contains(&events.len())));
    assert!(run(7) == first && run(8) != first);
}

#[test]
fn a_receiver_that_does_not_read_stops_the_sender_and_fills_no_memory() {
    let mut rig = Rig::asking("--fault double@1+", [PLAIN; 2]).0;
    let (before, mut sent) = (rig.proxy.resident_bytes(), 0);
    let wire = Frame::write(RemoteAddress::new(Stag(1), 0), vec![0; 60_000]).encode(&mut Encoder::new(PLAIN));
    let mut lines = rig.proxy.child.stdout.take().unwrap();
    std::thread::spawn(move || std::io::copy(&mut lines, &mut std::io::sink()));
    rig.client.stream().set_write_timeout(Some(QUIET)).unwrap();
    while rig.client.stream().write_all(&wire).is_ok() {
        sent += wire.len();
        assert!(sent < 200 << 20, "the proxy takes all that it is given");
    }
    assert!(rig.proxy.resident_bytes() < before + (4 << 20));
}

#[test]
fn ping_runs_through_it_and_is_recorded_and_reported() {
    let (server, file) = (ping_server("--no-crc"), tempfile::NamedTempFile::new().unwrap());
    let flags = format!(
        "--add-markers server --remove-crc -f split@1+ -f bad-crc@server:9 --pcap {}",
        file.path().display()
    );
    let mut proxy = start(server.address, &flags);
    assert!(proxy.address.ip().is_loopback());
    iwarp(&format!("ping -c -a {} -C 1 -S 3000 -V", proxy.address)).exits(0);
    assert!(iwarp(&format!("ping -c -a {} -C 9", proxy.address)).exits(1).error.contains("CRC is wrong"));
    proxy.signal(Signal::INT);
    let out = output(&mut proxy);
    assert_eq!(proxy.child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    for text in [
        "#1 server framing with this end: CRC off, markers from it",
        "#2 client FPDU 1: Read Request",
        "connections: 2,",
    ] {
        assert!(out.contains(text), "{out}");
    }
    let summary = iwarp(&format!("decode --json {}", file.path().display())).exits(0).json().pop().unwrap();
    assert!(summary["connections"] == 4 && summary["violation_count"] == 1, "{summary}");
}

#[test]
fn its_hint_for_letting_others_in_has_the_port_that_the_flag_needs() {
    let mut proxy = Server::start(command("proxy --listen 0 --to 0").stderr(Stdio::piped()));
    let hint = BufReader::new(proxy.child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(hint.contains(&format!("--listen 0.0.0.0:{} ", proxy.address.port())), "{hint}");
}

#[test]
fn mistakes_are_explained() {
    assert!(iwarp("proxy --to 1 --fault lose@1").exits(2).error.contains("\"lose\" is not a fault"));
    assert!(iwarp("proxy --listen 0 --to 10.0.0.2").exits(1).error.contains("--to: give a host and a port"));
    let conflict = iwarp("proxy --listen 0 --to 1 --add-crc --remove-crc server").exits(1).error;
    assert!(conflict.contains("--add-crc and --remove-crc both name the server"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let itself = [listener.local_addr().unwrap()];
    assert!(
        iwarp_harness::proxy::Proxy::new(listener, itself).unwrap_err().to_string().contains("to itself")
    );

    let mut child = command("proxy --listen 0 --to 0 -n 1 --json").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines =
        serde_json::Deserializer::from_reader(child.stdout.take().unwrap()).into_iter::<serde_json::Value>();
    let mut next = || lines.next().unwrap().unwrap();
    let client = Peer::connect(next()["address"].as_str().unwrap().parse().unwrap());
    // The reset may come before connecting has returned.
    assert!(
        client.is_err() || client.is_ok_and(|mut client| client.receive_within(PATIENCE) == Event::Reset)
    );
    assert!(
        next()["type"] == "connected"
            && next()["text"].as_str().unwrap().contains("cannot connect to 127.0.0.1:0")
    );
    assert!(next()["failures"] == 1 && child.wait().unwrap().code() == Some(1));
}
