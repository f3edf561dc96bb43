//! Turns a recipe into frames, with the values of the live connection.

use iwarp_ddp::Header;
use iwarp_rdmap::Queue;

use super::model::{Model, UNKNOWN};
use super::script::{Anchor, Base, BufferName, Layout, Recipe, Value};
use super::service::{Program, Service, Stage};
use crate::expect::NOWHERE;
use crate::{Atomic, Cause, Field, Frame, Peer, RemoteAddress};

/// What a Write or a Read covers unless its recipe says otherwise.
const USUAL_LEN: usize = 24;
/// A longer payload takes several segments, whatever its recipe says.
const MAX_PAYLOAD: usize = u16::MAX as usize - Header::UNTAGGED_LEN;
/// No buffer that a recipe can name is longer.
const MAX_MESSAGE: u64 = 2 << 20;

/// What a recipe's anchors stand for.
pub(super) struct Anchors {
    at: RemoteAddress,
    size: u64,
    ird: u64,
}

impl Anchors {
    pub(super) fn of_text(model: &Model) -> Self {
        Self { at: RemoteAddress::default(), size: model.service.size() as u64, ird: model.ird as u64 }
    }

    pub(super) fn of(recipe: &Recipe, model: &Model) -> Self {
        let is_reading = matches!(model.service.stage, Stage::Reading(..));
        let implied = (recipe.base == Base::Response && is_reading).then_some(BufferName::Sink);
        let buffer = recipe.buffer.or(implied).and_then(|name| model.memory.named(name));
        let at = match (buffer, recipe.base) {
            (Some(buffer), _) => buffer.at,
            (None, Base::EmptyWrite | Base::EmptyRead) => NOWHERE,
            (None, _) => UNKNOWN,
        };
        let (offset, size) = match recipe.base {
            Base::Message | Base::Invalidate | Base::Immediate => (0, model.service.capacity()),
            Base::EmptyRead if buffer.is_none() => (0, crate::ReadRequest::LEN),
            _ => (at.offset, buffer.map_or(USUAL_LEN, |buffer| buffer.len)),
        };
        Self { at: RemoteAddress::new(at.stag, offset), size: size as u64, ird: model.ird as u64 }
    }

    pub(super) fn resolve(&self, value: Value, due: u64) -> u64 {
        value.number.wrapping_add(match value.anchor {
            None => 0,
            Some(Anchor::Due) => due,
            Some(Anchor::Size) => self.size,
            Some(Anchor::End) => self.at.offset.wrapping_add(self.size),
            Some(Anchor::Ird) => self.ird,
        })
    }

    /// A count from 0 to `max`.
    pub(super) fn count(&self, value: Value, due: usize, max: u64) -> usize {
        (self.resolve(value, due as u64) as i64).clamp(0, max as i64) as usize
    }
}

pub(super) fn frames(recipe: &Recipe, model: &Model, peer: &Peer) -> Vec<Frame> {
    let (anchors, service) = (Anchors::of(recipe, model), &model.service);
    let text_len = if let Stage::Reading(_, len) = service.stage { len } else { service.text_len };
    let base = match recipe.base {
        Base::Message => Frame::send(service.message()),
        Base::EmptyWrite => Frame::write(anchors.at, []),
        Base::EmptyRead => Frame::read(NOWHERE, 0, anchors.at),
        Base::Response => Frame::read_response(anchors.at, service.text(text_len)),
        Base::Write => Frame::write(anchors.at, [0x77; USUAL_LEN]),
        Base::Read => Frame::read(NOWHERE, USUAL_LEN as u32, anchors.at),
        Base::Invalidate => Frame::send_with_invalidate(service.message(), anchors.at.stag),
        Base::Immediate => Frame::immediate(1),
        Base::Atomic => Frame::atomic(1, anchors.at, Atomic::fetch_add(1)),
        Base::Terminate => Frame::terminate(Cause::LOCAL_CATASTROPHIC),
    };
    let change = |frame: Frame| {
        let resized = if let Some(length) = recipe.length { frame.resize(length) } else { frame };
        recipe.changes.iter().fold(resized, |frame, (field, value)| {
            let queue = frame.get(Field::Queue).and_then(|queue| Queue::from_number(queue as u32));
            let due = match field {
                Field::Msn => queue.map_or(1, |queue| peer.next_msn(queue)).into(),
                Field::UlpduLength => frame.ulpdu().len() as u64,
                _ => frame.get(*field).unwrap_or(0),
            };
            frame.set(*field, anchors.resolve(*value, due))
        })
    };
    let segment_size = recipe.segment_size.unwrap_or(usize::MAX);
    let segments = match recipe.payload {
        None => change(base).segments(segment_size),
        Some(len) => {
            let payload = payload(recipe, &base, len, &anchors, model);
            let count = payload.len().div_ceil(MAX_PAYLOAD).max(1);
            let part = |index: usize| {
                let bytes = &payload[index * MAX_PAYLOAD..payload.len().min((index + 1) * MAX_PAYLOAD)];
                let frame = shift(change(with_payload(&base, bytes)), index * MAX_PAYLOAD);
                if index + 1 < count { frame.set(Field::Last, 0) } else { frame }
            };
            (0..count).flat_map(|index| part(index).segments(segment_size)).collect()
        }
    };
    arrange(segments, recipe.layout)
}

