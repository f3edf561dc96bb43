//! The one device, and what a program can ask about it.

use std::ffi::c_char;
use std::mem::offset_of;
use std::ptr;
use std::sync::LazyLock;

use crate::abi::*;
use crate::ffi::{Errno, Handle, Object, Out, Result, fill, put, require};
use crate::process::process;

/// A locally administered EUI-64, in network order.
const GUID: u64 = u64::from_ne_bytes(*b"\x02\x00iwarp0");
const GID: [u64; 2] = [0xfe80_0000_0000_0000_u64.to_be(), GUID];
/// What `ibv_query_port` fills for programs that were built before the struct grew.
const OLD_PORT_ATTR_LEN: usize = 48;
/// Objects are limited only by memory and descriptors.
const PLENTY: i32 = 1 << 20;

/// libefa reads a pointer just past any `ibv_device`, so zeros follow it.
pub(super) type Device = Object<(ibv_device, [usize; 32]), ()>;

pub(super) static DEVICE: LazyLock<Handle<Device>> = LazyLock::new(|| {
    let (name, dev_name) = (text("iwarp0"), text("uverbs0"));
    let device = ibv_device {
        node_type: IBV_NODE_RNIC,
        transport_type: IBV_TRANSPORT_IWARP,
        name,
        dev_name,
        ..Default::default()
    };
    Object::create((device, [0; 32]), ())
});

fn text(text: &str) -> [u8; 64] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn attributes() -> Result<ibv_device_attr> {
    let limits = process()?.device.limits();
    let (depth, sge, reads) = (limits.queue_depth as i32, limits.sge as i32, i32::from(limits.read_depth));
    Ok(ibv_device_attr {
        fw_ver: text(env!("CARGO_PKG_VERSION")),
        node_guid: GUID,
        sys_image_guid: GUID,
        max_mr_size: isize::MAX as u64,
        page_size_cap: !0xfff,
        // A locally administered OUI, in nobody's table of quirks.
        vendor_id: 0x02_6977,
        vendor_part_id: 1,
        max_qp: PLENTY,
        max_qp_wr: depth,
        device_cap_flags: IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: sge,
        max_sge_rd: sge,
        max_cq: PLENTY,
        max_cqe: limits.cq_capacity as i32,
        max_mr: limits.stags as i32,
        max_pd: PLENTY,
        max_qp_rd_atom: reads,
        max_res_rd_atom: reads * PLENTY,
        max_qp_init_rd_atom: reads,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: limits.stags as i32,
        max_srq: PLENTY,
        max_srq_wr: depth,
        max_srq_sge: sge,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    })
}

fn describe_port(port: u8) -> Result<ibv_port_attr> {
    require(port == 1)?;
    let mut port = ibv_port_attr::default();
    (port.state, port.max_mtu, port.active_mtu) = (IBV_PORT_ACTIVE, IBV_MTU_4096, IBV_MTU_4096);
    (port.gid_tbl_len, port.pkey_tbl_len, port.max_msg_sz, port.link_layer) =
        (1, 1, u32::MAX, IBV_LINK_LAYER_ETHERNET);
    // One lane at 10 Gb/s, with the link up.
    (port.max_vl_num, port.active_width, port.active_speed, port.phys_state) = (1, 1, 4, 5);
    Ok(port)
}

fn gid_entry() -> ibv_gid_entry {
    ibv_gid_entry { gid: GID, port_num: 1, gid_type: IBV_GID_TYPE_IB, ..Default::default() }
}

/// A list of one, ended by NULL.
pub(crate) fn list<T>(only: *mut T, count: Out<'_, i32>) -> *mut *mut T {
    let _ = put(count, 1);
    Box::into_raw(Box::new([only, ptr::null_mut()])).cast()
}

/// # Safety
/// `list` is null, or came from [`list`] and is not used again.
pub(crate) unsafe fn free_list<T>(list: *mut *mut T) {
    if !list.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(list.cast::<[*mut T; 2]>()) });
    }
}

