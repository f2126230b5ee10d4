//! Bounds the bytes that one side of a session has sent and the other has not yet consumed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Both directions' accounts. All orderings are relaxed: each count stands alone and guards no other memory.
#[derive(Debug, Default)]
pub struct Credit {
    /// Ours at the peer.
    spent: AtomicU64,
    /// The peer's here.
    held: AtomicU64,
    /// Consumed here, and not yet given back.
    owed: AtomicU64,
}

impl Credit {
    /// A sender waits while this many bytes of its are unconsumed.
    pub const WINDOW: u64 = 64 << 20;

    /// Spends `bytes`, unless the window is full.
    pub fn try_spend(&self, bytes: u64) -> bool {
        self.spent.fetch_update(Relaxed, Relaxed, |spent| (spent < Self::WINDOW).then_some(spent + bytes)).is_ok()
    }

    /// Takes back `bytes` that were consumed, or may never have arrived.
    pub fn refund(&self, bytes: u64) {
        let _ = self.spent.fetch_update(Relaxed, Relaxed, |spent| Some(spent.saturating_sub(bytes)));
    }

    /// Counts `bytes` that arrived. It refuses a peer that is far past its window; an honest one can be a little past
    /// it, because it takes back what it is unsure of.
    pub fn try_hold(&self, bytes: u64) -> bool {
        self.held.fetch_update(Relaxed, Relaxed, |held| (held < 4 * Self::WINDOW).then_some(held + bytes)).is_ok()
    }

    /// Counts `bytes` as consumed, and returns an amount to give back once that is worth a message.
    pub(crate) fn consume(&self, bytes: u64) -> Option<u64> {
        self.held.fetch_sub(bytes, Relaxed);
        (self.owed.fetch_add(bytes, Relaxed) + bytes >= Self::WINDOW / 16).then(|| self.owed.swap(0, Relaxed))
    }
}
