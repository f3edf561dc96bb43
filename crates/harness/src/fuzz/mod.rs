//! The fuzzer behind `iwarp fuzz`, for testing one's own implementation.
//!
//! A [`Script`] brings a connection to a valid state, and then sends unusual or damaged frames. A model of
//! the RFCs, of the far end's buffers and of its program says what may come back. A [`Fuzzer`] runs scripts,
//! a [`Campaign`] searches for scripts that show something, and [`Linked`] lets a coverage-guided engine do
//! the searching.

mod campaign;
mod demand;
mod dice;
mod exchange;
mod file;
mod frames;
mod fuzzer;
mod generate;
mod kind;
mod linked;
mod memory;
mod model;
mod outcome;
mod process;
mod run;
mod script;
mod service;
mod shrink;
mod triage;
mod words;

pub use self::campaign::{Campaign, Totals, Update};
pub use self::file::ParseError;
pub use self::fuzzer::Fuzzer;
pub use self::kind::Kind;
pub use self::linked::Linked;
pub use self::outcome::{Demise, Fault, Finding, Run};
pub use self::script::Script;
pub use self::triage::{Replayed, Report};
