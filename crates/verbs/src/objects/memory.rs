//! Protection domains, regions and windows.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rnic_sim::{MemoryRegion, MemoryWindow, ProtectionDomain};

use super::context::ContextHandle;
use super::users::Users;
use crate::abi::*;
use crate::ffi::{INVALID, Object, Result};

pub(crate) type Pd = Object<ibv_pd, PdState>;
pub(crate) type Mr = Object<ibv_mr, MrState>;
pub(crate) type Mw = Object<ibv_mw, (MemoryWindow, Users)>;

pub(crate) struct PdState {
    pub(crate) context: ContextHandle,
    pub(crate) pd: ProtectionDomain,
    pub(crate) keys: Keys,
    pub(crate) users: Users,
}

pub(crate) struct MrState {
    pub(crate) region: Arc<Region>,
    pub(crate) keys: Keys,
    pub(crate) _pd: Users,
}

pub(crate) struct Region {
    pub(crate) region: MemoryRegion,
    pub(crate) access: u32,
}

impl Region {
    /// The bytes that `len` bytes at `address` name.
    #[inline]
    pub(crate) fn range(&self, address: u64, len: u64) -> Result<std::ops::Range<usize>> {
        let start = address.checked_sub(self.region.remote().offset).ok_or(INVALID)?;
        Ok(start as usize..start.checked_add(len).ok_or(INVALID)? as usize)
    }
}

/// A domain's regions by their local key.
#[derive(Clone, Default)]
pub(crate) struct Keys(pub(crate) Arc<Mutex<BTreeMap<u32, Arc<Region>>>>);
