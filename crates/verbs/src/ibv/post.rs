//! Work requests, from C's form to ours.

use std::iter;

use rnic_sim::{Atomic, Buffer, RecvRequest, RemoteAddress, SendRequest, Stag};

use super::memory;
use crate::abi::*;
use crate::ffi::{Errno, Handle, INVALID, In, Out, Result, array, put, require, unsupported};
use crate::objects::memory::{Keys, Mr, Mw};
use crate::objects::qp::{Qp, QpInner};
use crate::objects::srq::Srq;

/// # Safety
/// `list` has `count` entries.
#[inline]
unsafe fn entries<'a>(list: *const ibv_sge, count: i32) -> Result<&'a [ibv_sge]> {
    // SAFETY: the caller's promise.
    usize::try_from(count).map(|count| unsafe { array(list, count) }).map_err(|_| INVALID)
}

impl QpInner {
    /// A copy of the bytes at these addresses, which need no key.
    ///
    /// # Safety
    /// Each part is readable.
    #[inline]
    pub(super) unsafe fn inline(&self, parts: impl Iterator<Item = (u64, usize)> + Clone) -> Result<Buffer> {
        require(
            parts.clone().fold(0, |sum: usize, (_, len)| sum.saturating_add(len))
                <= self.cap.max_inline_data as usize,
        )?;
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
    pub(super) unsafe fn buffer(&self, wr: &ibv_send_wr, list: &[ibv_sge]) -> Result<Buffer> {
        match wr.opcode {
            IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                self.keys.buffer(list, true)
            }
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW => Ok(Buffer::empty()),
            _ if wr.send_flags & IBV_SEND_INLINE != 0 => {
                // SAFETY: the caller's promise.
                unsafe { self.inline(list.iter().map(|entry| (entry.addr, entry.length as usize))) }
            }
            _ => self.keys.buffer(list, false),
        }
    }

    /// # Safety
    /// If `wr` is a bind, its window and its region are null or alive.
    #[inline]
    pub(super) unsafe fn request(&self, wr: &ibv_send_wr, buffer: Buffer) -> Result<SendRequest> {
        let (id, remote) = (wr.wr_id, RemoteAddress::new(Stag(wr.rkey), wr.remote_addr));
        let word = || RemoteAddress::new(Stag(wr.atomic_rkey), wr.remote_addr);
        let solicit = |request: SendRequest| {
            if wr.send_flags & IBV_SEND_SOLICITED == 0 { request } else { request.solicited() }
        };
        let mut request = match wr.opcode {
            IBV_WR_SEND => solicit(SendRequest::send(id, buffer)),
            IBV_WR_SEND_WITH_INV => solicit(SendRequest::send_with_invalidate(id, buffer, Stag(wr.imm_data))),
            IBV_WR_RDMA_WRITE => SendRequest::write(id, buffer, remote),
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                let half = u64::from(u32::from_be(wr.imm_data));
                solicit(SendRequest::write_with_immediate(id, buffer, remote, half << 32 | half))
            }
            IBV_WR_RDMA_READ => SendRequest::read(id, buffer, remote),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                SendRequest::atomic_into(id, buffer, word(), Atomic::compare_swap(wr.compare_add(), wr.swap))
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                SendRequest::atomic_into(id, buffer, word(), Atomic::fetch_add(wr.compare_add()))
            }
            IBV_WR_LOCAL_INV => SendRequest::local_invalidate(id, Stag(wr.imm_data)),
            // SAFETY: the caller's promise.
            IBV_WR_BIND_MW => unsafe {
                self.bind(id, Handle::from_face(wr.mw).get()?, &wr.bind_info, Some(wr.mw_rkey))?.0
            },
            IBV_WR_SEND_WITH_IMM => {
                return unsupported("iWARP has no Send with immediate data: use a Write with immediate data");
            }
            _ => return unsupported("iWARP does not have this work request's opcode"),
        };
        if wr.send_flags & IBV_SEND_FENCE != 0 {
            request = request.fence();
        }
        Ok(self.signal(request, wr.send_flags))
    }

    #[inline]
    fn signal(&self, request: SendRequest, flags: u32) -> SendRequest {
        if self.signals_all || flags & IBV_SEND_SIGNALED != 0 { request } else { request.unsignaled() }
    }

    /// A window of type 2 has the program's choice of `rkey`, and belongs to this queue pair.
    ///
    /// # Safety
    /// The region that `info` names is null or alive.
    unsafe fn bind(
        &self,
        id: u64,
        mw: &Mw,
        info: &ibv_mw_bind_info,
        rkey: Option<u32>,
    ) -> Result<(SendRequest, Stag)> {
        let window = &mw.inner.0;
        require((field!(mw, kind) == IBV_MW_TYPE_2) == rkey.is_some())?;
        if info.length == 0 && rkey.is_none() {
            return Ok((SendRequest::local_invalidate(id, window.stag()), window.stag()));
        }
        // SAFETY: the caller's promise.
        let region = &unsafe { Handle::<Mr>::from_face(info.mr) }.get()?.inner.region;
        require(
            region.access & IBV_ACCESS_MW_BIND != 0
                && rkey.is_none_or(|rkey| rkey >> 8 == window.stag().0 >> 8),
        )?;
        memory::check_rights(info.mw_access_flags, region.access)?;
        let options = memory::options(info.mw_access_flags, info.addr);
        let options = rkey.map_or(options, |rkey| options.key(rkey as u8).only_for(&self.qp));
        let (request, remote) =
            window.bind_request(id, &region.region, region.range(info.addr, info.length)?, options)?;
        Ok((request, remote.stag))
    }
}

