//! The lanes' side of one ring, for any format. `farside_device.cuh` does the same for mlx5.
//!
//! It keeps four invariants: a slot is not rewritten before it retires; the NIC never takes a half-written entry; a
//! doorbell never goes back; and no more completions are unread than their ring holds.

use crate::{
    Table,
    entry::{Entry, NO_RANK, Status},
    format::Format,
    patience::{Alarm, Patience},
    ring::{Cell, Counter, Doorbell, Ring},
    table::Row,
};
use farside_verbs_core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};
use std::{marker::PhantomData, ops::Range, time::Instant};

/// The most completions that one poll reads: one for each lane of a wave.
const POLLED: u64 = 64;

/// Why a call on a ring failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: Status,
    pub ring: usize,
    /// `None` if it is the whole ring's.
    pub rank: Option<usize>,
}

pub type Outcome<T = ()> = Result<T, Failure>;

/// The lanes of a mask, lowest first.
#[inline(always)]
pub fn lanes_of(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

pub struct Queue<'a, F> {
    table: &'a Table,
    alarm: &'a Alarm,
    pub ring: Ring<'a>,
    format: PhantomData<F>,
}

impl<'a, F: Format> Queue<'a, F> {
    #[inline(always)]
    pub fn new(table: &'a Table, alarm: &'a Alarm, ring: usize) -> Self {
        Self { table, alarm, ring: table.ring(ring), format: PhantomData }
    }

    /// Posts an entry for as many of the lowest lanes of `group` as the ring holds, with one reservation and one
    /// doorbell. Each lane takes `slots(lane)`, and writes `entry(lane, position)`. Returns those lanes and their
    /// slots.
    #[inline(always)]
    pub fn post(
        &self,
        group: u64,
        slots: impl Fn(usize) -> u64,
        mut entry: impl FnMut(usize, u64) -> Outcome<Entry>,
    ) -> Outcome<(u64, Range<u64>)> {
        self.check_ring()?;
        let (capacity, mut lanes, mut total) = (self.ring.geometry.capacity, 0, 0);
        for lane in lanes_of(group) {
            if total + slots(lane) > capacity {
                break;
            }
            (lanes, total) = (lanes | 1 << lane, total + slots(lane));
        }
        // Relaxed: it only deals out positions.
        let start = self.ring.counter(Counter::Reserved).fetch_add(total, Relaxed);
        let (end, mut position) = (start + total, start);
        // A group that gave up here would leave a hole, so it waits for as long as the ring works.
        self.wait(None, || end <= self.retired() + capacity)?;
        self.ring.prefetch::<F>(start..end);
        for lane in lanes_of(lanes) {
            let next = position + slots(lane);
            self.ring.write_entry::<F>(position, &Entry { signalled: next == end, ..entry(lane, position)? });
            position = next;
        }
        self.ring_doorbell(start..end).map(|()| (lanes, start..end))
    }

    #[inline]
    fn ring_doorbell(&self, posted: Range<u64>) -> Outcome {
        let rung = self.ring.counter(Counter::Rung);
        if F::COLOUR.exists() {
            let lock = self.ring.counter(Counter::Ringing);
            self.wait(None, || try_lock(lock))?;
            // Relaxed: the lock orders them.
            if rung.load(Relaxed) < posted.end {
                rung.store(posted.end, Relaxed);
                F::ring_doorbell(&self.ring, posted);
            }
            unlock(lock);
        } else {
            // Acquire and Release: our doorbell covers the earlier groups' entries too, so it must follow them.
            self.wait(None, || rung.load(Acquire) == posted.start)?;
            F::ring_doorbell(&self.ring, posted.clone());
            rung.store(posted.end, Release);
        }
        self.alarm.ring();
        Ok(())
    }

    #[inline(always)]
    fn retired(&self) -> u64 {
        // Acquire: pairs with `poll`. The NIC is done with those slots, and their results and failures are there.
        self.ring.counter(Counter::Retired).load(Acquire)
    }

    /// Waits until everything before `goal` has ended.
    pub fn await_retired(&self, goal: u64, deadline: Option<Instant>) -> Outcome {
        self.wait(deadline, || goal <= self.retired())?;
        self.failure(self.ring.counter(Counter::Fault), None)
    }

    /// Waits for everything before `goal`, and returns the first failure of `rank`, or of any rank.
    pub fn quiet(&self, goal: u64, rank: Option<usize>, deadline: Option<Instant>) -> Outcome {
        self.await_retired(goal, deadline)?;
        let first = self.ring.counter(Counter::Failure);
        // Relaxed: as in `failure`.
        rank.or(Some(first.load(Relaxed)).filter(|word| *word != 0).map(|word| (word >> 8) as usize))
            .map_or(Ok(()), |rank| self.check_rank(rank))
    }

    /// Takes the result cell of a slot that is ours, once the lane of an earlier lap has read it. Returns its address.
    pub fn claim_result(&self, position: u64) -> Outcome<u64> {
        let index = self.ring.geometry.place(position).index;
        let awaited = self.ring.cell(index, Cell::Awaited);
        // Acquire: pairs with `take_result`. Relaxed: the next to look has waited for our entry to retire.
        self.wait(None, || awaited.load(Acquire) == 0)?;
        awaited.store(1, Relaxed);
        Ok(result_address(index))
    }

