//! Which blocks a batch moves, and what they hold. Both sides derive the same from a seed.

use crate::units;
use anyhow::{Result, bail};
use farside::Region;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The most bytes that are stamped or checked at once.
const PIECE: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub blocks: usize,
    pub block_bytes: usize,
    /// Blocks that lie side by side. It divides `blocks`.
    pub run: usize,
}

impl Shape {
    /// The batches of a KV cache, each cut down to a quarter of `region`.
    pub fn kv(region: usize) -> Vec<Self> {
        let full = [
            (4096, 256, 1),
            (4096, 4096, 1),
            (4096, 4096, 16),
            (1024, 32 << 10, 1),
            (64, 1 << 20, 1),
            (1, 256 << 20, 1),
        ];
        let most = 1 << (region / 4).ilog2();
        let fit = |(blocks, block_bytes, run): (usize, usize, usize)| {
            let block_bytes = block_bytes.min(most);
            let blocks = blocks.min(most / block_bytes);
            Self { blocks, block_bytes, run: run.min(blocks) }
        };
        let mut shapes = Vec::from(full.map(fit));
        shapes.dedup();
        shapes
    }

    pub fn bytes(&self) -> usize {
        self.blocks * self.block_bytes
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = if self.run > 1 { format!(", runs of {}", self.run) } else { String::new() };
        f.pad(&format!("{} x {}{runs}", self.blocks, units::size(self.block_bytes)))
    }
}

/// Batches of one shape, scattered over a region of so many bytes, which holds at least one.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Workload {
    pub shape: Shape,
    pub region: usize,
}

/// The blocks of one batch, on one side.
pub struct Blocks {
    shape: Shape,
    /// How many runs fit in the region.
    slots: usize,
    /// A bit for each slot; all clear between draws.
    taken: Vec<u64>,
    pub offsets: Vec<usize>,
}

impl Blocks {
    pub fn new(Workload { shape, region }: Workload) -> Self {
        let slots = region / (shape.block_bytes * shape.run);
        Self { shape, slots, taken: vec![0; slots.div_ceil(64)], offsets: Vec::with_capacity(shape.blocks) }
    }

    /// Chooses distinct blocks at random.
    pub fn draw(&mut self, seed: u64) -> &Self {
        let (Shape { blocks, block_bytes, run }, mut rng) = (self.shape, Rng::with_seed(seed));
        self.offsets.clear();
        while self.offsets.len() < blocks {
            let slot = rng.u64(..self.slots as u64) as usize;
            let (word, bit) = (&mut self.taken[slot / 64], 1 << (slot % 64));
            if *word & bit == 0 {
                *word |= bit;
                self.offsets.extend((slot * run..(slot + 1) * run).map(|block| block * block_bytes));
            }
        }
        self.offsets.iter().step_by(run).for_each(|offset| self.taken[offset / (block_bytes * run) / 64] = 0);
        self
    }

    /// The blocks, as page numbers.
    pub fn indices(&self) -> Vec<usize> {
        self.offsets.iter().map(|offset| offset / self.shape.block_bytes).collect()
    }

    /// Fills the blocks with the pattern of `salt`.
    pub fn stamp(&self, region: &Region, salt: u64) -> Result<()> {
        self.pattern(salt, |offset, bytes| Ok(region.write(offset, bytes)?))
    }

    /// Checks that every byte of the blocks holds the pattern of `salt`.
    pub fn check(&self, region: &Region, salt: u64) -> Result<()> {
        self.pattern(salt, |offset, wanted| {
            let found = region.to_vec(offset, wanted.len())?;
            if found != wanted {
                let at = offset + found.iter().zip(wanted).take_while(|(found, wanted)| found == wanted).count();
                bail!("the byte at offset {at} is wrong after a batch of {}", self.shape);
            }
            Ok(())
        })
    }

    fn pattern(&self, salt: u64, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let (mut rng, mut buffer, len) = (Rng::with_seed(salt), vec![0; PIECE], self.shape.block_bytes);
        for (offset, at) in self.offsets.iter().flat_map(|offset| (0..len).step_by(PIECE).map(move |at| (offset, at))) {
            let piece = &mut buffer[..PIECE.min(len - at)];
            rng.fill(piece);
            visit(offset + at, piece)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_are_distinct_even_when_they_fill_the_region() {
        let mut blocks = Blocks::new(Workload { shape: Shape { blocks: 300, block_bytes: 7, run: 3 }, region: 2110 });
        let mut earlier = Vec::new();
        for seed in 0..3 {
            let mut indices = blocks.draw(seed).indices();
            assert!(indices.chunks(3).all(|run| run[2] == run[0] + 2));
            assert_ne!(std::mem::replace(&mut earlier, indices.clone()), indices);
            indices.sort();
            assert!(indices.into_iter().eq(0..300));
        }
    }

    #[test]
    fn kv_shapes_fit_any_region() {
        assert_eq!(Shape::kv(1 << 30).iter().map(Shape::bytes).sum::<usize>(), (1 + 16 + 16 + 32 + 64 + 256) << 20);
        for region in [4096, 5000, 1 << 20, 100_000_000] {
            for shape in Shape::kv(region) {
                assert!((1..=region / 4).contains(&shape.bytes()) && shape.blocks.is_multiple_of(shape.run));
            }
        }
    }

    #[test]
    #[cfg(any(feature = "shm", feature = "tcp"))]
    fn check_finds_one_wrong_byte() {
        let region = farside::Engine::new().unwrap().alloc(1 << 20).unwrap();
        let shape = Shape { blocks: 3, block_bytes: PIECE + 5, run: 1 };
        let mut blocks = Blocks::new(Workload { shape, region: region.len() });
        blocks.draw(1).stamp(&region, 2).unwrap();
        blocks.check(&region, 2).unwrap();
        assert!(blocks.check(&region, 3).is_err());
        let last = blocks.offsets[2] + shape.block_bytes - 1;
        region.write(last, &[!region.to_vec(last, 1).unwrap()[0]]).unwrap();
        assert!(blocks.check(&region, 2).unwrap_err().to_string().contains(&format!("offset {last} ")));
    }
}
