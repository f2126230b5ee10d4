//! The timing itself: what an initiator and a target each do in a turn.

use crate::{
    board::time,
    driver::{self, Batch},
    orders::{Load, Method, Report, Turn},
    plan::Step,
    shape::Shape,
    side::Side,
};
use anyhow::{Result, ensure};
use rustix::time::ClockId::{Monotonic, ProcessCPUTime, ThreadCPUTime};
use std::{
    hint,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

/// Steps are drawn and timed in groups of about this many entries or bytes, so that the clock costs little.
const GROUP: (u64, u64) = (256, 64 << 10);
/// Between notifications that are sent beside a transfer.
const PAUSE: Duration = Duration::from_micros(700);

#[derive(Debug, thiserror::Error)]
#[error("a {0} was lost or repeated")]
pub struct Wrong(&'static str);

/// What one lane did.
#[derive(Default)]
struct Tally {
    steps: u64,
    /// Those after the warm-up, with their time.
    timed: (u64, Duration),
    drawing: Duration,
    latencies: Vec<Duration>,
}

impl Side<'_> {
    pub fn take(&self, turn: &Turn) -> Result<Report> {
        let load = &turn.load;
        let mut first = self.step(load, 0, 0);
        if let Some(prepare) = self.driver.prepare {
            prepare(first.page().unwrap_or(0));
        }
        let (cpu, mut report, mut drawing) = (time(ProcessCPUTime), Report::default(), Duration::ZERO);
        if load.initiators().contains(&self.rank) {
            let tallies = self.initiate(turn)?;
            self.board.leave();
            report = summary(load, &tallies);
            drawing = tallies.iter().map(|tally| tally.drawing).sum();
        }
        let watched = !matches!(load.method, Method::Cold | Method::FetchAdd);
        let hot = load.method == Method::Hot && self.rank > 0;
        if hot {
            first.draw(&mut load.rng(turn.seed, 0, 0));
        }
        let lists = &first.parts[0].lists;
        self.serve(if watched { driver::WATCH } else { driver::SERVE }, is_crowded(load), || {
            if hot {
                self.visit(&lists.remote, &lists.sizes, if load.write { consume } else { produce });
            }
        });
        let ours = self.board.rank(self.rank);
        ensure!(ours.heard[0].load(SeqCst) == ours.sent.load(SeqCst), Wrong("notification"));
        Ok(Report { cpu: (time(ProcessCPUTime) - cpu).saturating_sub(drawing), ..report })
    }

    /// Serves peers until they have all finished, and their notifications are here.
    pub fn serve(&self, patience: u64, crowded: bool, mut on_notification: impl FnMut()) {
        let rank = self.board.rank(self.rank);
        let ([heard, heard_at], mut count) = (&*rank.heard, rank.heard[0].load(SeqCst));
        while self.board.is_working() || count < rank.sent.load(SeqCst) {
            let now = (self.driver.progress)(patience);
            if now > count {
                if patience == driver::WATCH {
                    heard_at.store(time(Monotonic).as_nanos() as u64, SeqCst);
                }
                on_notification();
                count = now;
                heard.store(count, SeqCst);
            }
            if crowded {
                thread::yield_now();
            }
        }
    }

    fn step(&self, load: &Load, rank: usize, lane: u64) -> Step {
        Step::new(load, self.stage.region, rank, lane, self.driver.flags & driver::MERGES == 0)
    }

    fn initiate(&self, turn: &Turn) -> Result<Vec<Tally>> {
        Ok(match turn.load.method {
            Method::Cold if turn.load.lanes > 1 => {
                let since = Instant::now();
                let mut tallies: Vec<Tally> = thread::scope(|scope| {
                    let others: Vec<_> =
                        (1..turn.load.lanes).map(|lane| scope.spawn(move || self.cold(turn, lane))).collect();
                    let first = self.cold(turn, 0);
                    others
                        .into_iter()
                        .map(|other| other.join().expect("a lane does not panic"))
                        .chain([first])
                        .collect()
                });
                // A lane that waits for a core is neither drawing nor on its own clock, so all share one.
                let whole = (tallies.iter().map(|tally| tally.steps).sum(), since.elapsed());
                tallies.iter_mut().for_each(|tally| tally.timed = whole);
                tallies
            }
            Method::Cold => vec![self.cold(turn, 0)],
            Method::Hot => vec![self.hot(turn)],
            Method::FetchAdd => vec![self.fetch_adds(turn)?],
            Method::Latency(idle) => vec![repeat(turn, |tally| {
                thread::sleep(idle);
                let latency = self.notification(&turn.load, 0);
                tally.latencies.push(latency);
                (1, latency)
            })],
            Method::Beside | Method::Behind => vec![self.overtaking(turn)],
        })
    }

    #[inline]
    fn start(&self, lane: u64, step: &Step) {
        for part in &step.parts {
            // SAFETY: the lists are within the regions, and the step is not drawn again before `finish`.
            unsafe { (self.driver.start)(lane, &step.batch(part)) };
        }
    }

    /// Counts the notifications of `steps` like this one as sent.
    fn announce(&self, load: &Load, step: &Step, steps: u64) {
        for part in step.parts.iter().filter(|_| load.notify) {
            self.board.rank(part.to).sent.fetch_add(steps, SeqCst);
        }
    }

    /// Waits until `rank` has had that many notifications.
    fn await_heard(&self, load: &Load, rank: usize, count: u64) {
        while self.board.rank(rank).heard[0].load(SeqCst) < count {
            if is_crowded(load) { thread::yield_now() } else { hint::spin_loop() }
        }
    }

    fn cold(&self, turn: &Turn, lane: u64) -> Tally {
        let load = &turn.load;
        let batches = load.flight * load.targets as u64;
        let group = (GROUP.0 / load.shape.count.max(1)).min(GROUP.1 / load.shape.span().max(1)) / batches;
        let group = if turn.duration.is_zero() { 1 } else { group.max(1) };
        let mut steps: Vec<Step> = (0..group).map(|_| self.step(load, self.rank, lane)).collect();
        let mut rng = load.rng(turn.seed, self.rank, lane);
        // A target that takes steps of its own counts notifications only afterwards.
        let awaited = load.notify && self.driver.flags & driver::CONFIRMS == 0 && !load.both_ways;
        repeat(turn, |tally| {
            let before = time(ThreadCPUTime);
            steps.iter_mut().for_each(|step| step.draw(&mut rng));
            tally.drawing += time(ThreadCPUTime) - before;
            let since = Instant::now();
            for step in &steps {
                self.start(lane, step);
                (self.driver.finish)(lane);
                if awaited {
                    self.announce(load, step, 1);
                    (1..=load.targets).for_each(|to| self.await_heard(load, to, self.board.rank(to).sent.load(SeqCst)));
                }
            }
            let took = since.elapsed();
            if !awaited {
                self.announce(load, &steps[0], group);
            }
            (group, took)
        })
    }

    fn hot(&self, turn: &Turn) -> Tally {
        let (load, mut step) = (&turn.load, self.step(&turn.load, 0, 0));
        step.draw(&mut load.rng(turn.seed, 0, 0));
        let ours = |visit: fn(&mut [u8])| self.visit(&step.parts[0].lists.local, &step.parts[0].lists.sizes, visit);
        repeat(turn, |_| {
            if load.write {
                ours(produce);
            }
            let (count, since) = (self.board.rank(1).sent.fetch_add(1, SeqCst) + 1, Instant::now());
            self.start(0, &step);
            (self.driver.finish)(0);
            if load.write {
                self.await_heard(load, 1, count)
            } else {
                ours(consume)
            }
            let took = since.elapsed();
            self.await_heard(load, 1, count);
            (1, took)
        })
    }

    fn fetch_adds(&self, turn: &Turn) -> Result<Tally> {
        let Some(fetch_add) = self.driver.fetch_add else { return Ok(Tally::default()) };
        let (first, mut last) = (fetch_add(0, 0), 0);
        let tally = repeat(turn, |_| {
            let since = Instant::now();
            (0..GROUP.0).for_each(|_| last = fetch_add(0, 0));
            (GROUP.0, since.elapsed())
        });
        ensure!(last == first.wrapping_add(tally.steps), Wrong("fetch-add"));
        Ok(tally)
    }

    /// Sends a notification, finishes the lane's work, and says how long after the sending the target's program had it.
    fn notification(&self, load: &Load, lane: u64) -> Duration {
        let bare = self.step(&Load { shape: Shape::new(0, 1), write: true, notify: true, ..*load }, 0, 0);
        let (batch, target): (Batch, _) = (bare.batch(&bare.parts[0]), self.board.rank(1));
        let (count, since) = (target.sent.fetch_add(1, SeqCst) + 1, time(Monotonic));
        // SAFETY: the batch has no entries.
        unsafe { (self.driver.start)(lane, &batch) };
        (self.driver.finish)(lane);
        self.await_heard(load, 1, count);
        Duration::from_nanos(target.heard[1].load(SeqCst)).saturating_sub(since)
    }

    fn overtaking(&self, turn: &Turn) -> Tally {
        let (load, mut step) = (&turn.load, self.step(&turn.load, 0, 0));
        step.draw(&mut load.rng(turn.seed, 0, 0));
        repeat(turn, |tally| {
            let (since, moving) = (Instant::now(), AtomicBool::new(true));
            if load.method == Method::Behind {
                // A library that copies inside its call keeps the notification waiting too.
                self.start(0, &step);
                tally.latencies.push(since.elapsed() + self.notification(load, 0));
            } else {
                thread::scope(|scope| {
                    scope.spawn(|| {
                        while {
                            thread::sleep(PAUSE);
                            tally.latencies.push(self.notification(load, 1));
                            moving.load(SeqCst)
                        } {}
                    });
                    self.start(0, &step);
                    (self.driver.finish)(0);
                    moving.store(false, SeqCst);
                });
            }
            (1, since.elapsed())
        })
    }
}

/// Whether more threads may be spinning than a small machine has cores.
fn is_crowded(load: &Load) -> bool {
    load.lanes > 1 || load.targets > 1 || load.method == Method::Beside
}

/// Calls `some`, which returns how many steps it took and their time, until the turn is over. The first fifth warms
/// up, unless it alone outlasts the turn several times.
fn repeat(turn: &Turn, mut some: impl FnMut(&mut Tally) -> (u64, Duration)) -> Tally {
    let (since, mut tally) = (Instant::now(), Tally::default());
    while tally.timed.0 == 0 || since.elapsed() < turn.duration {
        let warm = since.elapsed() >= turn.duration / 5;
        let (steps, took) = some(&mut tally);
        tally.steps += steps;
        if warm || took >= turn.duration * 4 {
            tally.timed = (tally.timed.0 + steps, tally.timed.1 + took);
        } else {
            tally.latencies.clear();
        }
    }
    tally
}

fn summary(load: &Load, tallies: &[Tally]) -> Report {
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let (Tally { timed: (steps, took), latencies, .. }, all) = (&tallies[0], tallies.iter().map(|tally| tally.steps));
    let mut latencies = latencies.clone();
    latencies.sort_unstable();
    let at = |percent: usize| latencies.get(latencies.len() * percent / 100).copied().map_or(0.0, micros);
    Report {
        mean: micros(*took) / (*steps).max(1) as f64,
        median: at(50),
        p99: at(99),
        bytes: all.sum::<u64>() * load.flight * load.targets as u64 * load.shape.bytes(),
        cpu: Duration::ZERO,
    }
}

/// Leaves a block in this core's cache, changed, as computing it would.
fn produce(block: &mut [u8]) {
    block.iter_mut().step_by(64).for_each(|byte| *byte = byte.wrapping_add(1));
}

fn consume(block: &mut [u8]) {
    hint::black_box(block.iter().step_by(64).fold(0, |sum, byte| sum ^ byte));
}
