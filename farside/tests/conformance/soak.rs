//! The soak: processes lend each other memory and check every byte, while some are frozen, killed and restarted.
//!
//! `FARSIDE_SOAK_SECONDS` and `FARSIDE_SOAK_SEED` set its length and choices; `cargo xtask soak` sets both. The seed
//! fixes each process's choices, but not how they interleave.

mod borrower;
mod lender;
mod worker;

use crate::{
    Outcome,
    bed::*,
    far::Far,
    machine::{Census, affordable_links},
};
use std::time::{Duration, Instant};
use worker::{Orders, Tally};

crate::cases![promises_hold_while_peers_freeze_die_and_restart];

/// The workers below `STEADY` are left alone, and those below `SURVIVORS` are never killed.
const STEADY: usize = 2;
const SURVIVORS: usize = 3;
const WORKERS: usize = 5;
/// After each round the workers pause, and their holdings are counted.
const LONGEST_ROUND: f64 = 30.0;

struct Soak {
    bed: Bed,
    rng: fastrand::Rng,
    workers: Vec<Far>,
    tally: Tally,
}

fn name(rank: usize) -> String {
    format!("{} {rank}", ["near", "far"][rank % 2])
}

impl Soak {
    fn set_to_work(&mut self, rank: usize, until: Instant) {
        let addresses = self.workers.iter().map(|worker| worker.address.clone()).collect();
        let (length, seed) = (until.saturating_duration_since(Instant::now()), self.rng.u64(..));
        self.workers[rank].order(Orders { bed: self.bed.clone(), rank, addresses, length, seed }, worker::work);
    }

    /// Decides the fate of a worker that has just frozen, and returns when to thaw it, unless it was replaced.
    fn afflict(&mut self, rank: usize, until: Instant) -> Option<Instant> {
        let (fault, frozen_for) = match self.rng.u8(..if rank < SURVIVORS { 4 } else { 7 }) {
            0..3 => ("short freezes", Duration::from_millis(self.rng.u64(..300))),
            3 if Instant::now() + self.bed.timeout() < until => ("long freezes", self.bed.timeout().mul_f32(1.3)),
            3 => ("short freezes", Duration::ZERO),
            _ => {
                self.tally.count("kills");
                self.workers[rank] = Far::start(&self.bed, &name(rank));
                self.set_to_work(rank, until);
                return None;
            }
        };
        self.tally.count(fault);
        Some(Instant::now() + frozen_for)
    }

    /// Returns what each survivor holds afterwards.
    fn round(&mut self, length: Duration) -> Vec<Census> {
        let (until, mut thaws) = (Instant::now() + length, [None; WORKERS]);
        (0..WORKERS).for_each(|rank| self.set_to_work(rank, until));
        while !self.workers.iter().all(Far::has_result) || thaws.iter().any(Option::is_some) {
            assert!(Instant::now() < until + PATIENCE, "a worker hangs");
            std::thread::sleep(Duration::from_millis(10));
            for (rank, thaw) in thaws.iter_mut().enumerate().skip(STEADY) {
                let process = self.workers[rank].process().unwrap();
                if let Some(when) = *thaw {
                    if when <= Instant::now() {
                        process.signal(libc::SIGCONT);
                        *thaw = None;
                    }
                } else if process.is_frozen() || (Instant::now() < until && self.rng.u16(..200) == 0) {
                    // Workers also freeze themselves, just as a transfer starts.
                    process.signal(libc::SIGSTOP);
                    *thaw = self.afflict(rank, until);
                }
            }
        }
        let results: Vec<(Tally, Census)> = self.workers.iter().map(Far::result).collect();
        results.iter().for_each(|(tally, _)| self.tally.merge(tally));
        results[..SURVIVORS].iter().map(|(_, census)| *census).collect()
    }
}

/// Checks that no survivor held much more in the last third of the rounds than in the first. The slack is for links,
/// which come and go by chance.
fn assert_flat(rounds: &[Vec<Census>]) {
    type Measure = (&'static str, fn(&Census) -> usize, usize);
    let measures: [Measure; 4] = [
        ("descriptors", |census| census.descriptors, 48),
        ("threads", |census| census.threads, 16),
        ("mappings", |census| census.mappings, 160),
        ("KiB of memory", |census| census.resident_kib, 32 << 10),
    ];
    let third = rounds.len().div_ceil(3);
    for (rank, (what, measure, slack)) in (0..SURVIVORS).flat_map(|rank| measures.map(|measure| (rank, measure))) {
        let most = |rounds: &[Vec<Census>]| rounds.iter().map(|round| measure(&round[rank])).max().unwrap();
        let (early, late) = (most(&rounds[..third]), most(&rounds[rounds.len() - third..]));
        assert!(late <= early + early / 4 + slack, "worker {rank} went from {early} to {late} {what}");
    }
}

fn promises_hold_while_peers_freeze_die_and_restart(bed: &Bed) -> Outcome {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let (asked, seed) = (setting("FARSIDE_SOAK_SECONDS"), setting("FARSIDE_SOAK_SEED").unwrap_or(1));
    let (bed, seconds) = (bed.impatient(), asked.unwrap_or(3) as f64);
    // A worker has about six links to each other one.
    if affordable_links(&bed) < 6 * WORKERS * (WORKERS - 1) {
        return Err("its links take more memory than this machine can spare");
    }
    let workers: Vec<Far> = (0..WORKERS).map(|rank| Far::start(&bed, &name(rank))).collect();
    workers[0].process()?;
    let mut soak = Soak { bed, rng: fastrand::Rng::with_seed(seed), workers, tally: Tally::default() };
    let count = (seconds / LONGEST_ROUND).ceil().max(1.0);
    let round = |round| {
        let held = soak.round(Duration::from_secs_f64(seconds / count));
        if asked.is_some() {
            let each = |measure: fn(&Census) -> usize| held.iter().map(measure).collect::<Vec<_>>();
            let (descriptors, threads) = (each(|census| census.descriptors), each(|census| census.threads));
            let (mappings, memory) = (each(|census| census.mappings), each(|census| census.resident_kib >> 10));
            eprintln!("[{}] after round {round} of {count}: {}", soak.bed.provider, soak.tally);
            eprintln!(
                "  survivors hold {descriptors:?} descriptors, {threads:?} threads, {mappings:?} mappings, {memory:?} MiB"
            );
        }
        held
    };
    assert_flat(&(1..=count as usize).map(round).collect::<Vec<_>>());
    // On a busy machine a short soak can be over before its workers have met.
    let has_verified = |tally: &Tally| tally.get("writes verified") > 0 && tally.get("reads verified") > 0;
    for more in [4, 8, 16, 32] {
        if !has_verified(&soak.tally) {
            soak.round(Duration::from_secs(more));
        }
    }
    assert!(has_verified(&soak.tally), "{}", soak.tally);
    Ok(())
}
