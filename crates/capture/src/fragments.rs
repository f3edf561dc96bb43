//! Puts IP packets back together. A tunnel's header makes a full-sized frame too long, so that the
//! switch fragments it.

use std::collections::VecDeque;
use std::net::IpAddr;

use etherparse::defrag::IpDefragBuf;
use etherparse::{IpFragOffset, IpNumber, Ipv6ExtensionSlice, LaxIpSlice};

/// The most packets that wait for a fragment. Beyond it, the oldest is given up.
const MAX_PACKETS: usize = 256;
/// A packet is given up after this many frames, well before its 16-bit identifier can come round again.
const MAX_AGE: u64 = 16_384;

/// The addresses, protocol and identifier that a packet's fragments share.
type Key = (IpAddr, IpAddr, IpNumber, u32);

pub(crate) struct Fragment<'a> {
    key: Key,
    offset: IpFragOffset,
    more: bool,
    bytes: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// `None` if the packet is whole.
    pub(crate) fn of(ip: &LaxIpSlice<'a>) -> Option<Self> {
        let payload = Some(ip.payload()).filter(|payload| payload.fragmented)?;
        let (id, offset, more) = match ip {
            LaxIpSlice::Ipv4(ip) => {
                let header = ip.header();
                (header.identification().into(), header.fragments_offset(), header.more_fragments())
            }
            LaxIpSlice::Ipv6(ip) => ip.extensions().clone().into_iter().find_map(|extension| {
                let Ipv6ExtensionSlice::Fragment(header) = extension else { return None };
                Some((header.identification(), header.fragment_offset(), header.more_fragments()))
            })?,
        };
        let key = (ip.source_addr(), ip.destination_addr(), payload.ip_number, id);
        Some(Self { key, offset, more, bytes: payload.payload })
    }

    pub(crate) fn is_first(&self) -> bool {
        self.offset.value() == 0
    }
}

#[derive(Default)]
pub(crate) struct Fragments {
    /// The oldest is first.
    waiting: VecDeque<Partial>,
    given_up: u64,
}

struct Partial {
    key: Key,
    first_frame: u64,
    frames: u64,
    buffer: IpDefragBuf,
}

impl Fragments {
    /// Adds what came in `frames` frames, the last of them number `frame`. If that completes a packet,
    /// returns the packet's payload and how many frames it came in.
    pub(crate) fn add(&mut self, fragment: &Fragment<'_>, frame: u64, frames: u64) -> Option<(Vec<u8>, u64)> {
        while let Some(oldest) = self.waiting.front()
            && (self.waiting.len() > MAX_PACKETS || frame - oldest.first_frame > MAX_AGE)
        {
            self.given_up += oldest.frames;
            self.waiting.pop_front();
        }
        let Fragment { key, offset, more, bytes } = *fragment;
        let index = self.waiting.iter().rposition(|partial| partial.key == key).unwrap_or_else(|| {
            let buffer = IpDefragBuf::new(key.2, Vec::new(), Vec::new());
            self.waiting.push_back(Partial { key, first_frame: frame, frames: 0, buffer });
            self.waiting.len() - 1
        });
        let partial = &mut self.waiting[index];
        partial.frames += frames;
        partial.buffer.add(offset, more, bytes).ok().filter(|()| partial.buffer.is_complete())?;
        self.waiting.remove(index).map(|whole| (whole.buffer.take_bufs().0, whole.frames))
    }

    /// The frames whose fragments have completed no packet.
    pub(crate) fn unused_frames(&self) -> u64 {
        self.given_up + self.waiting.iter().map(|partial| partial.frames).sum::<u64>()
    }
}
