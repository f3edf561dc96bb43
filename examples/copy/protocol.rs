//! What the two ends say to each other.
//!
//! A copy uses one or more connections, its lanes, and chunk `n` of the file takes lane `n % lanes`.
//!
//! | step | sender | receiver |
//! |---|---|---|
//! | connect | an [`Offer`] as private data | the lane's slots as private data, or a reject that says why |
//! | each chunk | a Write to the next slot, then an empty Send | an empty Send once the slot is free: a credit |
//! | the end | the checksum, on lane 0 | [`STORED`], or what went wrong |

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use iwarp_endpoint::{Connection, Message};

/// Small enough to stay in the processor's cache between the checksum and the socket.
pub(crate) const CHUNK: usize = 256 << 10;
/// The chunks that one lane may have under way.
pub(crate) const SLOTS: usize = 8;
pub(crate) const MAX_LANES: usize = 16;
pub(crate) const STORED: &[u8] = b"stored";
pub(crate) const MAX_VERDICT: usize = 250;
/// How long either end waits for the other, which may be waiting for its disk.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

const VERSION: &[u8] = b"copy1";

#[derive(Clone)]
pub(crate) struct Offer {
    /// Random, and the same on every lane.
    pub(crate) id: u64,
    pub(crate) size: u64,
    pub(crate) lane: u8,
    pub(crate) lanes: u8,
    pub(crate) name: OsString,
}

impl Offer {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let (id, size) = (self.id.to_be_bytes(), self.size.to_be_bytes());
        [VERSION, &id, &size, &[self.lane, self.lanes], self.name.as_bytes()].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parse = || {
            let (id, rest) = bytes.strip_prefix(VERSION)?.split_first_chunk()?;
            let (size, rest) = rest.split_first_chunk()?;
            let (&[lane, lanes], name) = rest.split_first_chunk()?;
            let name = OsStr::from_bytes(name).into();
            Some(Self { id: u64::from_be_bytes(*id), size: u64::from_be_bytes(*size), lane, lanes, name })
        };
        let offer = parse().context("this is an rdma-copy receiver")?;
        ensure!(
            offer.lane < offer.lanes && usize::from(offer.lanes) <= MAX_LANES,
            "at most {MAX_LANES} lanes"
        );
        Ok(offer)
    }

    /// The lane, slot and length of each chunk.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = (usize, usize, usize)> + use<> {
        let (size, lanes) = (self.size, usize::from(self.lanes));
        (0..size)
            .step_by(CHUNK)
            .enumerate()
            .map(move |(n, start)| (n % lanes, n / lanes % SLOTS, (size - start).min(CHUNK as u64) as usize))
    }
}

pub(crate) async fn next(lane: &Connection) -> Result<Message> {
    let received = tokio::time::timeout(PATIENCE, lane.recv()).await;
    received.context("the other end has gone silent")??.context("the other end has gone")
}

pub(crate) fn verdict(outcome: &Result<()>) -> Vec<u8> {
    outcome.as_ref().map_or_else(reason, |()| STORED.into())
}

pub(crate) fn reason(error: &anyhow::Error) -> Vec<u8> {
    format!("{error:#}").bytes().take(MAX_VERDICT).collect()
}

pub(crate) fn refusal(reason: &[u8]) -> anyhow::Error {
    anyhow!("the receiver says: {}", String::from_utf8_lossy(reason).escape_debug())
}
