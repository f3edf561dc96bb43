//! What the RFCs demand of an rping that receives some frames. Where they leave room, so does this.

use iwarp_ddp::{Header, Target};
use iwarp_rdmap::{Queue, Segment};

use super::script::{Base, Step};
use crate::rping::MESSAGE_LEN;
use crate::{Cause, Field, Frame, Opcode, Peer, ReadRequest, Stag};

/// No receive queue is deeper than this, so an MSN further ahead has no buffer anywhere.
const MAX_MSN_AHEAD: u32 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Demand {
    /// Everything so far is legal, and what rping expects.
    Accept,
    /// Either reaction is fine.
    Open,
    /// The far end may rightly wait for more: only its answer to a close can be judged.
    Unsettled,
    /// It must refuse, for this rule. If any causes are given, its Terminate must name one.
    Refuse(&'static str, &'static [Cause]),
}

pub(super) struct Model {
    pub(super) demand: Demand,
    msn: [u32; 4],
    /// The STags that the far end has shown.
    known: Vec<Stag>,
    /// The frame that rping waits for, until it has been sent.
    due: Option<Base>,
    sends: usize,
}

impl Model {
    pub(super) fn new(peer: &Peer, due: Base, known: Vec<Stag>) -> Self {
        let msn = [Queue::Send, Queue::Request, Queue::Terminate, Queue::AtomicResponse]
            .map(|queue| peer.next_msn(queue));
        Self { demand: Demand::Accept, msn, known, due: Some(due), sends: usize::from(due != Base::Message) }
    }

    /// The MSN for a Read that follows.
    pub(super) fn read_msn(&self) -> u32 {
        self.msn[Queue::Request as usize]
    }

    /// Takes note of a step and the frames that it came to. `crc` says which of them verify.
    pub(super) fn step(&mut self, step: &Step, frames: &[(Frame, bool)]) {
        let before = self.demand.clone();
        if matches!(before, Demand::Unsettled | Demand::Refuse(..)) {
            return;
        }
        if self.is_legal(step) && before == Demand::Accept {
            return frames.iter().for_each(|(frame, _)| _ = self.judge(frame));
        }
        self.demand = Demand::Open;
        for (index, (frame, crc)) in frames.iter().enumerate() {
            // After something doubtful, or with several faults in one frame, the cause is anyone's guess.
            let sole = before == Demand::Accept
                && index == 0
                && step.changes.len() + usize::from(step.length.is_some()) <= 1;
            let sole = sole && (step.changes.is_empty() && step.length.is_none() || self.is_plain(step.base));
            self.demand = match () {
                () if frame.get(Field::UlpduLength).is_some() => Demand::Unsettled,
                () if !crc => Demand::Refuse("bad-crc", &[Cause::CRC]),
                () => self.judge(frame),
            };
            match &mut self.demand {
                Demand::Open => continue,
                Demand::Refuse(_, causes) if !sole => *causes = &[],
                _ => {}
            }
            return;
        }
    }

    /// Whether the far end would take this frame unchanged.
    fn is_plain(&self, base: Base) -> bool {
        matches!(base, Base::EmptyWrite | Base::EmptyRead) || self.due == Some(base)
    }

    fn is_legal(&mut self, step: &Step) -> bool {
        let ignored = |(field, _): &(Field, u64)| match field {
            Field::DdpReserved | Field::RdmapReserved | Field::Pad => true,
            Field::Stag => step.base != Base::Response,
            Field::TaggedOffset => step.base == Base::EmptyWrite,
            _ => false,
        };
        step.length.is_none()
            && step.changes.iter().all(ignored)
            && (step.base == Base::EmptyWrite || self.due.take_if(|due| *due == step.base).is_some())
    }

    fn judge(&mut self, frame: &Frame) -> Demand {
        let Some(segment) = Segment::parse(frame.ulpdu()) else { return Demand::Refuse("short-ulpdu", &[]) };
        let Segment { header: Header { target, last, version, .. }, payload } = segment;
        if version != 1 {
            return Demand::Refuse("ddp-version", &[Cause::TAGGED_VERSION, Cause::UNTAGGED_VERSION]);
        }
        if segment.version() > 1 {
            return Demand::Refuse("rdmap-version", &[Cause::RDMAP_VERSION]);
        }
        let Some(opcode) = segment.opcode() else {
            return Demand::Refuse("opcode", &[Cause::UNEXPECTED_OPCODE]);
        };
        let (word, queue, msn, offset) = match (target, opcode.queue()) {
            (Target::Tagged { stag, .. }, None) if payload.is_empty() || self.known.contains(&stag) => {
                return Demand::Open;
            }
            (Target::Tagged { .. }, None) if opcode == Opcode::Write => {
                return Demand::Refuse("stag", &[Cause::INVALID_STAG, Cause::STAG_NOT_ASSOCIATED]);
            }
            (Target::Tagged { .. }, None) => return Demand::Refuse("stag", &[]),
            (Target::Untagged { ulp_word, queue, msn, offset }, Some(due)) if queue == due as u32 => {
                (ulp_word, due, msn, offset)
            }
            _ => return Demand::Refuse("queue", &[]),
        };
        let due = &mut self.msn[queue as usize];
        match msn.wrapping_sub(*due) {
            0 => *due = due.wrapping_add(last.into()),
            MAX_MSN_AHEAD.. if !payload.is_empty() && queue != Queue::Terminate => {
                return Demand::Refuse("msn", &[Cause::MSN_RANGE, Cause::NO_BUFFER]);
            }
            _ => return Demand::Unsettled,
        }
        self.sends += usize::from(queue == Queue::Send && last);
        let end = offset as usize + payload.len();
        match opcode {
            // Its one receive may not be back yet, and a Send may wait for it.
            _ if queue == Queue::Send && self.sends + usize::from(!last) > 1 => Demand::Unsettled,
            Opcode::Terminate => Demand::Unsettled,
            _ if queue == Queue::Request && !last => Demand::Unsettled,
            _ if opcode.is_send() && end > MESSAGE_LEN && !payload.is_empty() => {
                Demand::Refuse("too-long", &[Cause::TOO_LONG, Cause::INVALID_OFFSET])
            }
            _ if opcode.invalidates() && last && !self.known.contains(&Stag(word)) => {
                Demand::Refuse("invalidate", &[])
            }
            _ if last && opcode.fixed_len().is_some_and(|len| len != end) => Demand::Refuse("length", &[]),
            Opcode::ReadRequest => match ReadRequest::parse(payload).filter(|_| offset == 0) {
                Some(read) if read.len > 0 && !self.known.contains(&read.source.stag) => {
                    Demand::Refuse("read-source", &[Cause::SOURCE_INVALID_STAG, Cause::SOURCE_NOT_ASSOCIATED])
                }
                _ => Demand::Open,
            },
            _ => Demand::Open,
        }
    }
}
