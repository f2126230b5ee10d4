//! What the library itself costs: idling, planning, small operations and allocations. Both ends are in this process.

mod instant;

use super::{
    contest::{Bench, Contender, Figure, mean_micros},
    engine,
    heap::counted,
    region,
};
use crate::results::Unit;
use anyhow::{Context as _, Result, ensure};
use farside::{Atomic, Engine, Memory, Peer, Region, RemoteRegion};
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

const ENTRIES: usize = 4096;

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    [idling, host_path, small_operations, allocations].into_iter().try_for_each(|part| part(bench))
}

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

    fn on(path: &str, len: usize) -> Result<Self> {
        Self::new(|| engine(path), |engine| region(engine, path, len))
    }
}

/// The offsets of `count` blocks at each end.
fn scattered(bench: &mut Bench<'_>, count: usize, region: usize, block: usize) -> [Vec<usize>; 2] {
    [(); 2].map(|()| (0..count).map(|_| bench.rng.usize(..region / block) * block).collect())
}

/// Engines that have transferred, and are now left alone.
fn idling(bench: &mut Bench<'_>) -> Result<()> {
    const LEN: usize = 256 << 10;
    let pause = 40 * bench.options.turn;
    let cpu = || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime));
    for path in ["alloc", "tcp"] {
        let pair = Pair::on(path, LEN)?;
        pair.peer.write(&pair.local, 0, &pair.remote, 0, LEN, "there")?.wait()?;
        let idle = || {
            let before = cpu()?;
            thread::sleep(pause);
            Ok([(cpu()? - before).div_duration_f64(pause) * 1e6])
        };
        bench.contest(
            path,
            &[Figure::time("CPU time of two idle engines, each second")],
            [Contender::farside(idle)],
        )?;
    }
    Ok(())
}

/// Submit to end, on a queue that moves nothing and completes at once.
fn host_path(bench: &mut Bench<'_>) -> Result<()> {
    const BLOCK: usize = 256;
    let (len, turn) = (bench.options.region.max(BLOCK), bench.options.turn);
    for (name, caps) in instant::shapes() {
        let domain = instant::Instant::new(caps);
        let engine = || Engine::builder().domain(domain.clone()).open();
        let pair = Pair::new(engine, |engine| engine.register(Memory::private(len)?))?;
        for count in [ENTRIES, 10 * ENTRIES] {
            let [from, to] = scattered(bench, count, len, BLOCK);
            let batch = || pair.peer.write(&pair.local, &from, &pair.remote, &to, BLOCK, None)?.wait();
            let measure = || {
                let each = mean_micros(turn, batch)? / count as f64;
                domain.take_counts();
                batch()?;
                let (work, doorbells) = domain.take_counts();
                Ok([each, work as f64, doorbells as f64])
            };
            let figures = [("each entry", Unit::Micros), ("work requests", Unit::Count), ("doorbells", Unit::Count)];
            let figures = figures.map(|(what, unit)| Figure::new(format!("{name}, {count} entries: {what}"), unit));
            bench.contest("none", &figures, [Contender::farside(measure)])?;
        }
    }
    Ok(())
}

fn small_operations(bench: &mut Bench<'_>) -> Result<()> {
    let (pair, turn) = (Pair::on("alloc", 4096)?, bench.options.turn);
    let (Pair { peer, local, remote, .. }, mut context) = (&pair, pair.near.context()?);
    bench.time("alloc", "8-byte write", || peer.write(local, 0, remote, 0, 8, None)?.wait())?;
    bench.time("alloc", "8-byte put on a context", || context.put(peer, (local, 0), (remote, 0), 8, None))?;
    bench.time("alloc", "fetch-add", || peer.fetch_add(remote, 0, 1))?;
    bench.time("alloc", "add on a context", || context.atomic(peer, (remote, 0), Atomic::add(1), None))?;
    bench.contest("alloc", &[Figure::time("put, one way")], [Contender::farside(|| Ok([round_trip(turn)? / 2.0]))])
}

/// Each side spins on a word of its own region, and answers with a put.
fn round_trip(turn: Duration) -> Result<f64> {
    let Pair { far, peer, local, remote, owned, .. } = &Pair::on("alloc", 4096)?;
    peer.notify(&local.descriptor())?;
    let note = far.next_notification(None)?.context("no notification")?;
    let back = note.peer.region(&note.payload)?;
    let word = |region: &Region| {
        let mut bytes = [0; 4];
        region.read(64, &mut bytes).map(|()| u32::from_ne_bytes(bytes))
    };
    // Relaxed: it guards no other memory.
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let echo = scope.spawn(|| {
            let mut trip = 1;
            while !done.load(Relaxed) {
                if word(owned)? == trip {
                    note.peer.write(owned, 64, &back, 64, 4, None)?.wait()?;
                    trip += 1;
                }
            }
            anyhow::Ok(())
        });
        let mut trip = 0u32;
        let mut ping = || {
            trip += 1;
            local.write(128, &trip.to_ne_bytes())?;
            peer.write(local, 128, remote, 64, 4, None)?.wait()?;
            while word(local)? != trip {
                ensure!(!echo.is_finished(), "the other side stopped");
            }
            Ok(())
        };
        // The first waits for the thread to start.
        let micros = ping().and_then(|()| mean_micros(turn, ping));
        done.store(true, Relaxed);
        echo.join().expect("it does not panic").and(micros)
    })
}

/// Allocations by both engines, on all their threads.
fn allocations(bench: &mut Bench<'_>) -> Result<()> {
    const BLOCK: usize = 1024;
    let len = bench.options.region.clamp(BLOCK, 64 << 20);
    let [from, to] = scattered(bench, ENTRIES, len, BLOCK);
    let figure = [Figure::new("allocations in 100 warm transfers", Unit::Count)];
    for path in ["alloc", "user", "tcp"] {
        if !bench.wants(path, &figure) {
            continue;
        }
        let pair = Pair::on(path, len)?;
        let two = |_| {
            pair.peer.write(&pair.local, &from, &pair.remote, &to, BLOCK, "there")?.wait()?;
            pair.peer.read(&pair.local, &from, &pair.remote, &to, BLOCK, None)?.wait()?;
            pair.far.next_notification(None).map(drop)
        };
        let hundred = || (0..50).try_for_each(two);
        hundred()?;
        bench.contest(path, &figure, [Contender::farside(|| Ok([counted(hundred)?.1.allocations]))])?;
    }
    Ok(())
}