    /// Gives the cell back. Its value means something only if the entry has retired.
    pub fn take_result(&self, position: u64) -> u64 {
        let index = self.ring.geometry.place(position).index;
        // Relaxed, then Release: retirement ordered the value, and no later result may pass this load.
        let value = self.ring.cell(index, Cell::Value).load(Relaxed);
        self.ring.cell(index, Cell::Awaited).store(0, Release);
        value
    }

    #[inline(always)]
    fn wait(&self, deadline: Option<Instant>, ready: impl Fn() -> bool) -> Outcome {
        if ready() { Ok(()) } else { self.poll_until(deadline, &ready) }
    }

    #[inline(never)]
    fn poll_until(&self, deadline: Option<Instant>, ready: &dyn Fn() -> bool) -> Outcome {
        let mut patience = Patience::default();
        loop {
            // The NIC stops after its last completion, so the check comes before the poll, and counts after it.
            let working = self.check_ring();
            let moved = self.poll();
            if ready() {
                return Ok(());
            }
            if moved {
                patience = Patience::default();
                continue;
            }
            if working.is_err() && self.is_drained() {
                return if ready() { Ok(()) } else { working };
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(Failure { status: Status::Timeout, ring: self.ring.number, rank: None });
            }
            if let Some(nap) = patience.pause() {
                std::thread::sleep(nap);
            }
        }
    }

    /// Whether every completion has been read, and no other wave is still publishing what it read.
    #[cold]
    fn is_drained(&self) -> bool {
        let lock = self.ring.counter(Counter::Polling);
        try_lock(lock) && {
            // Relaxed: the lock orders it.
            let unread = self.ring.read_completion::<F>(self.ring.counter(Counter::Consumed).load(Relaxed));
            unlock(lock);
            unread.is_none()
        }
    }

    /// Reads completions for everyone, unless another wave is at it. Returns whether any may have been there.
    pub fn poll(&self) -> bool {
        let (ring, lock) = (&self.ring, self.ring.counter(Counter::Polling));
        // Relaxed: a hint before the lock, and ordered by the lock after it.
        let consumed = || ring.counter(Counter::Consumed).load(Relaxed);
        if ring.read_completion::<F>(consumed()).is_none() {
            return false;
        }
        if !try_lock(lock) {
            // The holder is about to retire something.
            Patience::yield_once();
            return true;
        }
        let (first, mut retired) = (consumed(), self.retired());
        let mut count = first;
        while count < first + POLLED
            && let Some(words) = ring.read_completion::<F>(count)
        {
            let report = F::read_completion(ring, &words, retired);
            report.status.inspect(|status| self.note(*status, report.qp));
            (retired, count) = (report.retired, count + 1);
        }
        // The acknowledgement comes first: each slot that retires can cause another completion.
        ring.signal(Doorbell::Acknowledged as usize, F::acknowledgement(ring, count));
        // Relaxed: the lock orders it.
        ring.counter(Counter::Consumed).store(count, Relaxed);
        // Release: pairs with `retired`.
        ring.counter(Counter::Retired).store(retired, Release);
        unlock(lock);
        true
    }

    /// Keeps the first failure. Relaxed: the poller's lock orders it, and retirement publishes it.
    #[cold]
    fn note(&self, status: Status, qp: u32) {
        let keep = |word: &AtomicU64, value| (word.load(Relaxed) == 0).then(|| word.store(value, Relaxed));
        if qp != NO_RANK && (qp as usize) < self.table.ranks() {
            keep(&self.table.row(qp as usize)[Row::Status as usize], status as u64);
            keep(self.ring.counter(Counter::Failure), u64::from(qp) << 8 | status as u64);
        } else {
            keep(self.ring.counter(Counter::Fault), status as u64);
        }
    }

    #[inline(always)]
    fn check_ring(&self) -> Outcome {
        self.failure(self.ring.counter(Counter::Fault), None)?;
        self.failure(self.ring.stopped, None)
    }

    pub fn check_rank(&self, rank: usize) -> Outcome {
        self.failure(&self.table.row(rank)[Row::Status as usize], Some(rank))
    }

    #[inline(always)]
    fn failure(&self, word: &AtomicU64, rank: Option<usize>) -> Outcome {
        // Acquire: pairs with the NIC's store when it stops. The other words are published by retirement.
        Status::in_word(word.load(Acquire))
            .map_or(Ok(()), |status| Err(Failure { status, ring: self.ring.number, rank }))
    }
}

/// The address that entries give to a result cell.
#[inline]
pub fn result_address(index: u64) -> u64 {
    16 * index
}

#[inline]
fn try_lock(lock: &AtomicU64) -> bool {
    // Acquire: pairs with `unlock`.
    lock.compare_exchange(0, 1, Acquire, Relaxed).is_ok()
}

#[inline]
fn unlock(lock: &AtomicU64) {
    // Release: pairs with `try_lock`.
    lock.store(0, Release);
}
