//! What the library itself costs: planning, the whole host path, small operations, allocations and idling.
//!
//! `cargo bench -p farside --bench overheads`. Both ends are engines of this process.

mod instant;

use anyhow::{Context as _, Result};
use farside::{Atomic, Engine, Memory, Peer, Region, RemoteRegion};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

const REGION: usize = 1 << 30;
const ENTRIES: usize = 4096;

struct Counting;

/// Relaxed: only the count matters.
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: our caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: our caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Two connected engines, with a region each.
struct Pair {
    near: Engine,
    far: Engine,
    peer: Peer,
    local: Region,
    owned: Region,
    remote: RemoteRegion,
}

impl Pair {
    fn new(
        engine: impl Fn() -> farside::Result<Engine>,
        region: impl Fn(&Engine) -> farside::Result<Region>,
    ) -> Result<Self> {
        let (near, far) = (engine()?, engine()?);
        let (peer, local, owned) = (near.connect(far.address())?, region(&near)?, region(&far)?);
        Ok(Self { remote: peer.region(owned.descriptor())?, near, far, peer, local, owned })
    }
}

/// The median of nine samples of `calls` calls, in nanoseconds a call.
fn median_ns(calls: u32, mut call: impl FnMut() -> farside::Result<()>) -> Result<f64> {
    let mut samples = [0.0; 9];
    for sample in &mut samples {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        *sample = start.elapsed().as_secs_f64() * 1e9 / f64::from(calls);
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[4])
}

fn scattered(rng: &mut fastrand::Rng, count: usize, region: usize, block: usize) -> Vec<usize> {
    (0..count).map(|_| rng.usize(..region / block) * block).collect()
}

/// Submit to end, on a queue that moves nothing and completes at once.
fn host_path() -> Result<()> {
    let mut rng = fastrand::Rng::new();
    for (name, caps) in instant::shapes() {
        let domain = instant::Instant::new(caps);
        let engine = || Engine::builder().domain(domain.clone()).open();
        let Pair { peer, local, remote, owned: _owned, .. } =
            Pair::new(engine, |engine| engine.register(Memory::private(REGION)?))?;
        for count in [ENTRIES, 10 * ENTRIES] {
            let [from, to] = [(); 2].map(|()| scattered(&mut rng, count, REGION, 256));
            let batch = || peer.write(&local, &from, &remote, &to, 256, None)?.wait();
            let entry = median_ns((2_000_000 / count) as u32, batch)? / count as f64;
            domain.take_counts();
            batch()?;
            let (work, doorbells) = domain.take_counts();
            let rate = 1e3 / entry;
            println!(
                "{name}, {count} entries: {entry:.1} ns each, {rate:.0} M/s, {work} work requests, {doorbells} doorbells"
            );
        }
    }
    Ok(())
}

fn small_operations() -> Result<()> {
    let Pair { near, far, peer, local, remote, owned } = Pair::new(Engine::new, |engine| engine.alloc(4096))?;
    let (mut context, calls) = (near.context()?, 1_000_000);
    let report = |name: &str, ns: f64| println!("{} {name}: {ns:.1} ns", peer.path().provider);
    report("8-byte write", median_ns(calls, || peer.write(&local, 0, &remote, 0, 8, None)?.wait())?);
    report("8-byte put on a context", median_ns(calls, || context.put(&peer, (&local, 0), (&remote, 0), 8, None))?);
    report("fetch-add", median_ns(calls, || peer.fetch_add(&remote, 0, 1).map(drop))?);
    report("add on a context", median_ns(calls, || context.atomic(&peer, (&remote, 0), Atomic::add(1), None))?);

    // Each side spins on a word of its own region, and answers with a put.
    peer.notify(&local.descriptor())?;
    let note = far.next_notification(None)?.context("no notification")?;
    let back = note.peer.region(&note.payload)?;
    let word = |region: &Region| {
        let mut bytes = [0; 4];
        region.read(64, &mut bytes).map(|()| u32::from_ne_bytes(bytes))
    };
    let trips = 100_000;
    let round_trip = std::thread::scope(|scope| {
        scope.spawn(|| {
            (1..=9 * trips).try_for_each(|trip| {
                while word(&owned)? != trip {}
                note.peer.write(&owned, 64, &back, 64, 4, None)?.wait()
            })
        });
        let mut trip = 0u32;
        median_ns(trips, || {
            trip += 1;
            local.write(128, &trip.to_ne_bytes())?;
            peer.write(&local, 128, &remote, 64, 4, None)?.wait()?;
            while word(&local)? != trip {}
            Ok(())
        })
    });
    report("put, one way", round_trip? / 2.0);
    Ok(())
}

/// Allocations by both engines, on all their threads.
fn allocations() -> Result<()> {
    const LEN: usize = 64 << 20;
    let [from, to] = [(); 2].map(|()| scattered(&mut fastrand::Rng::new(), ENTRIES, LEN, 1024));
    for (provider, library) in [("shm", true), ("shm", false), ("tcp", false)] {
        let region = |engine: &Engine| if library { engine.alloc(LEN) } else { engine.register(vec![1; LEN]) };
        let pair = Pair::new(|| Engine::builder().providers([provider]).open(), region)?;
        let round = |_| {
            pair.peer.write(&pair.local, &from, &pair.remote, &to, 1024, "there")?.wait()?;
            pair.peer.read(&pair.local, &from, &pair.remote, &to, 1024, None)?.wait()?;
            pair.far.next_notification(None).map(drop)
        };
        (0..100).try_for_each(round)?;
        let before = ALLOCATIONS.load(Relaxed);
        (0..250).try_for_each(round)?;
        let (count, memory) = (ALLOCATIONS.load(Relaxed) - before, if library { "library" } else { "user" });
        println!("{provider}, {memory} memory: {count} allocations in 500 warm transfers");
    }
    Ok(())
}

/// Two engines on each provider that have transferred and are now left alone.
fn idling() -> Result<()> {
    const PAUSE: Duration = Duration::from_secs(3);
    let cpu = || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime));
    let mut pairs = Vec::new();
    for provider in ["shm", "tcp"] {
        let pair = Pair::new(|| Engine::builder().providers([provider]).open(), |engine| engine.alloc(256 << 10))?;
        pair.peer.write(&pair.local, 0, &pair.remote, 0, 256 << 10, "there")?.wait()?;
        pairs.push(pair);
    }
    let before = cpu()?;
    std::thread::sleep(PAUSE);
    let share = (cpu()? - before).div_duration_f64(PAUSE) * 100.0;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?.trim();
    println!("four idle engines: {share:.3}% of a core, {resident} resident in all");
    Ok(())
}

fn main() -> Result<()> {
    idling().and_then(|()| host_path()).and_then(|()| small_operations()).and_then(|()| allocations())
}
