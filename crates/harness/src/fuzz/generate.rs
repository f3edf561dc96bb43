//! Makes cases from choices, and new cases from old ones.

use super::dice::Dice;
use super::script::{Anchor, Base, BufferName, Connection, Layout, Recipe, Step, Value};
use super::service::Profile;
use crate::{Field, Opcode, Role, Rtr, StartupField};

/// Fields that a receiver must ignore in every frame.
const IGNORED: [Field; 3] = [Field::DdpReserved, Field::RdmapReserved, Field::Pad];
const CONTROL: [Field; 5] =
    [Field::Opcode, Field::Tagged, Field::Last, Field::DdpVersion, Field::RdmapVersion];
const FRAMING: [Field; 6] =
    [Field::CrcFlip, Field::CrcFlip, Field::Crc, Field::UlpduLength, Field::Marker, Field::MarkerFlip];
/// The operation code of CmpSwap (RFC 7306 5.2.1).
const COMPARE_SWAP: u64 = 2;
/// Mutation would otherwise grow cases without end.
const MAX_STEPS: usize = 100;

/// How far into a ping the steps so far should have come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Start,
    Middle,
    /// A server has the text, and waits for the sink.
    Late,
}

pub(super) struct Generator<'a> {
    dice: Dice<'a>,
    profile: &'a Profile,
    agent: bool,
    place: Place,
    steps: Vec<Step>,
}

impl<'a> Generator<'a> {
    pub(super) fn new(dice: Dice<'a>, profile: &'a Profile) -> Self {
        Self { dice, profile, agent: false, place: Place::Start, steps: Vec::new() }
    }

    pub(super) fn connection(&mut self) -> Connection {
        self.agent = self.profile.has_agent && !self.dice.one_in(3);
        let mut connection = self.settings();
        if self.dice.one_in(16) {
            let field = self.dice.pick(StartupField::ALL);
            let startup = vec![(field, self.dice.edgy(field.width()))];
            return Connection { agent: false, startup, ..connection };
        }
        // A connection ends at its first fault, so most of what comes before the damage is legal.
        let legal_steps = self.dice.pick(&[0, 0, 1, 1, 2, 3, 5, 8, 12, 30]);
        for _ in 0..legal_steps {
            if !self.dice.is_spent() {
                self.legal();
            }
        }
        for _ in 0..self.dice.pick(&[0, 1, 1, 1, 1, 1, 2, 3]) {
            self.damage();
        }
        connection.steps = std::mem::take(&mut self.steps);
        connection
    }

    /// `parent` with a few changes, which may take steps from `other`.
    pub(super) fn mutate(&mut self, parent: &Connection, other: &Connection) -> Connection {
        let mut child = Connection { startup: Vec::new(), ..parent.clone() };
        self.agent = parent.agent;
        for _ in 0..self.dice.pick(&[1, 1, 2, 4]) {
            let at = self.dice.below(child.steps.len() + 1);
            self.place = self.dice.pick(&[Place::Start, Place::Middle]);
            match (self.dice.below(9), child.steps.get_mut(at)) {
                (0, _) => child = Connection { steps: child.steps, ..self.settings() },
                (1, Some(_)) => drop(child.steps.remove(at)),
                (2, Some(step)) => self.steps.push(step.clone()),
                (3, Some(Step::Frame(recipe))) => self.change_field(recipe),
                (4, Some(Step::Frame(recipe))) => self.segment(recipe),
                (5, _) if other.agent == parent.agent => {
                    child.steps.truncate(at);
                    self.steps.extend_from_slice(&other.steps[self.dice.below(other.steps.len() + 1)..]);
                }
                (6, _) => {
                    child.steps.truncate(at);
                    self.damage();
                }
                _ => self.legal(),
            }
            child.steps.splice(at..at, self.steps.drain(..));
        }
        child.steps.truncate(MAX_STEPS);
        child
    }

