//! An allocator that counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub struct Counting {
    allocations: AtomicUsize,
    live_bytes: AtomicUsize,
}

impl Counting {
    pub const fn new() -> Self {
        Self { allocations: AtomicUsize::new(0), live_bytes: AtomicUsize::new(0) }
    }

    pub fn allocations(&self) -> usize {
        self.allocations.load(Relaxed)
    }

    pub fn live_bytes(&self) -> usize {
        self.live_bytes.load(Relaxed)
    }
}

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocations.fetch_add(1, Relaxed);
        self.live_bytes.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.live_bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}
