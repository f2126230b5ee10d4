//! Counts what the process takes from the heap. While nobody is counting, an allocation costs one more load.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
};

#[global_allocator]
static HEAP: Counting = Counting;
// Relaxed throughout: they guard no other memory.
static ON: AtomicBool = AtomicBool::new(false);
static ALLOCATIONS: AtomicIsize = AtomicIsize::new(0);
static HELD: AtomicIsize = AtomicIsize::new(0);

pub struct Use {
    pub allocations: f64,
    /// The bytes that were taken, less those given back.
    pub held: f64,
}

/// What `work` gives, and what all threads took meanwhile.
pub fn counted<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, Use), E> {
    ON.store(true, Relaxed);
    let result = work();
    ON.store(false, Relaxed);
    let [allocations, held] = [&ALLOCATIONS, &HELD].map(|count| count.swap(0, Relaxed) as f64);
    Ok((result?, Use { allocations, held }))
}

struct Counting;

/// Adds (1) or subtracts (-1) what the allocator really sets aside at `pointer`, with its header. Returns `pointer`.
///
/// # Safety
/// It is null, or came from the system's allocator and is not yet freed.
unsafe fn count(pointer: *mut u8, sign: isize) -> *mut u8 {
    if ON.load(Relaxed) {
        // SAFETY: the caller's promise.
        let size = unsafe { libc::malloc_usable_size(pointer.cast()) } + size_of::<usize>();
        HELD.fetch_add(sign * size as isize, Relaxed);
        ALLOCATIONS.fetch_add(sign.max(0), Relaxed);
    }
    pointer
}

// SAFETY: the system's allocator does all the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { count(System.alloc(layout), 1) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { count(System.alloc_zeroed(layout), 1) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { count(System.realloc(count(pointer, -1), layout, size), 1) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(count(pointer, -1), layout) }
    }
}
