//! Buffers that many streams can share.

use std::fmt;

/// The most bytes that one read brings into the staging buffer.
const STAGING_LEN: usize = 256 * 1024;

/// Working memory that holds nothing between calls, so one serves any number of streams and stays in
/// the cache.
pub struct Scratch {
    /// Input is read into this buffer, and verified there before it is placed.
    pub(super) staging: Box<[u8]>,
    /// FPDUs are gathered here for one write.
    pub(super) batch: Vec<u8>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { staging: vec![0; STAGING_LEN].into(), batch: Vec::new() }
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scratch").finish_non_exhaustive()
    }
}
