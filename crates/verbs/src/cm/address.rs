//! Addresses: looking up, binding and resolving.

use std::ffi::c_char;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::{mem, ptr};

use libc::{sockaddr, sockaddr_storage};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use super::{Id, call};
use crate::abi::*;
use crate::ffi::{Errno, Handle, INVALID, In, Out, Result, lock, put, require};

/// `None` for a null pointer or an unset family.
///
/// # Safety
/// `address` is null or a socket address.
pub(super) unsafe fn from_c(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    // SAFETY: the caller's promise.
    let len = match unsafe { address.as_ref() }.map_or(libc::AF_UNSPEC, |address| address.sa_family.into()) {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => size_of::<libc::sockaddr_in>(),
        libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
        _ => return Err(Errno(libc::EAFNOSUPPORT)),
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: an address of that family has `len` bytes, which the storage has room for.
    let copy = unsafe {
        ptr::from_mut(&mut storage).cast::<u8>().copy_from(address.cast(), len);
        SockAddr::new(storage, len as u32)
    };
    Ok(copy.as_socket())
}

pub(super) fn to_c(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: the storage is a `sockaddr_storage`.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}

impl Id {
    pub(super) fn bind(&self, address: SocketAddr) -> Result<()> {
        let mut life = lock(&self.inner.life);
        require(life.source.is_none() && !life.used)?;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // The port of an RDMA listener is free again at once, with no TIME-WAIT.
        socket.set_reuse_address(true)?;
        life.ipv6_only.filter(|_| address.is_ipv6()).map_or(Ok(()), |only| socket.set_only_v6(only))?;
        socket.bind(&address.into())?;
        let bound = socket.local_addr()?.as_socket().ok_or(INVALID)?;
        (life.socket, life.source) = (Some(socket), Some(bound));
        field!(self, source = to_c(bound));
        if bound.ip().is_unspecified() { Ok(()) } else { self.attach_to_device() }
    }

    pub(super) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
    ) -> Result<()> {
        let mut destination = destination.ok_or(INVALID)?;
        if let Some(source) = source.filter(|_| lock(&self.inner.life).source.is_none()) {
            self.bind(source)?;
        }
        if destination.ip().is_unspecified() {
            destination.set_ip(if destination.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        // Connecting a UDP socket finds the route, and sends nothing.
        let any = if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        match UdpSocket::bind(any)
            .and_then(|probe| probe.connect(destination).and_then(|()| probe.local_addr()))
        {
            Ok(mut local) => {
                let mut life = lock(&self.inner.life);
                local.set_port(life.source.map_or(0, |source| source.port()));
                field!(
                    self,
                    source =
                        to_c(life.source.filter(|source| !source.ip().is_unspecified()).unwrap_or(local))
                );
                field!(self, destination = to_c(destination));
                life.destination = Some(destination);
                self.attach_to_device()?;
                self.raise(RDMA_CM_EVENT_ADDR_RESOLVED, 0);
            }
            Err(error) => self.raise(RDMA_CM_EVENT_ADDR_ERROR, -Errno::from(error).0),
        }
        Ok(())
    }

    pub(super) fn resolve_route(&self) -> Result<()> {
        require(lock(&self.inner.life).destination.is_some())
            .map(|()| self.raise(RDMA_CM_EVENT_ROUTE_RESOLVED, 0))
    }
}

fn port(address: &sockaddr_storage) -> Result<u16> {
    // SAFETY: the storage holds an address of any family.
    Ok(unsafe { from_c(ptr::from_ref(address).cast()) }?.map_or(0, |address| address.port().to_be()))
}

/// An `rdma_addrinfo` with the addresses that it points to.
#[repr(C)]
pub(crate) struct AddressInfo {
    face: rdma_addrinfo,
    addresses: [sockaddr_storage; 2],
}

/// The first address for a name and a service, or `getaddrinfo`'s error.
///
/// # Safety
/// `node` and `service` are null or C strings.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> std::result::Result<SocketAddr, i32> {
    let flag = |ours: u32, theirs: i32| if hints.ai_flags & ours == 0 { 0 } else { theirs };
    // SAFETY: the hints are plain data, the strings are C's own, and the list is freed after its use.
    unsafe {
        let mut wishes: libc::addrinfo = mem::zeroed();
        wishes.ai_flags = flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST);
        (wishes.ai_family, wishes.ai_socktype) = (hints.ai_family, libc::SOCK_STREAM);
        let mut list = ptr::null_mut();
        match libc::getaddrinfo(node, service, &wishes, &mut list) {
            0 => {}
            error => return Err(error),
        }
        let first = from_c((*list).ai_addr);
        libc::freeaddrinfo(list);
        first.ok().flatten().ok_or(libc::EAI_FAMILY)
    }
}

