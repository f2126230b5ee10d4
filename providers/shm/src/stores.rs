//! Choosing how a long payload is stored into a ring.
//!
//! If the reader shares our last cache, ordinary stores are best. If not, each must first take its line back from the
//! reader's cache, and going through memory is over twice as fast. Threads move, and a guest cannot see where its
//! processors are, so now and then one copy goes the other way and both are timed.

use farside_verbs_core::copy::Destination;
use std::time::Instant;

/// The copies from one trial to the next, and to the next after one that spoke for a change.
const SETTLED: u32 = 128;
const IN_DOUBT: u32 = 4;
/// So many trials in a row make a change. One alone may have been interrupted.
const AGREEING: u32 = 3;
/// Streaming slows the reader, so it must be this much faster here.
const MARGIN: f32 = 1.4;
/// Shorter copies are too noisy to count.
const MIN_TIMED: usize = 16 << 10;

#[derive(Default)]
pub struct Stores {
    streaming: bool,
    /// The copies before the next trial.
    wait: u32,
    /// The first half of a trial: the seconds for a byte, the usual way.
    usual: Option<f32>,
    against: u32,
}

impl Stores {
    /// Runs `copy`, which returns its length.
    #[inline]
    pub fn copy(&mut self, copy: impl FnOnce(Destination) -> usize) -> usize {
        let (destination, start) = (self.next(), (self.wait == 0).then(Instant::now));
        let len = copy(destination);
        match start {
            _ if len < MIN_TIMED => {}
            None => self.wait -= 1,
            Some(start) => self.record(start.elapsed().as_secs_f32() / len as f32),
        }
        len
    }

    fn next(&self) -> Destination {
        Destination::of(self.streaming != self.usual.is_some())
    }

    fn record(&mut self, cost: f32) {
        let Some(usual) = self.usual.take() else {
            self.usual = Some(cost);
            return;
        };
        let (streamed, cached) = if self.streaming { (usual, cost) } else { (cost, usual) };
        self.against = if (streamed * MARGIN < cached) == self.streaming { 0 } else { self.against + 1 };
        if self.against == AGREEING {
            (self.streaming, self.against) = (!self.streaming, 0);
        }
        self.wait = if self.against == 0 { SETTLED } else { IN_DOUBT };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a trial in which the two ways cost that much, and returns the way that follows.
    fn after_trial(stores: &mut Stores, streamed: f32, cached: f32) -> Destination {
        for _ in 0..2 {
            stores.record(if stores.next() == Destination::Streamed { streamed } else { cached });
        }
        stores.next()
    }

    #[test]
    fn way_changes_only_when_trials_agree() {
        use Destination::{Cached, Streamed};
        let (mut stores, near, far) = (Stores::default(), (1.0, 1.2), (1.0, 3.0));
        let trials = [far, far, near, far, far, far, near, far, near, near, near];
        let ways = trials.map(|(streamed, cached)| after_trial(&mut stores, streamed, cached));
        assert_eq!(ways[..5], [Cached; 5]);
        assert_eq!(ways[5..10], [Streamed; 5]);
        assert_eq!(ways[10], Cached);
    }

    #[test]
    fn both_ways_are_tried_but_one_seldom() {
        let (mut stores, mut streamed) = (Stores::default(), Vec::new());
        for _ in 0..2 + IN_DOUBT {
            stores.copy(|way| {
                streamed.push(way == Destination::Streamed);
                MIN_TIMED
            });
        }
        assert_eq!(streamed, [false, true, false, false, false, false]);
    }
}
