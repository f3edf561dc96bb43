//! One stream under a pretend clock, against a scripted peer: waiting Sends, busy memory, heartbeats and closing.

use std::io::ErrorKind;
use std::time::Duration;

use iwarp_harness::{Field, Frame};
use iwarp_mpa::{Decoder, Encoder, Framing, Negotiated, Rtr};
use iwarp_rdmap::{
    Atomic, Cause, Config, Ending, MAX_READ_AHEAD, Opcode, Operation, RemoteAddress, Segment, Terminate,
    Timeout,
};
use iwarp_tests::endpoint::pattern;
use iwarp_tests::sim::{End, OPEN, Pipe, Wire};

const TIMEOUT: Duration = Duration::from_secs(8);
const ONE_PIECE: usize = 1 << 20;
const SINK: RemoteAddress = RemoteAddress::new(iwarp_ddp::Stag(1), 0);
const SEND: Operation = Operation::Send { solicited: false, invalidate: None };

/// A stream whose Sends may wait for ever, and the two pipes to its peer.
struct Rig {
    end: End,
    input: Pipe,
    output: Pipe,
    encoder: Encoder,
    decoder: Decoder,
    sends: u64,
}

/// The initiator's view and the responder's.
fn negotiate(rtr: Option<Rtr>) -> [Negotiated; 2] {
    let mut config = iwarp_mpa::Config::default();
    config.rtr = rtr.into_iter().collect();
    let request = config.request(&[]).unwrap();
    let (reply, responder) = config.accept(&request, &[]).unwrap();
    [config.conclude(&request, &reply).unwrap(), responder]
}

impl Rig {
    fn new() -> Self {
        Self::with(negotiate(None)[0], Duration::MAX)
    }

    fn with(negotiated: Negotiated, receive_wait: Duration) -> Self {
        let mut config = Config::default();
        (config.receive_wait, config.close_timeout) = (receive_wait, TIMEOUT);
        Self {
            end: End::new(negotiated, config, vec![0; 20_000]),
            input: Pipe::default(),
            output: Pipe { capacity: usize::MAX, ..Pipe::default() },
            encoder: Encoder::new(negotiated.receive),
            decoder: Decoder::new(negotiated.send),
            sends: 0,
        }
    }

    fn run(&mut self) {
        let wire =
            &mut Wire { input: &mut self.input, output: &mut self.output, quantum: usize::MAX, mss: 1460 };
        while self.end.turn(wire) {}
    }

    fn arrive(&mut self, frame: Frame) {
        self.input.bytes.extend(frame.encode(&mut self.encoder));
        self.run();
    }

    fn arrive_send(&mut self, payload: &[u8]) {
        self.sends += 1;
        self.arrive(Frame::send(payload).set(Field::Msn, self.sends));
    }

    fn post(&mut self, operation: Operation, bytes: &[u8]) {
        self.end.post(operation, false, bytes.to_vec(), ONE_PIECE);
        self.run();
    }

    fn post_receive(&mut self, len: usize) {
        self.end.post_receive(len, ONE_PIECE);
        self.run();
    }

    fn close(&mut self) {
        self.end.stream.close(&mut self.end.host);
        self.run();
    }

    /// Lets time pass, and serves each deadline on the way.
    fn pass(&mut self, time: Duration) {
        let until = self.end.host.now + time;
        while self.end.stream.deadline().is_some_and(|at| at <= until) {
            self.end.wait();
            self.run();
        }
        self.end.host.now = until;
    }

    /// The ULPDUs that the stream has sent since the last call.
    fn sent(&mut self) -> Vec<Vec<u8>> {
        let mut ulpdus = Vec::new();
        while let Some(fpdu) = self.decoder.peek(self.output.bytes.make_contiguous()) {
            let len = fpdu.wire().len();
            ulpdus.push(fpdu.to_vec());
            self.decoder.advance(len);
            self.output.bytes.drain(..len);
        }
        ulpdus
    }

    fn sent_lines(&mut self) -> Vec<String> {
        self.sent().iter().map(|ulpdu| Segment::parse(ulpdu).unwrap().to_string()).collect()
    }

    /// The Terminate that the stream has sent last.
    fn sent_terminate(&mut self) -> Terminate {
        let ulpdu = self.sent().pop().expect("something was sent");
        let segment = Segment::parse(&ulpdu).unwrap();
        assert_eq!(segment.opcode(), Some(Opcode::Terminate));
        Terminate::from_bytes(segment.payload)
    }

