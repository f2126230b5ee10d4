//! An allocator that keeps the two figures which the tests ask about.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

#[global_allocator]
static HEAP: Counting = Counting;
/// Relaxed: it guards no other memory.
static LARGEST: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// The bytes that this thread has ever asked for.
pub fn allocated_by_this_thread() -> usize {
    ALLOCATED.get()
}

/// Checks that no length from a peer has been believed. No test here allocates 16 MiB at once for itself.
#[track_caller]
pub fn assert_nothing_large_was_allocated() {
    let largest = LARGEST.load(Relaxed);
    assert!(largest <= 16 << 20, "{largest} bytes were allocated at once");
}

struct Counting;

fn count(layout: Layout) -> Layout {
    ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
    if layout.size() > LARGEST.load(Relaxed) {
        LARGEST.fetch_max(layout.size(), Relaxed);
    }
    layout
}

// SAFETY: the system's allocator does all the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(count(layout)) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(count(layout)) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}
