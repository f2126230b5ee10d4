//! The operations of one context that go through the engine.
//!
//! Short puts and gets are staged and collected, so that thousands become one operation and a few system calls.
//! Providers keep no order, so whatever must follow something else waits for the context to be idle.

use crate::{ending::OrFatal, rma::copy, runtime::runtime, symmetric::Place};
use farside::{Atomic, Context, Engine, Memory, MemoryKind, Region, Result, Width};
use std::ptr::{self, NonNull};

/// The staging buffer. Once it is used up, the context waits for all that is in it.
const STAGE: usize = 1 << 20;
/// Up to this many bytes, staging costs less than registering, or than waiting until the source may be reused.
const STAGED: usize = 256 << 10;
/// Up to this many bytes, staging costs less than an operation of their own.
const COLLECTED: usize = 2 << 10;
/// What has been collected goes out at this weight, which is about its bytes on a wire.
const BATCH: usize = 64 << 10;
const BLOCK_WEIGHT: usize = 16;
const OPERATION_WEIGHT: usize = 512;
/// After this many operations the context waits for all, which bounds its memory and the delay of a signal.
const OPERATIONS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Put,
    Get,
}

pub struct Outbox {
    context: Context,
    /// Made on first use.
    stage: Option<Region>,
    staged: usize,
    /// Staged blocks that the context has yet to be given.
    blocks: Vec<Block>,
    /// Of all that came since the context last made progress.
    weight: usize,
    /// Since it was last empty.
    operations: usize,
    /// Where staged gets go once they have come: the offset, the address and the length.
    arrivals: Vec<(usize, usize, usize)>,
    /// The program's private memory that operations use.
    borrowed: Vec<Region>,
    /// Atomics that follow everything before them.
    signals: Vec<(Place, Atomic)>,
}

struct Block {
    way: Way,
    place: Place,
    staged_at: usize,
    len: usize,
}

impl Block {
    /// Blocks that have this in common can be one operation.
    fn kind(&self) -> (usize, usize, Way, bool) {
        (self.place.pe, self.place.segment.number, self.way, self.may_be_flag())
    }

    /// A PE that waits for a word may change it at once, so it must be stored whole and once. Neither a longer copy
    /// nor the kernel, which receives long blocks and whatever is among them, promises that.
    fn may_be_flag(&self) -> bool {
        self.way == Way::Put && self.len <= size_of::<u64>()
    }

    fn joins(&self, next: &Self) -> bool {
        self.kind() == next.kind() && self.place.offset + self.len == next.place.offset && !self.may_be_flag()
    }
}

impl Outbox {
    pub fn new(engine: &Engine) -> Result<Self> {
        let mut context = engine.context()?;
        context.on_completion(|_, token, old| {
            let (old, fetch) = (old.or_fatal(), ptr::with_exposed_provenance_mut::<u8>((token >> 1) as usize));
            // SAFETY: `atomic` made the token of an address that stays valid until now, and of the word's width.
            unsafe {
                match token & 1 {
                    0 => fetch.cast::<u32>().write_unaligned(old as u32),
                    _ => fetch.cast::<u64>().write_unaligned(old),
                }
            }
        });
        let (blocks, arrivals, borrowed, signals) = Default::default();
        Ok(Self { context, stage: None, staged: 0, blocks, weight: 0, operations: 0, arrivals, borrowed, signals })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.operations == 0 && self.blocks.is_empty()
    }

    /// Starts copying `len` bytes, which is not 0, between `local` and `place`. With `prompt`, it prefers to be done
    /// with the source of a put at once. Returns whether it still uses `local`.
    ///
    /// # Safety
    /// `local` is valid for as long as it is used, which is at most until the outbox is empty.
    #[inline]
    pub unsafe fn copy(&mut self, way: Way, local: *mut u8, place: Place, len: usize, prompt: bool) -> bool {
        let in_place = len > if prompt && way == Way::Put { STAGED } else { COLLECTED };
        // SAFETY: the caller's promise.
        if in_place && unsafe { self.copy_in_place(way, local, place, len) } {
            return true;
        }
        for done in (0..len).step_by(STAGED) {
            // SAFETY: the caller's promise.
            unsafe { self.stage(way, local.add(done), place.moved(done as isize), STAGED.min(len - done)) };
        }
        way == Way::Get
    }

    /// As [`Outbox::copy`] with no staging. Returns false if `local` is not worth registering, or cannot be.
    unsafe fn copy_in_place(&mut self, way: Way, local: *mut u8, place: Place, len: usize) -> bool {
        let (runtime, pe) = (runtime(), place.pe);
        let local = match (runtime.locate(local, len), NonNull::new(local)) {
            (Some((segment, offset)), _) => (segment.region.local(), offset),
            (None, Some(start)) if len > STAGED => {
                // SAFETY: the caller's promise, and the region goes when the outbox is empty.
                let memory = unsafe { Memory::borrowed(start, len, MemoryKind::Host, way == Way::Get, ()) };
                let Ok(region) = runtime.job.engine().register(memory) else { return false };
                (&*self.borrowed.push_mut(region), 0)
            }
            (None, _) => return false,
        };
        let peer = runtime.job.peer(pe).or_fatal();
        let remote = (place.segment.region.remote(pe).or_fatal(), place.offset as u64);
        match way {
            Way::Put => self.context.put(peer, local, remote, len, None).or_fatal(),
            Way::Get => self.context.get(peer, local, remote, len, None).or_fatal(),
        }
        self.operations += 1;
        self.weigh(OPERATION_WEIGHT + len);
        true
    }

