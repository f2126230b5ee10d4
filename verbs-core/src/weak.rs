//! Keeping track of things without keeping them alive.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

/// Weak references by number. It forgets the dead ones as it grows, so its size follows that of the live ones.
pub struct WeakMap<T: ?Sized> {
    entries: BTreeMap<u64, Weak<T>>,
    prune_at: usize,
}

impl<T: ?Sized> WeakMap<T> {
    /// An empty map.
    pub const fn new() -> Self {
        Self { entries: BTreeMap::new(), prune_at: 0 }
    }

    /// Notes `value` under `key`, in place of whatever had that.
    pub fn insert(&mut self, key: u64, value: &Arc<T>) {
        if self.entries.len() >= self.prune_at {
            self.entries.retain(|_, entry| entry.strong_count() > 0);
            self.prune_at = 2 * self.entries.len() + 8;
        }
        self.entries.insert(key, Arc::downgrade(value));
    }

    /// Notes `value` after all the others.
    pub fn push(&mut self, value: &Arc<T>) {
        self.insert(self.entries.last_key_value().map_or(0, |(last, _)| last + 1), value);
    }

    /// What is under `key`, if it is alive.
    pub fn get(&self, key: u64) -> Option<Arc<T>> {
        self.entries.get(&key)?.upgrade()
    }

    /// Those that are alive, in the order of their keys.
    pub fn live(&self) -> impl Iterator<Item = Arc<T>> {
        self.entries.values().filter_map(Weak::upgrade)
    }

    /// Whether nothing was ever noted.
    pub fn is_unused(&self) -> bool {
        self.entries.is_empty()
    }
}

impl<T: ?Sized> Default for WeakMap<T> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dead_are_forgotten_and_the_live_keep_their_order() {
        let (mut map, mut kept) = (WeakMap::new(), Vec::new());
        for value in (0..10_000).map(Arc::new) {
            map.push(&value);
            kept.extend((*value % 1000 == 0).then_some(value));
            assert!(map.entries.len() <= 2 * kept.len() + 8);
        }
        assert!(map.live().eq(kept));
    }
}
