//! Names and numbers for enums.

use std::ffi::{CStr, c_char};

use crate::ffi::Result;

/// `enum ibv_rate` from 2 on: the rate in Mb/s, and as a multiple of 2.5 Gb/s where it is one.
const RATES: [(i32, i32); 23] = [
    (2500, 1),
    (10_000, 4),
    (30_000, 12),
    (5000, 2),
    (20_000, 8),
    (40_000, 16),
    (60_000, 24),
    (80_000, 32),
    (120_000, 48),
    (14_062, -1),
    (56_250, -1),
    (112_500, -1),
    (168_750, -1),
    (25_781, -1),
    (103_125, -1),
    (206_250, -1),
    (309_375, -1),
    (28_125, 11),
    (53_125, 20),
    (425_000, 160),
    (637_500, 240),
    (850_000, 320),
    (1_275_000, 480),
];

fn name(names: &[&'static CStr], index: u32) -> Result<*mut c_char> {
    Ok(names.get(index as usize).copied().unwrap_or(c"unknown").as_ptr().cast_mut())
}

fn rate(rate: u32) -> (i32, i32) {
    RATES.get(rate.wrapping_sub(2) as usize).copied().unwrap_or((-1, -1))
}

fn find_rate(is: impl Fn(&(i32, i32)) -> bool) -> Result<u32> {
    Ok(RATES.iter().position(is).map_or(0, |index| index as u32 + 2))
}

export! { "IBVERBS_1.0"
    fn ibv_rate_to_mult(code: u32) as Value<i32> { Ok(rate(code).1) }
    fn mult_to_ibv_rate(multiple: i32) as Value<u32> { find_rate(|rate| multiple > 0 && rate.1 == multiple) }
}

export! { "IBVERBS_1.1"
    fn ibv_rate_to_mbps(code: u32) as Value<i32> { Ok(rate(code).0) }
    fn mbps_to_ibv_rate(mbps: i32) as Value<u32> { find_rate(|rate| rate.0 == mbps) }
    // Programs and their users search logs for these words, so they are the same as rdma-core's.
    fn ibv_node_type_str(kind: u32) as Pointer<c_char> {
        name(&[
            c"unknown", c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router", c"iWARP NIC", c"usNIC",
            c"usNIC UDP", c"unspecified",
        ], kind)
    }
    fn ibv_port_state_str(state: u32) as Pointer<c_char> {
        name(&[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"], state)
    }
    fn ibv_wc_status_str(status: u32) as Pointer<c_char> {
        name(&[
            c"success", c"local length error", c"local QP operation error", c"local EE context operation error",
            c"local protection error", c"Work Request Flushed Error", c"memory management operation error",
            c"bad response error", c"local access error", c"remote invalid request error", c"remote access error",
            c"remote operation error", c"transport retry counter exceeded", c"RNR retry counter exceeded",
            c"local RDD violation error", c"remote invalid RD request", c"aborted error", c"invalid EE context number",
            c"invalid EE context state", c"fatal error", c"response timeout error", c"general error", c"TM error",
            c"TM software rendezvous",
        ], status)
    }
    fn ibv_event_type_str(kind: u32) as Pointer<c_char> {
        name(&[
            c"CQ error", c"local work queue catastrophic error", c"invalid request local work queue error",
            c"local access violation work queue error", c"communication established", c"send queue drained", c"path migrated",
            c"path migration request error", c"local catastrophic error", c"port active", c"port error", c"LID change",
            c"P_Key change", c"SM change", c"SRQ catastrophic error", c"SRQ limit reached", c"last WQE reached",
            c"client reregistration", c"GID table change", c"WQ fatal", c"Device link speed change",
        ], kind)
    }
}

export! { private
    fn ibv_wr_opcode_str(opcode: u32) as Pointer<c_char> {
        name(&[
            c"rdma-write", c"rdma-write-with-imm", c"send", c"send-with-imm", c"rdma-read", c"atomic-cmp-and-swp",
            c"atomic-fetch-and-add", c"local-inv", c"bind-mw", c"send-with-inv", c"tso", c"driver1", c"unknown", c"unknown",
            c"flush", c"atomic-write",
        ], opcode)
    }
}
