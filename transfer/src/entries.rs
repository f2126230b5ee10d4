//! A batch's own list of ranges, as offsets, with neighbours merged.

use crate::numbers::reserve;
use farside_verbs_core::{Result, Segment};

/// Roughly what sorting costs for each entry and each doubling of the list, in nanoseconds.
const SORT_STEP_NS: u128 = 2;

#[derive(Default)]
pub struct Entries {
    /// None is empty.
    pub list: Vec<Segment>,
    /// Their sum, or `usize::MAX` if that is more.
    pub bytes: usize,
}

impl Entries {
    /// Starts again with `entry(0)` to `entry(count - 1)`.
    #[inline]
    pub fn collect(&mut self, count: usize, mut entry: impl FnMut(usize) -> Result<Segment>) -> Result<()> {
        self.list.clear();
        self.bytes = 0;
        reserve(&mut self.list, count)?;
        let room = &mut self.list.spare_capacity_mut()[..count];
        let (mut run, mut len, mut bytes) = (Segment::default(), 0, 0usize);
        for index in 0..count {
            let next = entry(index)?;
            bytes = bytes.saturating_add(next.len);
            if next.len == 0 {
                continue;
            }
            if len == 0 || !join(&mut run, &next) {
                (run, len) = (next, len + 1);
            }
            room[len - 1].write(run);
        }
        // SAFETY: each step of `len` was followed by a write of that element.
        unsafe { self.list.set_len(len) };
        self.bytes = bytes;
        Ok(())
    }

    /// Sorts by remote offset and merges again, if the ranges that this is likely to save cost more than the sort.
    ///
    /// The chance that an entry has a remote neighbour is about the share of their span that the entries cover.
    pub fn sort_if_it_pays(&mut self, request_cost_ns: u32) {
        let sort_cost = SORT_STEP_NS * u128::from(self.list.len().max(1).ilog2());
        if self.list.len() < 2 || u128::from(request_cost_ns) <= sort_cost {
            return;
        }
        let widen = |(low, high): (u64, u64), e: &Segment| (low.min(e.remote), high.max(e.remote + e.len as u64));
        let (low, high) = self.list.iter().fold((u64::MAX, 0), widen);
        if self.bytes as u128 * u128::from(request_cost_ns) > u128::from(high - low) * sort_cost {
            self.list.sort_unstable_by_key(|entry| entry.remote);
            self.list.dedup_by(|next, run| join(run, next));
        }
    }
}

/// Lengthens `run` by `next`, if that follows it on both sides.
#[inline]
fn join(run: &mut Segment, next: &Segment) -> bool {
    let follows = run.local + run.len == next.local && run.remote + run.len as u64 == next.remote;
    run.len += if follows { next.len } else { 0 };
    follows
}
