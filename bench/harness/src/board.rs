//! Words that a contender's processes share with each other and the benchmark. No timed data passes through them.

use anyhow::Result;
use crossbeam_utils::CachePadded;
use farside_verbs_core::Mapping;
use rustix::time::{ClockId, clock_gettime};
use std::{
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

const RANKS: usize = 64;

/// Every access is `SeqCst`, since each word tells of work that came before it.
pub struct Board {
    mapping: Mapping,
    file: OwnedFd,
}

#[repr(C)]
struct Words {
    /// Processes that have not yet done their part of this order.
    working: CachePadded<AtomicU64>,
    ranks: [Rank; RANKS],
}

#[repr(C)]
pub(crate) struct Rank {
    /// The notifications that were sent to it.
    pub sent: CachePadded<AtomicU64>,
    /// Those that it has had, and when it had the last, in nanoseconds.
    pub heard: CachePadded<[AtomicU64; 2]>,
}

impl Board {
    /// A board of zeroes.
    pub fn create() -> Result<Self> {
        let (mapping, file) = Mapping::create(size_of::<Words>())?;
        Ok(Self { mapping, file })
    }

    /// Where other processes find it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = OwnedFd::from(File::options().read(true).write(true).open(path)?);
        Ok(Self { mapping: Mapping::new(&file, size_of::<Words>())?, file })
    }

    fn words(&self) -> &Words {
        // SAFETY: the mapping is of that size and on a page boundary, and any bits are valid atomics.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    /// Says how many processes will have work in the next order. The others serve them until that is done.
    pub fn expect(&self, workers: usize) {
        self.words().working.store(workers as u64, SeqCst);
    }

    pub(crate) fn leave(&self) {
        self.words().working.fetch_sub(1, SeqCst);
    }

    pub(crate) fn is_working(&self) -> bool {
        self.words().working.load(SeqCst) > 0
    }

    pub(crate) fn rank(&self, rank: usize) -> &Rank {
        &self.words().ranks[rank]
    }
}

/// A reading of `clock`. The monotonic one is the same in every process.
pub(crate) fn time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().expect("time is not negative")
}
