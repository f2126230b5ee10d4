//! Loading libfabric, with the settings that suit our endpoints.

mod environment;
mod signals;

use crate::{info::Query, unavailable};
use environment::with_defaults;
use farside_ofi_sys::{API_VERSION, Library};
use farside_verbs_core::Result;
pub use signals::keeping_signals;
use std::sync::OnceLock;

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
/// What [`RXM_BUFFER_SIZE`] was when libfabric started.
static RXM_BUFFER: OnceLock<usize> = OnceLock::new();

const RXM_BUFFER_SIZE: &str = "FI_OFI_RXM_BUFFER_SIZE";
/// As in fi_rxm(7).
const USUAL_RXM_BUFFER: usize = 16 << 10;

/// Settings that only the environment can make, each after the providers that it is for. Left alone, these size an
/// endpoint for a thousand peers: 17 to 85 MiB, and a completion queue that Soft-RoCE refuses. Ours have one peer.
const DEFAULTS: &[(&[&str], &str, &str)] = &[
    (&["tcp"], "FI_TCP_MAX_RX_SIZE", "256"),
    // A cached registration would keep its key alive after a revocation.
    (&["verbs"], "FI_MR_CACHE_MAX_COUNT", "0"),
    (&["verbs", "rxm"], "FI_UNIVERSE_SIZE", "16"),
    // Peers must agree on it, and a process that starts with `tcp` may go on to `tcp;ofi_rxm`.
    (&["tcp", "verbs", "rxm"], RXM_BUFFER_SIZE, "4096"),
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
                let size = std::env::var(RXM_BUFFER_SIZE).ok().and_then(|size| size.trim().parse().ok());
                RXM_BUFFER.get_or_init(|| size.unwrap_or(USUAL_RXM_BUFFER));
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

/// The size of rxm's buffers, after [`load`]. No query tells it, and rxm refuses a peer with another for ever, in silence.
pub fn rxm_buffer() -> usize {
    *RXM_BUFFER.wait()
}

pub fn version() -> String {
    format!("{}.{}", release().0, release().1)
}