    fn received(&self) -> Vec<&[u8]> {
        let done = self.end.host.received.iter();
        done.map(|(work, outcome)| &work.bytes[..outcome.unwrap().len as usize]).collect()
    }

    fn ending(&self) -> Option<&Ending> {
        self.end.host.ending.as_ref()
    }
}

#[test]
fn responses_pass_a_waiting_send_and_nothing_else_does() {
    // The responder may send only once it has heard the initiator, and a Send that waits must count.
    for negotiated in negotiate(None) {
        let mut rig = Rig::with(negotiated, Duration::MAX);
        rig.arrive_send(b"first");
        rig.arrive(Frame::write(OPEN, [9]));
        rig.arrive(Frame::read(SINK, 1, OPEN).set(Field::Msn, 1));
        rig.arrive_send(b"second");
        assert!(rig.end.stream.is_stalled() && !rig.end.stream.wants_read());

        rig.post(Operation::Read(OPEN), &[0; 4]);
        rig.post(Operation::Atomic(OPEN, Atomic::fetch_add(1)), &[0; 8]);
        assert_eq!(rig.sent().len(), 2);
        rig.arrive(Frame::read_response(SINK, b"read"));
        rig.arrive(
            Frame::untagged(Opcode::AtomicResponse, [0; 12]).set(Field::Msn, 1).set(Field::OriginalId, 2),
        );
        assert_eq!((rig.end.host.sent.len(), &*rig.end.host.sent[0].0.bytes), (2, &b"read"[..]));
        assert!(rig.end.host.memory[0] == 0 && rig.sent().is_empty() && !rig.end.stream.wants_read());

        rig.post_receive(9);
        assert_eq!((rig.received(), rig.end.host.memory[0]), (vec![&b"first"[..]], 9));
        assert_eq!(rig.sent()[0].last(), Some(&9));
        rig.post_receive(9);
        assert_eq!(rig.received(), [&b"first"[..], b"second"]);
    }
}

#[test]
fn a_response_beyond_the_bound_ends_the_stream_unless_receives_make_room() {
    for posts_receives in [false, true] {
        let (mut rig, payload) = (Rig::new(), pattern(60_000));
        rig.post(Operation::Read(OPEN), &[0; 4]);
        while rig.input.bytes.is_empty() {
            rig.arrive_send(&payload);
        }
        assert!((rig.sends as usize * 60_020).abs_diff(MAX_READ_AHEAD) < 1 << 16);
        rig.arrive(Frame::read_response(SINK, b"read"));
        rig.pass(TIMEOUT * 7 / 8);
        assert!(rig.ending().is_none() && rig.end.host.sent.is_empty());
        if posts_receives {
            (0..3).for_each(|_| rig.post_receive(60_000));
            rig.pass(TIMEOUT * 10);
            assert!(rig.ending().is_none() && rig.end.host.sent[0].1.is_ok());
            (3..rig.sends).for_each(|_| rig.post_receive(60_000));
            assert!(rig.received() == vec![&payload[..]; rig.sends as usize]);
        } else {
            rig.pass(TIMEOUT / 8);
            assert_eq!(rig.sent_terminate().cause(), Cause::NO_BUFFER);
        }
    }
}

/// Each way for a connection to go, how it ends if all that came before is received, and how it ends if not.
type Departure = (fn(&mut Rig), fn(&Ending) -> bool, fn(&Ending) -> bool);

fn is_no_buffer(ending: &Ending) -> bool {
    matches!(ending, Ending::Violation(terminate) if terminate.cause() == Cause::NO_BUFFER)
}

fn is_error(ending: &Ending, kind: ErrorKind) -> bool {
    matches!(ending, Ending::Transport(error) if error.kind() == kind)
}

const DEPARTURES: [Departure; 5] = [
    (|rig| rig.input.closed = true, |ending| matches!(ending, Ending::Closed), is_no_buffer),
    (Rig::close, |ending| matches!(ending, Ending::TimedOut(Timeout::Close)), is_no_buffer),
    (
        |rig| rig.input.reset = true,
        |ending| is_error(ending, ErrorKind::ConnectionReset),
        |ending| is_error(ending, ErrorKind::ConnectionReset),
    ),
    (
        |rig| {
            rig.arrive(Frame::terminate(Cause::BOUNDS).set(Field::Msn, 1));
            rig.input.closed = true;
        },
        |ending| matches!(ending, Ending::Terminated(_)),
        |ending| matches!(ending, Ending::Terminated(_)),
    ),
    (
        |rig| {
            rig.output.reset = true;
            rig.post(SEND, b"refused");
        },
        |ending| is_error(ending, ErrorKind::BrokenPipe),
        |ending| is_error(ending, ErrorKind::BrokenPipe),
    ),
];

