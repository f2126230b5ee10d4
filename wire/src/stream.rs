//! Work over a byte stream. A provider supplies the [`Stream`]; a [`Link`] speaks the protocol on it.
//!
//! The initiator sends requests and the target answers them in order, so neither names them. `frame.rs` has the layouts.

mod frame;
mod initiator;
mod spans;
mod target;

pub use frame::{MAX_HEAD, MAX_PAYLOAD, MAX_RANGES, MAX_SEND};
pub use spans::{Span, Spans};

use crate::Exports;
use farside_verbs_core::{
    Addressing, Atomics, Caps, Error, ErrorKind, Events, LinkId, Op, Revocation, Role, Work, copy::Destination,
};
use initiator::Initiator;
use std::{io, sync::Arc};
use target::Target;

/// A link stops after moving about this much in each direction, so that others get their turn.
const TURN: usize = 512 << 10;

/// A two-way stream of bytes with buffers of at least [`MAX_HEAD`]. No method blocks.
///
/// # Safety
/// The spans that it returns are valid until the next call, and `send` and `receive` touch only what they are given.
pub unsafe trait Stream {
    /// Bytes that have come and are not yet consumed. It tries to have at least `want`.
    fn incoming(&mut self, want: usize) -> io::Result<Span>;

    /// Says that what comes next is all read through [`Stream::incoming`], so that reading far ahead pays.
    fn expect_messages(&mut self) {}

    /// Drops the first `len` incoming bytes.
    fn consume(&mut self, len: usize);

    /// Room for bytes to send. It tries to have at least `want`.
    fn outgoing(&mut self, want: usize) -> io::Result<Span>;

    /// Queues the first `len` bytes of the room.
    fn produce(&mut self, len: usize);

    /// Gets queued bytes under way.
    fn flush(&mut self) -> io::Result<()>;

    /// As [`Stream::flush`] for bytes that nobody waits for, which it may hold back for about a millisecond.
    fn flush_soon(&mut self) -> io::Result<()> {
        self.flush()
    }

    /// Queues some of `spans`, and returns how many bytes. With `lend` it may hand over the pages, not a copy.
    /// `destination` is what the other end will receive them with.
    ///
    /// # Safety
    /// The spans are valid for reads.
    unsafe fn send(&mut self, spans: &mut Spans, lend: bool, destination: Destination) -> io::Result<usize>;

    /// Fills some of `spans` with incoming bytes, and returns how many.
    ///
    /// # Safety
    /// The spans are valid for writes.
    unsafe fn receive(&mut self, spans: &mut Spans, destination: Destination) -> io::Result<usize>;

    /// Whether `spans` are worth lending. The other end then gets them as they are when it reads them.
    fn would_lend(&self, _spans: &Spans) -> bool {
        false
    }

    /// Whether a successful [`Stream::flush`] means that the other end will read the bytes, even if it closes.
    fn deposits(&self) -> bool {
        false
    }

    /// After a flush has failed: how many of the bytes that we sent the other end may not have taken.
    fn untaken(&self) -> u64 {
        u64::MAX
    }
}

/// One end of a link over the stream `S`.
pub struct Link<S> {
    /// The stream.
    pub stream: S,
    id: LinkId,
    end: End,
    /// The first error, which is final.
    broken: Option<Error>,
    idle: bool,
}

enum End {
    Initiator(Initiator),
    Target(Target),
}

impl<S: Stream> Link<S> {
    /// The `role` end of the link `id`. A target serves `exports`.
    pub fn new(id: LinkId, stream: S, role: Role, exports: &Arc<Exports>) -> Self {
        let end = match role {
            Role::Initiator => End::Initiator(Initiator::default()),
            Role::Target => End::Target(Target::new(exports.clone())),
        };
        Self { stream, id, end, broken: None, idle: false }
    }

