//! Address space that is unmapped on drop.

use rustix::{
    io::{Errno, Result},
    mm::{self, Advice, MapFlags, ProtFlags},
    param::page_size,
};
use std::{
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
};

/// The size of a transparent huge page on x86-64, and on aarch64 with 4 KiB pages.
pub const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Whole pages, aligned for huge ones if there are enough of them.
pub struct Map {
    reserved: NonNull<u8>,
    reserved_len: usize,
    start: NonNull<u8>,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never touches its bytes.
unsafe impl Send for Map {}
// SAFETY: as above.
unsafe impl Sync for Map {}

impl Map {
    /// At least `len` zeroed bytes.
    pub fn private(len: usize) -> Result<Self> {
        let map = Self::reserve(len, READ_WRITE)?;
        if len >= HUGE_PAGE {
            // SAFETY: the range is ours, and this advice changes no contents. A refusal costs only speed.
            let _ = unsafe { mm::madvise(map.start.as_ptr().cast(), len, Advice::LinuxHugepage) };
        }
        Ok(map)
    }

    /// The first `len` bytes of `file`.
    pub fn shared(file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let map = Self::reserve(len, ProtFlags::empty())?;
        // SAFETY: the range was reserved just now, and nothing points into it.
        unsafe { map.overlay(file, len, MapFlags::SHARED)? };
        Ok(map)
    }

    fn reserve(len: usize, protection: ProtFlags) -> Result<Self> {
        let align = if len >= HUGE_PAGE { HUGE_PAGE } else { page_size() };
        let reserved_len = len.max(1).checked_add(align - page_size()).ok_or(Errno::NOMEM)?;
        // SAFETY: the kernel picks addresses that are unused.
        let reserved = unsafe { mm::mmap_anonymous(ptr::null_mut(), reserved_len, protection, MapFlags::PRIVATE)? };
        let reserved = NonNull::new(reserved.cast::<u8>()).ok_or(Errno::NOMEM)?;
        // SAFETY: the slack in `reserved_len` covers the step from one page boundary to a multiple of `align`.
        let start = unsafe { reserved.add(reserved.align_offset(align)) };
        Ok(Self { reserved, reserved_len, start })
    }

    /// Puts the first `len` bytes of `file` in the place of this map's.
    ///
    /// # Safety
    /// `len` is within the map, and whoever points into it can bear the change of contents.
    pub unsafe fn overlay(&self, file: BorrowedFd<'_>, len: usize, flags: MapFlags) -> Result<()> {
        // SAFETY: the range is ours, by the caller's promise.
        unsafe { mm::mmap(self.start.as_ptr().cast(), len, READ_WRITE, flags | MapFlags::FIXED, file, 0) }.map(drop)
    }

    /// The first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: the range is the one that `reserve` mapped, and its users hold this value. Unmapping whole mappings
        // cannot fail.
        let _ = unsafe { mm::munmap(self.reserved.as_ptr().cast(), self.reserved_len) };
    }
}
