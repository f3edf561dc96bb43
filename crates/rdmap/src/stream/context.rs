//! What the two directions of a stream share, and why either one stops.

use super::config::Config;
use super::lifecycle::Lifecycle;
use super::requests::Requests;
use super::startup::Startup;
use crate::host::{AccessError, Ending, Host, Unavailable};

/// The host, and the parts that both directions use, borrowed for one call.
pub(super) struct Context<'a, H: Host> {
    pub(super) host: &'a mut H,
    pub(super) config: &'a Config,
    pub(super) requests: &'a mut Requests<H::Work>,
    pub(super) startup: &'a mut Startup,
    pub(super) lifecycle: &'a mut Lifecycle,
}

/// Why a segment cannot be placed or framed now.
#[derive(Debug)]
pub(super) enum Stop {
    /// The application has the memory locked. The step that met this can safely be run again.
    Busy,
    /// The segment starts a Send, and no receive is posted. This step too can be run again.
    NoReceive,
    /// The stream cannot go on.
    End(Ending),
}

impl Stop {
    /// For an access that the peer asked for. `fault` makes the ending, unless the memory is only busy.
    #[cold]
    pub(super) fn denied(error: AccessError, fault: impl FnOnce(AccessError) -> Ending) -> Self {
        if error == AccessError::Busy { Self::Busy } else { Self::End(fault(error)) }
    }
}

impl From<Ending> for Stop {
    fn from(ending: Ending) -> Self {
        Self::End(ending)
    }
}

impl From<Unavailable> for Stop {
    fn from(why: Unavailable) -> Self {
        match why {
            Unavailable::Busy => Self::Busy,
            Unavailable::Gone => Self::End(Ending::LocalFailure),
        }
    }
}
