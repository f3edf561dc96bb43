//! Seeded traffic between two ends that keep the rules, with true TCP acknowledgments.

use std::collections::VecDeque;

use fastrand::Rng;
use iwarp_capture::Side;
use iwarp_harness::{Config, Field, Frame, RemoteAddress, Stag};
use iwarp_mpa::{Encoder, Framing};

use super::{AT, RAW_IP, pcap};

const DEPTH: u16 = 2;
const STEPS: usize = 60;

/// All but the first can be mistaken for headers or markers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Payload {
    Random,
    Zeros,
    /// Little-endian numbers a little over 6 end in the control bytes of a Write.
    Floats,
    /// Whole FPDUs: with CRCs as a capture file has them, and without as a stream has.
    Fpdus,
}

impl Payload {
    pub(super) const ALL: [Self; 4] = [Self::Random, Self::Zeros, Self::Floats, Self::Fpdus];

    fn make(self, len: usize, crc: bool, rng: &mut Rng) -> Vec<u8> {
        let mut encoder = Encoder::new(Framing { crc, markers: false });
        let mut piece = || match self {
            Self::Random => rng.u64(..).to_le_bytes().to_vec(),
            Self::Zeros => vec![0; 64],
            Self::Floats => vec![rng.u8(..3), rng.u8(..), 0xc1, 0x40],
            Self::Fpdus => {
                let packet_headers = vec![1; if crc { 72 } else { 0 }];
                [packet_headers, Frame::write(AT, vec![7; rng.usize(..300)]).encode(&mut encoder)].concat()
            }
        };
        std::iter::repeat_with(&mut piece).flatten().take(len).collect()
    }
}

#[derive(Clone)]
pub(super) struct Packet {
    pub(super) side: Side,
    /// When it was sent, by a true clock.
    pub(super) time: i64,
    seq: u32,
    ack: Option<u32>,
    syn: bool,
    data: Vec<u8>,
}

impl Packet {
    pub(super) fn ip(&self) -> Vec<u8> {
        let [from, to] = if self.side == Side::Client { [1, 2] } else { [2, 1] };
        let flags = u8::from(self.syn) << 1 | u8::from(self.ack.is_some()) << 4;
        [
            &[0x45, 0][..],
            &(40 + self.data.len() as u16).to_be_bytes(),
            &[0, 0, 0x40, 0, 64, 6, 0, 0],
            &[from; 4],
            &[to; 4],
            &[200 / from, 7, 200 / to, 7],
            &self.seq.to_be_bytes(),
            &self.ack.unwrap_or(0).to_be_bytes(),
            &[0x50, flags, 255, 255, 0, 0, 0, 0],
            &self.data,
        ]
        .concat()
    }
}

pub(super) fn capture(packets: &[Packet], snap: usize) -> Vec<u8> {
    pcap(0xa1b2_c3d4, u32::to_le_bytes, RAW_IP, snap, &packets.iter().map(Packet::ip).collect::<Vec<_>>())
}

struct End {
    encoder: Encoder,
    seq: u32,
    ack: Option<u32>,
    /// The next MSN of the queues for Sends and Read Requests.
    msn: [u64; 2],
    /// The lengths of its Reads: those that the peer has yet to hear of, and those that it has.
    reads: [VecDeque<u32>; 2],
    /// Its Reads whose responses it has not heard, and how many of those have been sent.
    outstanding: (u16, u16),
}

pub(super) struct Traffic {
    pub(super) packets: Vec<Packet>,
    pub(super) fpdus: u64,
    rng: Rng,
    ends: [End; 2],
    payload: Payload,
    /// Each FPDU has a TCP segment of its own.
    pub(super) aligned: bool,
}

impl Traffic {
    /// A handshake and MPA startup.
    pub(super) fn start(seed: u64, framing: Framing, payload: Payload) -> Self {
        let mut rng = Rng::with_seed(seed);
        let ends = [(); 2].map(|()| End {
            encoder: Encoder::new(framing),
            seq: if rng.bool() { rng.u32(..) } else { u32::MAX - rng.u32(..9000) },
            ack: None,
            msn: [1; 2],
            reads: Default::default(),
            outstanding: (0, 0),
        });
        let mut traffic = Self { packets: Vec::new(), fpdus: 0, aligned: rng.bool(), rng, ends, payload };
        let mut config = Config::default();
        (config.crc, config.markers, config.rtr) = (framing.crc, framing.markers, Default::default());
        (config.ird, config.ord) = (DEPTH, DEPTH);
        let request = config.request(&[9; 40]).unwrap();
        let reply = config.accept(&request, b"").unwrap().0;
        for (side, data) in [
            (Side::Client, vec![]),
            (Side::Server, vec![]),
            (Side::Client, request.encode()),
            (Side::Server, reply.encode()),
        ] {
            traffic.packet(side, data.is_empty(), &data);
            traffic.hear(side.peer());
        }
        traffic
    }

