//! Counts of what was done with one peer. Each thread has counts of its own, so the data path shares no cache line.

use serde::Serialize;
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use thread_local::ThreadLocal;

const BUCKETS: usize = 28;

/// The bytes of one operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moved {
    /// To the peer.
    pub written: usize,
    /// From the peer.
    pub read: usize,
}

/// The running counts.
#[derive(Default)]
pub struct Tally(ThreadLocal<Counts<AtomicU64>>);

/// What this engine has started towards a peer, and heard from it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts<T = u64> {
    /// Transfers, atomics and messages that are done.
    pub transfers: T,
    /// Those that failed or were cancelled.
    pub errors: T,
    /// The bytes of the writes that are done.
    pub bytes_written: T,
    /// The bytes of the reads that are done.
    pub bytes_read: T,
    /// Transfers that had to wait for room in a send queue.
    pub queue_waits: T,
    /// Notifications, immediates and counter arrivals that came from the peer.
    pub notifications: T,
    /// The done transfers, by the time from submit to end. Bucket `i` has those that took under 2^i µs and fit no
    /// earlier one; the last has the rest. Those that finish inside their call are not timed, and are in bucket 0.
    pub latency_us: [T; BUCKETS],
}

/// Only one thread writes each count, so a load and a store will do. Relaxed: readers want no more than the number.
#[inline]
fn add(count: &AtomicU64, amount: usize) {
    count.store(count.load(Relaxed).wrapping_add(amount as u64), Relaxed);
}

impl Tally {
    /// Counts an operation that has ended: with what it moved if it is done, and `None` if it failed.
    #[inline]
    pub fn count(&self, moved: Option<Moved>, took: Duration) {
        let counts = self.0.get_or_default();
        let Some(moved) = moved else { return add(&counts.errors, 1) };
        add(&counts.transfers, 1);
        add(&counts.bytes_written, moved.written);
        add(&counts.bytes_read, moved.read);
        add(&counts.latency_us[((u128::BITS - took.as_micros().leading_zeros()) as usize).min(BUCKETS - 1)], 1);
    }

    /// Counts an operation that found its send queue full.
    pub fn count_queue_wait(&self) {
        add(&self.0.get_or_default().queue_waits, 1);
    }

    /// Counts a notification that came.
    pub fn count_notification(&self) {
        add(&self.0.get_or_default().notifications, 1);
    }

    /// Adds the counts so far to `sum`.
    pub fn add_to(&self, sum: &mut Counts) {
        for counts in &self.0 {
            let pairs = [
                (&mut sum.transfers, &counts.transfers),
                (&mut sum.errors, &counts.errors),
                (&mut sum.bytes_written, &counts.bytes_written),
                (&mut sum.bytes_read, &counts.bytes_read),
                (&mut sum.queue_waits, &counts.queue_waits),
                (&mut sum.notifications, &counts.notifications),
            ];
            for (sum, count) in pairs.into_iter().chain(sum.latency_us.iter_mut().zip(&counts.latency_us)) {
                *sum = sum.wrapping_add(count.load(Relaxed));
            }
        }
    }
}
