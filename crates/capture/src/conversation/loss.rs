//! Carries a conversation across bytes that the capture lacks.

use std::mem;

use iwarp_mpa::{Decoder, Framing, MAX_PRIVATE_DATA, StartupFrame};

use super::{Conversation, KEY_STEM, Mode, Out, Stream};
use crate::hunt::{starts_plausibly, ulpdu_bytes};
use crate::probation::Probation;
use crate::{FpduHeader, Item, Note, Side};

/// DDP's and RDMAP's control bytes, the least that says what an FPDU is.
const CONTROL_LEN: usize = 2;

impl Stream {
    /// Uses up to `len` bytes on the rest of a frame that was cut, and returns how many.
    pub(super) fn pass_over(&mut self, len: u64) -> u64 {
        let passed = len.min(self.discard);
        self.discard -= passed;
        passed
    }

    /// The mode for a search from `decoder`'s place. A framing that was only guessed is guessed again.
    pub(super) fn hunting(&self, decoder: Decoder, skipped: u64) -> Mode {
        Mode::Hunting(
            Some(decoder).filter(|_| self.probation.is_none_or(|probation| probation.known)),
            skipped,
        )
    }
}

impl Conversation {
    /// `len` of `side`'s bytes are missing here.
    pub(crate) fn gap(&mut self, side: Side, len: u64, out: Out<'_>) {
        self.digest(side, &[], true, out);
        self.streams[side as usize].unreported.0 += len;
        self.skip(side, len);
    }

    /// Takes the start of a TCP segment, from whose end the snap length has cut `cut` bytes.
    pub(crate) fn snapped(&mut self, side: Side, bytes: &[u8], cut: u64, out: Out<'_>) {
        self.resume_at_segment(side, bytes, cut, out);
        self.feed(side, bytes, &mut *out);
        let stream = &mut self.streams[side as usize];
        stream.unreported.1 += cut;
        if matches!(stream.mode, Mode::Plain) {
            self.cut_startup(side, out);
        } else {
            self.digest(side, &[], true, out);
            self.cut_fpdu(side, out);
        }
        self.skip(side, cut);
    }

    /// A search cannot confirm an FPDU of which little was captured. But senders try to start each TCP
    /// segment with one (RFC 5044 5.1), so a plausible header in that place is taken for one.
    fn resume_at_segment(&mut self, side: Side, bytes: &[u8], cut: u64, out: Out<'_>) {
        let stream = &mut self.streams[side as usize];
        let Mode::Hunting(known, _) = &stream.mode else { return };
        let mut decoder = known.clone().unwrap_or(Decoder::new(Framing::default()));
        decoder.advance(if known.is_some() { stream.pending.len() } else { 0 });
        // Other traffic must not be taken for iWARP, so the first header's length has to fit as well.
        let fills_segment = decoder.wanted(bytes) as u64 == bytes.len() as u64 + cut;
        if !(self.is_iwarp || fills_segment)
            || !decoder.offset().is_multiple_of(4)
            || decoder.peek(bytes).is_some()
            || starts_plausibly(&decoder, bytes) != Some(true)
        {
            return;
        }
        let probation = Probation::new(known.is_some());
        self.digest(side, &[], true, out);
        let stream = &mut self.streams[side as usize];
        stream.pending.clear();
        (stream.probation, stream.mode) = (Some(probation), Mode::Framed(decoder));
        self.recognize(side, out);
    }

    /// Shows a startup frame that was cut within its private data, with as much of that as there is.
    fn cut_startup(&mut self, side: Side, out: Out<'_>) {
        let mut bytes = self.streams[side as usize].pending.clone();
        let Some(captured) = bytes.len().checked_sub(StartupFrame::HEADER_LEN) else { return };
        let length_field = &mut bytes[StartupFrame::HEADER_LEN - 2..StartupFrame::HEADER_LEN];
        let stated = usize::from(u16::from_be_bytes([length_field[0], length_field[1]]));
        length_field.copy_from_slice(&(captured as u16).to_be_bytes());
        let parses = |role| matches!(StartupFrame::parse(&bytes, role), Ok(Some(_)));
        if (captured..=MAX_PRIVATE_DATA).contains(&stated)
            && [iwarp_mpa::Role::Initiator, iwarp_mpa::Role::Responder].into_iter().any(parses)
        {
            self.streams[side as usize].pending.clear();
            self.feed(side, &bytes, &mut *out);
            self.report_losses(side, out);
            self.streams[side as usize].discard = (stated - captured) as u64;
        }
    }

    /// Shows the header of an FPDU that was cut, and arranges to go on where its length field says.
    fn cut_fpdu(&mut self, side: Side, out: Out<'_>) {
        let stream = &mut self.streams[side as usize];
        let Mode::Framed(decoder) = &mut stream.mode else { return };
        let Some(ulpdu_len) = decoder.ulpdu_len(&stream.pending) else { return };
        let wire_len = decoder.wanted(&stream.pending);
        let believed = starts_plausibly(decoder, &stream.pending).unwrap_or(stream.probation.is_none());
        if !believed || stream.strays.is_some() || wire_len <= stream.pending.len() {
            return;
        }
        let captured: Vec<u8> = ulpdu_bytes(decoder, &stream.pending).take(ulpdu_len).collect();
        if captured.len() >= CONTROL_LEN {
            out(side, Item::Header(FpduHeader { captured: &captured, ulpdu_len }), &[]);
        }
        // The length field leads to the next FPDU only if the markers that were cut off are in their places.
        if decoder.framing().markers {
            stream.probation.get_or_insert(Probation::new(true));
        }
        decoder.advance(wire_len);
        stream.discard = (wire_len - mem::take(&mut stream.pending).len()) as u64;
        self.rules.lose(side);
    }

    /// Moves past `len` missing bytes. Unless they are all in a frame of known length, a search starts.
    fn skip(&mut self, side: Side, len: u64) {
        let stream = &mut self.streams[side as usize];
        let len = len - stream.pass_over(len);
        if len == 0 {
            return;
        }
        self.rules.lose(side);
        let left = mem::take(&mut stream.pending);
        self.is_iwarp |= matches!(stream.mode, Mode::Plain) && left.starts_with(KEY_STEM);
        stream.mode = match mem::take(&mut stream.mode) {
            Mode::Framed(decoder) => stream.hunting(decoder, 0),
            Mode::Plain | Mode::Early => Mode::Hunting(None, 0),
            unchanged => unchanged,
        };
        if let Mode::Hunting(decoder, skipped) = &mut stream.mode {
            decoder.iter_mut().for_each(|decoder| decoder.advance(left.len() + len as usize));
            *skipped += left.len() as u64;
        }
    }

    /// An FPDU has been found. If it is the first sign of iWARP, the startup frames are missing.
    pub(super) fn recognize(&mut self, side: Side, out: Out<'_>) {
        if !mem::replace(&mut self.is_iwarp, true) {
            out(side, Item::Note(Note::MidStream), &[]);
        }
    }

    pub(super) fn report_losses(&mut self, side: Side, out: Out<'_>) {
        let (gap, snapped) = mem::take(&mut self.streams[side as usize].unreported);
        for (len, note) in [(gap, Note::Gap(gap)), (snapped, Note::Snapped(snapped))] {
            if len > 0 && self.is_iwarp {
                out(side, Item::Note(note), &[]);
            }
        }
    }
}
