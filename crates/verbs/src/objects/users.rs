//! Keeps an object from being destroyed under those that depend on it.

use std::sync::Arc;

use crate::ffi::{BUSY, Result};

/// Held by an object, and cloned by each that depends on it.
#[derive(Clone, Default)]
pub(crate) struct Users(Arc<()>);

impl Users {
    pub(crate) fn check_unused(&self) -> Result<()> {
        if self.count() == 0 { Ok(()) } else { Err(BUSY) }
    }

    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
