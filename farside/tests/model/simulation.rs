//! Seeded schedules of operations and faults, played on two real engines and checked against a plain model.
//!
//! The devices are frozen and the schedule steps them, so memory changes only between two checks. A pair of engines
//! serves a run of seeds, and its limits come from the number of that run. The engines' own threads still race, so a
//! seed gives the same operations each time but not always the same order of events: a failure prints what happened.
//!
//! `FARSIDE_SIM_SCHEDULES` and `FARSIDE_SIM_SEED` set the count and the first seed, and `FARSIDE_SIM_SECONDS` ends a
//! long run early. With `--nocapture` it prints what it covered.

mod checks;
mod node;
mod schedule;
mod world;

use crate::rig::setting;
use schedule::Schedule;
use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Instant,
};
use world::World;

/// The seeds that share a pair of engines.
const RUN: u64 = 100;
/// Schedules often sleep, on a new link or on the grace that a cancelled transfer gets.
const THREADS: usize = 4;

/// How often each thing happened.
type Tally = BTreeMap<&'static str, u64>;

#[test]
fn promises_hold_after_every_step_of_random_schedules() {
    let (first, count) = (setting("FARSIDE_SIM_SEED", 0), setting("FARSIDE_SIM_SCHEDULES", 6000));
    let (seconds, start) = (setting("FARSIDE_SIM_SECONDS", u64::MAX), Instant::now());
    // Relaxed: neither guards other memory.
    let (next_run, failed) = (AtomicU64::new(first / RUN), AtomicBool::new(false));
    let play = || {
        let mut tally = Tally::new();
        while !failed.load(Relaxed) && start.elapsed().as_secs() < seconds {
            let run = next_run.fetch_add(1, Relaxed);
            let seeds = first.max(run * RUN)..(first + count).min((run + 1) * RUN);
            if seeds.is_empty() {
                break;
            }
            let mut world = World::new(run);
            for seed in seeds {
                let mut schedule = Schedule::new(&mut world, seed, &mut tally);
                if catch_unwind(AssertUnwindSafe(|| schedule.play())).is_err() {
                    failed.store(true, Relaxed);
                    panic!("FARSIDE_SIM_SEED={seed} failed, in the run from seed {}:\n{schedule}", run * RUN);
                }
            }
        }
        tally
    };
    let mut tally = Tally::new();
    std::thread::scope(|scope| {
        for thread in [(); THREADS].map(|()| scope.spawn(play)) {
            thread.join().unwrap().into_iter().for_each(|(what, times)| *tally.entry(what).or_default() += times);
        }
    });
    println!("from seed {first}, in {:.1?}: {tally:#?}", start.elapsed());
    if tally["schedules"] >= 5000 {
        for what in ["done", "notified", "stale", "closed", "cancelled", "peer lost", "atomic unknown", "link broken"] {
            assert!(tally.contains_key(what), "no schedule had the outcome {what:?}");
        }
    }
}
