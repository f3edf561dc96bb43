//! Sorts a capture's packets into connections, and has each explained.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::Duration;

use crate::file::{self, Error, Frame};
use crate::packet::{self, Packet, Skipped};
use crate::reassembly::{Piece, Reassembly, Run};
use crate::{Conversation, Item, Note, Side, Violation};

/// Beyond this many TCP connections, or this many bytes held for them, the longest idle half is dropped.
const MAX_CONNECTIONS: usize = 65_536;
const MAX_HELD: usize = 256 * 1024 * 1024;
const MAX_LINK_TYPES: usize = 256;

/// An [`Item`] and where in the capture it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The number of the packet that completed it, from 1, as Wireshark counts.
    pub frame: u64,
    /// That packet's time since the first.
    pub time: Duration,
    /// The number of its iWARP connection, from 1, and its sender. `None` for a note on the file.
    pub source: Option<(u64, Side)>,
    /// What was found.
    pub item: Item<'a>,
    /// The rules that it breaks.
    pub violations: &'a [Violation],
}

/// The totals of a capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Packets of any kind.
    pub frames: u64,
    /// Packets that the snap length cut short.
    pub snapped_frames: u64,
    /// iWARP connections.
    pub connections: u64,
    /// FPDUs.
    pub fpdus: u64,
    /// Violations.
    pub violations: u64,
}

/// Reads a pcap or pcapng capture, gzipped or not, and shows `each` what is in it, in order. Memory does
/// not grow with the file. A damaged or cut-off file is decoded as far as it goes, and ends in a note.
pub fn decode(
    input: impl Read,
    mut each: impl FnMut(&Record<'_>) -> io::Result<()>,
) -> Result<Summary, Error> {
    let output = Output { each: &mut each, error: None, summary: Summary::default(), time: Duration::ZERO };
    let mut decoder =
        Decoder { output, connections: HashMap::new(), held: 0, start: None, unknown_links: HashSet::new() };
    let ending = file::read(input, |frame| {
        decoder.frame(&frame);
        decoder.output.error.take().map_or(Ok(()), Err)
    })?;
    if let Some(note) = ending {
        decoder.output.show(None, Item::Note(note), &[]);
    }
    let mut connections: Vec<_> = decoder.connections.into_values().collect();
    connections.sort_by_key(|connection| connection.last_frame);
    connections.into_iter().for_each(|connection| connection.finish(&mut decoder.output));
    decoder.output.error.map_or(Ok(decoder.output.summary), |error| Err(Error::Output(error)))
}

struct Output<'a> {
    each: &'a mut dyn FnMut(&Record<'_>) -> io::Result<()>,
    error: Option<io::Error>,
    summary: Summary,
    time: Duration,
}

impl Output<'_> {
    fn show(&mut self, source: Option<(u64, Side)>, item: Item<'_>, violations: &[Violation]) {
        self.summary.fpdus += u64::from(matches!(item, Item::Fpdu(_)));
        self.summary.violations += violations.len() as u64;
        if self.error.is_none() {
            self.error = (self.each)(&Record {
                frame: self.summary.frames,
                time: self.time,
                source,
                item,
                violations,
            })
            .err();
        }
    }
}

struct Decoder<'a> {
    output: Output<'a>,
    /// Keyed by the two addresses in order.
    connections: HashMap<(SocketAddr, SocketAddr), Box<Connection>>,
    held: usize,
    start: Option<Duration>,
    unknown_links: HashSet<i32>,
}

impl Decoder<'_> {
    fn frame(&mut self, frame: &Frame<'_>) {
        self.output.summary.frames += 1;
        self.output.summary.snapped_frames += u64::from(frame.len > frame.bytes.len());
        self.output.time = frame.time.saturating_sub(*self.start.get_or_insert(frame.time));
        match packet::parse(frame) {
            Ok(packet) => self.packet(&packet),
            Err(Skipped::UnknownLinkType) if self.unknown_links.len() < MAX_LINK_TYPES => {
                if self.unknown_links.insert(frame.link_type) {
                    self.output.show(None, Item::Note(Note::UnknownLinkType(frame.link_type)), &[]);
                }
            }
            Err(_) => {}
        }
    }

    fn packet(&mut self, packet: &Packet<'_>) {
        let key = (packet.from.min(packet.to), packet.from.max(packet.to));
        let connection = self.connections.entry(key).or_insert_with(|| Connection::new(packet));
        self.held -= connection.held_bytes();
        if connection.is_replaced_by(packet) {
            std::mem::replace(connection, Connection::new(packet)).finish(&mut self.output);
        }
        connection.packet(packet, &mut self.output);
        self.held += connection.held_bytes();
        if self.connections.len() > MAX_CONNECTIONS || self.held > MAX_HELD {
            self.make_room();
        }
    }

    #[cold]
    fn make_room(&mut self) {
        let mut by_age: Vec<_> =
            self.connections.iter().map(|(key, connection)| (connection.last_frame, *key)).collect();
        by_age.sort_unstable();
        for (_, key) in &by_age[..by_age.len().div_ceil(2)] {
            let Some(mut connection) = self.connections.remove(key) else { continue };
            self.held -= connection.held_bytes();
            if !connection.closed {
                connection.note(Side::Client, Note::Forgotten, &mut self.output);
            }
            connection.finish(&mut self.output);
        }
    }
}

