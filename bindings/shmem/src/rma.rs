//! Puts and gets.

use crate::{amo, context::CtxHandle, outbox::Way, runtime::runtime, symmetric::Place};
use farside::AtomicOp;
use std::{ffi::c_int, mem::MaybeUninit};

/// From this many bytes, the engine's copy threads repay waking them.
const HELPED: usize = 1 << 20;
/// From this many, the engine is faster even alone, because its stores go around the cache.
const STREAMED: usize = 16 << 20;

/// When a routine returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Return {
    /// Once it is done with the local buffer.
    Done,
    /// At once. It is complete after the next quiet.
    Early,
}

/// The size of `count` values. An absurd one stays absurd, and is then found not to be symmetric.
#[inline]
pub fn bytes<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>())
}

/// As `memmove`, but it stores a word once, so that a PE which waits for the word may change it at once.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    #[inline(always)]
    unsafe fn word<T>(from: *const u8, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<MaybeUninit<T>>().write_unaligned(from.cast::<MaybeUninit<T>>().read_unaligned()) }
    }
    // SAFETY: the caller's promise.
    unsafe {
        match len {
            8 => word::<u64>(from, to),
            4 => word::<u32>(from, to),
            2 => word::<u16>(from, to),
            1 => word::<u8>(from, to),
            _ => to.copy_from(from, len),
        }
    }
}

#[inline(always)]
unsafe fn transfer(ctx: CtxHandle, way: Way, local: *mut u8, place: Place, len: usize, when: Return) {
    // SAFETY: the caller's promise, and the place is `len` bytes long.
    unsafe {
        match (place.mapped().filter(|_| len < HELPED || !is_helped(local, place, len)), way) {
            (Some(far), Way::Put) => copy(local, far, len),
            (Some(far), Way::Get) => copy(far, local, len),
            (None, _) => post(ctx, way, local, place, len, when),
        }
    }
}

/// Whether a long copy of mapped memory had better go through the engine.
fn is_helped(local: *mut u8, place: Place, len: usize) -> bool {
    let runtime = runtime();
    place.pe != runtime.me && (len >= STREAMED || (runtime.has_helpers && runtime.locate(local, len).is_some()))
}

#[inline(never)]
unsafe fn post(ctx: CtxHandle, way: Way, local: *mut u8, place: Place, len: usize, when: Return) {
    let blocking = when == Return::Done;
    // SAFETY: the caller keeps `local` valid until this returns if it blocks, and otherwise until the next quiet.
    unsafe {
        ctx.get().post(blocking, |outbox| {
            if outbox.copy(way, local, place, len, blocking) && blocking {
                outbox.drain();
            }
        });
    }
}

#[inline(never)]
pub unsafe fn put(ctx: CtxHandle, dest: *mut u8, source: *const u8, len: usize, pe: c_int, when: Return) {
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe { transfer(ctx, Way::Put, source.cast_mut(), Place::new(ctx, dest, len, pe), len, when) }
    }
}

#[inline(never)]
pub unsafe fn get(ctx: CtxHandle, dest: *mut u8, source: *const u8, len: usize, pe: c_int, when: Return) {
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe {
            match Place::source(ctx, source, len, pe) {
                Some(place) => transfer(ctx, Way::Get, dest, place, len, when),
                None => copy(source, dest, len),
            }
        }
    }
}

#[inline(never)]
pub unsafe fn p<T>(ctx: CtxHandle, dest: *mut T, mut value: T, pe: c_int) {
    let (value, len) = ((&raw mut value).cast(), size_of::<T>());
    // SAFETY: the caller's promise.
    unsafe { transfer(ctx, Way::Put, value, Place::new(ctx, dest.cast(), len, pe), len, Return::Done) }
}

#[inline(never)]
pub unsafe fn g<T>(ctx: CtxHandle, source: *const T, pe: c_int) -> T {
    let (mut value, len) = (MaybeUninit::<T>::uninit(), size_of::<T>());
    // SAFETY: the caller's promise, and the get fills the value.
    unsafe {
        let Some(place) = Place::source(ctx, source.cast(), len, pe) else { return source.read_unaligned() };
        transfer(ctx, Way::Get, value.as_mut_ptr().cast(), place, len, Return::Done);
        value.assume_init()
    }
}

