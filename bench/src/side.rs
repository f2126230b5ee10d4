//! Farside's Rust API as a driver of the harness. `drivers/driver.h` says what each function must do.

use anyhow::{Result, bail};
use farside::{Engine, Grant, Memory, MemoryKind, Notify, Pages, Peer, Region, RemotePages, RemoteRegion, Transfer};
use farside_harness::driver::{self, Batch, Driver, Setup};
use std::{
    cell::RefCell,
    ffi::{CStr, c_char},
    ptr::NonNull,
    slice,
    sync::{
        OnceLock, RwLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

/// Notifications that nobody waits for are read this often, so that reading them takes no core from the transfers.
const NAP: Duration = Duration::from_millis(5);
const MAX_PEERS: usize = 64;

struct Choices {
    provider: String,
    /// The region is reached through a grant, and by page numbers where there are any.
    grants: bool,
    one_thread: bool,
}

static CHOICES: OnceLock<Choices> = OnceLock::new();
static ENGINE: OnceLock<Engine> = OnceLock::new();
static REGION: OnceLock<(Region, Option<Grant>)> = OnceLock::new();
static PEERS: [OnceLock<(Peer, RemoteRegion)>; MAX_PEERS] = [const { OnceLock::new() }; MAX_PEERS];
static PAGES: RwLock<Option<(Pages, Vec<RemotePages>)>> = RwLock::new(None);
static HEARD: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static STARTED: RefCell<Vec<Transfer>> = const { RefCell::new(Vec::new()) };
}

/// `args` are the provider, and perhaps `grants` or `one-thread`.
pub fn run(args: &[String]) -> Result<()> {
    let [provider, rest @ ..] = args else { bail!("a side needs a provider") };
    let has = |word| rest.iter().any(|arg| arg == word);
    let choices = Choices { provider: provider.clone(), grants: has("grants"), one_thread: has("one-thread") };
    let prepare = choices.grants.then_some(prepare as _);
    CHOICES.get_or_init(|| choices);
    let (flags, fetch_add) = (driver::MERGES | driver::CONFIRMS, Some(fetch_add as _));
    let driver = Driver { flags, open, enroll, card, connect, prepare, start, finish, fetch_add, progress };
    // SAFETY: the functions below follow the header.
    unsafe { farside_harness::bench_serve(&driver) }
}

fn must<T>(result: farside::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        std::process::exit(1)
    })
}

extern "C" fn open(setup: &Setup) -> *const c_char {
    // SAFETY: the host is a C string.
    let (choices, host) = (CHOICES.wait(), unsafe { CStr::from_ptr(setup.host) }.to_string_lossy());
    let builder = Engine::builder().providers([&choices.provider]).listen(&*host);
    ENGINE.get_or_init(|| must(if choices.one_thread { builder.copy_threads(0) } else { builder }.open()));
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

unsafe extern "C" fn enroll(memory: *mut u8, bytes: u64) -> *mut u8 {
    let (engine, len) = (ENGINE.wait(), bytes as usize);
    let region = must(match NonNull::new(memory) {
        // SAFETY: the harness never frees the memory, and touches it only between batches.
        Some(start) => engine.register(unsafe { Memory::borrowed(start, len, MemoryKind::Host, true, ()) }),
        None => engine.alloc(len),
    });
    let grant = CHOICES.wait().grants.then(|| must(region.grant(0, len)));
    REGION.get_or_init(|| (region, grant)).0.as_ptr()
}

extern "C" fn card(card: &mut [u8; driver::CARD]) -> u64 {
    let (region, grant) = REGION.wait();
    let descriptor = grant.as_ref().map_or_else(|| region.descriptor(), Grant::descriptor);
    let text = [ENGINE.wait().address().as_bytes(), b" ", &descriptor].concat();
    card[..text.len()].copy_from_slice(&text);
    text.len() as u64
}

unsafe extern "C" fn connect(index: u64, card: *const u8, length: u64) {
    // SAFETY: the card is that long.
    let mut parts = unsafe { slice::from_raw_parts(card, length as usize) }.splitn(2, |byte| *byte == b' ');
    let peer = must(ENGINE.wait().connect(parts.next().unwrap_or_default()));
    let remote = must(peer.region(parts.next().unwrap_or_default()));
    PEERS[index as usize].get_or_init(|| (peer, remote));
}

extern "C" fn prepare(size: u64) {
    let size = size.max(1);
    let theirs = PEERS.iter().map_while(OnceLock::get).map(|(peer, remote)| must(peer.pages([remote], size as usize)));
    let pages = (must(ENGINE.wait().pages([&REGION.wait().0], size as usize)), theirs.collect());
    *PAGES.write().expect("no holder panics") = Some(pages);
}

unsafe extern "C" fn start(_lane: u64, batch: &Batch) {
    let ((peer, remote), (local, grant)) = (PEERS[batch.peer as usize].wait(), REGION.wait());
    // SAFETY: each list that is used has `count` entries.
    let list = |first| unsafe { slice::from_raw_parts::<u64>(first, batch.count as usize) };
    let (write, notify) = (batch.write != 0, if batch.notify != 0 { "done".into() } else { Notify::None });
    let transfer = if batch.count == 0 {
        peer.start_notify(notify)
    } else if grant.is_some() && !batch.local_pages.is_null() {
        let pages = PAGES.read().expect("no holder panics");
        let (ours, theirs) = pages.as_ref().expect("they were prepared");
        let start = if write { Peer::write_pages } else { Peer::read_pages };
        start(peer, ours, list(batch.local_pages), &theirs[batch.peer as usize], list(batch.remote_pages), notify)
    } else if batch.size != 0 {
        let start = if write { Peer::write } else { Peer::read };
        start(peer, local, list(batch.local), remote, list(batch.remote), batch.size, notify)
    } else {
        let start = if write { Peer::write } else { Peer::read };
        start(peer, local, list(batch.local), remote, list(batch.remote), list(batch.sizes), notify)
    };
    STARTED.with_borrow_mut(|started| started.push(must(transfer)));
}

extern "C" fn finish(_lane: u64) {
    STARTED.with_borrow_mut(|started| started.drain(..).for_each(|transfer| must(transfer.wait())));
}

extern "C" fn fetch_add(peer: u64, offset: u64) -> u64 {
    let (peer, remote) = PEERS[peer as usize].wait();
    must(peer.fetch_add(remote, offset, 1))
}

extern "C" fn progress(patience: u64) -> u64 {
    let next = |timeout| must(ENGINE.wait().next_notification(Some(timeout)));
    let count = if patience == driver::WATCH {
        next(NAP).into_iter().count()
    } else {
        thread::sleep(NAP);
        std::iter::from_fn(|| next(Duration::ZERO)).count()
    } as u64;
    // Relaxed: one thread calls this.
    HEARD.fetch_add(count, Relaxed) + count
}
