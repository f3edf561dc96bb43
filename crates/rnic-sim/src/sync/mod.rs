//! Locks, and the means of keeping foreign code out from under them.

pub(crate) mod afterwards;
pub(crate) mod locks;
pub(crate) mod signal;
