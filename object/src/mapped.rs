//! Files as memory, safe against whoever else changes them.
//!
//! Touching a mapped page that the file no longer has, or that its disk cannot give, raises SIGBUS. The handler here
//! puts zeros in the mapping's place and marks it, so that the transfer fails and the process lives.

use crate::{Error, ErrorKind, Result};
use farside::{Memory, MemoryKind};
use farside_verbs_core::sync::lock;
use rustix::mm::{self, MapFlags, ProtFlags};
use slab::Slab;
use std::{
    ffi::{c_int, c_void},
    fs::{File, Metadata},
    mem,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    ptr::{self, NonNull},
    sync::{Arc, Mutex, OnceLock},
};

/// The addresses of each mapping, and whether it has faulted. No thread touches a mapping while it holds this lock,
/// so the handler may take it.
static MAPPINGS: Mutex<Slab<(Range<usize>, bool)>> = Mutex::new(Slab::new());
/// The handler that ours replaced.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// A range of a file, mapped.
pub struct Mapped {
    pages: Range<usize>,
    /// The bytes of the first page that are before the range.
    skip: usize,
    writable: bool,
    slot: usize,
}

impl Mapped {
    /// `len` is at least 1.
    pub fn new(file: &File, offset: u64, len: usize, writable: bool) -> Result<Arc<Self>> {
        PREVIOUS.get_or_init(install_handler);
        let skip = (offset % rustix::param::page_size() as u64) as usize;
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks addresses that are unused.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), skip + len, protection, MapFlags::SHARED, file, offset - skip as u64) };
        let start = start.map_err(|cause| Error::os(format_args!("map {len} bytes of a file"), cause))?;
        let pages = start.expose_provenance()..start.addr() + skip + len;
        let slot = lock(&MAPPINGS).insert((pages.clone(), false));
        Ok(Arc::new(Self { pages, skip, writable, slot }))
    }

    pub fn memory(self: &Arc<Self>) -> Memory {
        let start = ptr::with_exposed_provenance_mut(self.pages.start + self.skip);
        let (start, len) = (NonNull::new(start).expect("a mapping is never at 0"), self.pages.len() - self.skip);
        // SAFETY: the pages stay mapped while the owner lives, and the handler keeps them accessible.
        unsafe { Memory::borrowed(start, len, MemoryKind::Host, self.writable, self.clone()) }
    }

    /// Whether zeros have taken the file's place.
    pub fn has_faulted(&self) -> bool {
        lock(&MAPPINGS)[self.slot].1
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        lock(&MAPPINGS).remove(self.slot);
        // SAFETY: the range is the one that `new` mapped, and its users hold this value.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.pages.start), self.pages.len()) };
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zero is a valid action, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let (mut ours, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &ours, &mut previous);
        previous
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the kernel filled in `info`, and gives an address with this code. The previous action is passed on as
    // its flags say.
    unsafe {
        if (*info).si_code == libc::BUS_ADRERR && replace_with_zeros((*info).si_addr().addr()) {
            return;
        }
        let previous = PREVIOUS.wait();
        if previous.sa_flags & libc::SA_SIGINFO != 0 && previous.sa_sigaction > libc::SIG_IGN {
            mem::transmute::<usize, Handler>(previous.sa_sigaction)(signal, info, context);
        } else {
            libc::sigaction(signal, previous, ptr::null_mut());
            libc::raise(signal);
        }
    }
}

/// Returns whether `address` is in a mapping of ours, which cannot fault again.
fn replace_with_zeros(address: usize) -> bool {
    let mut mappings = lock(&MAPPINGS);
    let Some((_, (pages, faulted))) = mappings.iter_mut().find(|(_, (pages, _))| pages.contains(&address)) else {
        return false;
    };
    *faulted = true;
    let (start, flags) = (ptr::with_exposed_provenance_mut(pages.start), MapFlags::FIXED | MapFlags::NORESERVE);
    // SAFETY: the lock keeps the range ours, and no reference covers its bytes.
    unsafe { mm::mmap_anonymous(start, pages.len(), ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | flags) }
        .is_ok()
}

/// What tells one state of a file from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    device: u64,
    inode: u64,
    pub size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub fn new(metadata: &Metadata) -> Self {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self { device: metadata.dev(), inode: metadata.ino(), size: metadata.size(), modified }
    }

    pub fn of(file: &File) -> Result<Self> {
        Ok(Self::new(&file.metadata().map_err(|cause| Error::os("examine a file", cause))?))
    }

    /// In quotes, as HTTP has it.
    pub fn etag(&self) -> String {
        format!("\"{:x}-{:x}-{:x}.{:x}\"", self.inode, self.size, self.modified.0, self.modified.1)
    }

    /// A copy of `len` bytes at `offset` in `file`, as it was.
    pub fn read(self, file: &File, offset: u64, len: usize) -> Result<Memory> {
        let failed = |cause| Error::os(format_args!("read {len} bytes of a file"), cause);
        let memory = Memory::private(len)?;
        // SAFETY: the memory is that long, and nothing else has it yet.
        let read = file.read_exact_at(unsafe { std::slice::from_raw_parts_mut(memory.as_ptr(), len) }, offset);
        self.check(file, None).and(read.map_err(failed)).map(|()| memory)
    }

    /// Fails unless `file`, and its mapping if it has one, are as they were.
    pub fn check(self, file: &File, mapped: Option<&Mapped>) -> Result<()> {
        if Self::of(file)? != self {
            return Err(ErrorKind::Changed.because("the file was changed in place while it was being sent"));
        }
        if mapped.is_some_and(Mapped::has_faulted) {
            return Err(ErrorKind::Changed.because("a part of the file could not be read; check its disk"));
        }
        Ok(())
    }
}
