//! How a thread that spins or copies shares its core.
//!
//! It offers the core now and then, so that a thread which has just woken does not wait out a time slice. An offer that
//! nobody takes costs as much as several polls, and one that a computing thread takes loses a whole slice. So each
//! thread learns from how long its offers take.

use farside_verbs_core::{Error, Result};
use rustix::thread::{SecureComputingMode, sched_getaffinity, sched_getcpu, sched_setaffinity, secure_computing_mode};
use std::{
    cell::RefCell,
    hint,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// An offer that takes longer than this was taken. While they are, a spin makes its first after this long.
const TAKEN: Duration = Duration::from_micros(3);
/// While they are not, it makes its first after this long, which is more than a round trip over TCP.
const ALONE: Duration = Duration::from_micros(48);
/// How often a working thread makes an offer.
const STINT: Duration = Duration::from_micros(100);
/// Whoever keeps the core for this long is computing. No offer is then made for `REPAID` times as long.
const SLICE: Duration = Duration::from_micros(700);
const REPAID: u32 = 20;
/// Any more was no time slice: the process was stopped.
const LONGEST: Duration = Duration::from_millis(10);
/// A thread of ours looks for another core once so many offers in a row were taken, but at most every `SETTLE`.
const CROWDED: u32 = 4;
const SETTLE: Duration = Duration::from_millis(2);

struct Manners {
    /// The engine started this thread, so it may be moved.
    ours: bool,
    patience: Duration,
    /// The offers in a row that were taken.
    taken: u32,
    next_offer: Option<Instant>,
    hogged_until: Option<Instant>,
    next_move: Option<Instant>,
}

thread_local! {
    static MANNERS: RefCell<Manners> = const { RefCell::new(Manners::new(false)) };
}

/// Starts a named thread of the engine.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let body = || {
        MANNERS.set(Manners::new(true));
        body();
    };
    thread::Builder::new().name(name.into()).spawn(body).map_err(|cause| Error::os("start a thread", cause))
}

/// One step of a spin that has lasted `spun`. Returns false if it had better end in a sleep, because the core has a
/// computing thread: the kernel lets a thread that wakes go ahead of that, but not one that offered.
#[inline]
#[must_use]
pub fn relax(spun: Duration) -> bool {
    hint::spin_loop();
    MANNERS.with_borrow_mut(|manners| {
        if spun >= manners.patience {
            let now = Instant::now();
            if manners.is_hogged(now) {
                return spun < ALONE;
            }
            manners.offer(now);
        }
        true
    })
}

/// Says that this thread has woken another, which may be waiting for its core.
pub fn expect_company() {
    MANNERS.with_borrow_mut(|manners| manners.patience = Duration::ZERO);
}

/// For between two pieces of work. Hold no lock.
#[inline]
pub fn give_way(now: Instant) {
    MANNERS.with_borrow_mut(|manners| {
        if manners.next_offer.is_none_or(|due| now >= due) && !manners.is_hogged(now) {
            manners.offer(now);
        }
    });
}

impl Manners {
    const fn new(ours: bool) -> Self {
        Self { ours, patience: TAKEN, taken: 0, next_offer: None, hogged_until: None, next_move: None }
    }

    fn is_hogged(&self, now: Instant) -> bool {
        self.hogged_until.is_some_and(|until| now < until)
    }

    #[cold]
    fn offer(&mut self, now: Instant) {
        thread::yield_now();
        if self.learn(now, now.elapsed()) {
            move_on();
        }
    }

    /// Takes note of an offer, and returns whether to look for another core.
    fn learn(&mut self, since: Instant, took: Duration) -> bool {
        let now = since + took;
        (self.next_offer, self.hogged_until) =
            (Some(now + STINT), (took >= SLICE).then(|| now + took.min(LONGEST) * REPAID));
        (self.patience, self.taken) = if took > TAKEN {
            (TAKEN, self.taken.saturating_add(1))
        } else {
            ((2 * self.patience).clamp(TAKEN, ALONE), 0)
        };
        let moves = self.ours && self.taken >= CROWDED && self.next_move.is_none_or(|due| now >= due);
        if moves {
            (self.taken, self.next_move) = (0, Some(now + SETTLE));
        }
        moves
    }
}

/// Moves this thread to any other core that it may use, and leaves it free to come back.
///
/// The kernel often wakes a thread on its waker's core, and can leave the two there for many milliseconds while another
/// core idles. In a guest it does so whenever that core is halted.
fn move_on() {
    // A filter may kill the process for setting an affinity, as systemd's `SystemCallFilter=~@resources` does.
    if secure_computing_mode() != Ok(SecureComputingMode::Disabled) {
        return;
    }
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    // The first call fails if there is no other core, and a refusal costs only speed.
    let _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_threads_move_and_seldom() {
        for ours in [false, true] {
            let (mut manners, start) = (Manners::new(ours), Instant::now());
            let moves = (0..20).filter(|step| manners.learn(start + SETTLE / 10 * *step, 2 * TAKEN)).count();
            assert_eq!(moves, if ours { 2 } else { 0 });
        }
    }

    #[test]
    fn a_lost_slice_is_repaid_but_a_stop_is_not() {
        for (took, counted) in [(SLICE, SLICE), (1000 * LONGEST, LONGEST)] {
            let (mut manners, start) = (Manners::new(false), Instant::now());
            manners.learn(start, took);
            let end = start + took + counted * REPAID;
            assert_eq!([end - TAKEN, end].map(|now| manners.is_hogged(now)), [true, false]);
        }
    }

    #[test]
    fn moving_on_keeps_the_cores_that_are_allowed() {
        let before = sched_getaffinity(None).unwrap();
        move_on();
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }
}
