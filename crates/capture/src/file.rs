//! Reads packets from pcap and pcapng.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use crate::Note;
use crate::input::Input;

/// No capture tool writes a record this long.
const MAX_RECORD_LEN: usize = 32 * 1024 * 1024;
const MAX_INTERFACES: usize = 65_536;

// The magic numbers of pcap.
const MICROSECONDS: u32 = 0xa1b2_c3d4;
const NANOSECONDS: u32 = 0xa1b2_3c4d;
const KUZNETZOV: u32 = 0xa1b2_cd34;

// The blocks of pcapng, and two options of an interface.
const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const TIMESTAMP_RESOLUTION: u16 = 9;
const TIMESTAMP_OFFSET: u16 = 14;

/// Why a capture could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Reading failed.
    #[error("{0}")]
    Read(io::Error),
    /// The caller's closure failed.
    #[error("{0}")]
    Output(io::Error),
    /// The input is not a capture. These are its first bytes.
    #[error("{}", not_a_capture(.0))]
    NotACapture(Vec<u8>),
}

fn not_a_capture(head: &[u8]) -> String {
    let packed = [
        (&b"\xfd7zX"[..], "xz"),
        (b"BZh", "bzip2"),
        (b"PK", "zip"),
        (b"\x1f\x8b", "doubly"),
        (b"\x28\xb5\x2f\xfd", "doubly"),
        (b"\x04\x22\x4d\x18", "doubly"),
    ];
    match packed.iter().find(|(magic, _)| head.starts_with(magic)) {
        _ if head.is_empty() => "the file is empty".into(),
        Some((_, format)) => {
            format!("the file is {format}-compressed: unpack it, or pipe it to standard input")
        }
        None => format!("not a pcap or pcapng file: it starts with \"{}\"", head.escape_ascii()),
    }
}

pub(crate) struct Frame<'a> {
    pub(crate) time: Duration,
    pub(crate) link_type: i32,
    pub(crate) bytes: &'a [u8],
    /// The packet's length before the snap length was applied.
    pub(crate) len: usize,
}

#[derive(Clone, Copy)]
struct Interface {
    link_type: i32,
    ticks_per_second: u64,
    epoch: i64,
}

impl Interface {
    fn frame<'a>(&self, ticks: u64, bytes: &'a [u8], len: u32) -> Frame<'a> {
        let nanos =
            u128::from(ticks % self.ticks_per_second) * 1_000_000_000 / u128::from(self.ticks_per_second);
        let time =
            Duration::new((ticks / self.ticks_per_second).saturating_add_signed(self.epoch), nanos as u32);
        Frame { time, link_type: self.link_type, bytes, len: bytes.len().max(len as usize) }
    }
}

type Each<'a> = dyn FnMut(Frame<'_>) -> io::Result<()> + 'a;

/// Shows each packet to `each`. Returns a note if the file does not end properly.
pub(crate) fn read(
    input: impl Read,
    mut each: impl FnMut(Frame<'_>) -> io::Result<()>,
) -> Result<Option<Note>, Error> {
    let mut input = Input::open(input).map_err(Error::Read)?;
    let magic = input.peek(4).and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
    let outcome = match Order::that_reads(magic, &[MICROSECONDS, NANOSECONDS, KUZNETZOV, SECTION_HEADER]) {
        Some(order) if order.u32(&magic, 0) != SECTION_HEADER => read_pcap(&mut input, order, &mut each),
        Some(_) => read_pcapng(&mut input, &mut each),
        None if input.has_failed() => Err(Stop::Note(Note::CutOff)),
        None => {
            input.peek(16);
            return Err(Error::NotACapture(input.held().iter().take(16).copied().collect()));
        }
    };
    match (outcome, input.into_failure()) {
        (Err(Stop::Output(error)), _) => Err(Error::Output(error)),
        (_, Some(error)) if error.kind() == ErrorKind::UnexpectedEof => Ok(Some(Note::CutOff)),
        (_, Some(error)) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::InvalidData) => {
            Ok(Some(Note::Damaged))
        }
        (_, Some(error)) => Err(Error::Read(error)),
        (Err(Stop::Note(note)), None) => Ok(Some(note)),
        (Ok(()), None) => Ok(None),
    }
}

/// Why reading stopped before the end.
enum Stop {
    Note(Note),
    Output(io::Error),
}

fn need<'a>(input: &'a mut Input<'_>, len: usize) -> Result<&'a [u8], Stop> {
    if len > MAX_RECORD_LEN {
        return Err(Stop::Note(Note::Damaged));
    }
    input.peek(len).ok_or(Stop::Note(Note::CutOff))
}

