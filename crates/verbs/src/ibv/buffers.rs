//! The memory of a work request: from scatter/gather entries, or inline bytes, to a [`Buffer`].

use std::iter;
use std::sync::atomic::Ordering::Relaxed;

use rnic_sim::{Buffer, QpState, QueuePair};

use crate::abi::*;
use crate::ffi::{Result, array, hint, lock, require};
use crate::objects::memory::Keys;
use crate::objects::qp::QpInner;
use crate::strict::{self, Rule};

/// What a request does with registered memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Source,
    /// A receive, or the result of an atomic.
    Sink,
    ReadSink,
}

impl Purpose {
    /// None if the request uses no registered memory.
    #[inline]
    pub(super) fn of(wr: &ibv_send_wr) -> Option<Self> {
        match wr.opcode {
            IBV_WR_RDMA_READ => Some(Self::ReadSink),
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => Some(Self::Sink),
            opcode => (is_outbound(opcode) && wr.send_flags & IBV_SEND_INLINE == 0).then_some(Self::Source),
        }
    }
}

/// Whether requests with this opcode send their buffer.
#[inline]
pub(super) fn is_outbound(opcode: u32) -> bool {
    matches!(opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_INV | IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM)
}

/// The memory that a list names. An empty entry needs no key.
///
/// An adapter looks at a key only when it needs the bytes. So a bad entry is posted all the same, and its request
/// completes with `IBV_WC_LOC_PROT_ERR` in its turn.
#[inline]
pub(super) fn registered(
    call: &str,
    keys: &Keys,
    list: &[ibv_sge],
    purpose: Purpose,
    engine: Option<&QueuePair>,
) -> Buffer {
    let (regions, mut has_bad_entry) = (lock(&keys.0), false);
    let mut part = |entry: &ibv_sge| {
        if entry.length == 0 {
            return Buffer::empty();
        }
        let unregistered = || Buffer::unregistered(entry.length as usize);
        let found = regions.get(&entry.lkey).and_then(|region| {
            let range = region.range(entry.addr, entry.length.into()).ok()?;
            let is_allowed = purpose == Purpose::Source || region.access & IBV_ACCESS_LOCAL_WRITE != 0;
            Some((region.region.slice(range).ok().filter(|_| is_allowed)?, region.access))
        });
        let Some((buffer, access)) = found else {
            has_bad_entry = true;
            return unregistered();
        };
        if purpose == Purpose::ReadSink && access & IBV_ACCESS_REMOTE_WRITE == 0 {
            strict::report(call, Rule::ReadSinkRights);
            if strict::is_on() {
                return unregistered();
            }
        }
        buffer
    };
    let buffer = match list {
        [] => Buffer::empty(),
        [only] => part(only),
        _ => Buffer::list(list.iter().map(part)),
    };
    drop(regions);
    // A marker that drains a failed queue pair never touches its memory, so it needs no key.
    if has_bad_entry
        && !engine.is_some_and(|engine| {
            matches!(engine.state(), QpState::Closing | QpState::Closed | QpState::Error)
        })
    {
        hint("a work request names memory that its lkey does not cover, or may not write");
    }
    buffer
}

impl QpInner {
    /// A copy of the bytes at these addresses, which need no key.
    ///
    /// # Safety
    /// Each part is readable.
    #[inline]
    pub(super) unsafe fn inline(
        &self,
        call: &str,
        parts: impl Iterator<Item = (u64, usize)> + Clone,
    ) -> Result<Buffer> {
        let total = parts.clone().fold(0, |sum: usize, (_, len)| sum.saturating_add(len));
        strict::check(total <= self.known_inline.load(Relaxed) as usize, call, Rule::TooMuchInline)?;
        require(total <= self.cap.max_inline_data as usize)?;
        // SAFETY: the caller's promise.
        let mut parts = parts.map(|(address, len)| unsafe { array(address as *const u8, len) });
        Ok(match (parts.next().unwrap_or_default(), parts.next()) {
            (only, None) => Buffer::inline(only),
            (first, second) => {
                iter::once(first).chain(second).chain(parts).flatten().copied().collect::<Vec<_>>().into()
            }
        })
    }

    /// # Safety
    /// If `wr` is inline, each entry of `list` is readable.
    #[inline]
    pub(super) unsafe fn buffer(&self, call: &str, wr: &ibv_send_wr, list: &[ibv_sge]) -> Result<Buffer> {
        match Purpose::of(wr) {
            Some(purpose) => {
                strict::check(list.len() <= self.cap.max_send_sge as usize, call, Rule::TooManySges)?;
                Ok(registered(call, &self.keys, list, purpose, Some(&self.engine())))
            }
            // SAFETY: the caller's promise.
            None if is_outbound(wr.opcode) => unsafe {
                self.inline(call, list.iter().map(|entry| (entry.addr, entry.length as usize)))
            },
            None => Ok(Buffer::empty()),
        }
    }
}