    #[inline]
    unsafe fn stage(&mut self, way: Way, local: *mut u8, place: Place, len: usize) {
        if len > STAGE - self.staged {
            self.drain();
        }
        let open = || Memory::private(STAGE).and_then(|memory| runtime().job.engine().register(memory)).or_fatal();
        let (stage, staged_at) = (self.stage.get_or_insert_with(open).as_ptr(), self.staged);
        match way {
            // SAFETY: the caller's promise, and this part of the stage is free.
            Way::Put => unsafe { copy(local, stage.add(staged_at), len) },
            Way::Get => self.arrivals.push((staged_at, local.expose_provenance(), len)),
        }
        self.staged += len;
        let block = Block { way, place, staged_at, len };
        match self.blocks.last_mut() {
            Some(last) if last.joins(&block) => last.len += len,
            _ => self.blocks.push(block),
        }
        self.weigh(BLOCK_WEIGHT + len);
    }

    /// Starts `atomic`. Unless `fetch` is null, the old value goes there.
    ///
    /// # Safety
    /// `fetch` is null, or valid until the outbox is empty.
    pub unsafe fn atomic(&mut self, place: Place, atomic: Atomic, fetch: *mut u8) {
        let token = (fetch.expose_provenance() as u64) << 1 | u64::from(atomic.width == Width::U64);
        self.post(place, atomic, (!fetch.is_null()).then_some(token));
        self.weigh(OPERATION_WEIGHT);
    }

    /// Carries `atomic` out once all that came before it is done.
    pub fn signal(&mut self, place: Place, atomic: Atomic) {
        self.signals.push((place, atomic));
        self.operations += 1;
        self.weigh(BLOCK_WEIGHT);
    }

    fn post(&mut self, Place { segment, offset, pe }: Place, atomic: Atomic, token: Option<u64>) {
        let (peer, remote) = (runtime().job.peer(pe).or_fatal(), segment.region.remote(pe).or_fatal());
        self.context.atomic(peer, (remote, offset as u64), atomic, token).or_fatal();
        self.operations += 1;
    }

    #[inline]
    fn weigh(&mut self, weight: usize) {
        self.weight += weight;
        if self.operations >= OPERATIONS {
            self.drain();
        } else if self.weight >= BATCH {
            self.advance();
        }
    }

    fn post_blocks(&mut self) {
        let Some(stage) = &self.stage else { return };
        self.blocks.sort_by_key(Block::kind);
        for run in self.blocks.chunk_by(|a, b| a.kind() == b.kind()) {
            let Block { way, place: Place { segment, pe, .. }, .. } = run[0];
            let (peer, remote) = (runtime().job.peer(pe).or_fatal(), segment.region.remote(pe).or_fatal());
            let blocks = run.iter().map(|block| (block.staged_at, block.place.offset as u64, block.len));
            match way {
                Way::Put => self.context.put_blocks(peer, stage, remote, blocks, None).or_fatal(),
                Way::Get => self.context.get_blocks(peer, stage, remote, blocks, None).or_fatal(),
            }
            self.operations += 1;
        }
        self.blocks.clear();
    }

    /// Gets everything under way, and takes in what is done, without blocking. Returns whether anything happened.
    pub fn advance(&mut self) -> bool {
        self.post_blocks();
        self.weight = 0;
        let mut moved = self.context.progress();
        while self.context.is_idle() && self.operations > 0 {
            self.context.flush().or_fatal();
            let stage = self.stage.as_ref().map_or(ptr::null_mut(), Region::as_ptr);
            for (staged_at, address, len) in self.arrivals.drain(..) {
                // SAFETY: the get is done, and its caller keeps the destination valid until now.
                unsafe { copy(stage.add(staged_at), ptr::with_exposed_provenance_mut(address), len) };
            }
            self.borrowed.clear();
            (self.staged, self.operations, moved) = (0, 0, true);
            if !self.signals.is_empty() {
                std::mem::take(&mut self.signals)
                    .into_iter()
                    .for_each(|(place, atomic)| self.post(place, atomic, None));
                self.context.progress();
            }
        }
        moved
    }

    /// Waits until it is empty. Peers may be waiting likewise, so it serves them meanwhile.
    pub fn drain(&mut self) {
        let emptied = |outbox: &mut Self| {
            outbox.advance();
            outbox.is_empty()
        };
        // Our own requests go out first.
        self.advance();
        while !self.is_empty() && !runtime().job.engine().serve_until(|| emptied(self)).or_fatal() {
            self.context.wait(None);
        }
    }
}
