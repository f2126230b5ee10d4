//! How best to move data on each of libfabric's providers. Both ends of a link have the same.

use crate::{port::BUFFER_BYTES, shm};

#[derive(Clone, Copy)]
pub struct Tuning {
    /// As in `Caps`.
    pub chunk: usize,
    pub window: usize,
    pub links: usize,
    /// The provider gets no more bytes once it has had this many in one poll, or has yet to send as many. It sends
    /// inside our calls, for as long as the peer keeps up, and meanwhile no other link moves.
    pub stint: usize,
    /// The most bytes of a read or write that cost less in a message with others than in an operation of their own.
    pub packs: usize,
    /// The length of each of a link's buffers.
    pub buffer_bytes: usize,
    /// No read is posted: the target sends the bytes. The provider must need no descriptors and no scratch space.
    pub streams: bool,
}

impl Tuning {
    pub fn of(provider: &str) -> Self {
        let device = Self {
            chunk: 1 << 20,
            window: 8 << 20,
            links: 1,
            stint: usize::MAX,
            packs: 0,
            buffer_bytes: BUFFER_BYTES,
            streams: false,
        };
        let software = Self { packs: 32 << 10, buffer_bytes: BUFFER_BYTES + (64 << 10), ..device };
        let tcp = Self { chunk: 4 << 20, window: 32 << 20, ..software };
        match provider {
            // A stint bounds how long a notification waits. The provider would serve a whole window of reads in one.
            "tcp" | "net" => Self { chunk: 1 << 20, stint: 512 << 10, streams: true, ..tcp },
            // It sends a shorter message in many parts.
            "tcp;ofi_rxm" => Self { buffer_bytes: BUFFER_BYTES + (128 << 10), ..tcp },
            // Serving a read yields no completion, so the target would nap through it.
            "sockets" => Self { streams: true, ..software },
            // With two links, each end has its turn on one while the other end has it on the other.
            shm::PROVIDER => Self { window: 16 << 20, links: 2, packs: 4 << 10, streams: true, ..tcp },
            _ => device,
        }
    }
}