    /// Startup varies around what the far end is known to take.
    fn settings(&mut self) -> Connection {
        let (dice, usual) = (&mut self.dice, &self.profile.usual);
        let depth = |dice: &mut Dice<'_>| dice.one_in(6).then(|| dice.pick(&[1, 1, 2, 2, 3, 128, 0]));
        Connection {
            agent: self.agent,
            crc: usual.crc && !dice.one_in(8),
            markers: usual.markers || dice.one_in(12),
            rtr: if dice.one_in(5) {
                dice.pick(&[None, Some(Rtr::Write), Some(Rtr::Send)])
            } else {
                usual.rtr
            },
            ird: depth(dice).unwrap_or(usual.ird),
            ord: depth(dice),
            split: if dice.one_in(12) {
                dice.pick(&[1, 2, 3, 16, 20, 30]) + dice.below(2) * dice.below(60)
            } else {
                0
            },
            ..usual.clone()
        }
    }

    fn serves_reads(&self) -> bool {
        self.profile.far_end == Role::Responder && !self.agent
    }

    /// The frame that the far end waits for.
    fn due(&self) -> Base {
        if self.serves_reads() && self.place == Place::Middle { Base::Response } else { Base::Message }
    }

    /// Goes to where the far end has shown its buffers, and names one.
    fn buffer(&mut self) -> BufferName {
        use BufferName::*;
        if self.agent {
            return self.dice.pick(&[Own, Own, Own, Open, ReadOnly, WriteOnly, Foreign]);
        }
        if self.place == Place::Start {
            self.go(Step::HalfPing, Place::Middle);
        }
        if self.serves_reads() { Sink } else { self.dice.pick(&[Sink, Source]) }
    }

    fn go(&mut self, step: Step, place: Place) {
        self.steps.push(step);
        self.place = place;
    }

    /// Adds something legal, and mostly unusual.
    fn legal(&mut self) {
        match self.dice.below(16) {
            0 => self.go(Step::Ping, Place::Start),
            1 => self.go(Step::HalfPing, Place::Middle),
            2 | 3 if self.place == Place::Start => {
                let len = self.length();
                self.steps.push(Step::Text(len));
            }
            2..6 => self.unusual(Base::EmptyWrite),
            6..9 => self.unusual(Base::EmptyRead),
            9 => self.access(),
            12 if self.agent && self.dice.one_in(4) => self.immediate(),
            10 | 11 if self.agent => self.access(),
            _ => {
                self.unusual(self.due());
                let next = match self.place {
                    Place::Start => Place::Middle,
                    Place::Middle if self.serves_reads() => Place::Late,
                    _ => Place::Start,
                };
                // The agent has receives to spare.
                if !self.agent || self.dice.one_in(2) {
                    self.go(Step::Wait, next);
                }
            }
        }
    }

    fn immediate(&mut self) {
        self.steps.extend([Step::Frame(Recipe::plain(Base::Immediate)), Step::Wait]);
    }

    /// A length that fits a buffer.
    fn length(&mut self) -> Value {
        match self.dice.below(4) {
            0 => Anchor::Size.plus(-(self.dice.below(4) as i64)),
            1 => (1 + self.dice.below(4) as u64).into(),
            _ => {
                let most = if self.agent { 4096 } else { self.profile.size };
                (1 + self.dice.below(most) as u64).into()
            }
        }
    }

