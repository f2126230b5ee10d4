//! Copies to and from memory that another process or a device may be changing.
//!
//! A copy means what relaxed atomic loads and stores of each byte would: a race gives mixed bytes, never undefined
//! behaviour. That holds because every byte moves inside assembly, or inside a routine that the compiler cannot
//! identify, so it may assume nothing about how.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::{
    ffi::c_void,
    sync::{
        LazyLock,
        atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering},
    },
};

const LINE: usize = 64;

/// Shorter blocks have too few whole lines to stream.
const MIN_STREAMED: usize = 4 * LINE;

/// One contiguous copy.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The source.
    pub from: *const u8,
    /// The destination.
    pub to: *mut u8,
    /// The length in bytes.
    pub len: usize,
}

/// What the destination of a copy is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// It will be read soon, so it should stay in cache.
    Cached,
    /// It is part of more than the cache holds, so stores should go around the cache.
    Streamed,
}

impl Destination {
    /// The right choice for work with that [`bulk`](crate::Work::bulk) flag.
    pub fn of(bulk: bool) -> Self {
        if bulk { Self::Streamed } else { Self::Cached }
    }
}

/// Copies whole lines to an aligned destination with non-temporal stores, fetching as many lines from `ahead`.
type Stream = unsafe fn(from: *const u8, to: *mut u8, lines: usize, ahead: *const u8);

/// A way to copy that this processor has.
#[derive(Clone, Copy)]
struct Kernel {
    name: &'static str,
    stream: Option<Stream>,
    /// How far ahead of the copy the source is fetched, across blocks.
    ahead: usize,
    /// Whether to fetch ahead within a long block too, which some processors do better alone.
    within: bool,
}

/// The kernels, best first.
fn kernels() -> impl Iterator<Item = Kernel> {
    let portable = std::iter::once(Kernel { name: "portable", stream: None, ahead: 2048, within: false });
    #[cfg(target_arch = "x86_64")]
    let portable = x86::kernels().chain(portable);
    portable
}

static BEST: LazyLock<Kernel> = LazyLock::new(|| kernels().next().expect("the portable kernel is always there"));

/// The name of the vector code in use: `avx512`, `avx2` or `portable`.
pub fn kernel_name() -> &'static str {
    BEST.name
}

/// Copies `len` bytes. The ranges may overlap.
///
/// An aligned word is stored once. `memmove` stores it twice, which could undo what its reader did in between.
///
/// # Safety
/// `from` is valid for reads and `to` for writes of `len` bytes.
#[inline]
pub unsafe fn bytes(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! word {
        ($atomic:ty, $int:ty) => {{
            let mut word: $int = 0;
            opaque(from, (&raw mut word).cast(), len);
            // Relaxed: as for any other copy.
            <$atomic>::from_ptr(to.cast()).store(word, Ordering::Relaxed);
        }};
    }
    // SAFETY: the caller's promise, and each word is aligned and `len` long.
    unsafe {
        match len {
            8 if to.cast::<AtomicU64>().is_aligned() => word!(AtomicU64, u64),
            4 if to.cast::<AtomicU32>().is_aligned() => word!(AtomicU32, u32),
            2 if to.cast::<AtomicU16>().is_aligned() => word!(AtomicU16, u16),
            _ => opaque(from, to, len),
        }
    }
}

/// # Safety
/// As [`bytes`].
#[inline]
unsafe fn opaque(from: *const u8, to: *mut u8, len: usize) {
    let mut routine: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
    // SAFETY: the assembly is empty. It only hides which function this is, and with it `memmove`'s ban on races; the
    // machine code is a valid per-byte atomic copy. The caller vouches for the ranges.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) routine, options(nostack, preserves_flags));
        routine(to.cast(), from.cast(), len);
    }
}

/// Copies `block(0)` to `block(count - 1)`, fetching later blocks while it copies earlier ones.
///
/// # Safety
/// Each block is valid as for [`bytes`].
#[inline]
pub unsafe fn blocks(count: usize, block: impl Fn(usize) -> Block, destination: Destination) {
    // SAFETY: the caller's promise, and `BEST` is a kernel of this processor.
    unsafe { blocks_with(*BEST, count, block, destination) }
}