export! { "RDMACM_1.0"
    fn rdma_bind_addr(id: Handle<Id>, address: *const sockaddr) as Status {
        // SAFETY: by the C contract each pointer is null or a socket address.
        id.get()?.bind(unsafe { from_c(address) }?.ok_or(INVALID)?)
    }
    fn rdma_get_src_port(id: Handle<Id>) as Value<u16> { port(&field!(id.get()?, source)) }
    fn rdma_get_dst_port(id: Handle<Id>) as Value<u16> { port(&field!(id.get()?, destination)) }
    /// Of the options, only this one means anything over TCP. The others are accepted.
    fn rdma_set_option(id: Handle<Id>, level: u32, name: u32, value: *const i32, len: usize) as Status {
        require(level == RDMA_OPTION_ID)?;
        if name == RDMA_OPTION_ID_AFONLY {
            require(len == size_of::<i32>() && !value.is_null())?;
            // SAFETY: by the C contract it points to `len` bytes.
            lock(&id.get()?.inner.life).ipv6_only = Some(unsafe { value.read_unaligned() } != 0);
        }
        Ok(())
    }
    /// Fails with `getaddrinfo`'s codes.
    fn rdma_getaddrinfo(node: *const c_char, service: *const c_char, hints: In<'_, rdma_addrinfo>, out: Out<'_, *mut rdma_addrinfo>) as Value<i32> {
        let mut face = hints.copied().unwrap_or_default();
        // SAFETY: by the C contract each pointer is null or a socket address.
        let given = |address, len: u32| if len == 0 { None } else { unsafe { from_c(address) }.ok().flatten() };
        let mut addresses = [given(face.ai_src_addr, face.ai_src_len), given(face.ai_dst_addr, face.ai_dst_len)];
        if !node.is_null() || !service.is_null() {
            // SAFETY: by the C contract both are null or strings.
            match unsafe { look_up(node, service, &face) } {
                Ok(found) => addresses[usize::from(face.ai_flags & RAI_PASSIVE == 0)] = Some(found),
                Err(error) => return Ok(error),
            }
        }
        let (Some(out), Some(any)) = (out, addresses[1].or(addresses[0])) else { return Ok(libc::EAI_NONAME) };
        let len = |address: Option<SocketAddr>| address.map_or(0, |address| SockAddr::from(address).len());
        face = rdma_addrinfo {
            ai_flags: face.ai_flags,
            ai_family: Domain::for_address(any).into(),
            ai_qp_type: if face.ai_qp_type == 0 { IBV_QPT_RC } else { face.ai_qp_type },
            ai_port_space: if face.ai_port_space == 0 { RDMA_PS_TCP } else { face.ai_port_space },
            ai_src_len: len(addresses[0]),
            ai_dst_len: len(addresses[1]),
            ..Default::default()
        };
        let info = Box::leak(Box::new(AddressInfo { face, addresses: addresses.map(|address| to_c(address.unwrap_or(any))) }));
        [info.face.ai_src_addr, info.face.ai_dst_addr] =
            [0, 1].map(|index| addresses[index].map_or(ptr::null_mut(), |_| (&raw mut info.addresses[index]).cast()));
        put(Some(out), ptr::from_mut(info).cast()).map(|()| 0)
    }
    fn rdma_freeaddrinfo(info: *mut AddressInfo) as Value<()> {
        if !info.is_null() {
            // SAFETY: by the C contract it came from `rdma_getaddrinfo`.
            drop(unsafe { Box::from_raw(info) });
        }
        Ok(())
    }
}

export!(@item "RDMACM_1.0" rdma_resolve_addr
    unsafe extern "C-unwind" fn rdma_resolve_addr(id: Handle<Id>, source: *const sockaddr, destination: *const sockaddr) -> i32 {
        // SAFETY: by the C contract each pointer is null or a socket address.
        call(id, |id| unsafe { id.resolve_address(from_c(source)?, from_c(destination)?) })
    }
);

export!(@item "RDMACM_1.0" rdma_resolve_route
    unsafe extern "C-unwind" fn rdma_resolve_route(id: Handle<Id>) -> i32 {
        call(id, Id::resolve_route)
    }
);
