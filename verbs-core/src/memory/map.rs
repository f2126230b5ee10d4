//! Address space that is unmapped on drop.

use rustix::{
    io::{Errno, Result},
    mm::{self, Advice, MapFlags, MremapFlags, ProtFlags},
    param::page_size,
};
use std::{
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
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
        unsafe { mm::mmap(map.start.as_ptr().cast(), len, READ_WRITE, MapFlags::SHARED | MapFlags::FIXED, file, 0)? };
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

    /// Replaces the first `len` bytes with a private copy. No store by another of our threads is lost: it lands either
    /// in the file before its page is copied, or in the copy.
    ///
    /// # Safety
    /// They are whole pages of this map, and map the start of `file`.
    pub unsafe fn make_private(&self, file: BorrowedFd<'_>, len: usize) -> Result<()> {
        let start = self.start.as_ptr();
        // SAFETY: the contents at `start` stay the same throughout. The new mapping is made elsewhere first, because a
        // refused `MAP_FIXED` can leave a hole.
        unsafe {
            let private = mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE, file, 0)?;
            mm::mremap_fixed(private, len, len, MremapFlags::MAYMOVE, start.cast())
                .inspect_err(|_| mm::munmap(private, len).unwrap_or_default())?;
        }
        for offset in (0..len).step_by(page_size()) {
            // SAFETY: the byte is within the map. Storing its own value makes the kernel copy the page.
            let byte = unsafe { AtomicU8::from_ptr(start.add(offset)) };
            // Relaxed: only the fault matters.
            let _ = byte.fetch_update(Relaxed, Relaxed, Some);
        }
        Ok(())
    }

    /// The first byte.
    #[inline]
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