    fn unusual(&mut self, base: Base) {
        let mut recipe = Recipe::plain(base);
        let unchecked: &[Field] = match base {
            Base::EmptyWrite => &[Field::Stag, Field::TaggedOffset],
            Base::EmptyRead => &[Field::Stag, Field::SinkStag, Field::SourceStag, Field::SourceOffset],
            Base::Message => &[Field::Stag],
            _ => &[],
        };
        for field in IGNORED.iter().chain(unchecked) {
            if self.dice.one_in(6) {
                recipe.changes.push((*field, self.dice.edgy(field.width()).into()));
            }
        }
        match base {
            Base::Message if self.dice.one_in(6) => {
                recipe.changes.push((Field::Opcode, (Opcode::SendSolicited as u64).into()));
            }
            Base::Message if self.agent => recipe.payload = Some(self.length()),
            Base::EmptyWrite if self.dice.one_in(8) => {
                recipe.repeat = Some(self.dice.pick(&[2, 30, 70]).into())
            }
            Base::EmptyRead if self.dice.one_in(8) => {
                self.steps.push(Step::Wait);
                let repeat = Some(Anchor::Ird.plus(self.dice.pick(&[0, -1])));
                return self.steps.extend([Step::Frame(Recipe { repeat, ..recipe }), Step::Wait]);
            }
            _ => {}
        }
        if base != Base::EmptyWrite && self.dice.one_in(if base == Base::EmptyRead { 8 } else { 2 }) {
            self.segment(&mut recipe);
        }
        self.steps.push(Step::Frame(recipe));
    }

    fn segment(&mut self, recipe: &mut Recipe) {
        // Thousands of tiny segments would only be slow.
        let is_long = recipe.length.is_some_and(|len| len > 256)
            || (self.agent || self.profile.size > 256)
                && (recipe.payload.is_some() || recipe.base == Base::Response);
        let most = if is_long { 1500 } else { self.dice.pick(&[4, 16, 40]) };
        recipe.segment_size = Some(if is_long { 100 } else { 1 } + self.dice.below(most));
        recipe.layout = self
            .dice
            .one_in(3)
            .then(|| self.dice.pick(&[Layout::Backward, Layout::EmptyFirst, Layout::EmptyLast]));
    }

    /// Adds a Write, a Read or an atomic within a buffer.
    fn access(&mut self) {
        let base = match self.dice.pick(&[Base::Read, Base::Write, Base::Read, Base::Write, Base::Atomic]) {
            Base::Atomic if !self.agent => Base::Read,
            base => base,
        };
        let buffer = match (self.buffer(), base) {
            (BufferName::Sink | BufferName::Source, _) if !self.serves_reads() && !self.dice.one_in(8) => {
                if base == Base::Write {
                    BufferName::Sink
                } else {
                    BufferName::Source
                }
            }
            (_, Base::Atomic) => return self.atomic(),
            (BufferName::ReadOnly, Base::Write) | (BufferName::WriteOnly, Base::Read) => BufferName::Own,
            (BufferName::Foreign, _) => BufferName::Own,
            (buffer, _) => buffer,
        };
        let most = if self.agent { self.dice.pick(&[16, 600, 9000]) } else { 32 };
        let (len, gap) = (1 + self.dice.below(most) as i64, self.dice.below(most) as i64);
        let (offset, len) = match self.dice.below(4) {
            0 if !self.agent => (Anchor::Due.plus(0), Anchor::Size.plus(0)),
            1 => (Anchor::End.plus(-len), (len as u64).into()),
            _ => (Anchor::Due.plus(gap), (len as u64).into()),
        };
        let mut recipe = span(base, Some(buffer), offset, len);
        if base == Base::Write && self.dice.one_in(2) {
            self.segment(&mut recipe);
        }
        self.steps.push(Step::Frame(recipe));
    }

    /// Adds an atomic of either kind. Most share a few words, so that one finds what another has left.
    fn atomic(&mut self) {
        let words = self.dice.pick(&[1, 2, 1000]);
        let offset = Anchor::Due.plus(8 * self.dice.below(words) as i64);
        if self.dice.one_in(4) {
            let [write, read] =
                [Base::Write, Base::Read].map(|base| span(base, Some(BufferName::Open), offset, 8.into()));
            self.steps.extend([Step::Frame(write), Step::Wait, Step::Frame(read)]);
        }
        let mut recipe = span(Base::Atomic, Some(BufferName::Open), offset, 8.into());
        let mut operands = vec![Field::AtomicData, Field::AtomicMask];
        if self.dice.one_in(2) {
            recipe.changes.push((Field::AtomicCode, COMPARE_SWAP.into()));
            operands.extend([Field::CompareData, Field::CompareMask]);
        }
        recipe.changes.extend(operands.into_iter().map(|field| (field, self.dice.edgy(64).into())));
        self.steps.push(Step::Frame(recipe));
    }

