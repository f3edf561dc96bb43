//! The values of the words that atomics have touched. Only atomics tell them, so the far end's byte order
//! does not matter.

use std::collections::BTreeMap;
use std::ops::Range;

use iwarp_capture::Level;

use super::outcome::{Fault, Finding};
use crate::Atomic;

pub(super) const WORD: usize = 8;

/// An atomic that has not been answered.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    /// Where its word is in the agent's `open` region.
    pub(super) start: usize,
    pub(super) atomic: Atomic,
    /// How firmly the RFC prescribes its result.
    pub(super) level: Level,
}

/// Each word's value, and how firmly it is prescribed, by its offset.
#[derive(Default)]
pub(super) struct Words(BTreeMap<usize, (u64, Level)>);

impl Words {
    pub(super) fn offsets(&self) -> Vec<usize> {
        self.0.keys().copied().collect()
    }

    /// A Write changes these bytes.
    pub(super) fn forget(&mut self, bytes: Range<usize>) {
        self.0.retain(|start, _| start + WORD <= bytes.start || bytes.end <= *start);
    }

    /// The far end has answered with the word's `original` value, which the atomic before must have left.
    pub(super) fn answer(&mut self, operation: Operation, original: u64) -> Result<(), Finding> {
        let Operation { start, atomic, level } = operation;
        let known = self.0.remove(&start);
        self.0.extend(result(atomic, original).map(|value| (start, (value, level))));
        let Some((due, level)) = known.filter(|(due, _)| *due != original) else { return Ok(()) };
        let detail =
            format_args!("an atomic found {original:#x} where the one before must have left {due:#x}");
        Err(Finding::new(Fault::Corrupted, "atomic", detail).at(level))
    }
}

/// What an atomic leaves in a word (RFC 7306 5.1).
fn result(atomic: Atomic, word: u64) -> Option<u64> {
    match atomic {
        // The top bit of each field is added apart, so that no carry leaves the field.
        Atomic::FetchAdd { add, mask } => {
            Some((word & !mask).wrapping_add(add & !mask) ^ ((word ^ add) & mask))
        }
        Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
            let replaced = if (word ^ compare) & compare_mask == 0 { swap_mask } else { 0 };
            Some((word & !replaced) | (swap & replaced))
        }
        _ => None,
    }
}
