//! Loading libfabric, and keeping it from changing the process.

use crate::{info::Query, unavailable};
use farside_ofi_sys::{API_VERSION, Library};
use farside_verbs_core::{Result, sync::lock};
use std::{
    ffi::{CStr, CString, c_char},
    ptr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicPtr, Ordering},
    },
};

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

/// Settings that only the environment can make, each after the providers that it is for. Left alone, these size an
/// endpoint for a thousand peers: 17 to 85 MiB, and a completion queue that Soft-RoCE refuses. Ours have one peer.
const DEFAULTS: &[(&[&str], &str, &str)] = &[
    (&["tcp"], "FI_TCP_MAX_RX_SIZE", "256"),
    // A cached registration would keep its key alive after a revocation.
    (&["verbs"], "FI_MR_CACHE_MAX_COUNT", "0"),
    (&["verbs", "rxm"], "FI_UNIVERSE_SIZE", "16"),
    (&["verbs", "rxm"], "FI_OFI_RXM_BUFFER_SIZE", "4096"),
    (&["verbs", "rxm"], "FI_OFI_RXM_MSG_RX_SIZE", "128"),
];

/// Loads and initialises libfabric, if this is the first call. `providers` are those that may be used.
pub fn load(providers: &[&str]) -> Result<()> {
    static INITIALISED: OnceLock<()> = OnceLock::new();
    let is_wanted = |word: &&str| providers.iter().any(|provider| provider.contains(word));
    let defaults =
        DEFAULTS.iter().filter(|(words, ..)| words.iter().any(is_wanted)).map(|(_, name, value)| (*name, *value));
    if is_wanted(&"verbs") {
        // Without a shared receive queue, rxm may post a buffer again to a connection that it has just freed.
        // It reads this at every query, so it stays set.
        static SHARED_RECEIVES: OnceLock<()> = OnceLock::new();
        SHARED_RECEIVES.get_or_init(|| with_defaults([("FI_OFI_RXM_USE_SRX", "1")].into_iter(), true, || ()));
    }
    INITIALISED.get_or_init(|| {
        keeping_signals(|| {
            with_defaults(defaults, false, || {
                if LIBRARY.get_or_init(open).is_ok() {
                    // libfabric starts its providers, and they read the environment, in the first query of any kind.
                    let _ = Query::new("farside").run();
                }
            })
        })
    });
    LIBRARY.wait().as_ref().map(drop).map_err(Clone::clone)
}

fn open() -> Result<Library> {
    let remedy = "install libfabric 1.17 or later (libfabric1 on Debian), or add its folder to LD_LIBRARY_PATH";
    // SAFETY: libfabric is made to be loaded into any program.
    let library = unsafe { Library::load() }.map_err(|why| unavailable(format!("{why}; {remedy}")))?;
    // SAFETY: it has no preconditions.
    if unsafe { (library.fi_version)() } < API_VERSION {
        return Err(unavailable(format!("this libfabric is too old; {remedy}")));
    }
    Ok(library)
}

/// The library, after [`load`] has succeeded.
pub fn get() -> &'static Library {
    LIBRARY.get().and_then(|library| library.as_ref().ok()).expect("libfabric is loaded first")
}

/// The major and minor version of the loaded library.
pub fn release() -> (u32, u32) {
    // SAFETY: it has no preconditions.
    let version = unsafe { (get().fi_version)() };
    (version >> 16, version & 0xffff)
}

pub fn version() -> String {
    format!("{}.{}", release().0, release().1)
}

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

/// Runs `call` with those of `defaults` in the environment that the user has not set, and may `keep` them.
///
/// `setenv` may free the array that another thread is reading. This publishes a longer copy and frees nothing.
fn with_defaults<'a>(defaults: impl Iterator<Item = (&'a str, &'a str)>, keep: bool, call: impl FnOnce()) {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    let unset = defaults.filter(|(name, _)| std::env::var_os(name).is_none());
    let mut entries: Vec<_> =
        unset.flat_map(|(name, value)| CString::new(format!("{name}={value}"))).map(CString::into_raw).collect();
    if entries.is_empty() {
        return call();
    }
    // SAFETY: `environ` is an aligned pointer that lasts for ever.
    let variable = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    // Acquire and Release: whoever reads an array through the variable sees its entries.
    let old = variable.load(Ordering::Acquire);
    if !old.is_null() {
        // SAFETY: the array ends with a null entry. Changing the environment while other threads run is unsound by
        // itself, so nobody frees it meanwhile.
        entries.extend((0..).map(|index| unsafe { *old.add(index) }).take_while(|entry| !entry.is_null()));
    }
    entries.push(ptr::null_mut());
    let new = entries.leak().as_mut_ptr();
    variable.store(new, Ordering::Release);
    call();
    if keep {
        return;
    }
    // If `call` set a variable itself, the C library has moved on to an array of its own, which must stay.
    let _ = variable.compare_exchange(new, old, Ordering::Release, Ordering::Relaxed);
}
