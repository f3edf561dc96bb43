//! One direction's FPDUs on their way through: takes them out of the sender's framing, applies the faults,
//! and puts them into the receiver's.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use iwarp_capture::Side;
use iwarp_mpa::{Decoder, Encoder, Fpdu, FpduError, Framing, MARKER_INTERVAL};

use super::event::{Event, Observer};
use super::fault::{Fault, Kind};
use crate::{Field, Frame};

/// What is to be done next to a receiver's socket.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// One write, so that an FPDU starts a TCP segment if TCP allows.
    Send(Vec<u8>),
    Pause(Duration),
    /// Pauses the other direction too. Without a time, it never ends.
    Stall(Option<Duration>),
    Close,
    /// Resets both ends.
    Reset,
}

pub(super) struct Forwarder<'a> {
    sender: Side,
    faults: &'a [Fault],
    rng: fastrand::Rng,
    decoder: Decoder,
    encoder: Encoder,
    count: u64,
    /// An FPDU that is to follow the next one.
    overtaken: Option<Outgoing>,
    /// The receiver is to get nothing more.
    ended: bool,
}

/// An FPDU, and what the faults have decided for it.
struct Outgoing {
    frame: Frame,
    /// The bytes as they came, and the decoder at their start, until a fault changes the frame.
    original: Option<(Vec<u8>, Decoder)>,
    copies: usize,
    /// After how many bytes to pause, and for how long.
    splits: Vec<(usize, Duration)>,
    yields: bool,
}

impl<'a> Forwarder<'a> {
    pub(super) fn new(
        sender: Side,
        [from, to]: [Framing; 2],
        faults: &'a [Fault],
        rng: fastrand::Rng,
    ) -> Self {
        let (decoder, encoder) = (Decoder::new(from), Encoder::new(to));
        Self { sender, faults, rng, decoder, encoder, count: 0, overtaken: None, ended: false }
    }

    /// Passes on the FPDU that starts `bytes`, if all of it is there, and returns its length.
    pub(super) fn forward(
        &mut self,
        bytes: &[u8],
        out: &mut VecDeque<Action>,
        observe: Observer<'_>,
    ) -> Option<usize> {
        let fpdu = self.decoder.peek(bytes)?;
        let (frame, damage) = (Frame::raw(fpdu.to_vec()), fpdu.verify().err());
        self.count += 1;
        observe(self.sender, Event::Fpdu { number: self.count, frame: &frame, damage });
        let original = Some((fpdu.wire().to_vec(), self.decoder.clone()));
        let mut outgoing = Outgoing { frame, original, copies: 1, splits: Vec::new(), yields: false };
        self.decoder.advance(fpdu.wire().len());
        if !self.ended && !self.keep_flaws(&mut outgoing, &fpdu, damage) {
            let reason = "a damaged FPDU would look sound in the receiver's framing";
            observe(self.sender, Event::Failed(&io::Error::other(reason)));
            self.end(Action::Reset, out);
        }
        for fault in self.faults {
            if fault.sender == self.sender && !self.ended && fault.is_due(self.count, &mut self.rng) {
                let outcome = self.apply(fault.kind, &mut outgoing, out);
                let outcome = outcome.as_deref().map_err(String::as_str);
                observe(self.sender, Event::Fault { number: self.count, fault, outcome });
            }
        }
        if outgoing.yields {
            self.overtaken = Some(outgoing);
        } else {
            self.send(&outgoing, out);
            self.flush(out);
        }
        Some(fpdu.wire().len())
    }

    /// The sender's stream ends, with `rest` of an unfinished FPDU.
    pub(super) fn finish(&mut self, rest: Vec<u8>, out: &mut VecDeque<Action>) {
        self.flush(out);
        out.extend((!self.ended && !rest.is_empty()).then_some(Action::Send(rest)));
    }

    /// Makes the sender's own flaws survive a new framing. Returns whether the receiver can see them.
    fn keep_flaws(&self, outgoing: &mut Outgoing, fpdu: &Fpdu<'_>, damage: Option<FpduError>) -> bool {
        let mut frame = std::mem::replace(&mut outgoing.frame, Frame::raw([]));
        if let Some(pad) = fpdu.pad().iter().find(|byte| **byte != 0) {
            frame = frame.set(Field::Pad, (*pad).into());
        }
        outgoing.frame = if damage.is_some() { frame.set(Field::CrcFlip, 1) } else { frame };
        damage.is_none() || self.encoder.framing().crc || self.as_it_came(outgoing).is_some()
    }

