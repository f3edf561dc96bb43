//! The client's side of the protocol in `agent.c`.

use std::ops::{Deref, DerefMut};

use crate::expect::SENDS;
use crate::lawful::Reaction;
use crate::{Frame, Mismatch, Peer, RemoteAddress, Stag};

pub(crate) const HELLO: &[u8] = b"iwarp-agent/1";
/// The bytes in each region, in each receive buffer, and the agent's read depths.
pub(crate) const REGION: u64 = 65_536;
pub(crate) const MESSAGE: usize = 4096;
pub(crate) const DEPTH: u64 = 16;

/// A connection to the agent, and the memory that it has advertised.
pub(crate) struct Agent<'a> {
    peer: &'a mut Peer,
    /// Readable and writable, with atomics if there are any. It outlives the connection.
    pub(crate) open: RemoteAddress,
    pub(crate) read_only: RemoteAddress,
    pub(crate) write_only: RemoteAddress,
    /// In another protection domain.
    pub(crate) foreign: RemoteAddress,
    /// Fresh for this connection, though others in the domain can use it.
    pub(crate) own: RemoteAddress,
    /// A window over `own` that only this connection can use.
    pub(crate) window: Option<RemoteAddress>,
    pub(crate) has_atomics: bool,
    /// How many Reads it serves at once.
    pub(crate) ird: u16,
    /// Whether the Reply was enhanced, so that the depths were negotiated.
    pub(crate) is_enhanced: bool,
}

/// The agent's account of one receive.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Report {
    pub(crate) immediate: Option<u32>,
    pub(crate) invalidated: Option<Stag>,
    pub(crate) data: Vec<u8>,
}

impl<'a> Agent<'a> {
    pub(crate) fn new(peer: &'a mut Peer, config: &crate::Config) -> Result<Self, Mismatch> {
        let word = peer.initiate(config, HELLO)?.enhanced;
        let (ird, is_enhanced) =
            (word.map_or(DEPTH as u16, |word| word.ird.min(DEPTH as u16)), word.is_some());
        let _ = peer.send(Frame::send("!list"));
        let list = expect_report(peer)?.data;
        let addresses: Vec<_> =
            list.chunks(RemoteAddress::LEN).filter_map(RemoteAddress::from_bytes).collect();
        let [open, read_only, write_only, foreign, own, window] = addresses[..] else {
            return Err(Mismatch::new("the agent's list of regions", format_args!("{} bytes", list.len())));
        };
        let (window, has_atomics) =
            (Some(window).filter(|window| window.stag.0 != 0), list.last() == Some(&1));
        Ok(Self { peer, open, read_only, write_only, foreign, own, window, has_atomics, ird, is_enhanced })
    }

    pub(crate) fn report(&mut self) -> Result<Report, Mismatch> {
        expect_report(self.peer)
    }

    /// Like [`report`](Self::report), or `None` if the device gives up the connection instead.
    pub(crate) fn report_unless_refused(&mut self) -> Result<Option<Report>, Mismatch> {
        let first = self.receive();
        match Reaction::of(&first) {
            Reaction::Terminate(_) | Reaction::Closed | Reaction::Reset => Ok(None),
            _ => parse_report(self.finish_message(first, &SENDS)?.payload).map(Some),
        }
    }

    /// Writes `data`, and reads it back, so that a later error cannot undo the Write.
    pub(crate) fn fill(&mut self, at: RemoteAddress, data: &[u8]) -> Result<(), Mismatch> {
        self.send_message(Frame::write(at, data));
        self.expect_memory(at, data)
    }

    /// Sends a message in segments of the usual size.
    pub(crate) fn send_message(&mut self, message: Frame) {
        let len = self.segment_len();
        self.send_all(message.segments(len));
    }

    /// The next receive must have been a plain one, with these bytes.
    pub(crate) fn expect_received(&mut self, data: &[u8]) -> Result<(), Mismatch> {
        let report = self.report()?;
        Mismatch::unless(
            report.immediate.is_none() && report.invalidated.is_none(),
            "a plain receive",
            format_args!("{report:?}"),
        )?;
        same_bytes(data, &report.data)
    }

    /// The agent's memory must hold these bytes.
    pub(crate) fn expect_memory(&mut self, at: RemoteAddress, data: &[u8]) -> Result<(), Mismatch> {
        same_bytes(data, &self.read(at, data.len() as u32)?)
    }

    /// An STag that this connection's peer may invalidate, if the device lets it at all.
    pub(crate) fn disposable(&self) -> RemoteAddress {
        self.window.unwrap_or(self.own)
    }
}

fn expect_report(peer: &mut Peer) -> Result<Report, Mismatch> {
    parse_report(peer.expect_send()?)
}

pub(crate) fn parse_report(message: Vec<u8>) -> Result<Report, Mismatch> {
    let (head, data) =
        message.split_first_chunk().ok_or_else(|| Mismatch::new("the agent's report", "a shorter Send"))?;
    let word = |index: u32| (u128::from_be_bytes(*head) >> (96 - 32 * index)) as u32;
    Ok(Report {
        immediate: (word(0) != 0).then_some(word(2)),
        invalidated: (word(1) != 0).then_some(Stag(word(2))),
        data: data.to_vec(),
    })
}

pub(crate) fn same_bytes(expected: &[u8], actual: &[u8]) -> Result<(), Mismatch> {
    let first = expected.iter().zip(actual).take_while(|(a, b)| a == b).count();
    let show = |bytes: &[u8]| {
        format!(
            "{} bytes with {:02x?} at offset {first}",
            bytes.len(),
            &bytes[first..bytes.len().min(first + 8)]
        )
    };
    Mismatch::unless(expected == actual, show(expected), show(actual))
}

/// What the agent fills its regions with.
pub(crate) fn pattern(range: std::ops::Range<u64>) -> Vec<u8> {
    range.map(|index| (index % 251) as u8).collect()
}

impl Deref for Agent<'_> {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        self.peer
    }
}

impl DerefMut for Agent<'_> {
    fn deref_mut(&mut self) -> &mut Peer {
        self.peer
    }
}