#[test]
fn a_slow_reader_gets_all_that_came_before_the_connection_went() {
    for (depart, is_right_ending, _) in DEPARTURES {
        let mut rig = Rig::new();
        rig.post_receive(1);
        (0..6).for_each(|n| rig.arrive_send(&[n]));
        rig.pass(TIMEOUT * 10);
        depart(&mut rig);
        rig.run();
        for _ in 1..6 {
            rig.pass(TIMEOUT * 7 / 8);
            rig.post_receive(1);
        }
        // A connection that refuses writes has no more input to give either.
        rig.input.closed |= rig.output.reset;
        rig.run();
        rig.pass(TIMEOUT * 2);
        assert_eq!(rig.received(), [[0], [1], [2], [3], [4], [5]]);
        assert!(rig.ending().is_some_and(is_right_ending), "{:?}", rig.ending());
        rig.end.assert_all_work_is_back();
    }
}

#[test]
fn a_send_that_is_never_received_after_the_connection_went_is_an_error() {
    for (depart, _, is_right_ending) in DEPARTURES {
        let mut rig = Rig::new();
        rig.arrive_send(b"lost");
        depart(&mut rig);
        rig.run();
        rig.pass(TIMEOUT);
        assert!(rig.ending().is_some_and(is_right_ending), "{:?}", rig.ending());
        if rig.ending().is_some_and(is_no_buffer) {
            assert_eq!(rig.sent_terminate().cause(), Cause::NO_BUFFER);
        }
        rig.pass(TIMEOUT * 2);
        rig.end.assert_all_work_is_back();
    }
}

#[test]
fn a_close_and_an_abort_go_on_while_the_peer_takes_bytes() {
    for abort in [false, true] {
        let mut rig = Rig::new();
        rig.output.capacity = 0;
        rig.post(SEND, &[1; 1000]);
        if abort {
            rig.end.stream.abort(&mut rig.end.host, None)
        } else {
            rig.close()
        }
        while !rig.output.closed {
            rig.pass(TIMEOUT * 7 / 8);
            assert!(!rig.end.stream.is_finished());
            rig.output.capacity += 200;
            rig.run();
        }
        assert_eq!(rig.sent_lines()[0], "Send QN=0 MSN=1 len=1000");
        for _ in 0..3 {
            rig.pass(TIMEOUT * 7 / 8);
            rig.end.stream.postpone_close(rig.end.host.now);
        }
        rig.pass(TIMEOUT * 7 / 8);
        assert!(!rig.end.stream.is_finished());
        rig.pass(TIMEOUT / 8);
        assert!(rig.end.stream.is_finished());
    }
}

#[test]
fn busy_memory_pauses_one_direction_and_nothing_passes_it() {
    let mut rig = Rig::new();
    rig.end.host.lender.busy_after.set(Some(0));
    rig.arrive(Frame::atomic(1, OPEN, Atomic::fetch_add(1)).set(Field::Msn, 1));
    rig.arrive(Frame::write(OPEN, 5u64.to_ne_bytes()));
    assert!(rig.end.stream.is_paused() && !rig.end.stream.wants_read());
    rig.post(SEND, b"");
    assert_eq!(rig.sent_lines(), ["Send QN=0 MSN=1 len=0"]);

    rig.post(SEND, b"busy");
    assert!(!rig.end.stream.wants_write() && rig.sent().is_empty());
    rig.close();
    rig.pass(TIMEOUT * 10);
    rig.end.host.lender.busy_after.set(None);
    rig.run();
    assert_eq!(
        rig.sent_lines()[..2],
        ["Send QN=0 MSN=2 len=4", "Atomic Response QN=3 MSN=1 id=1 original=0x0"]
    );
    assert!(!rig.end.stream.is_paused() && rig.end.host.memory[..8] == 5u64.to_ne_bytes());
}

