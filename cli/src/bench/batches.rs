//! Times batches of one shape, and then verifies one.

use super::{
    link::{Buffers, Link},
    machine,
    options::{Memory, Op, Options},
    protocol::{Request, TICK},
    report::{BatchRow, Row},
    timing::{self, Latencies},
    workload::{Blocks, Workload},
};
use anyhow::{Context, Result};
use farside::{Pages, RemotePages, Transfer};
use std::{
    ops::Range,
    thread,
    time::{Duration, Instant},
};

/// How many grants a thread asks for at once, so that most batches follow another without a pause.
const GRANTS: usize = 32;

pub fn measure(
    link: &Link,
    buffers: &Buffers,
    op: Op,
    workload: Workload,
    options: &Options,
    progress: impl Fn(f64),
) -> Result<Row> {
    let mut movers = (0..options.threads)
        .map(|thread| Mover::new(link, buffers, op, workload, thread))
        .collect::<Result<Vec<_>>>()?;
    // A tenth of the time goes to warming up: links are made, and pages mapped, on first use.
    let warm_up = sample(&mut movers, Instant::now() + (options.duration / 10).min(Duration::from_secs(1)))?;
    let cpu_before = link.tally(warm_up.len() as u64)?;
    movers.iter_mut().for_each(|mover| mover.drawing = Duration::ZERO);

    let mut latencies = Latencies::new();
    let seconds = timing::median(options.duration, |deadline, done| {
        progress(done);
        latencies.add(sample(&mut movers, deadline)?)
    })?;
    let cpu = link.tally(latencies.count())?.saturating_sub(cpu_before);
    let cpu = cpu.saturating_sub(movers.iter().map(|mover| mover.drawing).sum());
    movers[0].verify().with_context(|| format!("verifying a {op} of {} failed", workload.shape))?;

    let gigabytes = workload.shape.bytes() as f64 / 1e9;
    Ok(Row::Batch(BatchRow {
        op,
        memory: buffers.memory,
        shape: workload.shape,
        us_per_batch: seconds * 1e6,
        gb_per_s: gigabytes / seconds,
        latency_us: latencies.percentiles(1),
        cpu_ms_per_gb: cpu.as_secs_f64() * 1e3 / (gigabytes * latencies.count() as f64),
        batches: latencies.count(),
    }))
}

/// Runs every mover until `deadline`, the first on this thread, and returns when each batch was under way.
fn sample(movers: &mut [Mover<'_>], deadline: Instant) -> Result<Vec<Range<Instant>>> {
    let run = |mover: &mut Mover<'_>| timing::until(deadline, || mover.time_one());
    let (first, others) = movers.split_first_mut().expect("there is at least one thread");
    thread::scope(|scope| {
        let spawn = |mover| thread::Builder::new().spawn_scoped(scope, move || run(mover));
        let others = others.iter_mut().map(spawn).collect::<Result<Vec<_>, _>>().context("cannot start a thread")?;
        let mut spans = run(first)?;
        for other in others {
            spans.extend(other.join().expect("a mover does not panic")?);
        }
        Ok(spans)
    })
}

/// One thread's batches.
struct Mover<'a> {
    link: &'a Link,
    buffers: &'a Buffers,
    op: Op,
    workload: Workload,
    thread: usize,
    local: Blocks,
    far: Far,
    /// The CPU time that went into choosing blocks, which is the benchmark's cost and not the engine's.
    drawing: Duration,
}

/// How the next batch names the target's blocks.
enum Far {
    Offsets(Blocks),
    /// The last of `stock` is the next batch's grant, with the seed of its blocks.
    Granted {
        pages: Pages,
        indices: Vec<usize>,
        stock: Vec<(u64, RemotePages)>,
    },
}

impl<'a> Mover<'a> {
    fn new(link: &'a Link, buffers: &'a Buffers, op: Op, workload: Workload, thread: usize) -> Result<Self> {
        let far = if buffers.memory == Memory::Grant {
            let pages = link.engine.pages([&buffers.local], workload.shape.block_bytes)?;
            Far::Granted { pages, indices: Vec::new(), stock: Vec::new() }
        } else {
            Far::Offsets(Blocks::new(workload))
        };
        Ok(Self { link, buffers, op, workload, thread, local: Blocks::new(workload), far, drawing: Duration::ZERO })
    }

    fn time_one(&mut self) -> Result<Range<Instant>> {
        self.draw()?;
        timing::timed(|| Ok(self.start(TICK)?.wait()?))
    }

    /// Moves a batch with a fresh pattern, and has the side that received it check every byte.
    fn verify(&mut self) -> Result<()> {
        let (workload, seed, salt) = (self.workload, self.draw()?, fastrand::u64(..));
        if self.op == Op::Write {
            self.local.stamp(&self.buffers.local, salt)?;
            // The request is the batch's own notification, which must not arrive before the data.
            self.link.ask_with(&Request::Check { workload, seed, salt }, |request| Ok(self.start(request)?))
        } else {
            self.link.ask::<()>(&Request::Stamp { workload, seed, salt })?;
            self.link.ask_with::<()>(&Request::Ping, |request| {
                let transfer = self.start(request)?;
                transfer.wait()?;
                self.local.check(&self.buffers.local, salt).map(|()| transfer)
            })
        }
    }

    /// Chooses the next batch's blocks, and returns the seed of the target's.
    fn draw(&mut self) -> Result<u64> {
        let workload = self.workload;
        if let Far::Granted { stock, .. } = &mut self.far {
            stock.pop();
            let wanted = if stock.is_empty() { GRANTS.min(workload.region / workload.shape.bytes()) } else { 0 };
            for number in (self.thread * GRANTS..).take(wanted) {
                let seed = fastrand::u64(..);
                let descriptor: Vec<u8> = self.link.ask(&Request::Grant { number, workload, seed })?;
                stock.push((seed, self.link.peer.granted_pages(descriptor)?));
            }
        }
        let (start, mut seed) = (machine::thread_time(), fastrand::u64(..));
        self.local.draw(fastrand::u64(..));
        match &mut self.far {
            Far::Offsets(remote) => _ = remote.draw(seed),
            Far::Granted { indices, stock, .. } => (*indices, seed) = (self.local.indices(), stock[stock.len() - 1].0),
        }
        self.drawing += machine::thread_time() - start;
        Ok(seed)
    }

    fn start(&self, notify: &[u8]) -> farside::Result<Transfer> {
        let (peer, Buffers { local, remote, .. }) = (&self.link.peer, self.buffers);
        let (ours, size) = (&self.local.offsets, self.workload.shape.block_bytes);
        match (&self.far, self.op) {
            (Far::Offsets(theirs), Op::Write) => peer.write(local, ours, remote, &theirs.offsets, size, notify),
            (Far::Offsets(theirs), Op::Read) => peer.read(local, ours, remote, &theirs.offsets, size, notify),
            (Far::Granted { pages, indices, stock }, op) => {
                let (granted, all) = (&stock[stock.len() - 1].1, 0..indices.len());
                match op {
                    Op::Write => peer.write_pages(pages, indices, granted, all, notify),
                    Op::Read => peer.read_pages(pages, indices, granted, all, notify),
                }
            }
        }
    }
}
