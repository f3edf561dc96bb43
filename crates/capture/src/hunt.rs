//! Finds an FPDU boundary without having followed the length fields to it.

use iwarp_ddp::{Header, Target};
use iwarp_mpa::{CRC_LEN, Decoder, Framing, LENGTH_LEN, MARKER_INTERVAL, MARKER_LEN, pad_len};
use iwarp_rdmap::{Opcode, Segment};

/// The bytes needed to judge a header, even with a marker in it.
const HEAD_LEN: usize = MARKER_LEN + LENGTH_LEN + Header::UNTAGGED_LEN;

pub(crate) enum Hunt {
    /// An FPDU starts at this position, and this decoder fits it.
    Found(usize, Decoder),
    /// None starts before this position; more bytes are needed to go on.
    Wait(usize),
}

/// Searches `bytes`. `known` is the decoder at their start, if the startup frames were seen. With `last`,
/// no more bytes will follow.
pub(crate) fn hunt(bytes: &[u8], known: Option<&Decoder>, last: bool) -> Hunt {
    let Some(known) = known else {
        for at in 0..bytes.len() {
            match guess(&bytes[at..], last) {
                Some(Some(decoder)) => return Hunt::Found(at, decoder),
                Some(None) => {}
                None => return Hunt::Wait(at),
            }
        }
        return Hunt::Wait(bytes.len());
    };
    // FPDUs start at multiples of 4.
    for at in (known.offset().wrapping_neg() as usize % 4..bytes.len()).step_by(4) {
        let decoder = Decoder::at(known.framing(), known.offset() + at as u64);
        match confirm(&decoder, &bytes[at..], last) {
            Some(true) => return Hunt::Found(at, decoder),
            None if !last => return Hunt::Wait(at),
            _ => {}
        }
    }
    Hunt::Wait(bytes.len())
}

/// The framing under which an FPDU starts `bytes`, if any does; `None` if it is too early to say.
pub(crate) fn guess(bytes: &[u8], last: bool) -> Option<Option<Decoder>> {
    if bytes.len() < HEAD_LEN && !last {
        return None;
    }
    let leading_marker = bytes.starts_with(&[0; MARKER_LEN]);
    let control = bytes.get(LENGTH_LEN + if leading_marker { MARKER_LEN } else { 0 }..);
    if !control
        .is_some_and(|control| matches!(control, [ddp, rdmap, ..] if ddp & 0x3f == 1 && rdmap & 0xf0 == 0x40))
    {
        return Some(None);
    }
    let mut too_early = false;
    for crc in [true, false] {
        let phases = (0..MARKER_INTERVAL as u64).step_by(4);
        let marked = phases.map(|phase| Decoder::at(Framing { crc, markers: true }, phase));
        for decoder in [Decoder::new(Framing { crc, markers: false })].into_iter().chain(marked) {
            match confirm(&decoder, bytes, last) {
                Some(true) => return Some(Some(decoder)),
                verdict => too_early |= verdict.is_none() && !last,
            }
        }
    }
    (!too_early).then_some(None)
}

/// Whether an FPDU starts `bytes`. A CRC settles it. Without one, the next header must look right too,
/// and the one after that unless the CRC field is zero.
fn confirm(decoder: &Decoder, mut bytes: &[u8], last: bool) -> Option<bool> {
    let mut decoder = decoder.clone();
    let mut needed = 2;
    loop {
        if !starts_plausibly(&decoder, bytes)? {
            return Some(false);
        }
        if needed == 0 {
            return Some(true);
        }
        let fpdu = decoder.peek(bytes)?;
        if decoder.framing().crc || fpdu.verify_markers().is_err() {
            return Some(fpdu.verify_markers().is_ok() && fpdu.verify_crc().is_ok());
        }
        needed = if fpdu.wire().ends_with(&[0; CRC_LEN]) { 0 } else { needed - 1 };
        decoder.advance(fpdu.wire().len());
        bytes = &bytes[fpdu.wire().len()..];
        if bytes.is_empty() && last {
            return Some(needed == 0);
        }
    }
}

/// Whether other words of the FPDU in `wire` would do for its markers, as well as those that `decoder` takes.
/// A CRC cannot tell, since it covers markers and payload alike (RFC 5044 4.4).
pub(crate) fn has_rival_markers(decoder: &Decoder, wire: &[u8]) -> bool {
    let fits = |shift: u64| {
        let fpdu = Decoder::at(decoder.framing(), decoder.offset() + shift).peek(wire);
        fpdu.is_some_and(|fpdu| {
            fpdu.wire().len() == wire.len()
                && fpdu.markers().next().is_some()
                && fpdu.verify_markers().is_ok()
        })
    };
    decoder.framing().markers && (4..MARKER_INTERVAL as u64).step_by(4).any(fits)
}

/// Whether `bytes` starts with a plausible header, and with an FPDU whose CRC and markers are right.
pub(crate) fn looks_right(decoder: &Decoder, bytes: &[u8]) -> Option<bool> {
    let plausible = starts_plausibly(decoder, bytes)?;
    Some(plausible && decoder.peek(bytes)?.verify().is_ok())
}