#[test]
fn a_heartbeat_has_no_completion_and_never_parts_a_write_from_its_immediate_data() {
    let mut rig = Rig::new();
    rig.output.capacity = 0;
    rig.post(Operation::Write(OPEN), b"abc");
    rig.post(Operation::Immediate { write: None, data: 1, solicited: false }, b"");
    rig.post(SEND, b"");
    (1..=2).for_each(|progress| rig.end.stream.heartbeat(progress));
    rig.output.capacity = usize::MAX;
    rig.run();
    let expected = [
        "Write STag=0x00000011 TO=0x1000 len=3",
        "Immediate Data QN=0 MSN=1 data=0x1",
        "Write STag=0x00000002 TO=0x2 len=0",
        "Send QN=0 MSN=2 len=0",
    ];
    assert_eq!((rig.sent_lines(), rig.end.host.sent.len()), (expected.map(String::from).into(), 3));
}

#[test]
fn heartbeats_do_not_keep_their_own_sides_close_going() {
    let mut rig = Rig::new();
    rig.post(Operation::Read(OPEN), &[0]);
    rig.close();
    for progress in 0..8 {
        rig.end.stream.heartbeat(progress);
        rig.run();
        rig.pass(TIMEOUT / 8);
    }
    assert!(rig.sent().len() > 8 && matches!(rig.ending(), Some(Ending::TimedOut(Timeout::Close))));
}

/// RFC 6581 9.3
#[test]
fn an_rtr_that_times_out_gets_a_terminate() {
    for negotiated in negotiate(Some(Rtr::Read)) {
        let mut rig = Rig::with(negotiated, Duration::ZERO);
        rig.run();
        rig.pass(Config::default().rtr_timeout);
        assert_eq!(rig.sent_terminate().cause().numbers(), (2, 0, 5));
        assert!(matches!(rig.ending(), Some(Ending::TimedOut(Timeout::Rtr))) && rig.end.stream.is_finished());
    }
}

#[test]
fn a_refused_send_gives_its_size_and_that_of_the_receive() {
    let cases = [
        (None, 100, "a Send of 100 bytes found no receive", "a Send of 100 bytes found no receive"),
        (Some(64), 100, "a Send of 100 bytes found a receive of 64", "100 bytes found a shorter receive"),
        (
            Some(64),
            40,
            "at least 80 bytes found a receive of 64",
            "at least 80 bytes found a shorter receive",
        ),
    ];
    for (receive_len, segment_len, ours, theirs) in cases {
        let mut rig = Rig::with(negotiate(None)[0], Duration::ZERO);
        receive_len.inspect(|len| rig.post_receive(*len));
        Frame::send([0; 100])
            .set(Field::Msn, 1)
            .segments(segment_len)
            .into_iter()
            .for_each(|f| rig.arrive(f));
        let sent = rig.sent_terminate();
        let Some(Ending::Violation(kept)) = rig.ending() else { panic!("{:?}", rig.ending()) };
        assert!(kept.to_string().ends_with(ours) && sent.to_string().ends_with(theirs), "{kept:?} {sent:?}");
        assert_eq!((kept.misfit().unwrap().receive_len, kept), (receive_len, &sent));
    }
}

#[test]
fn the_last_word_of_a_write_travels_in_one_segment() {
    for (len, piece) in (1430..1460).flat_map(|len| [(len, 100), (len, ONE_PIECE)]) {
        let mut rig = Rig::new();
        rig.end.post(Operation::Write(OPEN), false, pattern(len), piece);
        rig.run();
        let payloads =
            Vec::from_iter(rig.sent().iter().map(|ulpdu| Segment::parse(ulpdu).unwrap().payload.to_vec()));
        assert!(payloads.concat() == pattern(len) && payloads.last().unwrap().len() >= 8, "{len} bytes");
    }
}

#[test]
fn the_last_word_of_a_write_that_is_placed_as_it_arrives_lands_whole() {
    let mut negotiated = negotiate(None)[0];
    negotiated.receive = Framing::default();
    let mut rig = Rig::with(negotiated, Duration::ZERO);
    let wire = Frame::write(OPEN, [1; 20_000]).encode(&mut rig.encoder);
    let (start, end) = wire.split_at(19_900);
    for bytes in [start].into_iter().chain(end.chunks(1)) {
        rig.input.bytes.extend(bytes);
        rig.run();
        let memory = &rig.end.host.memory;
        assert!(memory[0] == 1 && (memory[19_992..] == [0; 8] || *memory == [1; 20_000]));
    }
    assert!(rig.end.host.memory == [1; 20_000]);
}
