//! Two byte rings in one shared file, as a [`Stream`]. The link's socket carries only wake-ups.
//!
//! Each ring has slack past its end. A frame's head is written and read in one piece, so one that crosses the end
//! lies in the slack; payloads stop at the end and go on from the start.

use crate::{cursor::Cursor, stores::Stores};
use farside_verbs_core::{
    Mapping, Role,
    copy::{self, Destination},
};
use farside_wire::stream::{MAX_HEAD, Span, Spans, Stream, malformed};
use rustix::net::{self, RecvFlags, SendFlags};
use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

const CAPACITY: usize = 1 << 20;
/// The other side hears of progress after this many bytes, so that both copy at once.
const STEP: usize = 64 << 10;
/// Or after this many of a payload that is not bulk, whose reader would otherwise idle for much of it.
const EARLY: usize = 16 << 10;
/// Fewer bytes always take ordinary stores.
const SHORT: usize = 4096;
const HEADER: usize = 4096;
const STRIDE: usize = HEADER + CAPACITY + MAX_HEAD.next_multiple_of(4096);
/// The size of the shared file's data.
pub const FILE_BYTES: usize = 2 * STRIDE;

#[repr(C)]
struct Header {
    written: Cursor,
    read: Cursor,
}

pub struct Rings {
    mapping: Mapping,
    socket: Arc<OwnedFd>,
    tx: Side,
    rx: Side,
    /// The last call of `outgoing` found too little room.
    blocked: bool,
    /// The last call of `incoming` found too few bytes.
    starved: bool,
    armed: bool,
    stores: Stores,
}

/// Our view of one ring.
struct Side {
    /// Where its header is in the file.
    offset: usize,
    /// The bytes that we have written to it, or read from it.
    ours: u64,
    published: u64,
    /// The other side's count, when last read and checked.
    theirs: u64,
}

impl Rings {
    /// `mapping` is [`FILE_BYTES`] long.
    pub fn new(mapping: Mapping, role: Role, socket: Arc<OwnedFd>) -> Self {
        assert_eq!(mapping.size(), FILE_BYTES);
        let side = |offset| Side { offset, ours: 0, published: 0, theirs: 0 };
        let (tx, rx) = if role == Role::Initiator { (0, STRIDE) } else { (STRIDE, 0) };
        let (blocked, starved, armed, stores) = Default::default();
        Self { mapping, socket, tx: side(tx), rx: side(rx), blocked, starved, armed, stores }
    }

    fn header(&self, side: &Side) -> &Header {
        // SAFETY: the header is within the mapping and page-aligned, and any bits are valid for its atomics.
        unsafe { &*self.mapping.as_ptr().add(side.offset).cast() }
    }

    /// Up to `available` bytes from our place in `side`, running into the slack only to make up `want`.
    fn span(&self, side: &Side, available: usize, want: usize) -> Span {
        let at = side.ours as usize % CAPACITY;
        let start = self.mapping.as_ptr().wrapping_add(side.offset + HEADER + at);
        Span { start, len: available.min((CAPACITY - at).max(want.min(MAX_HEAD))) }
    }

    fn publish(&mut self) {
        let mut wake = false;
        if self.tx.published != self.tx.ours {
            wake |= self.header(&self.tx).written.publish(self.tx.ours);
            self.tx.published = self.tx.ours;
        }
        // A writer that lacks room has far more than a step unread, so it never waits for the last few bytes.
        if self.rx.ours - self.rx.published >= STEP as u64 {
            wake |= self.header(&self.rx).read.publish(self.rx.ours);
            self.rx.published = self.rx.ours;
        }
        if wake {
            // A full socket has woken the peer already, and a closed one is reported by the queue's owner.
            let _ = net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }

    /// Asks the other side for a wake-up, and returns whether there is nothing to do until then.
    pub fn may_sleep(&mut self) -> bool {
        self.armed = true;
        (!self.starved || self.header(&self.rx).written.may_sleep(self.rx.theirs))
            && (!self.blocked || self.header(&self.tx).read.may_sleep(self.tx.theirs))
    }

    /// Withdraws the request for a wake-up.
    #[inline]
    pub fn awake(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.header(&self.rx).written.awake();
            self.header(&self.tx).read.awake();
        }
    }

    /// Empties the socket of wake-ups.
    pub fn silence(&self) {
        let _ = net::recv(&self.socket, &mut [0; 64], RecvFlags::empty());
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.socket
    }

