//! Living with `fork`. A child has none of an engine's threads, and shares its sockets and devices with the parent.
//!
//! So a child must neither use nor close what it inherits. Nor may it hold the parent's sockets open, which would hide
//! the parent's death from its peers.

use farside_verbs_core::{Error, ErrorKind, Result, WeakMap, sync::lock};
use std::{
    cell::Cell,
    os::fd::{AsRawFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard, Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Relaxed: it changes only in a new child, which has one thread.
static FORKS: AtomicU64 = AtomicU64::new(0);
static SOCKETS: Mutex<WeakMap<OwnedFd>> = Mutex::new(WeakMap::new());

thread_local! {
    /// The forking thread holds `SOCKETS` across the fork, so that the child finds it whole.
    static HELD: Cell<Option<MutexGuard<'static, WeakMap<OwnedFd>>>> = const { Cell::new(None) };
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub struct Birth(u64);

impl Birth {
    /// This process.
    pub fn now() -> Self {
        static HOOKED: Once = Once::new();
        // SAFETY: the three handlers take a lock that no other code holds across a call that can fork.
        HOOKED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    /// Whether this process is a fork of that one.
    #[inline]
    pub fn is_inherited(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }

    /// Fails in a fork.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_inherited() {
            let text = "this handle was inherited through fork and stays the parent's; open a new engine in the child";
            return Err(Error::new(ErrorKind::Closed, text));
        }
        Ok(())
    }
}

/// Has forked children let go of `socket`.
pub(crate) fn keep_from_children(socket: OwnedFd) -> Arc<OwnedFd> {
    let socket = Arc::new(socket);
    lock(&SOCKETS).push(&socket);
    socket
}

extern "C" fn before() {
    let _ = HELD.try_with(|held| held.set(Some(lock(&SOCKETS))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    let Ok(Some(mut sockets)) = HELD.try_with(Cell::take) else { return };
    for socket in std::mem::take(&mut *sockets).live() {
        // SAFETY: this is the only thread. The added count is never given up, so nothing closes the number again, and
        // inherited engines never use it.
        unsafe { libc::close(socket.as_raw_fd()) };
        std::mem::forget(socket);
    }
}