export! { table
    fn query_port(_context: Opaque, port: u8, out: *mut ibv_port_attr, len: usize) as Code {
        // SAFETY: by the C contract `out` has room for `len` bytes.
        unsafe { fill(out, len, &describe_port(port)?) }
    }
    fn query_device_ex(_context: Opaque, _input: Opaque, out: *mut ibv_device_attr_ex, len: usize) as Code {
        let orig_attr = attributes()?;
        let device_cap_flags_ex = orig_attr.device_cap_flags.into();
        // SAFETY: by the C contract `out` has room for `len` bytes.
        unsafe { fill(out, len, &ibv_device_attr_ex { orig_attr, device_cap_flags_ex, phys_port_cnt_ex: 1, ..Default::default() }) }
    }
}

export! { "IBVERBS_1.1"
    fn ibv_get_device_list(count: Out<'_, i32>) as Pointer<*mut ibv_device> { Ok(list(DEVICE.face(), count)) }
    fn ibv_free_device_list(list: *mut *mut ibv_device) as Value<()> {
        // SAFETY: by the C contract the list is ours.
        unsafe { free_list(list) };
        Ok(())
    }
    fn ibv_get_device_name(_device: Opaque) as Pointer<c_char> { Ok(DEVICE.face::<c_char>().wrapping_add(offset_of!(ibv_device, name))) }
    fn ibv_get_device_guid(_device: Opaque) as Value<u64> { Ok(GUID) }
    fn ibv_query_device(_context: Opaque, out: Out<'_, ibv_device_attr>) as Code { put(out, attributes()?) }
    fn ibv_query_port(_context: Opaque, port: u8, out: *mut ibv_port_attr) as Code {
        // SAFETY: by the C contract `out` has room for the oldest form of the struct.
        unsafe { fill(out, OLD_PORT_ATTR_LEN, &describe_port(port)?) }
    }
    fn ibv_query_gid(_context: Opaque, port: u8, index: i32, out: Out<'_, [u64; 2]>) as Status { require((port, index) == (1, 0)).and_then(|()| put(out, GID)) }
    fn ibv_query_pkey(_context: Opaque, port: u8, index: i32, out: Out<'_, u16>) as Status { require((port, index) == (1, 0)).and_then(|()| put(out, 0xffff)) }
    // Nothing is pinned, so a fork needs no preparation.
    fn ibv_fork_init() as Code { Ok(()) }
    fn ibv_dontfork_range(_start: Opaque, _len: usize) as Code { Ok(()) }
    fn ibv_dofork_range(_start: Opaque, _len: usize) as Code { Ok(()) }
}

export! { "IBVERBS_1.0"
    fn ibv_get_sysfs_path() as Pointer<c_char> { Ok(c"/sys".as_ptr().cast_mut()) }
    fn ibv_read_sysfs_file() as Status { Err(Errno(libc::ENOENT)) }
}
export! { "IBVERBS_1.5" fn ibv_get_pkey_index(_context: Opaque, port: u8, key: u16) as Status { require((port, key) == (1, 0xffff)) } }
export! { "IBVERBS_1.9" fn ibv_get_device_index(_device: Opaque) as Value<i32> { Ok(0) } }
export! { "IBVERBS_1.11"
    fn _ibv_query_gid_ex(_context: Opaque, port: u32, index: u32, out: *mut ibv_gid_entry, _flags: u32, len: usize) as Code {
        // SAFETY: by the C contract `out` has room for `len` bytes.
        require((port, index) == (1, 0)).and_then(|()| unsafe { fill(out, len, &gid_entry()) })
    }
    fn _ibv_query_gid_table(_context: Opaque, out: *mut ibv_gid_entry, room: usize, _flags: u32, len: usize) as Count {
        // SAFETY: by the C contract `out` has room for `len` bytes.
        require(room > 0).and_then(|()| unsafe { fill(out, len, &gid_entry()) }).map(|()| 1)
    }
}
export! { "IBVERBS_1.13" fn ibv_is_fork_initialized() as Value<u32> { Ok(IBV_FORK_UNNEEDED) } }
// Only a Write's last byte is ordered.
export! { "IBVERBS_1.14" fn ibv_query_qp_data_in_order() as Value<i32> { Ok(0) } }
export! { private fn ibv_query_gid_type(_context: Opaque, _port: u8, _index: u32, out: Out<'_, u32>) as Status { put(out, IBV_GID_TYPE_IB) } }
