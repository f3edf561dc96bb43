//! The kinds of case that a run can leave out.

use super::script::{Base, Script, Step};
use crate::{Field, Opcode};

/// Something that a case may do. Plain pings, and the empty Read that ends a case, are of no kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A changed MPA Request or Reply.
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
        self.startup.retain(|_| !kinds.contains(&Kind::Startup));
        self.steps.retain(|step| !kinds_of(step).any(|kind| kinds.contains(&kind)));
        self
    }
}

/// A frame whose opcode was changed is of both kinds.
fn kinds_of(step: &Step) -> impl Iterator<Item = Kind> {
    let own = match step.base {
        Base::Message => Kind::Send,
        Base::EmptyWrite | Base::Write => Kind::Write,
        Base::EmptyRead | Base::Read => Kind::Read,
        Base::Response => Kind::ReadResponse,
        Base::Invalidate => Kind::Invalidate,
        Base::Immediate => Kind::Immediate,
        Base::Atomic => Kind::Atomic,
        Base::Terminate => Kind::Terminate,
    };
    let changed = step.changes.iter().filter_map(|(field, value)| match field {
        Field::Opcode => Opcode::from_control(*value as u8).map(Kind::of),
        _ => field.bits().is_none().then_some(Kind::Framing),
    });
    changed.chain([own])
}
