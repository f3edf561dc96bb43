//! The client's side of the protocol in `agent.c`.

use std::ops::{Deref, DerefMut};

use crate::{Frame, Mismatch, Peer, RemoteAddress, Stag};

pub(super) const HELLO: &[u8] = b"iwarp-agent/1";
/// The bytes in each region, in each receive buffer, and the agent's read depths.
pub(super) const REGION: u64 = 65_536;
pub(super) const MESSAGE: usize = 4096;
pub(super) const DEPTH: u64 = 16;

/// A connection to the agent, and the memory that it has advertised.
pub(super) struct Agent<'a> {
    peer: &'a mut Peer,
    /// Readable and writable, with atomics if there are any. It outlives the connection.
    pub(super) open: RemoteAddress,
    pub(super) read_only: RemoteAddress,
    pub(super) write_only: RemoteAddress,
    /// In another protection domain.
    pub(super) foreign: RemoteAddress,
    /// Fresh for this connection, though others in the domain can use it.
    pub(super) own: RemoteAddress,
    /// A window over `own` that only this connection can use.
    pub(super) window: Option<RemoteAddress>,
    pub(super) has_atomics: bool,
    /// How many Reads it serves at once.
    pub(super) ird: u16,
}

/// The agent's account of one receive.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    pub(super) immediate: Option<u32>,
    pub(super) invalidated: Option<Stag>,
    pub(super) data: Vec<u8>,
}

impl<'a> Agent<'a> {
    pub(super) fn new(peer: &'a mut Peer, config: &crate::Config) -> Result<Self, Mismatch> {
        let ird =
            peer.initiate(config, HELLO)?.enhanced.map_or(DEPTH as u16, |word| word.ird.min(DEPTH as u16));
        let _ = peer.send(Frame::send("!list"));
        let list = expect_report(peer)?.data;
        let addresses: Vec<_> =
            list.chunks(RemoteAddress::LEN).filter_map(RemoteAddress::from_bytes).collect();
        let [open, read_only, write_only, foreign, own, window] = addresses[..] else {
            return Err(Mismatch::new("the agent's list of regions", format_args!("{} bytes", list.len())));
        };
        let (window, has_atomics) =
            (Some(window).filter(|window| window.stag.0 != 0), list.last() == Some(&1));
        Ok(Self { peer, open, read_only, write_only, foreign, own, window, has_atomics, ird })
    }

    pub(super) fn report(&mut self) -> Result<Report, Mismatch> {
        expect_report(self.peer)
    }

    /// The next receive must have been a plain one, with these bytes.
    pub(super) fn expect_received(&mut self, data: &[u8]) -> Result<(), Mismatch> {
        let report = self.report()?;
        Mismatch::unless(
            report.immediate.is_none() && report.invalidated.is_none(),
            "a plain receive",
            format_args!("{report:?}"),
        )?;
        same_bytes(data, &report.data)
    }

    /// The agent's memory must hold these bytes.
    pub(super) fn expect_memory(&mut self, at: RemoteAddress, data: &[u8]) -> Result<(), Mismatch> {
        same_bytes(data, &self.read(at, data.len() as u32)?)
    }

    /// An STag that this connection's peer may invalidate, if the device lets it at all.
    pub(super) fn disposable(&self) -> RemoteAddress {
        self.window.unwrap_or(self.own)
    }
}

fn expect_report(peer: &mut Peer) -> Result<Report, Mismatch> {
    let message = peer.expect_send()?;
    let (head, data) =
        message.split_first_chunk().ok_or_else(|| Mismatch::new("the agent's report", "a shorter Send"))?;
    let word = |index: u32| (u128::from_be_bytes(*head) >> (96 - 32 * index)) as u32;
    Ok(Report {
        immediate: (word(0) != 0).then_some(word(2)),
        invalidated: (word(1) != 0).then_some(Stag(word(2))),
        data: data.to_vec(),
    })
}

pub(super) fn same_bytes(expected: &[u8], actual: &[u8]) -> Result<(), Mismatch> {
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
pub(super) fn pattern(range: std::ops::Range<u64>) -> Vec<u8> {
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