    fn damage(&mut self) {
        let recipe = match self.dice.below(16) {
            0..5 => self.edge_of_buffer(),
            5..7 => self.edge_of_queue(),
            7 => return self.teardown(),
            _ => {
                let base = if self.dice.one_in(2) { self.dice.pick(&Base::ALL).0 } else { self.due() };
                let mut recipe = Recipe::plain(base);
                for _ in 0..self.dice.pick(&[1, 1, 1, 1, 0, 2, 3]) {
                    self.change_field(&mut recipe);
                }
                if self.dice.one_in(10) {
                    self.segment(&mut recipe);
                }
                recipe
            }
        };
        self.steps.push(Step::Frame(recipe));
    }

    /// Changes the length, or one of the fields that this kind of frame has.
    fn change_field(&mut self, recipe: &mut Recipe) {
        let field = match self.dice.below(9) {
            0..3 => self.dice.pick(&recipe.base.fields()),
            3..6 => self.dice.pick(&CONTROL),
            6 => self.dice.pick(&[Field::Opcode, Field::CrcFlip]),
            7 => self.dice.pick(&FRAMING),
            _ => {
                let most = if self.dice.one_in(8) { 65_536 } else { 80 };
                recipe.segment_size = None;
                return recipe.length = Some(self.dice.below(most));
            }
        };
        recipe.changes.retain(|(changed, _)| *changed != field);
        recipe.changes.push((field, self.dice.edgy(field.width()).into()));
    }

    /// A frame at one end of a buffer, or just past it, or with nearly its STag.
    fn edge_of_buffer(&mut self) -> Recipe {
        let last = if self.serves_reads() { Base::Response } else { Base::Atomic };
        let base = self.dice.pick(&[Base::Write, Base::Read, last]);
        if base == Base::Response && self.place == Place::Late {
            self.go(Step::HalfPing, Place::Middle);
        }
        let buffer = Some(self.buffer()).filter(|_| base != Base::Response);
        if self.agent && base != Base::Read && self.dice.one_in(3) {
            return self.overhang(base);
        }
        // Until an access inside rping's buffer has been honoured, a refusal may as well be over its rights.
        if !self.agent && base != Base::Response && self.dice.one_in(2) {
            self.steps.extend([Step::Frame(span(base, buffer, Anchor::Due.plus(0), 1.into())), Step::Wait]);
        }
        let near = self.dice.pick(&[1, 2, 3, 4, 8, 16, 33]);
        let (offset, len) = match self.dice.below(9) {
            0 => (Anchor::Due.plus(0), Anchor::Size.plus(self.dice.pick(&[1, 1, 0, -1, 2, 16, 200]))),
            1 => (Anchor::End.plus(1 - near), (near as u64).into()),
            2 => (Anchor::End.plus(self.dice.pick(&[0, 1, -1, 8, 4096])), (near as u64).into()),
            3 => (Anchor::Due.plus(self.dice.pick(&[-1, -1, -8, -4096])), (near as u64).into()),
            4 => (Anchor::Due.plus(self.dice.pick(&[1 << 32, 1 << 31, 1 << 16, -1 << 32])), 8.into()),
            5 => ((-near as u64).into(), self.dice.pick(&[8, 64]).into()),
            6 if base == Base::Read => (Anchor::Due.plus(near), self.dice.edgy(32).into()),
            6 => (Anchor::Due.plus(near), Anchor::Due.plus(0)),
            7 if buffer != Some(BufferName::Open) && self.dice.one_in(2) => {
                // Invalidating a region that outlives the connection could spoil all later cases.
                let buffer = if self.agent { Some(BufferName::Own) } else { Some(self.buffer()) };
                let invalidate = Recipe { buffer, ..Recipe::plain(Base::Invalidate) };
                self.steps.extend([Step::Frame(invalidate), Step::Wait]);
                return span(base, buffer, Anchor::Due.plus(0), 8.into());
            }
            _ => {
                let mut recipe = span(base, buffer, Anchor::Due.plus(0), 8.into());
                let distance = self.dice.pick(&[0, 1, -1, 0x100, 1 << 24, 1 << 31]);
                recipe.changes.push((base.address_fields().0, Anchor::Due.plus(distance)));
                return recipe;
            }
        };
        let mut recipe = span(base, buffer, offset, len);
        // No FPDU holds a whole region of the agent's.
        if len.anchor == Some(Anchor::Size) && (self.agent || self.dice.one_in(4)) {
            self.segment(&mut recipe);
        }
        recipe
    }

