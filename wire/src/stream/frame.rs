//! The layouts of requests and replies. Integers are little-endian, as is every host that Farside runs on.
//!
//! | Request | After its header | Answered by |
//! | --- | --- | --- |
//! | write | ranges, then the payload | a verdict |
//! | read | ranges | a refusal; or `DATA`, the payload and a verdict |
//! | confirm | nothing | a verdict on whether the key is still live |
//! | atomic | the offset and operation, in postcard | a verdict with the old value |
//! | send | the message | a verdict, unless it is `QUIET` |
//!
//! Between any two replies, the target may put a send of its own.

use super::{Span, Stream};
use bytemuck::{Pod, Zeroable};
use farside_verbs_core::{Fault, copy};
use std::io;

const _: () = assert!(cfg!(target_endian = "little"));

/// The most ranges in one read or write.
pub const MAX_RANGES: usize = 1024;
/// The most bytes in one read or write.
pub const MAX_PAYLOAD: usize = 4 << 20;
/// The most bytes in one send.
pub const MAX_SEND: usize = 16 << 10;
/// The most bytes that must be in a stream's buffer at once.
pub const MAX_HEAD: usize = size_of::<Request>() + MAX_SEND;
const _: () = assert!(MAX_RANGES * size_of::<Range>() <= MAX_SEND);

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub kind: u8,
    pub flags: u8,
    /// The bytes between this header and the payload, if any.
    pub body: u16,
    pub part: u32,
    pub key: u64,
}

impl Request {
    pub const WRITE: u8 = 1;
    pub const READ: u8 = 2;
    pub const CONFIRM: u8 = 3;
    pub const ATOMIC: u8 = 4;
    pub const SEND: u8 = 5;

    /// The payload is not worth keeping in cache; or the reply to a send may wait for others.
    pub const BULK: u8 = 1;
    /// This send depends on the write before it.
    pub const CHAINED: u8 = 2;
    /// This send was deposited, and wants no reply.
    pub const QUIET: u8 = 4;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Range {
    pub offset: u64,
    pub len: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Reply {
    pub kind: u64,
    pub value: u64,
}

impl Reply {
    pub const DONE: u64 = 1;
    pub const REFUSED: u64 = 2;
    pub const REVOKED: u64 = 3;
    /// A read's payload follows.
    pub const DATA: u64 = 4;
    /// The payload was lent, so it may have changed since: it counts only if a confirm request succeeds now.
    pub const LENT: u64 = 5;
    /// No verdict: a slow write is still arriving.
    pub const MOVING: u64 = 6;
    /// No verdict: a send of the target's follows, of `value` bytes.
    pub const SEND: u64 = 7;
    /// The target's GPU failed, perhaps after it had done the work.
    pub const FAILED: u64 = 8;

    pub fn of(kind: u64) -> Self {
        Self { kind, value: 0 }
    }

    pub fn verdict(result: Result<u64, Fault>) -> Self {
        match result {
            Ok(value) => Self { kind: Self::DONE, value },
            Err(Fault::Refused) => Self::of(Self::REFUSED),
            Err(Fault::Failed(_)) => Self::of(Self::FAILED),
            Err(_) => Self::of(Self::REVOKED),
        }
    }
}

/// Copies the first incoming bytes into `bytes` and leaves them in the stream; false if too few have come.
/// Checks are made on the copy, which the other end cannot change.
pub fn peek(stream: &mut impl Stream, bytes: &mut [u8]) -> io::Result<bool> {
    let Span { start, len } = stream.incoming(bytes.len())?;
    if len >= bytes.len() {
        // SAFETY: the span is valid and long enough.
        unsafe { copy::bytes(start, bytes.as_mut_ptr(), bytes.len()) };
    }
    Ok(len >= bytes.len())
}

/// Queues all of `parts`, or nothing and returns false.
pub fn put<const N: usize>(stream: &mut impl Stream, parts: [&[u8]; N]) -> io::Result<bool> {
    let total = parts.iter().map(|part| part.len()).sum();
    let Span { mut start, len } = stream.outgoing(total)?;
    if len >= total {
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            // SAFETY: the span is valid and long enough.
            unsafe { copy::bytes(part.as_ptr(), start, part.len()) };
            start = start.wrapping_add(part.len());
        }
        stream.produce(total);
    }
    Ok(len >= total)
}
