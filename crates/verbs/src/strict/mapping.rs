//! Notices registered memory that has been unmapped, just before the device would fault on it.

use std::ffi::c_void;
use std::ptr::NonNull;

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use rnic_sim::RegionOptions;

use super::rules::Rule;
use super::voice::{is_on, report};

/// Under `--strict`, has the device check the mapping of a region at each access.
pub(crate) fn guarded(options: RegionOptions) -> RegionOptions {
    if is_on() { options.probe(probe) } else { options }
}

/// An adapter would go on using the pages that it has pinned. Incoming bytes get fresh pages here, to the same
/// effect. Outgoing bytes are lost, so that access fails.
fn probe(bytes: NonNull<[u8]>, is_written: bool) -> bool {
    // SAFETY: the call takes one number.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (start, end) = (bytes.addr().get() / page * page, bytes.addr().get() + bytes.len());
    if bytes.is_empty() || is_mapped(start, end - start) {
        return true;
    }
    report("munmap", Rule::BufferUnmapped);
    is_written && (start..end).step_by(page).all(|at| is_mapped(at, page) || map_afresh(at, page))
}

/// The cost grows with the number of mappings in the range, and not with its length.
fn is_mapped(start: usize, len: usize) -> bool {
    // SAFETY: an asynchronous `msync` only looks the range up. The bare call cannot cancel the thread.
    unsafe { libc::syscall(libc::SYS_msync, start, len, libc::MS_ASYNC) == 0 }
}

fn map_afresh(start: usize, len: usize) -> bool {
    let (start, flags) = (start as *mut c_void, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE);
    // SAFETY: these flags never replace a mapping.
    unsafe { libc::mmap(start, len, PROT_READ | PROT_WRITE, flags, -1, 0) == start }
}