/// Whether `bytes` starts with an FPDU, right or wrong, where a run of FPDUs that was found by a search says
/// that it should. `known` says that the places of markers are no guess.
pub(crate) fn is_real(decoder: &Decoder, bytes: &[u8], known: bool, last: bool) -> Option<bool> {
    if !decoder.framing().crc {
        return looks_right(decoder, bytes);
    }
    let Some(fpdu) = decoder.peek(bytes) else {
        // Before a loss, an implausible start is searched now or never.
        return (last && !starts_plausibly(decoder, bytes)?).then_some(false);
    };
    if fpdu.verify_crc().is_ok() {
        return Some(known || fpdu.verify_markers().is_ok());
    }
    if starts_plausibly(decoder, bytes) != Some(true) || fpdu.verify_markers().is_err() {
        return Some(false);
    }
    // A bad CRC is the sender's only if the next header bears the length out, or the data ends there, and
    // if no better FPDU starts within this one.
    let len = fpdu.wire().len();
    let ahead = |at: usize| Decoder::at(decoder.framing(), decoder.offset() + at as u64);
    let borne_out =
        starts_plausibly(&ahead(len), &bytes[len..]).or(last.then_some(known && len == bytes.len()))?;
    let mut rivals =
        (4..len).step_by(4).filter(|at| starts_plausibly(&ahead(*at), &bytes[*at..]) == Some(true));
    Some(borne_out && rivals.all(|at| confirm(&ahead(at), &bytes[at..], last) == Some(false)))
}

/// Whether the header at the start of `bytes` is one that a correct sender would write.
pub(crate) fn starts_plausibly(decoder: &Decoder, bytes: &[u8]) -> Option<bool> {
    let len = decoder.ulpdu_len(bytes)?;
    let mut head = [0; Header::UNTAGGED_LEN];
    let mut captured = ulpdu_bytes(decoder, bytes);
    head[0] = captured.next()?;
    let due = if head[0] & 0x80 == 0 { Header::UNTAGGED_LEN } else { Header::TAGGED_LEN };
    let head = &mut head[..len.min(due)];
    for byte in head.iter_mut().skip(1) {
        *byte = captured.next()?;
    }
    Some(Segment::parse(head).is_some_and(|segment| {
        let queue = match segment.header.target {
            Target::Tagged { .. } => None,
            Target::Untagged { queue, .. } => Some(queue),
        };
        let fits = |opcode: Opcode| opcode.queue().map(|queue| queue as u32) == queue;
        head[0] & 0x3f == 1 && head[1] & 0xf0 == 0x40 && segment.opcode().is_some_and(fits)
    }))
}

/// What follows the length field at the start of `bytes`, without markers.
pub(crate) fn ulpdu_bytes<'a>(decoder: &Decoder, bytes: &'a [u8]) -> impl Iterator<Item = u8> + use<'a> {
    let (markers, offset) = (decoder.framing().markers, decoder.offset() as usize);
    let is_marker = move |at: usize| markers && (offset + at) % MARKER_INTERVAL < MARKER_LEN;
    bytes.iter().enumerate().filter(move |(at, _)| !is_marker(*at)).map(|(_, byte)| *byte).skip(LENGTH_LEN)
}

/// An FPDU read with its markers wherever they are, for a sender that misplaces them.
pub(crate) struct Stray {
    pub(crate) wire_len: usize,
    pub(crate) ulpdu: Vec<u8>,
    /// Each marker's position in the FPDU.
    pub(crate) markers: Vec<usize>,
    pub(crate) little_endian: bool,
}

impl Stray {
    /// Whether the markers are not where `decoder` expects them.
    pub(crate) fn is_misplaced(&self, decoder: &Decoder) -> bool {
        let due = ((decoder.offset() as usize).wrapping_neg() % MARKER_INTERVAL..self.wire_len)
            .step_by(MARKER_INTERVAL);
        !due.eq(self.markers.iter().copied())
    }

    /// Whether this reading explains more than a wrong pointer in the right place would.
    pub(crate) fn is_off(&self, decoder: &Decoder) -> bool {
        self.little_endian
            || self.markers.iter().any(|at| !(decoder.offset() as usize + at).is_multiple_of(MARKER_INTERVAL))
    }

    /// Takes every word that points back to the length field, for a marker: in either byte order,
    /// unless the sender's is known.
    pub(crate) fn read(bytes: &[u8], known_little_endian: Option<bool>) -> Option<Self> {
        let start = if *bytes.first_chunk()? == [0; MARKER_LEN] { MARKER_LEN } else { 0 };
        let ulpdu_len = usize::from(u16::from_be_bytes(*bytes[start..].first_chunk()?));
        let (mut body, mut markers, mut little_endian) = (Vec::new(), vec![0; start / MARKER_LEN], false);
        let mut at = start;
        while body.len() < LENGTH_LEN + ulpdu_len + pad_len(ulpdu_len) + CRC_LEN {
            let word = *bytes[at..].first_chunk::<4>()?;
            let (value, distance) = (u32::from_be_bytes(word), (at - start) as u16);
            let spaced = markers.last().is_none_or(|last| at - last >= MARKER_INTERVAL);
            let points_back = |little: bool| {
                known_little_endian != Some(!little)
                    && value == u32::from(if little { distance.swap_bytes() } else { distance })
            };
            if at > start && spaced && (points_back(false) || points_back(true)) {
                little_endian |= value != distance.into();
                markers.push(at);
            } else {
                body.extend(word);
            }
            at += 4;
        }
        Some(Self { wire_len: at, ulpdu: body[LENGTH_LEN..][..ulpdu_len].to_vec(), markers, little_endian })
    }
}
