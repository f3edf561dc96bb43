//! Protection domains, regions and windows.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rnic_sim::{MemoryRegion, MemoryWindow, ProtectionDomain};

use super::context::ContextHandle;
use super::users::Users;
use crate::abi::*;
use crate::ffi::{INVALID, Object, Result, hint, lock};
use crate::fork::PerProcess;
use crate::process::process;

pub(crate) type Pd = Object<ibv_pd, PdState>;
pub(crate) type Mr = Object<ibv_mr, Mutex<Registered>>;
pub(crate) type Mw = Object<ibv_mw, (MemoryWindow, Users)>;

pub(crate) struct PdState {
    pub(crate) context: ContextHandle,
    /// A forked child gets a new domain behind the same handle, on its own device.
    contents: PerProcess<(ProtectionDomain, Keys)>,
    pub(crate) users: Users,
    _context: Users,
}

impl PdState {
    pub(crate) fn new(context: ContextHandle) -> Result<Self> {
        let _context = context.get()?.inner.users.clone();
        let state = Self { context, contents: PerProcess::new(), users: Users::default(), _context };
        state.pd()?;
        Ok(state)
    }

    pub(crate) fn pd(&self) -> Result<&ProtectionDomain> {
        self.contents().map(|(pd, _)| pd)
    }

    pub(crate) fn keys(&self) -> Result<Keys> {
        self.contents().map(|(_, keys)| keys.clone())
    }

    fn contents(&self) -> Result<&(ProtectionDomain, Keys)> {
        self.contents.get_or_try_make(|| {
            if self.users.count() > 0 {
                hint("a forked child has none of its parent's regions and queues: it must make its own");
            }
            Ok((process()?.device.create_pd(), Keys::default()))
        })
    }
}

/// A region's entry in its domain. Dropping it deregisters the memory.
pub(crate) struct Registered {
    pub(crate) region: Arc<Region>,
    keys: Keys,
    _pd: Users,
}

impl Registered {
    pub(crate) fn new(domain: &PdState, region: Region) -> Result<Self> {
        let (region, keys) = (Arc::new(region), domain.keys()?);
        lock(&keys.0).insert(region.region.stag().0, region.clone());
        Ok(Self { region, keys, _pd: domain.users.clone() })
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&self.keys.0).remove(&self.region.region.stag().0);
    }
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
