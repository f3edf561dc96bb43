//! Protection domains, regions and windows.

use std::ptr::NonNull;
use std::sync::Arc;

use rnic_sim::{Access, RegionOptions};

use crate::abi::*;
use crate::ffi::{Errno, Handle, Object, Result, lock, require};
use crate::objects::context::ContextHandle;
use crate::objects::memory::{Keys, Mr, MrState, Mw, Pd, PdState, Region};
use crate::objects::users::Users;
use crate::process::process;
use crate::strict::mapping;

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

pub(crate) fn create_pd(context: ContextHandle) -> Result<Handle<Pd>> {
    context.get()?;
    let state = PdState {
        context,
        pd: process()?.device.create_pd(),
        keys: Keys::default(),
        users: Users::default(),
    };
    Ok(Object::create(ibv_pd { context: context.face(), handle: 0 }, state))
}

/// # Safety
/// The memory stays mapped until it is deregistered.
unsafe fn register(
    pd: Handle<Pd>,
    addr: Opaque,
    length: usize,
    iova: u64,
    access: u32,
) -> Result<*mut ibv_mr> {
    let (domain, PdState { keys, users, .. }) = (pd.get()?, &pd.get()?.inner);
    check_rights(access, access)?;
    let start =
        NonNull::new(addr.cast()).or((length == 0).then(NonNull::dangling)).ok_or(Errno(libc::EFAULT))?;
    // SAFETY: by the C contract the memory stays mapped until it is deregistered, and is writable if it has
    // local write access. Every way of writing to it is checked for that access.
    let region =
        unsafe { domain.inner.pd.register_raw(start, length, mapping::guarded(options(access, iova))) }?;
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
    fn ibv_alloc_pd(context: ContextHandle) as Pointer<ibv_pd> { create_pd(context).map(Handle::face) }
    fn ibv_dealloc_pd(pd: Handle<Pd>) as Code {
        pd.get()?.inner.users.check_unused()?;
        // SAFETY: by the C contract the program is done with it, and no other object uses it.
        drop(unsafe { pd.destroy() });
        Ok(())
    }
    fn ibv_reg_mr(pd: Handle<Pd>, addr: Opaque, length: usize, access: u32) as Pointer<ibv_mr> {
        // SAFETY: by the C contract the memory stays mapped.
        unsafe { register(pd, addr, length, addr as u64, access) }
    }
    fn ibv_dereg_mr(mr: Handle<Mr>) as Code {
        mr.get()?;
        // SAFETY: by the C contract the program is done with it.
        let MrState { region, keys, .. } = unsafe { mr.destroy() };
        lock(&keys.0).remove(&region.region.stag().0);
        Ok(())
    }
}
export! { "IBVERBS_1.7"
    fn ibv_reg_mr_iova(pd: Handle<Pd>, addr: Opaque, length: usize, iova: u64, access: u32) as Pointer<ibv_mr> {
        // SAFETY: by the C contract the memory stays mapped.
        unsafe { register(pd, addr, length, iova, access) }
    }
}
export! { "IBVERBS_1.8"
    fn ibv_reg_mr_iova2(pd: Handle<Pd>, addr: Opaque, length: usize, iova: u64, access: u32) as Pointer<ibv_mr> {
        // SAFETY: by the C contract the memory stays mapped.
        unsafe { register(pd, addr, length, iova, access) }
    }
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
