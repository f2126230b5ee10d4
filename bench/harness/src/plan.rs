//! The batches of one lane's step. Every process can draw any lane's from the seed.

use crate::{
    driver::Batch,
    orders::Load,
    shape::{Lists, Shape},
};
use fastrand::Rng;
use std::{ops::Range, ptr};

/// One batch of a step.
pub struct Part {
    /// The rank of the other end.
    pub to: usize,
    pub lists: Lists,
    window: Range<u64>,
    pages: [Vec<u64>; 2],
}

pub struct Step {
    pub parts: Vec<Part>,
    load: Load,
    /// As the driver sees it.
    shown: Shape,
}

impl Load {
    /// The ranks that take steps.
    pub fn initiators(&self) -> Range<usize> {
        0..1 + usize::from(self.both_ways)
    }

    /// The batches that are under way at once. Each has a window of the regions to itself.
    pub fn windows(&self) -> u64 {
        self.initiators().len() as u64 * self.lanes * self.flight * self.targets as u64
    }

    /// The seed of one lane's blocks.
    pub(crate) fn rng(&self, seed: u64, rank: usize, lane: u64) -> Rng {
        Rng::with_seed(seed ^ Rng::with_seed(rank as u64 * self.lanes + lane).u64(..))
    }
}

impl Step {
    /// With `merge`, runs become single entries.
    pub fn new(load: &Load, region: u64, rank: usize, lane: u64, merge: bool) -> Self {
        let size = load.shape.largest.unwrap_or(load.shape.size);
        let (width, count) = (region / load.windows() / size * size, load.flight * load.targets as u64);
        let part = |index| {
            let start = ((rank as u64 * load.lanes + lane) * count + index) * width;
            let to = if rank == 0 { 1 + index as usize % load.targets } else { 0 };
            Part { to, lists: Lists::default(), window: start..start + width, pages: Default::default() }
        };
        let shown = if merge { load.shape.merged() } else { load.shape };
        Self { parts: (0..count).map(part).collect(), load: *load, shown }
    }

    /// The size of a page, if the driver gets page numbers.
    pub fn page(&self) -> Option<u64> {
        let shape = &self.load.shape;
        (self.shown == *shape && shape.largest.is_none() && !shape.unaligned && shape.count > 0).then_some(shape.size)
    }

    pub fn draw(&mut self, rng: &mut Rng) {
        let page = self.page();
        for Part { lists, window, pages, .. } in &mut self.parts {
            self.load.shape.draw(rng, window, lists);
            if self.shown != self.load.shape {
                lists.merge(&self.load.shape);
            }
            for (pages, offsets) in pages.iter_mut().zip([&lists.local, &lists.remote]) {
                pages.clear();
                pages.extend(page.iter().flat_map(|page| offsets.iter().map(move |offset| offset / page)));
            }
        }
    }

    /// What the driver is given. It points into this step until the next draw.
    #[inline]
    pub fn batch(&self, part: &Part) -> Batch {
        let [local_pages, remote_pages] =
            part.pages.each_ref().map(|pages| if pages.is_empty() { ptr::null() } else { pages.as_ptr() });
        Batch {
            peer: part.to.saturating_sub(1) as u64,
            write: self.load.write.into(),
            notify: self.load.notify.into(),
            count: self.shown.count,
            local: part.lists.local.as_ptr(),
            remote: part.lists.remote.as_ptr(),
            sizes: part.lists.sizes.as_ptr(),
            size: if self.shown.largest.is_none() { self.shown.size } else { 0 },
            local_pages,
            remote_pages,
        }
    }
}
