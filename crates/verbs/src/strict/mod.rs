//! The validation layer, which tells a program when it does what an adapter would refuse.
//!
//! By default the call works, and a call's first breach of each [`Rule`] prints a line. Under `iwarp run --strict` the call
//! also fails. This module imports nothing else of the crate, so that every layer can call it.

pub(crate) mod census;
pub(crate) mod mapping;
mod rules;
mod voice;

pub(crate) use self::rules::Rule;
pub(crate) use self::voice::{check, is_on, report};