    /// Makes the other side's next flush fail. All that it flushed before can still be read.
    pub fn shut(&self) {
        // It then learns exactly what we took. Nobody needs waking: the socket is about to close.
        let _ = self.header(&self.rx).read.publish(self.rx.ours);
        self.mapping.live().lower();
    }
}

// SAFETY: `span` stays within a ring and its slack, whatever the other side's counts say.
unsafe impl Stream for Rings {
    #[inline]
    fn incoming(&mut self, want: usize) -> io::Result<Span> {
        if self.rx.theirs - self.rx.ours < want as u64 {
            // The count and the bytes then cross from the writer's cache together, and not one after the other.
            copy::prefetch(self.span(&self.rx, 0, 0).start);
            let written = self.header(&self.rx).written.follow();
            if written.wrapping_sub(self.rx.ours) > CAPACITY as u64 {
                return Err(malformed("an impossible ring position"));
            }
            self.rx.theirs = written;
        }
        let available = (self.rx.theirs - self.rx.ours) as usize;
        self.starved = available < want;
        Ok(self.span(&self.rx, available, want))
    }

    #[inline]
    fn consume(&mut self, len: usize) {
        self.rx.ours += len as u64;
        if self.rx.ours - self.rx.published >= STEP as u64 {
            self.publish();
        }
    }

    #[inline]
    fn outgoing(&mut self, want: usize) -> io::Result<Span> {
        let room = |side: &Side| CAPACITY - (side.ours - side.theirs) as usize;
        if room(&self.tx) < want {
            let read = self.header(&self.tx).read.follow();
            if self.tx.ours.checked_sub(read).is_none_or(|unread| unread > CAPACITY as u64) {
                return Err(malformed("an impossible ring position"));
            }
            self.tx.theirs = read;
        }
        self.blocked = room(&self.tx) < want;
        Ok(self.span(&self.tx, room(&self.tx), want))
    }

    #[inline]
    fn produce(&mut self, len: usize) {
        self.tx.ours += len as u64;
        if self.tx.ours - self.tx.published >= STEP as u64 {
            self.publish();
        }
    }

    #[inline]
    fn flush(&mut self) -> io::Result<()> {
        // `publish` fences after its store, which makes `is_up` as good as `Live::confirm` for whatever it published.
        self.publish();
        if self.mapping.live().is_up() { Ok(()) } else { Err(io::Error::other("the other end closed the link")) }
    }

    unsafe fn send(&mut self, spans: &mut Spans, _lend: bool, destination: Destination) -> io::Result<usize> {
        let room = self.outgoing(1)?;
        let (step, is_short) = (if destination == Destination::Streamed { STEP } else { EARLY }, spans.left() < SHORT);
        // SAFETY: the caller vouches for the spans, and the room is ours to write.
        let mut gather = |way| unsafe { spans.gather(Span { len: room.len.min(step), ..room }, way) };
        let len = if is_short { gather(Destination::Cached) } else { self.stores.copy(gather) };
        self.produce(len);
        if spans.left() > 0 {
            self.publish();
        }
        Ok(len)
    }

    unsafe fn receive(&mut self, spans: &mut Spans, destination: Destination) -> io::Result<usize> {
        let least = spans.least();
        if self.incoming(least)?.len < least {
            return Ok(0);
        }
        let (mut bytes, mut word) = (self.incoming(1)?, [0; 8]);
        if bytes.len < least {
            // A payload wraps where a head would run into the slack, so its next word is in two pieces.
            // SAFETY: the pieces are the end and the start of the ring, and fit in `word` together.
            unsafe {
                copy::bytes(bytes.start, word.as_mut_ptr(), bytes.len);
                copy::bytes(
                    bytes.start.add(bytes.len).sub(CAPACITY),
                    word[bytes.len..].as_mut_ptr(),
                    least - bytes.len,
                );
            }
            bytes = Span { start: word.as_mut_ptr(), len: least };
        }
        // SAFETY: the caller vouches for the spans, and the bytes are within the ring or `word`.
        let len = unsafe { spans.scatter(Span { len: bytes.len.min(STEP), ..bytes }, destination) };
        self.consume(len);
        Ok(len)
    }

    fn deposits(&self) -> bool {
        true
    }

    fn untaken(&self) -> u64 {
        // Acquire: the flush saw the flag down, and `shut` published the count, with a fence, before it lowered that.
        fence(Ordering::Acquire);
        self.tx.ours.wrapping_sub(self.header(&self.tx).read.follow())
    }
}