/// The bytes that belong at the frame's place in its buffer, and letters where none do.
fn payload(recipe: &Recipe, base: &Frame, len: Value, anchors: &Anchors, model: &Model) -> Vec<u8> {
    let usual = &base.ulpdu()[header_len(base)..];
    let len = anchors.count(len, usual.len(), MAX_MESSAGE);
    let field =
        if recipe.base.opcode().queue().is_some() { Field::MessageOffset } else { Field::TaggedOffset };
    let due = base.get(field).unwrap_or(0);
    let moved = recipe.changes.iter().rfind(|(changed, _)| *changed == field);
    let start = moved.map_or(0, |(_, value)| anchors.resolve(*value, due).wrapping_sub(due));
    let fitting = match (recipe.base, model.service.program) {
        (Base::Write, Program::Client) => Service::source_text(&model.memory).unwrap_or_default(),
        (Base::Write, _) | (Base::Message, Program::Agent) => Vec::new(),
        _ => usual.to_vec(),
    };
    let mut letters = fastrand::Rng::with_seed(model.service.salt ^ start ^ (len as u64) << 32);
    let fitting = fitting.into_iter().skip(start.try_into().unwrap_or(usize::MAX));
    fitting.chain(std::iter::repeat_with(|| letters.u8(b'A'..=b'z'))).take(len).collect()
}

fn header_len(frame: &Frame) -> usize {
    if frame.get(Field::Tagged) == Some(1) { Header::TAGGED_LEN } else { Header::UNTAGGED_LEN }
}

/// `base` is a correct frame.
fn with_payload(base: &Frame, payload: &[u8]) -> Frame {
    match Header::parse(base.ulpdu()).filter(|header| !header.is_tagged()) {
        None => Frame::raw([&base.ulpdu()[..Header::TAGGED_LEN], payload].concat()),
        // Its constructor leaves the MSN for the peer to count.
        Some(header) => {
            let opcode = crate::Opcode::from_control(header.ulp_control).unwrap_or(crate::Opcode::Send);
            Frame::untagged(opcode, payload).set(Field::Stag, base.get(Field::Stag).unwrap_or(0))
        }
    }
}

/// Moves a segment further into its message.
fn shift(frame: Frame, by: usize) -> Frame {
    let field = if frame.get(Field::Tagged) == Some(1) { Field::TaggedOffset } else { Field::MessageOffset };
    let offset = frame.get(field).map(|offset| offset.wrapping_add(by as u64));
    offset.into_iter().fold(frame, |frame, offset| frame.set(field, offset))
}

fn arrange(mut segments: Vec<Frame>, layout: Option<Layout>) -> Vec<Frame> {
    let emptied = |frame: &Frame| frame.clone().resize(header_len(frame).min(frame.ulpdu().len()));
    let last = segments.len() - 1;
    match layout {
        None => {}
        Some(Layout::Backward) => segments[..last].reverse(),
        Some(Layout::EmptyFirst) => segments.insert(0, emptied(&segments[0]).set(Field::Last, 0)),
        Some(Layout::EmptyLast) => {
            let full = segments.remove(last);
            let empty = shift(emptied(&full), full.ulpdu().len().saturating_sub(header_len(&full)));
            segments.extend([full.set(Field::Last, 0), empty]);
        }
    }
    segments
}
