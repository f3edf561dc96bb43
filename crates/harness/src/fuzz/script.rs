//! What one case of the fuzzer does.

use crate::{Field, Role, Rtr, StartupField};

/// One case. It names frames by their purpose, since STags differ from one connection to the next.
/// It displays as, and parses from, the text of a saved finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Script {
    pub(super) far_end: Role,
    pub(super) revision: u8,
    pub(super) crc: bool,
    pub(super) markers: bool,
    pub(super) rtr: Option<Rtr>,
    pub(super) ird: u16,
    /// Changes to this side's startup frame.
    pub(super) startup: Vec<(StartupField, u64)>,
    /// The length of a ping that comes first; 0 for none.
    pub(super) warm_up: usize,
    /// Have a server's Read outstanding when the steps are sent.
    pub(super) reading: bool,
    /// Cut the steps' bytes after this many; 0 for no cut.
    pub(super) split: usize,
    pub(super) steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Step {
    pub(super) base: Base,
    /// Cut or fill the ULPDU to this length.
    pub(super) length: Option<usize>,
    /// Send it in segments of this much payload.
    pub(super) segments: Option<usize>,
    pub(super) changes: Vec<(Field, u64)>,
}

/// The correct frame that a step starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Base {
    /// The Send that rping waits for.
    Message,
    EmptyWrite,
    EmptyRead,
    /// The answer to the server's Read.
    Response,
    Write,
    Read,
    Invalidate,
    Immediate,
    Atomic,
    Terminate,
}

impl Base {
    pub(super) const ALL: [(Self, &str); 10] = [
        (Self::Message, "send"),
        (Self::EmptyWrite, "empty-write"),
        (Self::EmptyRead, "empty-read"),
        (Self::Response, "read-response"),
        (Self::Write, "write"),
        (Self::Read, "read"),
        (Self::Invalidate, "send-invalidate"),
        (Self::Immediate, "immediate"),
        (Self::Atomic, "atomic"),
        (Self::Terminate, "terminate"),
    ];
}

impl Script {
    /// The plainest connection, with no steps.
    pub(super) fn plain(far_end: Role) -> Self {
        let (startup, steps, rtr) = (Vec::new(), Vec::new(), Some(Rtr::Read));
        Self {
            far_end,
            revision: 2,
            crc: true,
            markers: false,
            rtr,
            ird: 32,
            startup,
            warm_up: 0,
            reading: false,
            split: 0,
            steps,
        }
    }

    /// The role that the far end must have.
    pub fn far_end(&self) -> Role {
        self.far_end
    }

    /// Scripts that are each simpler in one way.
    pub(super) fn simplifications(&self) -> Vec<Self> {
        let mut simpler = Vec::new();
        let mut offer = |change: &dyn Fn(&mut Self)| {
            let mut script = self.clone();
            change(&mut script);
            simpler.extend(Some(script).filter(|script| script != self));
        };
        (0..self.steps.len()).for_each(|index| offer(&|script| drop(script.steps.remove(index))));
        offer(&|script| script.split = 0);
        offer(&|script| script.warm_up = 0);
        offer(&|script| script.reading = false);
        offer(&|script| script.markers = false);
        offer(&|script| (script.crc, script.ird) = (true, 32));
        (0..self.startup.len()).for_each(|index| offer(&|script| _ = script.startup.remove(index)));
        for (index, step) in self.steps.iter().enumerate() {
            offer(&|script| script.steps[index].length = None);
            offer(&|script| script.steps[index].segments = None);
            (0..step.changes.len())
                .for_each(|change| offer(&|script| _ = script.steps[index].changes.remove(change)));
        }
        simpler
    }
}
