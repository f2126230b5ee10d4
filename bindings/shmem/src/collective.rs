//! The collectives that synchronize and move data, each in a logarithmic number of steps.
//!
//! Short data travels in messages. Long data is fetched by whoever needs it, once a message has said that it is ready.

use crate::{
    context::CtxHandle,
    ending,
    outbox::Way,
    reduce::{Operator, Or},
    ring::MESSAGE,
    rma::{self, Return, Steps, Strided},
    runtime::{lock, runtime},
    team::Team,
};
use std::{
    collections::BTreeMap,
    ffi::c_int,
    iter, ptr, slice,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

/// The most bytes that travel in messages. Relaxed: it is settled during start-up.
static SHORT: AtomicUsize = AtomicUsize::new(MESSAGE);
/// On a network, the round trips that messages save are worth more than their extra copies for longer.
const SHORT_ON_NETWORK: usize = 128 << 10;

/// The bytes of each team's short broadcasts since it last waited for them, and what each call adds.
static UNANSWERED: Mutex<BTreeMap<(u64, [usize; 3]), usize>> = Mutex::new(BTreeMap::new());
const MESSAGE_WEIGHT: usize = 1 << 10;
const MOST_UNANSWERED: usize = 4 << 20;

pub fn is_short(len: usize) -> bool {
    len <= SHORT.load(Ordering::Relaxed)
}

/// Collective: has every PE agree on what is short.
pub fn tune(world: &Team) {
    let mut networked = u8::from(runtime().mail.neighbour(world.pe(world.me + 1)).is_none());
    let flag = &raw mut networked;
    // SAFETY: a short reduction needs no symmetric memory.
    unsafe { world.reduce(flag, flag, 1, Operator::of::<u8, Or>()) };
    if networked != 0 {
        SHORT.store(SHORT_ON_NETWORK, Ordering::Relaxed);
    }
}

/// Room for some bytes of any type.
pub struct Scratch(Vec<u128>);

impl Scratch {
    pub fn new(len: usize) -> Self {
        Self(Vec::with_capacity(len.div_ceil(size_of::<u128>())))
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// The powers of two below `limit`.
pub fn doublings(limit: usize) -> impl Iterator<Item = usize> {
    iter::successors(Some(1), |distance| Some(2 * distance)).take_while(move |distance| *distance < limit)
}

/// What the algorithms are made of. Members are numbered round and round.
impl Team {
    #[inline]
    pub fn pe(&self, member: usize) -> usize {
        let member = if member < self.size() { member } else { member % self.size() };
        self.members.get(member).expect("it is below the size")
    }

    pub unsafe fn send(&self, to: usize, bytes: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(bytes, len) } };
        runtime().mail.send(self.pe(to), self.tag, bytes);
    }

    pub unsafe fn receive(&self, from: usize, buffer: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        let buffer = if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(buffer, len) } };
        runtime().mail.receive(self.pe(from), self.tag, buffer);
    }

    pub fn tell(&self, member: usize) {
        // SAFETY: there are no bytes.
        unsafe { self.send(member, ptr::null(), 0) }
    }

    pub fn hear(&self, member: usize) {
        // SAFETY: there are no bytes.
        unsafe { self.receive(member, ptr::null_mut(), 0) }
    }

    pub unsafe fn fetch(&self, from: usize, dest: *mut u8, source: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { rma::get(CtxHandle::DEFAULT, dest, source, len, self.pe(from) as c_int, Return::Done) }
    }
}

impl Team {
    /// By dissemination.
    pub fn sync(&self) {
        // Exit handlers free symmetric memory after `shmem_global_exit`, when the other PEs have gone.
        if ending::is_ending() {
            return;
        }
        for distance in doublings(self.size()) {
            self.tell(self.me + distance);
            self.hear(self.me + self.size() - distance);
        }
    }

    pub fn barrier(&self) {
        runtime().contexts.default.quiet();
        self.sync();
    }