    /// Fills one end of the agent's shared region, and gives a bad Write or atomic that must leave it alone.
    fn overhang(&mut self, base: Base) -> Recipe {
        let (open, inside) = (Some(BufferName::Open), self.dice.pick(&[4, 1, 7, 9, 15]));
        let (filled, bad) = match self.dice.one_in(3) {
            true if base == Base::Atomic => (Anchor::Due.plus(0), Anchor::Due.plus(inside)),
            true => (Anchor::Due.plus(0), Anchor::Due.plus(inside - 16)),
            false => (Anchor::End.plus(-24), Anchor::End.plus(-inside)),
        };
        self.steps.extend([Step::Frame(span(Base::Write, open, filled, 24.into())), Step::Wait]);
        span(base, open, bad, 16.into())
    }

    /// A message at the edge of its receive buffer, of the range of MSNs, or of the queue's depth.
    fn edge_of_queue(&mut self) -> Recipe {
        let base = self.dice.pick(&[Base::Message, Base::Message, Base::EmptyRead]);
        let mut recipe = Recipe::plain(base);
        match self.dice.below(5) {
            0 => recipe.payload = Some(Anchor::Size.plus(self.dice.pick(&[1, 1, -1, 2, 4]))),
            1 => recipe = span(base, None, Anchor::End.plus(self.dice.pick(&[0, -1, 1])), 1.into()),
            2 => recipe
                .changes
                .push((Field::Msn, Anchor::Due.plus(self.dice.pick(&[1, -1, 1, 2, 1000, 1 << 31])))),
            3 if base == Base::Message => recipe.payload = Some(0.into()),
            _ if base == Base::EmptyRead => {
                recipe.repeat = Some(Anchor::Ird.plus(self.dice.pick(&[1, 2, 40])))
            }
            _ => recipe.repeat = Some(self.dice.pick(&[2, 3, 17, 40]).into()),
        }
        recipe
    }

    /// Ends the connection behind a message, or inside one.
    fn teardown(&mut self) {
        if self.dice.one_in(2) {
            self.go(Step::HalfPing, Place::Middle);
        }
        let mut recipe = Recipe::plain(self.due());
        if self.dice.one_in(2) {
            recipe.payload = self.dice.one_in(2).then_some(8.into());
            recipe.changes.push((Field::Last, 0.into()));
        }
        let end = if self.dice.one_in(3) { Step::Reset } else { Step::Close };
        self.steps.extend([Step::Frame(recipe), end]);
    }
}

/// A frame for `len` bytes at `offset` of a buffer.
fn span(base: Base, buffer: Option<BufferName>, offset: Value, len: Value) -> Recipe {
    let mut recipe = Recipe { buffer, ..Recipe::plain(base) };
    match base {
        Base::Read | Base::EmptyRead => recipe.changes.push((Field::ReadSize, len)),
        Base::Atomic => {}
        _ => recipe.payload = Some(len),
    }
    recipe.changes.extend((offset != Anchor::Due.plus(0)).then_some((base.address_fields().1, offset)));
    recipe
}
