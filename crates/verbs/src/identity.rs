//! What the device says about itself, through verbs and through sysfs alike.

use std::ffi::CStr;
use std::{iter, ptr};

pub(crate) const NAME: &str = "iwarp0";
pub(crate) const VERBS_NAME: &str = "uverbs0";
pub(crate) const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
/// A locally administered EUI-64.
pub(crate) const GUID: [u8; 8] = *b"\x02\x00iwarp0";
/// The GUID behind the link-local prefix.
pub(crate) const GID: [[u8; 8]; 2] = [[0xfe, 0x80, 0, 0, 0, 0, 0, 0], GUID];
/// A locally administered OUI, in nobody's table of quirks.
pub(crate) const VENDOR: u32 = 0x02_6977;
pub(crate) const PART: u32 = 1;
pub(crate) const PKEY: u16 = 0xffff;

/// The device serves every address, but programs expect it to have one network link.
#[derive(Hash)]
pub(crate) struct Link {
    pub(crate) name: String,
    pub(crate) index: u32,
}

/// The first link that is running and has an IPv4 address, or else loopback.
pub(crate) fn link() -> Link {
    let (mut link, mut list) = (Link { name: "lo".into(), index: 1 }, ptr::null_mut());
    // SAFETY: the list is the C library's own, and is freed after its last use.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return link;
        }
        let found = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).find(|entry| {
            entry.ifa_flags as i32 & (libc::IFF_RUNNING | libc::IFF_LOOPBACK) == libc::IFF_RUNNING
                && entry
                    .ifa_addr
                    .as_ref()
                    .is_some_and(|address| i32::from(address.sa_family) == libc::AF_INET)
        });
        if let Some(entry) = found {
            // An address may have a label, as in `eth0:1`.
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().split(':').take(1).collect();
            link = Link { name, index: libc::if_nametoindex(entry.ifa_name) };
        }
        libc::freeifaddrs(list);
    }
    link
}