    /// Down a binomial tree. The root's own `dest` changes only with `to_root`.
    pub unsafe fn broadcast(&self, dest: *mut u8, source: *const u8, len: usize, root: c_int, to_root: bool) {
        let size = self.size();
        if root as usize >= size {
            fatal!("the root of a broadcast is PE {root}, but there are only {size} PEs in it");
        }
        let (root, rank) = (root as usize, (self.me + size - root as usize) % size);
        let children = || doublings(size - rank).filter(|distance| *distance > rank).map(|distance| self.me + distance);
        let held_by = |rank| if rank == 0 { source } else { dest.cast_const() };
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(parent) = rank.checked_ilog2().map(|bit| rank - (1 << bit)) {
                if is_short(len) {
                    self.receive(root + parent, dest, len);
                } else {
                    self.hear(root + parent);
                    self.fetch(root + parent, dest, held_by(parent), len);
                    self.tell(root + parent);
                }
            }
            children().for_each(|child| self.send(child, held_by(rank), if is_short(len) { len } else { 0 }));
            if rank == 0 && to_root && len > 0 && !ptr::eq(dest, source) {
                dest.copy_from(source, len);
            }
        }
        children().filter(|_| !is_short(len)).for_each(|child| self.hear(child));
        if is_short(len) && SHORT.load(Ordering::Relaxed) == SHORT_ON_NETWORK && self.has_run_ahead(len) {
            self.sync();
        }
    }

    /// Counts a broadcast that nothing answers, and says when the root must wait for the others: unlike a ring, the
    /// courier holds any number of messages. Every member counts alike.
    fn has_run_ahead(&self, len: usize) -> bool {
        let mut counts = lock(&UNANSWERED);
        let count = counts.entry(self.key()).or_default();
        *count = Some(*count + len + MESSAGE_WEIGHT).filter(|count| *count < MOST_UNANSWERED).unwrap_or(0);
        *count == 0
    }

    /// Active sets may share a tag.
    fn key(&self) -> (u64, [usize; 3]) {
        (self.tag, [self.pe(0), self.pe(1), self.size()])
    }

    /// The team's last collective.
    pub fn disband(&self) {
        lock(&UNANSWERED).remove(&self.key());
        self.sync();
    }

    pub unsafe fn fcollect(&self, dest: *mut u8, source: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.gather(dest, source, |member| member * len, is_short(len.saturating_mul(self.size()))) }
    }

    pub unsafe fn collect(&self, dest: *mut u8, source: *const u8, len: usize) {
        let mut offsets = vec![0; 1 + self.size()];
        let lens = offsets[1..].as_mut_ptr().cast();
        // SAFETY: there is room for each member's length, and the rest is the caller's promise.
        unsafe {
            self.gather(lens, (&raw const len).cast(), |member| member * size_of::<usize>(), true);
            (1..offsets.len())
                .for_each(|member| offsets[member] = usize::saturating_add(offsets[member], offsets[member - 1]));
            self.gather(dest, source, |member| offsets[member], is_short(offsets[self.size()]));
        }
    }

    /// Bruck's allgather, in place. Member `m` has the bytes of `dest` from `offset(m)` to `offset(m + 1)`.
    unsafe fn gather(&self, dest: *mut u8, source: *const u8, offset: impl Fn(usize) -> usize, short: bool) {
        let (me, size) = (self.me, self.size());
        // The bytes of `count` members from `first`: two runs if they wrap.
        let runs = |first: usize, count: usize| {
            let runs = [(first, size.min(first + count)), (0, (first + count).saturating_sub(size))];
            let runs = runs.map(|(first, end)| (dest.wrapping_add(offset(first)), offset(end) - offset(first)));
            runs.into_iter().filter(|(_, len)| *len > 0)
        };
        // SAFETY: the caller's promise.
        unsafe {
            runs(me, 1).for_each(|(at, len)| at.copy_from(source, len));
            for distance in doublings(size) {
                let (to, from, count) = (me + size - distance, (me + distance) % size, distance.min(size - distance));
                if short {
                    runs(me, count).for_each(|(at, len)| self.send(to, at, len));
                    runs(from, count).for_each(|(at, len)| self.receive(from, at, len));
                } else {
                    self.tell(to);
                    self.hear(from);
                    runs(from, count).for_each(|(at, len)| self.fetch(from, at, at, len));
                }
            }
        }
        if !short {
            self.sync();
        }
    }

    /// `block` is the first of the blocks, which follow each other on both sides.
    pub unsafe fn alltoall(&self, block: Strided) {
        let (me, size, Strided { dest, source, count, .. }) = (self.me, self.size(), block);
        match block.len().saturating_mul(size) {
            0 => return,
            // SAFETY: the caller's promise.
            len if is_short(len) => return unsafe { self.alltoall_short(block) },
            _ => {}
        }
        self.sync();
        // Starting with the next member spreads the load, and leaves our own block until the others are under way.
        for from in (1..=size).map(|distance| (me + distance) % size) {
            let block = Strided { dest: dest.from(from * count), source: source.from(me * count), ..block };
            let pe = self.pe(from) as c_int;
            // SAFETY: the caller's promise. Every PE is copying, so the engine's copy threads would find no core.
            unsafe {
                if block.copy_if_mapped(CtxHandle::DEFAULT, Way::Get, pe).is_some() {
                    block.transfer(CtxHandle::DEFAULT, Way::Get, pe, Return::Early);
                }
            }
        }
        self.barrier();
    }

    /// Bruck's: the block for the member `n` places on is forwarded once for each bit of `n`.
    unsafe fn alltoall_short(&self, block: Strided) {
        let (me, size, len, Strided { dest, source, count, .. }) = (self.me, self.size(), block.len(), block);
        let mut scratch = Scratch::new((size + size / 2) * len);
        let held = Steps { start: scratch.start(), step: block.size as isize };
        let parcel = held.at(size * count);
        // SAFETY: the caller's promise, and at most half of the blocks move at once.
        unsafe {
            for n in 0..size {
                Strided { dest: held.from(n * count), source: source.from((me + n) % size * count), ..block }.copy();
            }
            for distance in doublings(size) {
                let moving =
                    || (0..size).filter(|n| n & distance != 0).map(|n| held.at(n * count)).zip((0..).step_by(len));
                let total = moving().count() * len;
                moving().for_each(|(block, at)| rma::copy(block, parcel.add(at), len));
                self.send(me + distance, parcel, total);
                self.receive(me + size - distance, parcel, total);
                moving().for_each(|(block, at)| rma::copy(parcel.add(at), block, len));
            }
            for n in 0..size {
                Strided { dest: dest.from((me + size - n) % size * count), source: held.from(n * count), ..block }
                    .copy();
            }
        }
    }
}