/// # Safety
/// As [`blocks`], and `kernel` came from [`kernels`].
#[inline]
unsafe fn blocks_with(kernel: Kernel, count: usize, block: impl Fn(usize) -> Block, destination: Destination) {
    let stream = kernel.stream.filter(|_| destination == Destination::Streamed);
    // The first bytes of this block, which went out in one line with the last of the block before.
    let mut carried = 0;
    for index in 0..count {
        let this = block(index);
        let distance = (kernel.ahead >> this.len.max(MIN_STREAMED).ilog2()).max(1);
        let next = block((index + distance).min(count - 1));
        match stream {
            Some(stream) if this.len >= MIN_STREAMED => {
                let adjoining = || {
                    let after = (index + 1 < count).then(|| block(index + 1))?;
                    (after.to == this.to.wrapping_add(this.len) && after.len >= MIN_STREAMED).then_some(after.from)
                };
                // SAFETY: the caller's promises.
                carried = unsafe { stream_block(kernel, stream, this, next, carried, adjoining) };
            }
            _ => {
                for offset in (0..next.len.min(8 * LINE)).step_by(LINE) {
                    prefetch(next.from.wrapping_add(offset));
                    claim(next.to.wrapping_add(offset));
                }
                // SAFETY: the caller's promise.
                unsafe { bytes(this.from, this.to, this.len) };
            }
        }
    }
    #[cfg(target_arch = "x86_64")]
    if stream.is_some() {
        x86::finish_streaming();
    }
}

/// Copies `this` but for its first `carried` bytes, and returns how many it copied of the block that adjoins it at the
/// destination, if one does. Their shared line is streamed too, since an ordinary store would wait for it to arrive.
///
/// # Safety
/// Both blocks are valid as for [`bytes`] and at least [`MIN_STREAMED`] long, and the processor has `stream`.
#[inline]
unsafe fn stream_block(
    kernel: Kernel,
    stream: Stream,
    this: Block,
    next: Block,
    carried: usize,
    adjoining: impl FnOnce() -> Option<*const u8>,
) -> usize {
    let head = this.to.addr().wrapping_neg() % LINE;
    let (lines, tail) = ((this.len - head) / LINE, (this.len - head) % LINE);
    // The last bytes fetch from the next block, and those before them from this one.
    let early = lines.saturating_sub(kernel.ahead / LINE);
    // SAFETY: head, early lines, other lines and tail add up to the block, and the lines are aligned.
    unsafe {
        let adjoining = if tail > 0 { adjoining() } else { None };
        if adjoining.is_none() && !(next.to.addr() | next.len).is_multiple_of(LINE) {
            claim(next.to);
            claim(next.to.wrapping_add(next.len).wrapping_sub(1));
        }
        if head > carried {
            bytes(this.from, this.to, head);
        }
        let (from, to) = (this.from.add(head), this.to.add(head));
        if early > 0 {
            stream(from, to, early, from.wrapping_add(if kernel.within { kernel.ahead } else { 0 }));
        }
        stream(from.add(early * LINE), to.add(early * LINE), lines - early, next.from);
        let (from, to) = (from.add(lines * LINE), to.add(lines * LINE));
        if let Some(after) = adjoining {
            let mut line = [0; LINE];
            bytes(from, line.as_mut_ptr(), tail);
            bytes(after, line.as_mut_ptr().add(tail), LINE - tail);
            stream(line.as_ptr(), to, 1, after);
            return LINE - tail;
        }
        if tail > 0 {
            bytes(from, to, tail);
        }
    }
    0
}

/// Starts to fetch the line at an address, which need not be valid.
#[inline]
pub fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch never faults, whatever the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Fetches a line to write it, which takes it from another core's cache in one step.
#[inline]
fn claim(_address: *const u8) {
    // SAFETY: as `prefetch`. A 64-bit processor that lacks the instruction ignores it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_copies_every_alignment_exactly() {
        let source: Vec<u8> = (0..20_000u32).map(|i| (i * 7 + i / 251) as u8).collect();
        for kernel in kernels() {
            for destination in [Destination::Cached, Destination::Streamed] {
                for len in [1, 63, 255, 256, 257, 319, 4095, 4096, 4097, 4160, 9001] {
                    for shift in 0..70 {
                        let (mut got, mut want) = (vec![0u8; 30_000], vec![0u8; 30_000]);
                        let places = [(3, shift), (shift, 10_000 + shift), (77, 10_000 + shift + len)];
                        let to = got.as_mut_ptr();
                        let block = |i: usize| Block {
                            from: source[places[i].0..].as_ptr(),
                            to: to.wrapping_add(places[i].1),
                            len,
                        };
                        // SAFETY: all places are within both vectors.
                        unsafe { blocks_with(kernel, places.len(), block, destination) };
                        for (from, to) in places {
                            want[to..to + len].copy_from_slice(&source[from..from + len]);
                        }
                        assert!(got == want, "{} {destination:?} len {len} shift {shift}", kernel.name);
                    }
                }
            }
        }
    }
}
