//! The structures that describe an operation. Their kinds are plain integers, since C may put any value in an enum.

use crate::{
    arguments::list,
    peer::{farside_remote_pages, farside_remote_region},
    region::{farside_pages, farside_region},
};
use farside::{Atomic, AtomicOp, Error, Notify, Result, Width};
use std::ffi::c_void;

/// A notification with the bytes of `payload`, at most 1 MiB of them.
pub const FARSIDE_NOTICE_PAYLOAD: u32 = 0;
/// A notification with `value`, which rides on the write itself where the provider can do that.
pub const FARSIDE_NOTICE_IMMEDIATE: u32 = 1;
/// One arrival for the peer's counter whose id is `value`.
pub const FARSIDE_NOTICE_COUNT: u32 = 2;

/// What the peer is told once all of a transfer's data has arrived.
#[repr(C)]
pub struct farside_notice {
    /// One of FARSIDE_NOTICE_*.
    pub kind: u32,
    pub value: u32,
    pub payload: *const c_void,
    pub len: usize,
}

/// # Safety
/// The payload is null, or as long as it says.
#[inline]
pub(crate) unsafe fn notify(notice: Option<&farside_notice>) -> Result<Notify<'_>> {
    let Some(notice) = notice else { return Ok(Notify::None) };
    match notice.kind {
        // SAFETY: the caller vouches for it.
        FARSIDE_NOTICE_PAYLOAD => unsafe { list(notice.payload.cast(), notice.len, "payload") }.map(Notify::Payload),
        FARSIDE_NOTICE_IMMEDIATE => Ok(Notify::Immediate(notice.value)),
        FARSIDE_NOTICE_COUNT => Ok(Notify::Count(notice.value)),
        kind => Err(Error::invalid(format!("a notice's kind is {kind}; it must be one of FARSIDE_NOTICE_*"))),
    }
}

/// `count` ranges of a local region, each with its counterpart in a remote one. Where they overlap at the destination,
/// each such byte ends as one of the values written to it.
#[repr(C)]
pub struct farside_batch<'a> {
    pub count: usize,
    pub local: Option<&'a farside_region>,
    pub local_offsets: *const u64,
    pub remote: Option<&'a farside_remote_region>,
    pub remote_offsets: *const u64,
    /// The size of each range; or NULL, if all have `size`.
    pub sizes: *const u64,
    pub size: u64,
}

/// `count` pages of each local region, each with its counterpart in the remote region at the same place.
#[repr(C)]
pub struct farside_page_batch<'a> {
    pub count: usize,
    pub local: Option<&'a farside_pages>,
    pub local_indices: *const u64,
    pub remote: Option<&'a farside_remote_pages>,
    pub remote_indices: *const u64,
}

/// Adds the operand, wrapping.
pub const FARSIDE_ATOMIC_ADD: u32 = 0;
/// Stores the operand.
pub const FARSIDE_ATOMIC_SWAP: u32 = 1;
/// Stores the operand if the word holds `expected`.
pub const FARSIDE_ATOMIC_COMPARE_SWAP: u32 = 2;
pub const FARSIDE_ATOMIC_AND: u32 = 3;
pub const FARSIDE_ATOMIC_OR: u32 = 4;
pub const FARSIDE_ATOMIC_XOR: u32 = 5;
pub const FARSIDE_ATOMIC_MIN: u32 = 6;
pub const FARSIDE_ATOMIC_MAX: u32 = 7;

/// An operation on one aligned, unsigned word, which yields the word's old value.
#[repr(C)]
pub struct farside_atomic {
    /// One of FARSIDE_ATOMIC_*.
    pub op: u32,
    /// The size of the word, 32 or 64. The values are cut to it.
    pub bits: u32,
    pub operand: u64,
    pub expected: u64,
}

impl farside_atomic {
    #[inline]
    pub(crate) fn checked(&self) -> Result<Atomic> {
        let op = match self.op {
            FARSIDE_ATOMIC_ADD => AtomicOp::Add,
            FARSIDE_ATOMIC_SWAP => AtomicOp::Swap,
            FARSIDE_ATOMIC_COMPARE_SWAP => AtomicOp::CompareSwap { expected: self.expected },
            FARSIDE_ATOMIC_AND => AtomicOp::And,
            FARSIDE_ATOMIC_OR => AtomicOp::Or,
            FARSIDE_ATOMIC_XOR => AtomicOp::Xor,
            FARSIDE_ATOMIC_MIN => AtomicOp::Min,
            FARSIDE_ATOMIC_MAX => AtomicOp::Max,
            op => return Err(Error::invalid(format!("an atomic's op is {op}; it must be one of FARSIDE_ATOMIC_*"))),
        };
        let width = match self.bits {
            32 => Width::U32,
            64 => Width::U64,
            bits => return Err(Error::invalid(format!("an atomic's word has 32 or 64 bits, not {bits}"))),
        };
        Ok(Atomic { op, width, operand: self.operand })
    }
}