/// A file's byte order. A field that is not there reads as 0.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Little,
    Big,
}

impl Order {
    fn that_reads(bytes: [u8; 4], magics: &[u32]) -> Option<Self> {
        [Self::Little, Self::Big].into_iter().find(|order| magics.contains(&order.u32(&bytes, 0)))
    }

    fn field<const N: usize>(self, bytes: &[u8], at: usize) -> [u8; N] {
        let mut field = bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N]);
        if self == Self::Big {
            field.reverse();
        }
        field
    }

    fn u16(self, bytes: &[u8], at: usize) -> u16 {
        u16::from_le_bytes(self.field(bytes, at))
    }

    fn u32(self, bytes: &[u8], at: usize) -> u32 {
        u32::from_le_bytes(self.field(bytes, at))
    }
}

fn read_pcap(input: &mut Input<'_>, order: Order, each: &mut Each<'_>) -> Result<(), Stop> {
    let header = need(input, 24)?;
    let magic = order.u32(header, 0);
    let ticks_per_second = if magic == NANOSECONDS { 1_000_000_000 } else { 1_000_000 };
    // The upper bits of the field describe a frame check sequence.
    let interface =
        Interface { link_type: (order.u32(header, 20) & 0xffff) as i32, ticks_per_second, epoch: 0 };
    let head_len = if magic == KUZNETZOV { 24 } else { 16 };
    input.advance(24);
    while input.peek(1).is_some() {
        let len = (order.u32(need(input, head_len)?, 8) as usize).saturating_add(head_len);
        let record = need(input, len)?;
        let ticks = u64::from(order.u32(record, 0)) * ticks_per_second + u64::from(order.u32(record, 4));
        each(interface.frame(ticks, &record[head_len..], order.u32(record, 12))).map_err(Stop::Output)?;
        input.advance(len);
    }
    Ok(())
}

fn read_pcapng(input: &mut Input<'_>, each: &mut Each<'_>) -> Result<(), Stop> {
    const DAMAGED: Stop = Stop::Note(Note::Damaged);
    let (mut order, mut interfaces) = (Order::Little, Vec::new());
    while input.peek(1).is_some() {
        let head = need(input, 12)?;
        let kind = order.u32(head, 0);
        if kind == SECTION_HEADER {
            order = Order::that_reads(Order::Little.field(head, 8), &[BYTE_ORDER]).ok_or(DAMAGED)?;
            interfaces.clear();
        }
        let len = order.u32(head, 4) as usize;
        let block = need(input, len)?;
        if len < 12 || order.u32(block, len - 4) as usize != len {
            return Err(DAMAGED);
        }
        let body = &block[8..len - 4];
        match kind {
            INTERFACE if interfaces.len() < MAX_INTERFACES => interfaces.push(describe(order, body)),
            OBSOLETE_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => {
                each(packet(order, kind, body, &interfaces).ok_or(DAMAGED)?).map_err(Stop::Output)?;
            }
            _ => {}
        }
        input.advance(len);
    }
    Ok(())
}

fn describe(order: Order, body: &[u8]) -> Interface {
    let mut interface =
        Interface { link_type: order.u16(body, 0).into(), ticks_per_second: 1_000_000, epoch: 0 };
    let mut at = 8;
    while at < body.len() {
        match order.u16(body, at) {
            TIMESTAMP_RESOLUTION => {
                let [resolution] = order.field(body, at + 4);
                let base: u64 = if resolution & 0x80 == 0 { 10 } else { 2 };
                interface.ticks_per_second = base.saturating_pow((resolution & 0x7f).into());
            }
            TIMESTAMP_OFFSET => interface.epoch = i64::from_le_bytes(order.field(body, at + 4)),
            _ => {}
        }
        at += 4 + usize::from(order.u16(body, at + 2)).next_multiple_of(4);
    }
    interface
}

fn packet<'a>(order: Order, kind: u32, body: &'a [u8], interfaces: &[Interface]) -> Option<Frame<'a>> {
    let first = order.u32(body, 0);
    if kind == SIMPLE_PACKET {
        let bytes = body.get(4..)?;
        return Some(interfaces.first()?.frame(0, bytes.get(..first as usize).unwrap_or(bytes), first));
    }
    let interface = if kind == OBSOLETE_PACKET { order.u16(body, 0).into() } else { first };
    let ticks = u64::from(order.u32(body, 4)) << 32 | u64::from(order.u32(body, 8));
    let bytes = body.get(20..)?.get(..order.u32(body, 12) as usize)?;
    Some(interfaces.get(interface as usize)?.frame(ticks, bytes, order.u32(body, 16)))
}