struct Connection {
    name: Name,
    first_seq: Option<u32>,
    streams: [Reassembly; 2],
    conversation: Conversation,
    last_frame: u64,
    closed: bool,
}

/// A connection gets its number, and its heading, with its first item.
struct Name {
    client: SocketAddr,
    server: SocketAddr,
    number: Option<u64>,
}

impl Name {
    fn show(&mut self, output: &mut Output<'_>, side: Side, item: Item<'_>, violations: &[Violation]) {
        let Self { client, server, number } = self;
        let number = *number.get_or_insert_with(|| {
            output.summary.connections += 1;
            let number = output.summary.connections;
            output.show(
                Some((number, Side::Client)),
                Item::Connection { client: *client, server: *server },
                &[],
            );
            number
        });
        output.show(Some((number, side)), item, violations);
    }
}

impl Connection {
    fn new(Packet { from, to, tcp, .. }: &Packet<'_>) -> Box<Self> {
        let from_client = if tcp.syn() { !tcp.ack() } else { from.port() > to.port() };
        let (client, server) = if from_client { (*from, *to) } else { (*to, *from) };
        let conversation = if tcp.syn() { Conversation::new() } else { Conversation::mid_stream() };
        let first_seq = Some(tcp.sequence_number()).filter(|_| tcp.syn() && from_client);
        let name = Name { client, server, number: None };
        Box::new(Self {
            name,
            first_seq,
            streams: Default::default(),
            conversation,
            last_frame: 0,
            closed: false,
        })
    }

    /// Whether the same ports are being used for a new connection.
    fn is_replaced_by(&self, Packet { tcp, .. }: &Packet<'_>) -> bool {
        let used = self.first_seq.is_some() || self.closed || self.conversation.is_iwarp();
        tcp.syn() && !tcp.ack() && used && self.first_seq != Some(tcp.sequence_number())
    }

    fn held_bytes(&self) -> usize {
        self.streams.iter().map(Reassembly::held_bytes).sum::<usize>() + self.conversation.held_bytes()
    }

    fn packet(&mut self, Packet { from, tcp, snapped, .. }: &Packet<'_>, output: &mut Output<'_>) {
        self.last_frame = output.summary.frames;
        let side = if *from == self.name.client { Side::Client } else { Side::Server };
        if tcp.rst() {
            if !std::mem::replace(&mut self.closed, true) {
                self.note(side, Note::Reset, output);
            }
            return;
        }
        let seq = tcp.sequence_number().wrapping_add(tcp.syn().into());
        if tcp.syn() {
            self.streams[side as usize].start(seq);
        }
        if tcp.ack() {
            let ack = tcp.acknowledgment_number();
            if tcp.syn() || self.first_seq.is_some() && side == Side::Client {
                self.streams[side.peer() as usize].start(ack);
            }
            let unseen =
                self.with_stream(side.peer(), output, |stream, mut out| stream.acknowledged(ack, &mut out));
            if unseen && !tcp.payload().is_empty() {
                self.conversation.doubt();
            }
        }
        let run = Run { data: tcp.payload(), snapped: *snapped, fin: tcp.fin() };
        self.with_stream(side, output, |stream, mut out| stream.push(seq, run, &mut out));
        self.closed |= tcp.fin();
    }

    fn with_stream<R>(
        &mut self,
        side: Side,
        output: &mut Output<'_>,
        f: impl FnOnce(&mut Reassembly, &mut dyn FnMut(Piece<'_>)) -> R,
    ) -> R {
        let Self { name, conversation, streams, .. } = self;
        let mut show =
            |side: Side, item: Item<'_>, violations: &[Violation]| name.show(output, side, item, violations);
        f(&mut streams[side as usize], &mut |piece| match piece {
            Piece::Data(bytes) => conversation.feed(side, bytes, &mut show),
            Piece::Gap(len) => conversation.skip(side, len, false, &mut show),
            Piece::Snapped(len) => conversation.skip(side, len, true, &mut show),
            Piece::Fin => {
                conversation.finish(side, &mut show);
                if conversation.is_iwarp() {
                    show(side, Item::Note(Note::Fin), &[]);
                }
            }
        })
    }

    fn note(&mut self, side: Side, note: Note, output: &mut Output<'_>) {
        if self.conversation.is_iwarp() {
            self.name.show(output, side, Item::Note(note), &[]);
        }
    }

    fn finish(mut self: Box<Self>, output: &mut Output<'_>) {
        for side in [Side::Client, Side::Server] {
            self.with_stream(side, output, |stream, mut out| stream.flush(&mut out));
            self.conversation
                .finish(side, |side, item, violations| self.name.show(output, side, item, violations));
        }
    }
}
