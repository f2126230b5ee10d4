//! What starting in a large job costs one rank.
//!
//! Every other rank is a real engine that joined once. Its launcher recorded what it sent, and the measured rank's
//! launcher plays all that back. So the figures are Farside's own, and leave out a real launcher's time.

use super::{
    contest::{Bench, Contender, Figure, timed},
    heap::counted,
};
use crate::results::Unit;
use anyhow::{Result, ensure};
use farside::{Callback, Engine, Error, Job, Region, SharedRegion};
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

/// For each exchange of a start, what each rank sends.
type Script = Arc<Vec<Vec<Vec<u8>>>>;

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    let few = bench.few();
    let scaled = [Figure::time("ranks: join and share"), Figure::new("ranks: memory held", Unit::Bytes)];
    let mut figures = scaled.map(|figure| figure.scaled(few)).concat();
    figures.push(Figure::new("ranks: memory for each unconnected peer", Unit::Bytes));
    if !bench.wants("alloc", &figures) {
        return Ok(());
    }
    let (last_sent, last) = record(0, 1);
    let (_last_job, last) = last?;
    let others: Vec<_> = (1..10 * few).map(|_| record(0, 1).0).collect();
    let script = |size: usize| {
        let ranks = || others[..size - 1].iter().chain([&last_sent]);
        let mut rounds = vec![(0..size).map(|rank| record(rank, size).0.remove(0)).collect::<Vec<_>>()];
        rounds.extend((1..last_sent.len()).map(|round| ranks().map(|sent| sent[round].clone()).collect()));
        Arc::new(rounds)
    };
    let [small, large] = [few, 10 * few].map(script);
    let both = || {
        let ((small_time, small_held), (time, held)) = (sample(&small, last.local())?, sample(&large, last.local())?);
        Ok([small_time, time, small_held, held, (held - small_held) / (9 * few) as f64])
    };
    bench.contest("alloc", &figures, [Contender::farside(both)])
}

/// Joins, and shares a region.
fn start(launcher: Callback) -> farside::Result<(Job, SharedRegion)> {
    let job = Engine::builder().providers(["shm", "tcp"]).join_with(launcher)?;
    let shared = job.share(&job.engine().alloc(4096)?)?;
    Ok((job, shared))
}

/// What a rank sends as it starts. Only the first message tells its place, so the rest can come from a job of one.
fn record(rank: usize, size: usize) -> (Vec<Vec<u8>>, farside::Result<(Job, SharedRegion)>) {
    let (sender, sent) = mpsc::channel();
    let echo = move |mine: &[u8]| {
        sender.send(mine.to_vec()).expect("the receiver outlives the start");
        if size == 1 { Ok(vec![mine.to_vec()]) } else { Err(Error::invalid("that is all")) }
    };
    let started = start(Callback::new(rank, size, echo));
    (sent.try_iter().collect(), started)
}

/// The time of a start as rank 0, and the bytes that one holds. The last rank is alive, and has the region `last`.
fn sample(script: &Script, last: &Region) -> Result<(f64, f64)> {
    let size = script[0].len();
    let replay = || {
        // Relaxed: only the count matters.
        let (script, next) = (script.clone(), AtomicUsize::new(0));
        start(Callback::new(0, size, move |mine: &[u8]| {
            let mut parts = script[next.fetch_add(1, Relaxed)].clone();
            parts[0] = mine.to_vec();
            Ok(parts)
        }))
    };
    let held = counted(replay)?.1.held;
    let ((job, shared), micros) = timed(replay)?;

    let word = job.engine().id().0.to_le_bytes();
    shared.local().write(0, &word)?;
    job.peer(size - 1)?.write(shared.local(), 0, shared.remote(size - 1)?, 8, 8, None)?.wait()?;
    ensure!(last.to_vec(8, 8)? == word[..8], "the wrong bytes arrived");
    // The other engine's thread frees its side meanwhile.
    drop((job, shared));
    std::thread::sleep(Duration::from_millis(5));
    Ok((micros, held))
}
