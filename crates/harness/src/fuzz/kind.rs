//! The kinds of case that a run can leave out.

use super::script::{Connection, Recipe, Script, Step};
use crate::{Field, Opcode};

/// Something that a case may do. Plain pings, and the empty Read that ends a case, are of no kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A changed MPA Request or Reply, or a Read depth of 0.
    Startup,
    /// A changed CRC, marker, pad or length field.
    Framing,
    /// A Send.
    Send,
    /// A Send with Invalidate.
    Invalidate,
    /// A Write.
    Write,
    /// A Read Request.
    Read,
    /// A Read Response.
    ReadResponse,
    /// Immediate Data.
    Immediate,
    /// An Atomic Request or Response.
    Atomic,
    /// A Terminate.
    Terminate,
    /// A close or a reset right behind other frames.
    Teardown,
}

impl Kind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Startup,
        Self::Framing,
        Self::Send,
        Self::Invalidate,
        Self::Write,
        Self::Read,
        Self::ReadResponse,
        Self::Immediate,
        Self::Atomic,
        Self::Terminate,
        Self::Teardown,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Startup => "startup",
            Self::Framing => "framing",
            Self::Send => "send",
            Self::Invalidate => "send-invalidate",
            Self::Write => "write",
            Self::Read => "read",
            Self::ReadResponse => "read-response",
            Self::Immediate => "immediate",
            Self::Atomic => "atomic",
            Self::Terminate => "terminate",
            Self::Teardown => "teardown",
        }
    }

    fn of(opcode: Opcode) -> Self {
        match opcode {
            Opcode::Write => Self::Write,
            Opcode::ReadRequest => Self::Read,
            Opcode::ReadResponse => Self::ReadResponse,
            Opcode::Send | Opcode::SendSolicited => Self::Send,
            Opcode::SendInvalidate | Opcode::SendSolicitedInvalidate => Self::Invalidate,
            Opcode::Terminate => Self::Terminate,
            Opcode::Immediate | Opcode::ImmediateSolicited => Self::Immediate,
            Opcode::AtomicRequest | Opcode::AtomicResponse => Self::Atomic,
        }
    }
}

impl Script {
    /// The script without its parts of these kinds.
    #[must_use]
    pub fn without(mut self, kinds: &[Kind]) -> Self {
        self.connections.iter_mut().for_each(|connection| connection.leave_out(kinds));
        self
    }
}

impl Connection {
    pub(super) fn leave_out(&mut self, kinds: &[Kind]) {
        if kinds.contains(&Kind::Startup) {
            self.startup.clear();
            (self.ird, self.ord) = (self.ird.max(1), self.ord.map(|ord| ord.max(1)));
        }
        self.steps.retain(|step| match step {
            Step::Frame(recipe) => !kinds_of(recipe).any(|kind| kinds.contains(&kind)),
            Step::Close | Step::Reset => !kinds.contains(&Kind::Teardown),
            _ => true,
        });
    }
}

/// A frame whose opcode was changed is of both kinds.
fn kinds_of(recipe: &Recipe) -> impl Iterator<Item = Kind> {
    let own = recipe.base.opcode();
    let changed = recipe.changes.iter().filter_map(move |(field, value)| match field {
        Field::Opcode => {
            let from = if value.anchor.is_some() { own as u8 } else { 0 };
            Opcode::from_control(from.wrapping_add(value.number as u8)).map(Kind::of)
        }
        _ => field.bits().is_none().then_some(Kind::Framing),
    });
    changed.chain([Kind::of(own)])
}
