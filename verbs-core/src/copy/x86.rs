//! Non-temporal copy loops for x86-64.

use super::{Kernel, Stream};
use std::arch::{asm, is_x86_feature_detected, x86_64::__cpuid};

pub(super) fn kernels() -> impl Iterator<Item = Kernel> {
    let all: [(bool, &str, Stream); 2] =
        [(is_x86_feature_detected!("avx512f"), "avx512", avx512), (is_x86_feature_detected!("avx2"), "avx2", avx2)];
    // AMD's prefetcher follows a long block across pages, and is slowed by help. Intel's stops at each 4 KiB.
    let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
    let (ahead, within) = if is_amd { (2048, false) } else { (4096, true) };
    all.into_iter().filter(|kernel| kernel.0).map(move |(_, name, stream)| Kernel {
        name,
        stream: Some(stream),
        ahead,
        within,
    })
}

/// Orders the non-temporal stores before whatever this thread stores next, as ordinary stores would be.
#[inline]
pub(super) fn finish_streaming() {
    // SAFETY: every x86-64 processor has the instruction, and it changes no state.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) };
}

macro_rules! stream {
    ($name:ident, $($copy_one_line:literal),+) => {
        /// # Safety
        /// The processor has the feature, `lines` is not 0, both ranges are valid, and `to` is aligned to a line.
        unsafe fn $name(from: *const u8, to: *mut u8, lines: usize, ahead: *const u8) {
            // SAFETY: the loop touches `lines` lines of each range. A prefetch never faults. The C ABI's clobbers
            // cover every vector register, which `vzeroupper` changes.
            unsafe {
                asm!(
                    "2:",
                    "prefetcht1 [rdx + rax]",
                    $($copy_one_line,)+
                    "add rax, 64",
                    "cmp rax, rcx",
                    "jb 2b",
                    "vzeroupper",
                    in("rsi") from, in("rdi") to, in("rcx") lines * 64, in("rdx") ahead, inout("rax") 0usize => _,
                    clobber_abi("C"),
                    options(nostack),
                );
            }
        }
    };
}

stream!(avx512, "vmovdqu64 zmm0, [rsi + rax]", "vmovntdq [rdi + rax], zmm0");
stream!(
    avx2,
    "vmovdqu ymm0, [rsi + rax]",
    "vmovdqu ymm1, [rsi + rax + 32]",
    "vmovntdq [rdi + rax], ymm0",
    "vmovntdq [rdi + rax + 32], ymm1"
);
