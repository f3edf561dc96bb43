//! The system calls that are made by hand.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::event::epoll::Event;

const _: () = assert!(size_of::<Event>() == size_of::<libc::epoll_event>());

/// The events that are ready now, or `None` if the call was interrupted.
///
/// rustix leaves the last argument unset, which valgrind reports to every user, and libc's wrapper is a
/// point at which a C program's thread can be cancelled.
#[inline]
pub(crate) fn ready_events<'a>(epoll: BorrowedFd<'_>, space: &'a mut [Event]) -> Option<&'a [Event]> {
    let (fd, zero) = (c_long::from(epoll.as_raw_fd()), 0 as c_long);
    // SAFETY: the kernel writes at most `space.len()` events, whose layout `Event` has, and reads no mask.
    let count = unsafe {
        libc::syscall(libc::SYS_epoll_pwait, fd, space.as_mut_ptr(), space.len(), zero, zero, zero)
    };
    space.get(..usize::try_from(count).ok()?)
}

/// The bytes in a TCP socket's send queue, or 0 if it will not tell.
pub(crate) fn unacknowledged(socket: BorrowedFd<'_>) -> usize {
    let mut bytes: c_int = 0;
    // SAFETY: this request writes one `int`, or nothing.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    usize::try_from(bytes).unwrap_or(0)
}

/// Makes room for `bytes` in a TCP socket's receive buffer, within `tcp_rmem`, unless its size was set.
///
/// `SO_RCVBUF` would stop Linux from growing it further, and has a far lower limit. Raising the low-water
/// mark grows it too, and it stays so when the mark is back at 1.
pub(crate) fn grow_receive_buffer(socket: BorrowedFd<'_>, bytes: c_int) {
    for mark in [bytes, 1] {
        let (value, len) = ((&raw const mark).cast(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the option is read from `mark`, whose length this is.
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
    }
}
