//! What it takes to keep our promises on libfabric's `shm` provider.
//!
//! - Left alone, it serves a read by writing into the reader's process, which the reader cannot stop. An endpoint with
//!   `FI_HMEM` never does: each process copies only between its own memory and shared buffers.
//! - It takes spin locks in the peer's memory, so a peer that stops while it holds one would stop us for ever. The two
//!   ends of a link therefore take [turns](Turn), and never wait for one.
//! - Each endpoint is a file in /dev/shm, which a killed process would leave. We remove it once the peer has mapped it.

use crate::{library, unavailable};
use farside_verbs_core::{Mapping, Result, Role};
use rustix::process::{Resource, getrlimit};
use std::{
    os::fd::OwnedFd,
    sync::{
        LazyLock,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
};

pub const PROVIDER: &str = "shm";

/// Refuses the releases and settings for which the first point above is not known to hold.
pub fn check() -> Result<()> {
    let instead = "use Farside's own `shm`";
    if library::release() > (2, 6) {
        return Err(unavailable(format!(
            "libfabric's shm is known to stop writing when told only up to 2.6; {instead}"
        )));
    }
    let is_on = |value: String| !["0", "off", "no", "false"].contains(&value.to_ascii_lowercase().as_str());
    match ["FI_SHM_USE_XPMEM", "FI_SHM_USE_DSA_SAR"].into_iter().find(|name| std::env::var(name).is_ok_and(is_on)) {
        Some(name) => Err(unavailable(format!("with {name} a copy cannot be stopped; unset it, or {instead}"))),
        None => Ok(()),
    }
}

/// Refuses to make an endpoint whose file might pass the process's limit, which would raise `SIGXFSZ`.
pub fn check_file_size() -> Result<()> {
    const AMPLE: u64 = 256 << 20;
    match getrlimit(Resource::Fsize).current {
        Some(..AMPLE) => Err(unavailable("libfabric's shm makes large files; raise `ulimit -f` to 256 MiB")),
        _ => Ok(()),
    }
}

/// Names this process, whatever its namespaces.
pub fn process() -> u64 {
    static SALT: LazyLock<u64> = LazyLock::new(|| farside_wire::random().map_or(0, u64::from_ne_bytes));
    *SALT ^ u64::from(std::process::id())
}

/// The names of a link's two endpoints. Either end removes both files, since the other may be killed at any point.
#[derive(Clone, Copy)]
pub struct Files(pub u64);

impl Files {
    pub fn name(self, role: Role) -> String {
        format!("farside-ofi-{:016x}-{}", self.0, role as u8)
    }

    pub fn remove(self) {
        for role in [Role::Initiator, Role::Target] {
            // Most often it is gone already.
            let _ = std::fs::remove_file(format!("/dev/shm/{}", self.name(role)));
        }
    }
}

const TAKEN: u32 = 1;
const ENDED: u32 = 2;

/// What the two ends of a link share.
#[repr(C)]
struct Page {
    word: AtomicU32,
    /// By role, how many items that end has acted on. It is for when turns have ended with an acknowledgement unread.
    counts: [AtomicU64; 2],
}

/// The right to call the provider, which one end of a link has at a time.
pub struct Turn {
    page: Mapping,
    role: Role,
    pub files: Files,
    /// Within one process the provider shares one mapping of an endpoint, and unmaps it under the other end.
    same_process: bool,
}

/// A turn that is under way.
pub struct Taken<'a>(&'a AtomicU32);

impl Turn {
    /// The file that both ends of a link pass to [`Turn::new`].
    pub fn file() -> Result<OwnedFd> {
        Mapping::create(size_of::<Page>()).map(|(_, file)| file)
    }

    pub fn new(file: &OwnedFd, files: Files, role: Role, peer_process: u64) -> Result<Self> {
        Ok(Self { page: Mapping::new(file, size_of::<Page>())?, role, files, same_process: peer_process == process() })
    }

    /// The name that our endpoint is to have, as a C string.
    pub fn endpoint_name(&self) -> String {
        format!("fi_ns://{}\0", self.files.name(self.role))
    }

    fn page(&self) -> &Page {
        // SAFETY: the mapping starts on a page, lasts as long as we do, and is only used atomically.
        unsafe { &*self.page.as_ptr().cast() }
    }

    /// Notes how many items we have acted on.
    pub fn publish(&self, count: u64) {
        // Release: whoever reads the count may rely on the writes that it covers.
        self.page().counts[self.role as usize].store(count, Ordering::Release);
    }

    /// What the other end has published.
    pub fn acknowledged(&self) -> u64 {
        // Acquire: pairs with `publish`.
        self.page().counts[1 - self.role as usize].load(Ordering::Acquire)
    }

    /// `None` if the other end has it, or has left. The link's socket reports that.
    pub fn take(&self) -> Option<Taken<'_>> {
        // Acquire: pairs with the release in `drop`, as in any lock.
        let taken = self.page().word.compare_exchange(0, TAKEN, Ordering::Acquire, Ordering::Relaxed);
        taken.ok().map(|_| Taken(&self.page().word))
    }

    /// Ends all turns, so that our endpoint may close. Closing takes no lock of the other end's.
    pub fn end(&self) {
        // Acquire: as in `take`.
        while self.page().word.fetch_or(ENDED, Ordering::Acquire) & TAKEN != 0 && self.same_process {
            std::thread::yield_now();
        }
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        // Release: pairs with `take` and `end`.
        self.0.fetch_and(!TAKEN, Ordering::Release);
    }
}