    pub(super) fn lawful(seed: u64, framing: Framing, payload: Payload) -> Self {
        let mut traffic = Self::start(seed, framing, payload);
        traffic.talk();
        traffic
    }

    pub(super) fn aligned(seed: u64, framing: Framing, payload: Payload) -> Self {
        let mut traffic = Self { aligned: true, ..Self::start(seed, framing, payload) };
        traffic.talk();
        traffic
    }

    /// Both ends Send, Write and Read for a while. The client goes first.
    pub(super) fn talk(&mut self) {
        self.send(Side::Client, vec![Frame::write(AT, "first")]);
        self.hear(Side::Server);
        for _ in 0..STEPS {
            let side = if self.rng.bool() { Side::Client } else { Side::Server };
            if self.rng.bool() {
                self.hear(side);
            }
            self.step(side);
        }
    }

    fn step(&mut self, side: Side) {
        let len = if self.rng.bool() { self.rng.usize(..100) } else { self.rng.usize(..4000) };
        let (sink, crc) = (RemoteAddress::new(Stag(8), 64), self.ends[0].encoder.framing().crc);
        let [client, server] = &mut self.ends;
        let (end, peer) = if side == Side::Client { (client, server) } else { (server, client) };
        let message = match self.rng.u8(..6) {
            0 => return self.packet(side, false, &[]),
            1 | 2 if !peer.reads[1].is_empty() => {
                peer.outstanding.1 += 1;
                let len = peer.reads[1].pop_front().unwrap();
                Frame::read_response(sink, self.payload.make(len as usize, crc, &mut self.rng))
            }
            2 | 3 if end.outstanding.0 < DEPTH => {
                end.reads[0].push_back(len as u32);
                (end.outstanding.0, end.msn[1]) = (end.outstanding.0 + 1, end.msn[1] + 1);
                Frame::read(sink, len as u32, AT).set(Field::Msn, end.msn[1] - 1)
            }
            4 => {
                end.msn[0] += 1;
                Frame::send(self.payload.make(len, crc, &mut self.rng)).set(Field::Msn, end.msn[0] - 1)
            }
            _ => Frame::write(AT, self.payload.make(len, crc, &mut self.rng)),
        };
        self.send(side, message.segments(1400));
    }

    pub(super) fn send(&mut self, side: Side, frames: Vec<Frame>) {
        self.fpdus += frames.len() as u64;
        let fpdus: Vec<_> =
            frames.iter().map(|frame| frame.encode(&mut self.ends[side as usize].encoder)).collect();
        let mss = self.rng.usize(300..1460);
        let segments =
            if self.aligned { fpdus } else { fpdus.concat().chunks(mss).map(<[u8]>::to_vec).collect() };
        segments.iter().for_each(|segment| self.packet(side, false, segment));
    }

    /// From now on `side` breaks RFC 5044 4.3.
    pub(super) fn stop_sending_markers(&mut self, side: Side) {
        let encoder = &mut self.ends[side as usize].encoder;
        *encoder = Encoder::new(Framing { markers: false, ..encoder.framing() });
    }

    /// All that the peer has sent reaches `side`.
    fn hear(&mut self, side: Side) {
        let peer = &mut self.ends[side.peer() as usize];
        let ([unheard, heard], seq) = (&mut peer.reads, peer.seq);
        heard.append(unheard);
        let end = &mut self.ends[side as usize];
        (end.ack, end.outstanding) = (Some(seq), (end.outstanding.0 - end.outstanding.1, 0));
    }

    fn packet(&mut self, side: Side, syn: bool, data: &[u8]) {
        let (end, time) = (&mut self.ends[side as usize], self.packets.len() as i64);
        self.packets.push(Packet { side, time, seq: end.seq, ack: end.ack, syn, data: data.to_vec() });
        end.seq = end.seq.wrapping_add(data.len() as u32 + u32::from(syn));
    }
}
