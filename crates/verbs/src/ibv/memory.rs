//! Protection domains, regions and windows.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use rnic_sim::{Access, Buffer, MemoryRegion, MemoryWindow, ProtectionDomain, RegionOptions};

use super::Users;
use crate::abi::*;
use crate::ffi::{Errno, Handle, INVALID, Object, Result, hint, lock, require};
use crate::process::process;

pub(crate) type Pd = Object<ibv_pd, PdState>;
pub(crate) type Mr = Object<ibv_mr, MrState>;
pub(crate) type Mw = Object<ibv_mw, (MemoryWindow, Users)>;

pub(crate) struct PdState {
    pub(crate) pd: ProtectionDomain,
    pub(crate) keys: Keys,
    pub(crate) users: Users,
}

pub(crate) struct MrState {
    pub(super) region: Arc<Region>,
    keys: Keys,
    _pd: Users,
}

pub(super) struct Region {
    pub(super) region: MemoryRegion,
    pub(super) access: u32,
}

impl Region {
    /// The bytes that `len` bytes at `address` name.
    #[inline]
    pub(super) fn range(&self, address: u64, len: u64) -> Result<std::ops::Range<usize>> {
        let start = address.checked_sub(self.region.remote().offset).ok_or(INVALID)?;
        Ok(start as usize..start.checked_add(len).ok_or(INVALID)? as usize)
    }
}

/// A domain's regions by their local key.
#[derive(Clone, Default)]
pub(crate) struct Keys(Arc<Mutex<BTreeMap<u32, Arc<Region>>>>);

impl Keys {
    /// The memory that a scatter/gather list names. An empty entry needs no key.
    #[inline]
    pub(super) fn buffer(&self, list: &[ibv_sge], written: bool) -> Result<Buffer> {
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

pub(super) fn options(access: u32, address: u64) -> RegionOptions {
    let rights = [
        (IBV_ACCESS_REMOTE_READ, Access::REMOTE_READ),
        (IBV_ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
        (IBV_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    ];
    let granted = rights
        .into_iter()
        .filter(|(flag, _)| access & flag != 0)
        .fold(Access::LOCAL, |all, (_, right)| all | right);
    RegionOptions::new(granted).base(if access & IBV_ACCESS_ZERO_BASED == 0 { address } else { 0 })
}

/// Remote rights that change memory need local write access under them.
pub(super) fn check_rights(remote: u32, local: u32) -> Result<()> {
    require(
        remote & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) == 0
            || local & IBV_ACCESS_LOCAL_WRITE != 0,
    )
}

pub(crate) fn create_pd(context: *mut ibv_context) -> Result<Handle<Pd>> {
    require(!context.is_null())?;
    let state = PdState { pd: process()?.device.create_pd(), keys: Keys::default(), users: Users::default() };
    Ok(Object::create(ibv_pd { context, handle: 0 }, state))
}

fn register(pd: Handle<Pd>, addr: Opaque, length: usize, iova: u64, access: u32) -> Result<*mut ibv_mr> {
    let (domain, PdState { keys, users, .. }) = (pd.get()?, &pd.get()?.inner);
    check_rights(access, access)?;
    let start =
        NonNull::new(addr.cast()).or((length == 0).then(NonNull::dangling)).ok_or(Errno(libc::EFAULT))?;
    // SAFETY: by the C contract the memory stays mapped until it is deregistered, and is writable if it has
    // local write access. Every way of writing to it is checked for that access.
    let region = unsafe { domain.inner.pd.register_raw(start, length, options(access, iova)) }?;
    let (key, region) = (region.stag().0, Arc::new(Region { region, access }));
    lock(&keys.0).insert(key, region.clone());
    let face = ibv_mr {
        context: field!(domain, context),
        pd: pd.face(),
        addr,
        length,
        handle: key,
        lkey: key,
        rkey: key,
    };
    Ok(Object::create(face, MrState { region, keys: keys.clone(), _pd: users.clone() }).face())
}

export! { "IBVERBS_1.1"
    fn ibv_alloc_pd(context: *mut ibv_context) as Pointer<ibv_pd> { create_pd(context).map(Handle::face) }
    fn ibv_dealloc_pd(pd: Handle<Pd>) as Code {
        pd.get()?.inner.users.check_unused()?;
        // SAFETY: by the C contract the program is done with it, and no other object uses it.
        drop(unsafe { pd.destroy() });
        Ok(())
    }
    fn ibv_reg_mr(pd: Handle<Pd>, addr: Opaque, length: usize, access: u32) as Pointer<ibv_mr> { register(pd, addr, length, addr as u64, access) }
    fn ibv_dereg_mr(mr: Handle<Mr>) as Code {
        mr.get()?;
        // SAFETY: by the C contract the program is done with it.
        let MrState { region, keys, .. } = unsafe { mr.destroy() };
        lock(&keys.0).remove(&region.region.stag().0);
        Ok(())
    }
}
export! { "IBVERBS_1.7"
    fn ibv_reg_mr_iova(pd: Handle<Pd>, addr: Opaque, length: usize, iova: u64, access: u32) as Pointer<ibv_mr> { register(pd, addr, length, iova, access) }
}
export! { "IBVERBS_1.8"
    fn ibv_reg_mr_iova2(pd: Handle<Pd>, addr: Opaque, length: usize, iova: u64, access: u32) as Pointer<ibv_mr> { register(pd, addr, length, iova, access) }
}

export! { table
    fn alloc_mw(pd: Handle<Pd>, kind: u32) as Pointer<ibv_mw> {
        require(matches!(kind, IBV_MW_TYPE_1 | IBV_MW_TYPE_2))?;
        let (domain, window) = (pd.get()?, pd.get()?.inner.pd.create_window()?);
        let face = ibv_mw { context: field!(domain, context), pd: pd.face(), rkey: window.stag().0, handle: 0, kind };
        Ok(Object::create(face, (window, domain.inner.users.clone())).face())
    }
    fn dealloc_mw(mw: Handle<Mw>) as Code {
        mw.get()?;
        // SAFETY: by the C contract the program is done with it.
        drop(unsafe { mw.destroy() });
        Ok(())
    }
}
