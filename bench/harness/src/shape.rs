//! The blocks of a batch, drawn from a seed.

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// What all the batches of a cell have in common.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// Entries in a batch: a multiple of `run` times `layers`.
    pub count: u64,
    /// The size of an entry; or, with `largest`, of the smallest.
    pub size: u64,
    /// Sizes are drawn up to this, evenly in their logarithm. There are then no runs or layers.
    pub largest: Option<u64>,
    /// Entries that lie side by side at both ends.
    pub run: u64,
    /// The region is this many tensors, and a batch moves the same pages of each.
    pub layers: u64,
    /// Whether the entries are listed from last to first.
    pub reversed: bool,
    /// Whether offsets are any number, and not multiples of the largest size.
    pub unaligned: bool,
}

/// The entries of one batch.
#[derive(Default)]
pub(crate) struct Lists {
    pub local: Vec<u64>,
    pub remote: Vec<u64>,
    pub sizes: Vec<u64>,
}

impl Shape {
    /// `count` scattered blocks of `size`.
    pub const fn new(count: u64, size: u64) -> Self {
        Self { count, size, largest: None, run: 1, layers: 1, reversed: false, unaligned: false }
    }

    /// The most bytes of a region that a batch needs.
    pub fn span(&self) -> u64 {
        self.count * self.largest.unwrap_or(self.size)
    }

    /// The bytes in a batch. With mixed sizes, that is the same in every batch of the shape.
    pub fn bytes(&self) -> u64 {
        (0..self.count).map(|entry| self.size_of(entry)).sum()
    }

    fn size_of(&self, entry: u64) -> u64 {
        let Some(largest) = self.largest else { return self.size };
        (self.size as f64 * (largest as f64 / self.size as f64).powf(entry as f64 / self.count as f64)) as u64
    }

    /// Draws a batch within `window` of both regions, whose start is a multiple of the largest size.
    pub(crate) fn draw(&self, rng: &mut Rng, window: &Range<u64>, lists: &mut Lists) {
        self.offsets(rng, window, &mut lists.local);
        self.offsets(rng, window, &mut lists.remote);
        if lists.sizes.len() != self.count as usize {
            lists.sizes = (0..self.count).map(|entry| self.size_of(entry)).collect();
        }
        if self.largest.is_some() {
            lists.sizes.sort_unstable();
            rng.shuffle(&mut lists.sizes);
        }
    }

    /// Each run falls in a stretch of its own, so no two overlap, and the stretches are taken in random order.
    fn offsets(&self, rng: &mut Rng, window: &Range<u64>, offsets: &mut Vec<u64>) {
        offsets.clear();
        if self.count == 0 {
            return;
        }
        let size = self.largest.unwrap_or(self.size);
        let (runs, run_bytes) = (self.count / self.layers / self.run, size * self.run);
        let layer = (window.end - window.start) / self.layers / size * size;
        let (stretch, grain) = (layer / runs / size * size, if self.unaligned { 1 } else { size });
        let places = (stretch - run_bytes) / grain;
        offsets.extend((0..runs).map(|run| window.start + run * stretch + rng.u64(..=places) * grain));
        rng.shuffle(offsets);
        if runs < self.count {
            let starts = std::mem::replace(offsets, Vec::with_capacity(self.count as usize));
            for start in (0..self.layers).flat_map(|index| starts.iter().map(move |start| start + index * layer)) {
                offsets.extend((0..self.run).map(|entry| start + entry * size));
            }
        }
        if self.reversed {
            offsets.reverse();
        }
    }

    /// The shape that a caller would make of this by merging each run, in the order given.
    pub(crate) fn merged(&self) -> Self {
        if self.reversed {
            *self
        } else {
            Self { count: self.count / self.run, size: self.size * self.run, run: 1, ..*self }
        }
    }
}

impl Lists {
    /// Makes each run of `shape` one entry, as [`Shape::merged`] says.
    pub fn merge(&mut self, shape: &Shape) {
        let merged = shape.merged();
        if merged != *shape {
            for offsets in [&mut self.local, &mut self.remote] {
                *offsets = offsets.iter().copied().step_by(shape.run as usize).collect();
            }
            self.sizes = vec![merged.size; merged.count as usize];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_stay_in_their_window_and_never_overlap() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..500 {
            let (run, layers, size) = (rng.u64(1..5), rng.u64(1..4), rng.u64(1..100));
            let plain = Shape::new(rng.u64(..20) * run * layers, size);
            let plain = Shape { reversed: rng.bool(), unaligned: rng.bool(), ..plain };
            let shape =
                if rng.bool() { Shape { run, layers, ..plain } } else { Shape { largest: Some(size * 9), ..plain } };
            let (start, mut lists) = (size * 9 * rng.u64(..3), Lists::default());
            let window = start..start + shape.span() + rng.u64(..2) * rng.u64(..5000);
            shape.draw(&mut rng, &window, &mut lists);
            if rng.bool() {
                lists.merge(&shape);
            }
            assert_eq!(lists.sizes.iter().sum::<u64>(), shape.bytes());
            for offsets in [&lists.local, &lists.remote] {
                let mut blocks: Vec<_> = offsets.iter().zip(&lists.sizes).map(|(at, size)| (*at, at + size)).collect();
                blocks.extend([(0, window.start), (window.end, u64::MAX)]);
                blocks.sort_unstable();
                assert!(blocks.windows(2).all(|pair| pair[0].1 <= pair[1].0), "{shape:?}");
            }
        }
    }
}
