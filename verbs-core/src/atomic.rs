//! Remote atomic operations, and their meaning on the owner's CPU.

use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// An operation on one aligned, unsigned word. Each yields the word's old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Atomic {
    /// What to do.
    pub op: AtomicOp,
    /// The size of the word. Operands are cut to it.
    pub width: Width,
    /// The addend, mask, bound or new value.
    pub operand: u64,
}

/// What an [`Atomic`] does with its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AtomicOp {
    /// Adds it, wrapping.
    Add,
    /// Stores it.
    Swap,
    /// Stores it if the word holds `expected`.
    CompareSwap {
        /// The value to look for.
        expected: u64,
    },
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Keeps the smaller.
    Min,
    /// Keeps the larger.
    Max,
}

/// The size of an atomic word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Width {
    /// Four bytes.
    U32,
    /// Eight bytes.
    U64,
}

impl Width {
    /// The size in bytes, which is also the alignment.
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }
}

impl Atomic {
    /// A 64-bit fetch-and-add.
    pub fn add(operand: u64) -> Self {
        Self { op: AtomicOp::Add, width: Width::U64, operand }
    }

    /// A 64-bit compare-and-swap.
    pub fn compare_swap(expected: u64, new: u64) -> Self {
        Self { op: AtomicOp::CompareSwap { expected }, width: Width::U64, operand: new }
    }

    /// Carries the operation out and returns the old value, or `None` if `word` is misaligned.
    ///
    /// # Safety
    /// `word` is valid for reads and writes of `self.width` bytes, and no Rust reference covers them.
    #[inline]
    pub unsafe fn apply(&self, word: *mut u8) -> Option<u64> {
        // SeqCst: users build locks and flags out of these, and expect them to order the copies around them.
        const ORDER: Ordering = Ordering::SeqCst;
        macro_rules! apply {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: the caller vouches for the memory, and the alignment is checked before this arm runs.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as $int;
                match self.op {
                    AtomicOp::Add => word.fetch_add(operand, ORDER),
                    AtomicOp::Swap => word.swap(operand, ORDER),
                    AtomicOp::CompareSwap { expected } => {
                        word.compare_exchange(expected as $int, operand, ORDER, ORDER).unwrap_or_else(|old| old)
                    }
                    AtomicOp::And => word.fetch_and(operand, ORDER),
                    AtomicOp::Or => word.fetch_or(operand, ORDER),
                    AtomicOp::Xor => word.fetch_xor(operand, ORDER),
                    AtomicOp::Min => word.fetch_min(operand, ORDER),
                    AtomicOp::Max => word.fetch_max(operand, ORDER),
                }
            }};
        }
        (word.addr() & (self.width.bytes() - 1) == 0).then(|| match self.width {
            Width::U32 => apply!(AtomicU32, u32).into(),
            Width::U64 => apply!(AtomicU64, u64),
        })
    }
}
