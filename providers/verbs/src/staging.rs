//! Registered room for sends too long to go inline, and for the results of atomics.
//!
//! It grows with what one link has in flight, which its depth bounds. Most links never need any.

use crate::{key::Key, port::Port, receiver::MAX_SEND};
use farside_verbs_core::Result;
use std::{collections::VecDeque, sync::Arc};

/// The slots, of [`MAX_SEND`] bytes each, in one registration.
const BLOCK: usize = 32;

#[derive(Default)]
pub struct Staging {
    blocks: Vec<Key>,
    free: Vec<usize>,
    /// Each slot in use, after the number of its request; oldest first.
    taken: VecDeque<(usize, usize)>,
}

impl Staging {
    /// A slot for the request with that `number`, as a key and an offset.
    pub fn take(&mut self, port: &Arc<Port>, number: usize) -> Result<(&Key, usize)> {
        if self.free.is_empty() {
            self.blocks.push(Key::private(port, BLOCK * MAX_SEND)?);
            self.free.extend((self.blocks.len() - 1) * BLOCK..self.blocks.len() * BLOCK);
        }
        let slot = self.free.pop().expect("a block was just added");
        self.taken.push_back((number, slot));
        Ok(self.place(slot))
    }

    /// Frees the slots of the requests up to `number`. Returns the last of them, which keeps its bytes for now.
    #[inline]
    pub fn release(&mut self, number: usize) -> Option<(&Key, usize)> {
        let mut last = None;
        while let Some((_, slot)) = self.taken.pop_front_if(|(owner, _)| *owner <= number) {
            self.free.push(slot);
            last = Some(slot);
        }
        last.map(|slot| self.place(slot))
    }

    fn place(&self, slot: usize) -> (&Key, usize) {
        (&self.blocks[slot / BLOCK], slot % BLOCK * MAX_SEND)
    }
}
