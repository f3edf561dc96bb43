//! Reads packets from pcap and pcapng, gzipped or not.

use std::io::{self, Read};
use std::time::Duration;

use flate2::read::MultiGzDecoder;
use pcap_parser::{Block, PcapBlockOwned, PcapError, create_reader};

use crate::Note;

const BUFFER_LEN: usize = 512 * 1024;
/// No capture tool writes a record this long.
const MAX_RECORD_LEN: usize = 32 * 1024 * 1024;
const MAX_INTERFACES: usize = 65_536;
/// Enough for either format's file header, unless it carries long comments.
const HEAD_LEN: u64 = 64 * 1024;
const MAGICS: [u32; 4] = [0xa1b2_c3d4, 0xa1b2_3c4d, 0xa1b2_cd34, 0x0a0d_0d0a];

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
        (&b"\x28\xb5\x2f\xfd"[..], "zstd"),
        (b"\xfd7zX", "xz"),
        (b"BZh", "bzip2"),
        (b"PK", "zip"),
        (b"\x04\x22\x4d\x18", "lz4"),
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

/// Shows each packet to `each`. Returns a note if the file does not end properly.
pub(crate) fn read<'a>(
    input: impl Read + Send + 'a,
    mut each: impl FnMut(Frame<'_>) -> io::Result<()>,
) -> Result<Option<Note>, Error> {
    let mut trouble = None;
    let note = read_blocks(Patient { input: open(input)?, trouble: &mut trouble }, &mut each)?;
    match trouble {
        None => Ok(note),
        Some(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(Some(Note::CutOff)),
        Some(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(Some(Note::Damaged)),
        Some(error) => Err(Error::Read(error)),
    }
}

fn open<'a>(mut input: impl Read + Send + 'a) -> Result<Box<dyn Read + Send + 'a>, Error> {
    let mut magic = Vec::new();
    input.by_ref().take(2).read_to_end(&mut magic).map_err(Error::Read)?;
    let gzipped = magic == [0x1f, 0x8b];
    let whole = io::Cursor::new(magic).chain(input);
    Ok(if gzipped { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) })
}

/// Turns a failure into the end of the input, so that all before it is still decoded.
struct Patient<'a, R> {
    input: R,
    trouble: &'a mut Option<io::Error>,
}

impl<R: Read> Read for Patient<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.trouble.is_none() {
            match self.input.read(into) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => *self.trouble = Some(error),
                read => return read,
            }
        }
        Ok(0)
    }
}

/// The file's header, whole, since the parser wants it in its first read.
fn read_head(input: &mut impl Read) -> Result<Vec<u8>, Error> {
    let mut head = Vec::new();
    input.take(24).read_to_end(&mut head).map_err(Error::Read)?;
    let word = |at: usize| head.get(at..).and_then(<[u8]>::first_chunk).map(|word| u32::from_le_bytes(*word));
    let Some(magic) = word(0).filter(|magic| MAGICS.contains(magic) || MAGICS.contains(&magic.swap_bytes()))
    else {
        head.truncate(16);
        return Err(Error::NotACapture(head));
    };
    if let (0x0a0d_0d0a, Some(len), Some(order)) = (magic, word(4), word(8)) {
        let len = if order == 0x1a2b_3c4d { len } else { len.swap_bytes() };
        input
            .take(u64::from(len).min(HEAD_LEN).saturating_sub(24))
            .read_to_end(&mut head)
            .map_err(Error::Read)?;
    }
    Ok(head)
}

fn read_blocks(
    mut input: impl Read + Send,
    each: &mut impl FnMut(Frame<'_>) -> io::Result<()>,
) -> Result<Option<Note>, Error> {
    let head = read_head(&mut input)?;
    let mut reader = match create_reader(BUFFER_LEN, io::Cursor::new(head).chain(input)) {
        Ok(reader) => reader,
        Err(PcapError::Incomplete(_) | PcapError::UnexpectedEof) => return Ok(Some(Note::CutOff)),
        Err(_) => return Ok(Some(Note::Damaged)),
    };
    let (mut interfaces, mut capacity) = (Vec::new(), BUFFER_LEN);
    loop {
        let held = reader.data().len();
        match reader.next() {
            Ok((len, block)) => {
                frame_of(&block, &mut interfaces).map_or(Ok(()), &mut *each).map_err(Error::Output)?;
                reader.consume_noshift(len);
            }
            Err(PcapError::Eof) => return Ok(None),
            Err(PcapError::UnexpectedEof) => return Ok(Some(Note::CutOff)),
            Err(PcapError::Incomplete(_)) => {
                if reader.refill().is_err() {
                    return Ok(Some(Note::Damaged));
                }
            }
            // A length field alone does not make the buffer grow.
            Err(PcapError::BufferTooSmall) if held < capacity => {
                if reader.refill().is_err() || reader.data().len() == held {
                    return Ok(Some(Note::CutOff));
                }
            }
            Err(PcapError::BufferTooSmall) if capacity < MAX_RECORD_LEN => {
                capacity *= 4;
                reader.grow(capacity);
            }
            Err(_) => return Ok(Some(Note::Damaged)),
        }
    }
}

fn frame_of<'a>(block: &'a PcapBlockOwned<'_>, interfaces: &mut Vec<Interface>) -> Option<Frame<'a>> {
    match block {
        PcapBlockOwned::LegacyHeader(header) => {
            let ticks_per_second = if header.is_nanosecond_precision() { 1_000_000_000 } else { 1_000_000 };
            // The upper bits of the field describe a frame check sequence.
            *interfaces =
                vec![Interface { link_type: header.network.0 & 0xffff, ticks_per_second, epoch: 0 }];
        }
        PcapBlockOwned::Legacy(packet) => {
            let interface = interfaces.first()?;
            let ticks = u64::from(packet.ts_sec) * interface.ticks_per_second + u64::from(packet.ts_usec);
            return Some(interface.frame(ticks, packet.data, packet.origlen));
        }
        PcapBlockOwned::NG(Block::SectionHeader(_)) => interfaces.clear(),
        PcapBlockOwned::NG(Block::InterfaceDescription(block)) if interfaces.len() < MAX_INTERFACES => {
            let base: u64 = if block.if_tsresol & 0x80 == 0 { 10 } else { 2 };
            let ticks_per_second = base.saturating_pow((block.if_tsresol & 0x7f).into());
            interfaces.push(Interface {
                link_type: block.linktype.0,
                ticks_per_second,
                epoch: block.if_tsoffset,
            });
        }
        PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
            let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
            let bytes = packet.data.get(..packet.caplen as usize)?;
            return Some(interfaces.get(packet.if_id as usize)?.frame(ticks, bytes, packet.origlen));
        }
        PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
            let bytes = packet.data.get(..packet.origlen as usize).unwrap_or(packet.data);
            return Some(interfaces.first()?.frame(0, bytes, packet.origlen));
        }
        PcapBlockOwned::NG(_) => {}
    }
    None
}
