//! Tells a buffer that is used over and over, and so is in cache, from memory that is streamed through.

use farside_verbs_core::sync::lock;
use std::{collections::VecDeque, sync::Mutex};

/// A smaller destination is always kept in cache.
const BULK: usize = 1 << 20;
/// How much of the latest destinations is taken to be still in cache.
const CACHED: usize = 8 << 20;

/// A region's key or address, and the offset at which a transfer's first entry lands.
pub type Place = (u64, u64);

/// The latest large destinations, each with its transfer's bytes.
pub struct Recent(Mutex<VecDeque<(Place, usize)>>);

impl Recent {
    pub fn new() -> Self {
        Self(Mutex::new(VecDeque::with_capacity(CACHED / BULK)))
    }

    /// Notes a transfer, and returns whether its stores had best go around the cache.
    #[inline]
    pub fn is_cold(&self, bytes: usize, place: impl FnOnce() -> Place) -> bool {
        bytes >= BULK && !self.note(bytes, place())
    }

    fn note(&self, bytes: usize, place: Place) -> bool {
        let mut latest = lock(&self.0);
        let was_there = latest.iter().position(|(known, _)| *known == place).and_then(|at| latest.remove(at)).is_some();
        while !latest.is_empty() && latest.iter().map(|(_, bytes)| bytes).sum::<usize>() > CACHED.saturating_sub(bytes)
        {
            latest.pop_front();
        }
        latest.extend((bytes <= CACHED).then_some((place, bytes)));
        was_there && bytes <= CACHED
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_warm_until_a_cache_full_has_gone_elsewhere() {
        let recent = Recent::new();
        let cold = |bytes, at| recent.is_cold(bytes, || (1, at));
        assert!(!cold(BULK - 1, 0));
        assert_eq!([0, 1, 0, 1].map(|at| cold(CACHED / 2, at)), [true, true, false, false]);
        assert_eq!([2, 0, 1].map(|at| cold(CACHED / 2, at)), [true; 3]);
        assert_eq!([1, 1].map(|at| cold(CACHED + 1, at)), [true; 2]);
    }
}
