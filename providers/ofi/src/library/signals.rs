//! Keeping libfabric from changing how the process takes signals.

use farside_verbs_core::sync::lock;
use std::{ffi::CStr, ptr, sync::Mutex};

/// Runs `call`, and takes back the signal handlers that libfabric or its libraries installed meanwhile.
///
/// Loading PSM makes a crash or an interrupt write a file and exit, and the shm provider's handlers take a lock.
pub fn keeping_signals<T>(call: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    static ALONE: Mutex<()> = Mutex::new(());
    let action = |signal| {
        // SAFETY: zeros are a valid action, and the call only writes it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        }
    };
    let _alone = lock(&ALONE);
    let before = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| (signal, action(signal)));
    let value = call();
    for (signal, old) in before {
        let handler = action(signal).sa_sigaction;
        if handler != old.sa_sigaction && belongs_to_libfabric(handler) {
            // SAFETY: it puts back what the kernel gave us.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    value
}

/// Tells libfabric's handlers from one that another thread of the program installed at the same time.
fn belongs_to_libfabric(handler: usize) -> bool {
    // SAFETY: `dladdr` takes any address, and on success gives the path of a loaded file.
    let path = unsafe {
        let mut place: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(ptr::without_provenance(handler), &mut place) == 0 {
            return false;
        }
        CStr::from_ptr(place.dli_fname).to_string_lossy()
    };
    let file = path.rsplit('/').next().unwrap_or_default();
    ["libfabric", "libpsm", "libinfinipath", "-fi.so"].iter().any(|name| file.contains(name))
}
