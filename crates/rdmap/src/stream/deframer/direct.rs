//! Direct placement. With neither CRCs nor markers there is nothing to verify, so a large payload can be
//! read from the transport straight into the user's memory.

use std::io;

use iwarp_ddp::Header;
use iwarp_mpa::{CRC_LEN, Decoder, Framing, LENGTH_LEN, pad_len};
use iwarp_span::{MAX_WORD_LEN, SpanMut};

use crate::Transport;
use crate::host::Host;
use crate::stream::context::{Context, Stop};
use crate::stream::origin::Origin;
use crate::stream::placer::{Incoming, Placer};
use crate::stream::trace;

/// ULPDUs from this size on are placed directly.
pub(super) const DIRECT_FROM: usize = 16 * 1024;

/// A segment whose header has been admitted, and whose payload is placed as it arrives.
#[derive(Clone, Copy, Debug)]
pub(super) struct Direct {
    segment: Incoming,
    /// The bytes of payload that have been placed.
    placed: usize,
    /// The bytes of pad and CRC field that are still to come.
    trailer: usize,
}

impl Direct {
    /// Admits the unfinished FPDU that starts `bytes`, if it suits. Also returns how many bytes that used.
    #[inline]
    pub(super) fn begin<H: Host>(
        cx: &mut Context<'_, H>,
        placer: &mut Placer<H::Work>,
        decoder: &Decoder,
        bytes: &[u8],
    ) -> Result<Option<(Self, usize)>, Stop> {
        if decoder.framing() != Framing::default() || bytes.len() < LENGTH_LEN + Header::UNTAGGED_LEN {
            return Ok(None);
        }
        let Some(ulpdu_len @ DIRECT_FROM..) = decoder.ulpdu_len(bytes) else { return Ok(None) };
        let origin = Origin::new(&bytes[LENGTH_LEN..], ulpdu_len)?;
        trace::segment(cx.config.id, &origin.header.decode(), origin.payload_len());
        let direct =
            Self { segment: placer.admit(cx, origin)?, placed: 0, trailer: pad_len(ulpdu_len) + CRC_LEN };
        Ok(Some((direct, LENGTH_LEN + origin.header.len())))
    }

    /// The bytes of payload that may still be placed in any order. The last word must land last and whole,
    /// so it goes through staging, and waits there until all of it has come.
    #[inline]
    pub(super) fn body_left(&self) -> usize {
        (self.segment.len - MAX_WORD_LEN).saturating_sub(self.placed)
    }

    pub(super) fn is_done(&self) -> bool {
        self.trailer == 0
    }

    /// Reads payload into its place, and whatever follows into `overflow`. Returns the transport's result,
    /// and how many of the bytes that it counts were placed.
    pub(super) fn read<H: Host>(
        &mut self,
        cx: &mut Context<'_, H>,
        placer: &mut Placer<H::Work>,
        transport: &mut impl Transport,
        overflow: &mut [u8],
    ) -> Result<(io::Result<usize>, usize), Stop> {
        let (result, placed) = placer.lend_sink(cx, &self.segment, self.placed, |mut sink| {
            let room = sink.len().min(self.body_left());
            let result = transport.read_spans(&mut [sink.slice(..room), overflow.into()]);
            let placed = result.as_ref().map_or(0, |len| room.min(*len));
            (result, placed)
        })?;
        self.placed += placed;
        Ok((result, placed))
    }

    /// Goes on with bytes that came through staging, and returns how many it used.
    pub(super) fn feed<H: Host>(
        &mut self,
        cx: &mut Context<'_, H>,
        placer: &mut Placer<H::Work>,
        bytes: &[u8],
    ) -> Result<usize, Stop> {
        let (start, missing) = (self.placed, self.segment.len - self.placed);
        let payload = if bytes.len() >= missing { missing } else { bytes.len().min(self.body_left()) };
        let copy = |from: usize, mut sink: SpanMut<'_>| sink.copy_from(&bytes[from - start..][..sink.len()]);
        placer.place(cx, &self.segment, start..start + payload, copy)?;
        self.placed += payload;
        if payload < missing {
            return Ok(payload);
        }
        let skipped = self.trailer.min(bytes.len() - payload);
        self.trailer -= skipped;
        if self.is_done() {
            placer.deliver(cx, &self.segment, 1)?;
        }
        Ok(payload + skipped)
    }
}