#[inline(never)]
pub unsafe fn put_signal(
    ctx: CtxHandle,
    dest: *mut u8,
    source: *const u8,
    len: usize,
    (word, value, op): (*mut u64, u64, c_int),
    pe: c_int,
    when: Return,
) {
    let op = match op {
        0 => AtomicOp::Swap,
        1 => AtomicOp::Add,
        _ => fatal!("{op} is no signal operation; use SHMEM_SIGNAL_SET or SHMEM_SIGNAL_ADD"),
    };
    // SAFETY: the caller's promise.
    unsafe {
        if len == 0 || Place::new(ctx, dest, len, pe).mapped().is_some() {
            put(ctx, dest, source, len, pe, Return::Done);
            if len >= HELPED {
                ctx.fence();
            }
            amo::apply(ctx, word, op, value, pe);
        } else {
            put(ctx, dest, source, len, pe, when);
            let place = amo::place(ctx, word, pe);
            ctx.get().post(when == Return::Done, |outbox| outbox.signal(place, amo::atomic(op, value)));
        }
    }
}

/// Elements at even steps on both sides of a copy.
#[derive(Clone, Copy)]
pub struct Strided {
    pub dest: Steps,
    pub source: Steps,
    /// The size of an element.
    pub size: usize,
    pub count: usize,
}

#[derive(Clone, Copy)]
pub struct Steps {
    pub start: *mut u8,
    /// In bytes.
    pub step: isize,
}

impl Steps {
    #[inline]
    pub fn at(self, index: usize) -> *mut u8 {
        self.start.wrapping_offset(self.step.wrapping_mul(index as isize))
    }

    /// The steps from the element at `index`.
    pub fn from(self, index: usize) -> Self {
        Self { start: self.at(index), ..self }
    }
}

impl Strided {
    #[inline]
    pub fn new<T>(dest: *mut T, dst: isize, source: *const T, sst: isize, count: usize) -> Self {
        let size = size_of::<T>();
        let steps = |start: *const T, stride: isize| Steps {
            start: start.cast_mut().cast(),
            step: stride.saturating_mul(size as isize),
        };
        Self { dest: steps(dest, dst), source: steps(source, sst), size, count }
    }

    pub fn len(&self) -> usize {
        self.count.saturating_mul(self.size)
    }

    fn is_contiguous(&self) -> bool {
        self.dest.step == self.size as isize && self.source.step == self.size as isize
    }

    /// Copies within this process.
    pub unsafe fn copy(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_contiguous() {
                copy(self.source.start, self.dest.start, self.len());
            } else {
                (0..self.count).for_each(|index| copy(self.source.at(index), self.dest.at(index), self.size));
            }
        }
    }

    /// As [`Strided::transfer`] of at least one element, on this thread alone. If `pe`'s side is not mapped, it copies
    /// nothing and returns the place of the first element there.
    pub unsafe fn copy_if_mapped(mut self, ctx: CtxHandle, way: Way, pe: c_int) -> Option<Place> {
        let far = if way == Way::Put { &mut self.dest } else { &mut self.source };
        let reach = far.step.unsigned_abs().saturating_mul(self.count - 1);
        let (below, len) = (if far.step < 0 { reach } else { 0 }, reach.saturating_add(self.size));
        // SAFETY: the caller's promise, and the place covers every element.
        unsafe {
            let lowest = far.start.wrapping_sub(below);
            let place = if way == Way::Put {
                Some(Place::new(ctx, lowest, len, pe))
            } else {
                Place::source(ctx, lowest, len, pe)
            };
            if let Some(place) = place.map(|place| place.moved(below as isize)) {
                let Some(start) = place.mapped() else { return Some(place) };
                far.start = start;
            }
            self.copy();
        }
        None
    }

    /// Copies with `pe`, whose side is the destination of a put or the source of a get.
    pub unsafe fn transfer(self, ctx: CtxHandle, way: Way, pe: c_int, when: Return) {
        if self.is_contiguous() || self.count == 0 {
            let whole = if way == Way::Put { put } else { get };
            // SAFETY: the caller's promise.
            return unsafe { whole(ctx, self.dest.start, self.source.start, self.len(), pe, when) };
        }
        let Self { size, count, .. } = self;
        let (near, far) = if way == Way::Put { (self.source, self.dest) } else { (self.dest, self.source) };
        // SAFETY: the caller's promise, and the place covers every element.
        unsafe {
            let Some(place) = self.copy_if_mapped(ctx, way, pe) else { return };
            ctx.get().post(when == Return::Done, |outbox| {
                for index in 0..count {
                    outbox.copy(way, near.at(index), place.moved(far.step * index as isize), size, true);
                }
                if way == Way::Get && when == Return::Done {
                    outbox.drain();
                }
            });
        }
    }
}
