//! How a thread that spins or copies shares its core.
//!
//! It offers the core now and then, so that a thread which has just woken does not wait out a time slice. An offer that
//! nobody takes costs as much as several polls, and one that a computing thread takes loses a whole slice. So each
//! thread learns from how long its offers take.

use farside_verbs_core::{Error, Result};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};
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
/// Whoever keeps the core for this long is computing. A working thread then makes no offer for `REPAID` times as long.
const SLICE: Duration = Duration::from_micros(700);
const REPAID: u32 = 20;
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
    next_move: Option<Instant>,
}

thread_local! {
    static MANNERS: RefCell<Manners> =
        const { RefCell::new(Manners { ours: false, patience: TAKEN, taken: 0, next_offer: None, next_move: None }) };
}

/// Starts a named thread of the engine.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let body = || {
        MANNERS.with_borrow_mut(|manners| manners.ours = true);
        body();
    };
    thread::Builder::new().name(name.into()).spawn(body).map_err(|cause| Error::os("start a thread", cause))
}

/// One step of a spin that has lasted `spun`.
#[inline]
pub fn relax(spun: Duration) {
    MANNERS.with_borrow_mut(
        |manners| {
            if spun < manners.patience { hint::spin_loop() } else { manners.offer(Instant::now()) }
        },
    );
}

/// For between two pieces of work. Hold no lock.
#[inline]
pub fn give_way(now: Instant) {
    MANNERS.with_borrow_mut(|manners| {
        if manners.next_offer.is_none_or(|due| now >= due) {
            manners.offer(now);
        }
    });
}

impl Manners {
    #[cold]
    fn offer(&mut self, now: Instant) {
        thread::yield_now();
        if self.learn(now, now.elapsed()) {
            move_on();
        }
    }

    /// Takes note of an offer, and returns whether to look for another core.
    fn learn(&mut self, since: Instant, took: Duration) -> bool {
        let (now, pause) = (since + took, if took >= SLICE { took * REPAID } else { STINT });
        self.next_offer = self.next_offer.max(Some(now + pause));
        (self.patience, self.taken) =
            if took > TAKEN { (TAKEN, self.taken.saturating_add(1)) } else { (ALONE.min(2 * self.patience), 0) };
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
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut others = allowed;
    others.unset(sched_getcpu());
    // The first call fails if there is no other core, and a refusal costs only speed.
    let _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fresh(ours: bool) -> Manners {
        Manners { ours, patience: TAKEN, taken: 0, next_offer: None, next_move: None }
    }

    #[test]
    fn only_our_threads_move_and_seldom() {
        for ours in [false, true] {
            let (mut manners, start) = (fresh(ours), Instant::now());
            let moves = (0..20).filter(|step| manners.learn(start + SETTLE / 10 * *step, 2 * TAKEN)).count();
            assert_eq!(moves, if ours { 2 } else { 0 });
        }
    }

    #[test]
    fn a_lost_slice_is_repaid_whatever_follows() {
        let (mut manners, start) = (fresh(false), Instant::now());
        manners.learn(start, SLICE);
        manners.learn(start + SLICE, Duration::ZERO);
        assert_eq!(manners.next_offer, Some(start + SLICE + SLICE * REPAID));
    }

    #[test]
    fn moving_on_keeps_the_cores_that_are_allowed() {
        let before = sched_getaffinity(None).unwrap();
        move_on();
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }
}