    /// Returns what the fault does, or why it can do nothing.
    fn apply(
        &mut self,
        kind: Kind,
        outgoing: &mut Outgoing,
        out: &mut VecDeque<Action>,
    ) -> Result<String, String> {
        Ok(match kind {
            Kind::BadCrc if !self.encoder.framing().crc => {
                return Err("the receiver does not use CRCs".into());
            }
            Kind::BadCrc => {
                let bit = self.rng.u32(..32);
                self.change(outgoing, Field::CrcFlip, 1 << bit)?;
                format!("flipped bit {bit} of the CRC")
            }
            Kind::Set(field, value) => {
                let before = outgoing.frame.get(field).unwrap_or_default();
                let value =
                    value.unwrap_or_else(|| before ^ self.rng.u64(1..=u64::MAX >> (64 - field.width())));
                self.change(outgoing, field, value)?;
                format!("set {} to {value:#x}", field.name())
            }
            Kind::Drop => {
                outgoing.copies = 0;
                "dropped it".into()
            }
            Kind::Double if outgoing.copies == 0 => return Err("it is dropped".into()),
            Kind::Double => {
                outgoing.copies += 1;
                "sent it twice".into()
            }
            Kind::Reorder if self.overtaken.is_some() => return Err("it is overtaking the one before".into()),
            Kind::Reorder => {
                outgoing.yields = true;
                "put it behind the next FPDU".into()
            }
            Kind::Delay(time) => {
                out.push_back(Action::Pause(time));
                format!("delayed it by {time:?}")
            }
            Kind::Split(at, pause) => {
                let len = outgoing.frame.encode(&mut self.encoder.clone()).len();
                let at = at.unwrap_or_else(|| self.rng.usize(1..len));
                if at >= len {
                    return Err(format!("it has only {len} bytes"));
                }
                outgoing.splits.push((at, pause));
                outgoing.splits.sort();
                format!("split it after byte {at} of {len}")
            }
            Kind::Stall(Some(time)) => {
                out.push_back(Action::Stall(Some(time)));
                format!("stalled both directions for {time:?}")
            }
            Kind::Stall(None) => {
                self.end(Action::Stall(None), out);
                "stalled both directions for good".into()
            }
            Kind::Terminate(cause) => {
                self.flush(out);
                out.push_back(Action::Send(
                    Frame::terminate(cause).set(Field::Msn, 1).encode(&mut self.encoder),
                ));
                self.end(Action::Close, out);
                format!("sent a Terminate in its place: {cause}")
            }
            Kind::Reset => {
                self.end(Action::Reset, out);
                "reset both ends".into()
            }
        })
    }

    fn change(&self, outgoing: &mut Outgoing, field: Field, value: u64) -> Result<(), String> {
        let changed = outgoing.frame.clone().set(field, value);
        if changed.encode(&mut self.encoder.clone()) == outgoing.frame.encode(&mut self.encoder.clone()) {
            return Err(format!("it has no {}, or has that value already", field.name()));
        }
        (outgoing.frame, outgoing.original) = (changed, None);
        Ok(())
    }

    fn end(&mut self, last: Action, out: &mut VecDeque<Action>) {
        self.flush(out);
        out.push_back(last);
        self.ended = true;
    }

    fn flush(&mut self, out: &mut VecDeque<Action>) {
        if let Some(overtaken) = self.overtaken.take() {
            self.send(&overtaken, out);
        }
    }

    fn send(&mut self, outgoing: &Outgoing, out: &mut VecDeque<Action>) {
        for _ in 0..if self.ended { 0 } else { outgoing.copies } {
            let mut wire = match self.as_it_came(outgoing) {
                Some(wire) => {
                    self.encoder =
                        Encoder::at(self.encoder.framing(), self.encoder.offset() + wire.len() as u64);
                    wire.to_vec()
                }
                None => outgoing.frame.encode(&mut self.encoder),
            };
            let mut sent = 0;
            for (at, pause) in outgoing.splits.iter().copied() {
                let rest = wire.split_off((at - sent).min(wire.len()));
                out.extend([Action::Send(wire), Action::Pause(pause)]);
                (wire, sent) = (rest, at);
            }
            out.push_back(Action::Send(wire));
        }
    }

    /// The FPDU's own bytes, if they fit the receiver's framing at this place in its stream.
    fn as_it_came<'b>(&self, outgoing: &'b Outgoing) -> Option<&'b [u8]> {
        let ((wire, from), to) = (outgoing.original.as_ref()?, &self.encoder);
        let in_phase = from.offset().abs_diff(to.offset()).is_multiple_of(MARKER_INTERVAL as u64);
        (from.framing() == to.framing() && (in_phase || !to.framing().markers)).then_some(wire)
    }
}