/// Follows a C list.
///
/// # Safety
/// Each link is null or a request that outlives the iterator.
unsafe fn chain<T: 'static>(
    first: *mut T,
    next: fn(&T) -> *mut T,
) -> impl Iterator<Item = &'static T> + Clone {
    // SAFETY: the caller's promise.
    let follow = |link: *mut T| unsafe { link.as_ref() };
    iter::successors(follow(first), move |wr| follow(next(wr)))
}

/// Posts the list up to its first bad request, and points `bad` at that one.
#[inline]
fn post_list<T: 'static, R>(
    mut list: impl Iterator<Item = &'static T> + Clone,
    bad: Out<'_, *const T>,
    convert: impl Fn(&T) -> Result<R>,
    post: impl FnOnce(&mut dyn Iterator<Item = R>) -> std::result::Result<(), (Errno, usize)>,
) -> Result<()> {
    let (mut converted, mut failure) = (0, None);
    let mut requests = list
        .clone()
        .map_while(|wr| convert(wr).inspect(|_| converted += 1).map_err(|error| failure = Some(error)).ok())
        .fuse();
    let refusal = post(&mut requests).err();
    let Some((error, unposted)) = refusal.or(failure.map(|error| (error, 0))) else { return Ok(()) };
    let _ = list.nth(converted - unposted).map(|wr| put(bad, wr));
    Err(error)
}

/// # Safety
/// The list of `wr` has as many entries as it says.
#[inline]
unsafe fn receive(keys: &Keys, wr: &ibv_recv_wr) -> Result<RecvRequest> {
    // SAFETY: the caller's promise.
    Ok(RecvRequest::new(wr.wr_id, keys.buffer(unsafe { entries(wr.sg_list, wr.num_sge) }?, true)?))
}

export! { table
    fn post_send(qp: Handle<Qp>, first: *mut ibv_send_wr, bad: Out<'_, *const ibv_send_wr>) as Code {
        // SAFETY: by the C contract the list is whole during the call.
        let (qp, list) = (&qp.get()?.inner, unsafe { chain(first, |wr| wr.next) });
        // SAFETY: so is all that each request points to.
        let convert = |wr: &ibv_send_wr| unsafe { qp.request(wr, qp.buffer(wr, entries(wr.sg_list, wr.num_sge)?)?) };
        // A request on its own may be one of a burst, and share its system call with the next.
        let alone = list.clone().nth(1).is_none();
        post_list(list, bad, convert, |requests| match alone {
            true => requests.next().map_or(Ok(()), |request| qp.qp.post_send(request).map_err(|refused| (refused.error.into(), 1))),
            false => qp.qp.post_send_list(requests).map_err(|refused| (refused.error.into(), refused.request.len())),
        })
    }
    fn post_recv(qp: Handle<Qp>, first: *mut ibv_recv_wr, bad: Out<'_, *const ibv_recv_wr>) as Code {
        let qp = &qp.get()?.inner;
        // SAFETY: by the C contract the list, and all that it points to, is whole during the call.
        post_list(unsafe { chain(first, |wr| wr.next) }, bad, |wr| unsafe { receive(&qp.keys, wr) }, |mut requests| {
            Iterator::try_for_each(&mut requests, |request| qp.qp.post_recv(request).map_err(|refused| (refused.error.into(), 1)))
        })
    }
    fn post_srq_recv(srq: Handle<Srq>, first: *mut ibv_recv_wr, bad: Out<'_, *const ibv_recv_wr>) as Code {
        let srq = &srq.get()?.inner;
        // SAFETY: by the C contract the list, and all that it points to, is whole during the call.
        post_list(unsafe { chain(first, |wr| wr.next) }, bad, |wr| unsafe { receive(&srq.keys, wr) }, |mut requests| {
            Iterator::try_for_each(&mut requests, |request| srq.srq.post_recv(request).map_err(|refused| (refused.error.into(), 1)))
        })
    }
    fn bind_mw(qp: Handle<Qp>, mw: Handle<Mw>, bind: In<'_, ibv_mw_bind>) as Code {
        let (qp, mw, bind) = (&qp.get()?.inner, mw.get()?, bind.ok_or(INVALID)?);
        // SAFETY: by the C contract the region is alive.
        let (request, stag) = unsafe { qp.bind(bind.wr_id, mw, &bind.bind_info, None) }?;
        qp.qp.post_send(qp.signal(request, bind.send_flags)).map_err(|refused| refused.error)?;
        field!(mw, rkey = stag.0);
        Ok(())
    }
}