    /// Queues `work`.
    ///
    /// # Safety
    /// As [`Queue::post`](farside_verbs_core::Queue::post), where dropping the link closes it.
    pub unsafe fn post(&mut self, work: &Work) -> farside_verbs_core::Result<()> {
        match (&mut self.end, work.op) {
            (End::Initiator(initiator), _) => initiator.post(*work),
            // SAFETY: the caller's promise.
            (End::Target(target), Op::Send { .. }) => target.post(work.id, unsafe { payload(work) }),
            _ => return Err(Error::new(ErrorKind::Protocol, "the target of a stream posts only sends")),
        }
        self.idle = false;
        Ok(())
    }

    /// Moves what it can for one turn, and returns whether anything moved.
    pub fn advance(&mut self, events: &mut Events) -> bool {
        if self.broken.is_none() {
            let before = self.moved();
            let result = match &mut self.end {
                End::Initiator(initiator) => initiator.advance(&mut self.stream, self.id, events),
                End::Target(target) => target.advance(&mut self.stream, self.id, events),
            };
            match result {
                Ok(()) => {
                    self.idle = self.moved() == before;
                    return !self.idle;
                }
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                    self.broken = Some(Error::new(ErrorKind::Protocol, cause.to_string()));
                }
                Err(cause) => self.broken = Some(Error::new(ErrorKind::Transport, cause.to_string())),
            }
        }
        self.idle = false;
        events.broken.extend(self.broken.clone().map(|error| (self.id, error)));
        true
    }

    /// Whether only the other end can make it move again.
    pub fn is_idle(&self) -> bool {
        self.idle
    }

    /// Whether somebody may be waiting for what the other end sends next.
    pub fn is_expectant(&self) -> bool {
        match &self.end {
            End::Initiator(initiator) => initiator.is_expectant(),
            End::Target(_) => true,
        }
    }

    /// Whether a payload has begun and not ended.
    pub fn is_midway(&self) -> bool {
        match &self.end {
            End::Initiator(initiator) => initiator.is_midway(),
            End::Target(target) => target.is_midway(),
        }
    }

    /// At the initiator, the bytes that came back: a socket accepts those that we send even if its cable is cut. At the
    /// target, all that have moved.
    pub fn heard(&self) -> u64 {
        match &self.end {
            End::Initiator(initiator) => initiator.heard,
            End::Target(target) => target.moved,
        }
    }

    /// The bytes that have moved either way.
    pub fn moved(&self) -> u64 {
        match &self.end {
            End::Initiator(initiator) => initiator.moved,
            End::Target(target) => target.moved,
        }
    }

    /// Before the link is dropped, reports the verdicts that have come, or the sends that were
    /// [deposited](Stream::deposits). A stream that deposits takes no more by now.
    pub fn salvage(&mut self, events: &mut Events) {
        // An error is only the end of what there is to find.
        let _ = match &mut self.end {
            End::Initiator(_) if self.broken.as_ref().is_some_and(|error| error.kind() == ErrorKind::Protocol) => {
                Ok(())
            }
            End::Initiator(initiator) => initiator.read_replies(&mut self.stream, self.id, events),
            End::Target(target) if self.stream.deposits() => target.salvage(&mut self.stream, self.id, events),
            End::Target(_) => Ok(()),
        };
    }
}

/// # Safety
/// `send` is unretired.
unsafe fn payload(send: &Work) -> &[u8] {
    // SAFETY: the bytes of an unretired send are valid and do not change.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(send.segments()[0].local), send.bytes) }
}

/// The error for bytes that no honest peer sends.
pub fn malformed(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}"))
}

/// The capabilities of a provider that is built on [`Link`], for it to adjust.
pub fn caps(provider: &str, device: &str) -> Caps {
    Caps {
        provider: provider.into(),
        device: device.into(),
        max_message: MAX_PAYLOAD,
        max_write_segments: MAX_RANGES,
        max_read_segments: MAX_RANGES,
        max_remote_ranges: MAX_RANGES,
        max_send: MAX_SEND,
        depth: 256,
        max_queues: 1,
        chunk: MAX_PAYLOAD,
        window: MAX_PAYLOAD,
        links: 1,
        request_cost_ns: 0,
        ordered_completions: false,
        chained_sends: true,
        immediates: false,
        atomics: Atomics::All,
        addressing: Addressing::Software,
        revocation: Revocation::Fences,
        gpu_memory: false,
    }
}
