//! Protection domains, regions and windows.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rnic_sim::{Buffer, MemoryRegion, MemoryWindow, ProtectionDomain};

use super::context::ContextHandle;
use super::users::Users;
use crate::abi::*;
use crate::ffi::{INVALID, Object, Result, hint, lock};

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

impl Keys {
    /// The memory that a scatter/gather list names. An empty entry needs no key.
    #[inline]
    pub(crate) fn buffer(&self, list: &[ibv_sge], written: bool) -> Result<Buffer> {
        let regions = lock(&self.0);
        let part = |entry: &ibv_sge| -> Result<Buffer> {
            if entry.length == 0 {
                return Ok(Buffer::empty());
            }
            let region = regions
                .get(&entry.lkey)
                .filter(|region| !written || region.access & IBV_ACCESS_LOCAL_WRITE != 0);
            let region = region.ok_or(INVALID)?;
            Ok(region.region.slice(region.range(entry.addr, entry.length.into())?)?)
        };
        let buffer = match list {
            [] => Ok(Buffer::empty()),
            [only] => part(only),
            _ => list.iter().map(part).collect::<Result<Vec<_>>>().map(Buffer::list),
        };
        buffer.inspect_err(|_| {
            hint("a work request names memory that its lkey does not cover, or may not write")
        })
    }
}
