//! The completion ring, and the count that keeps each work queue within its depth.

pub(crate) mod entries;
pub(crate) mod slots;
