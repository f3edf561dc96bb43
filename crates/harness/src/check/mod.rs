//! The conformance suite behind `iwarp check`.
//!
//! A [`Runner`] runs each [`Case`] on a fresh connection to a [`Target`](crate::Target): a stock `rping`,
//! the [agent](AGENT_SOURCE), or [any service](Runner::any_service). A [`Report`] gathers the outcomes.
//! Cases of your own join both:
//!
//! ```no_run
#![doc = include_str!("../../examples/own_cases.rs")]
//! ```

pub(crate) mod agent;
mod case;
mod cases;
mod far_end;
mod report;
mod runner;
mod trial;

pub use iwarp_capture::Level;

pub use self::case::{Case, Outcome, Verdict};
pub use self::far_end::Untestable;
pub(crate) use self::far_end::usable_revision;
pub use self::report::{Baseline, BaselineError, Entry, Report, Totals};
pub use self::runner::Runner;
pub(crate) use self::trial::NEXT_CONNECTION;
pub use self::trial::{Connection, Stop, Trial};
pub use crate::rping::Session;

/// The source of a verbs program in C that serves every case. Compile it on the far host.
pub const AGENT_SOURCE: &str = include_str!("agent.c");

/// All cases, in the order of the layers and then of the sections.
pub fn cases() -> Vec<Case> {
    cases::all()
}
