//! Work requests: what the planner hands to a provider.

use crate::{Atomic, Memory, RemoteKey};

/// The longest write that a send is chained to. It is eight times this on a provider with
/// [`Addressing::Software`](crate::Addressing::Software) and no immediates.
pub const MAX_CHAINED: usize = 32 << 10;

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The local address, with its provenance exposed.
    pub local: usize,
    /// The remote address: an offset into the remote memory plus [`RemoteKey::base`].
    pub remote: u64,
    /// The length; never 0.
    pub len: usize,
}

/// What a piece of [`Work`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Copies the segments to the peer. It completes once the bytes are in the peer's memory.
    Write,
    /// As `Write`, and then delivers the value as if by a chained send.
    WriteImmediate(u32),
    /// Copies the segments from the peer. It completes once the bytes are in ours.
    Read,
    /// Operates on the word at the one segment's remote address, and completes with its old value.
    Atomic(Atomic),
    /// Delivers the local bytes of the one segment, which are host memory and **not registered**.
    ///
    /// Sends on one link arrive in order, and after one fails no later one succeeds.
    /// One completes once the peer's queue is sure to report it, from
    /// [`poll`](crate::Queue::poll) or at the latest from [`close`](crate::Queue::close).
    Send {
        /// The work just before this is a write within the limit that [`MAX_CHAINED`] gives, on this link unless it has completed.
        /// Deliver the message only after all of that write has landed, and only if the write's bytes were read before
        /// the link was closed. If the write failed, deliver neither this nor any later send, and break the link.
        chained: bool,
    },
}

/// One work request, already checked and within the domain's [`Caps`](crate::Caps).
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Names the work in its [`Completion`](crate::Completion). Unique among a queue's unretired work, and below 2^62,
    /// so that a provider may mark its own receives with the top bits.
    pub id: u64,
    /// What to do.
    pub op: Op,
    /// Whether success needs a completion. A provider may always give one, and must on failure.
    pub signalled: bool,
    /// The work is part of a transfer too large to be worth keeping in cache; or a send that may complete a little late.
    pub bulk: bool,
    /// It names GPU memory that the provider cannot reach, so a provider never gets it. Its remote key is the software
    /// target's, and its local key is the address of its [`Memory`].
    pub staged: bool,
    /// From [`Registration::local_key`](crate::Registration::local_key); 0 for sends, atomics and software providers.
    pub local_key: u64,
    /// The remote memory; null for a send.
    pub remote: *const RemoteKey,
    /// At least one segment.
    pub segments: *const [Segment],
    /// The sum of the segments' lengths.
    pub bytes: usize,
}

// SAFETY: the pointers are only followed through the `unsafe` methods below, and lead to data that is `Sync`.
unsafe impl Send for Work {}

impl Work {
    /// The segments.
    ///
    /// # Safety
    /// The work was given to [`Queue::post`](crate::Queue::post), and `'a` ends before it is retired.
    #[inline]
    pub unsafe fn segments<'a>(&self) -> &'a [Segment] {
        // SAFETY: `post` requires that the segments stay in place for that long.
        unsafe { &*self.segments }
    }

    /// The local memory.
    ///
    /// # Safety
    /// As [`Work::segments`], and the work is staged.
    pub unsafe fn memory<'a>(&self) -> &'a Memory {
        // SAFETY: `post` requires that the memory stays in place for that long.
        unsafe { &*std::ptr::with_exposed_provenance(self.local_key as usize) }
    }

    /// The key of the remote memory.
    ///
    /// # Safety
    /// As [`Work::segments`], and the work is not a send.
    #[inline]
    pub unsafe fn remote<'a>(&self) -> &'a RemoteKey {
        // SAFETY: `post` requires that the key stays in place for that long.
        unsafe { &*self.remote }
    }
}
