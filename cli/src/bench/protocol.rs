//! What the two sides say to each other. It travels as notifications, so one address is all that they need.

use super::{options::Memory, workload::Workload};
use serde::{Deserialize, Serialize};

/// The notification of a timed transfer: empty, and counted but not answered.
pub const TICK: &[u8] = b"";

/// Every request is answered by a [`Reply`] of the type that it names.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// `(String, usize)`: the target's version, and its memory to spare. Every version keeps this first.
    Hello,
    /// `()`, at once.
    Ping,
    /// `Vec<u8>`: the descriptor of a new region, which replaces the last one.
    Region { memory: Memory, len: usize },
    /// `Vec<u8>`: the descriptor of a grant over the blocks of `seed`, which replaces the one of that `number`.
    Grant { number: usize, workload: Workload, seed: u64 },
    /// `()`, once the blocks of `seed` hold the pattern of `salt`.
    Stamp { workload: Workload, seed: u64, salt: u64 },
    /// `()` if they hold it already.
    Check { workload: Workload, seed: u64, salt: u64 },
    /// `(u64, Duration)`: the ticks since the last tally, and the target's CPU time so far.
    Tally,
}

pub type Reply<T> = Result<T, String>;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("a vector has room for anything")
}
