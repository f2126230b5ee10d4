//! A TCP socket as a [`Stream`].

use crate::{
    buffer::{Buffer, span},
    lender::Lender,
};
use farside_verbs_core::{Role, copy::Destination};
use farside_wire::stream::{MAX_HEAD, Span, Spans, Stream};
use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendFlags, sockopt},
};
use std::{
    io,
    net::SocketAddr,
    num::NonZero,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
};

const STAGE: usize = 128 << 10;
const _: () = assert!(STAGE >= 2 * MAX_HEAD);
/// From this average block size, the kernel reads or writes the blocks in place.
const DIRECT_BLOCK: usize = 2 << 10;
/// Less than this is copied even if its blocks are large: a system call of its own would cost more.
const DIRECT_PAYLOAD: usize = 16 << 10;
/// From this many bytes a write is lent. So is a read from more, since it must then be confirmed in another round trip.
const LENT_WRITE: usize = 64 << 10;
const LENT_READ: usize = 256 << 10;
/// How much is read along with a head when a large payload is likely to follow: all of one that is not worth a call.
const SHORT_READ: usize = DIRECT_PAYLOAD;
/// The most bytes that are held back: 32 replies, so that the other end never runs out of room for requests.
const HELD: usize = 512;
/// The most bytes that are left in the kernel after being read. They hold fewer messages than a sender may have
/// unacknowledged on a fresh connection, which is ten.
const PEEKED: usize = 200;
/// The most bytes in one system call. A notification may wait for one at each end; half of this costs streams 6%.
const CALL: usize = 1 << 20;
/// The kernel's `UIO_MAXIOV`.
const MAX_SPANS: usize = 1024;

pub struct Socket {
    pub fd: Arc<OwnedFd>,
    role: Role,
    rx: Buffer,
    /// What is in the lender's pipe goes out before this.
    tx: Buffer,
    /// Made on first use; `Some(None)` if it is not to be had.
    lender: Option<Option<Lender>>,
    /// Whether lending has been refused since.
    refused: bool,
    /// Whether the socket may have bytes, or room. Each is cleared only when the kernel will report the next edge.
    readable: bool,
    writable: bool,
    /// The last payload was packed, so the next one probably is too, and is worth reading ahead.
    packed: bool,
    /// The bytes that have been read, and are still first in the kernel's queue. Only while replies are held back.
    peeked: usize,
    /// What is queued must not be held back.
    pub due: bool,
}

impl Socket {
    pub fn new(fd: Arc<OwnedFd>, role: Role) -> Self {
        let ends = [net::getsockname(&fd).ok(), net::getpeername(&fd).ok().flatten()];
        if let [Some(ours), Some(theirs)] = ends.map(|end| SocketAddr::try_from(end?).ok())
            && (ours.ip() == theirs.ip() || theirs.ip().is_loopback())
        {
            tune_for_one_host(&fd);
        }
        let (rx, tx) = (Buffer::new(STAGE), Buffer::new(STAGE));
        let (lender, refused, packed, peeked, due) = Default::default();
        Self { fd, role, rx, tx, lender, refused, readable: true, writable: true, packed, peeked, due }
    }

    /// The kernel has reported an edge.
    pub fn wake(&mut self) {
        (self.readable, self.writable) = (true, true);
    }

    /// Whether a verdict follows each payload at once, so that the payload's last packet had best wait for it.
    fn has_verdicts(&self) -> bool {
        self.role == Role::Target
    }

    /// Whether it waits for room in the kernel.
    pub fn is_full(&self) -> bool {
        !self.writable
    }

    /// Whether it is holding bytes back, until they are made [due](Socket::due).
    pub fn holds_back(&self) -> bool {
        !self.due && self.tx.len() > 0
    }

    /// Reads up to `most` more bytes into the buffer.
    ///
    /// With no reply to carry it, Linux sends an acknowledgement from every second read that empties the socket, which
    /// takes as long as a send. So while replies are held back, short messages are left in the socket.
    fn read_ahead(&mut self, most: usize) -> io::Result<()> {
        if self.readable {
            self.rx.compact();
            let peek = self.holds_back() && self.rx.len() == 0 && most > PEEKED;
            if !peek {
                self.discard_peeked()?;
            }
            let (room, flags) = (self.rx.room(), if peek { RecvFlags::PEEK } else { RecvFlags::empty() });
            let most = most.min(room.len());
            let result = net::recv(&self.fd, &mut room[..most], flags).map(|(len, _)| len);
            let len = self.was_read(result, most)?;
            self.rx.fill(len);
            if peek && len > 0 {
                self.rx.drain(std::mem::replace(&mut self.peeked, len));
            }
            if self.peeked > PEEKED {
                self.discard_peeked()?;
            }
        }
        Ok(())
    }

    fn discard_peeked(&mut self) -> io::Result<()> {
        while self.peeked > 0 {
            // SAFETY: with this flag, TCP drops the bytes and touches no buffer.
            let len = unsafe { libc::recv(self.fd.as_raw_fd(), std::ptr::null_mut(), self.peeked, libc::MSG_TRUNC) };
            self.peeked -= NonZero::new(checked(len)?).ok_or(io::ErrorKind::UnexpectedEof)?.get();
        }
        Ok(())
    }

    /// A short read has emptied the socket, as `epoll(7)` says of streams.
    fn was_read(&mut self, result: Result<usize, Errno>, wanted: usize) -> io::Result<usize> {
        if result == Ok(0) {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
        let len = or_zero(result)?;
        self.readable = len == wanted;
        Ok(len)
    }

    fn was_written(&mut self, result: Result<usize, Errno>) -> io::Result<usize> {
        or_zero(result).inspect(|len| self.writable = *len > 0)
    }

    /// Sends what is queued, and returns whether all of it went.
    fn push(&mut self, flags: SendFlags) -> io::Result<bool> {
        let more = self.has_verdicts();
        while self.writable {
            if let Some(Some(lender)) = &mut self.lender
                && lender.held > 0
            {
                let result = lender.drain(self.fd.as_fd(), more);
                self.was_written(result)?;
            } else if self.tx.len() > 0 {
                let result = net::send(&self.fd, self.tx.filled(), flags | SendFlags::NOSIGNAL);
                let len = self.was_written(result)?;
                self.tx.drain(len);
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// # Safety
    /// The spans are valid for reads.
    unsafe fn send_in_place(&mut self, spans: &[Span], lend: bool) -> io::Result<usize> {
        if lend
            && !self.refused
            && let Some(lender) = self.lender.get_or_insert_with(Lender::new)
        {
            // SAFETY: the caller's promise.
            match unsafe { lender.lend(spans) } {
                Ok(len) => return Ok(len),
                // A sandbox may forbid the call, and some memory cannot be pinned.
                Err(_) => self.refused = true,
            }
        }
        let flags = libc::MSG_NOSIGNAL | if self.has_verdicts() { libc::MSG_MORE } else { 0 };
        // SAFETY: all zero is a valid, empty header. A span is laid out as an iovec, and the kernel only reads them.
        let result = checked(unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (spans.as_ptr().cast_mut().cast(), spans.len() as _);
            libc::sendmsg(self.fd.as_raw_fd(), &header, flags)
        });
        self.was_written(result)
    }
}

// SAFETY: the spans that it returns are slices of its own buffers.
unsafe impl Stream for Socket {
    fn incoming(&mut self, want: usize) -> io::Result<Span> {
        if self.rx.len() < want {
            self.read_ahead(if self.packed || want == 1 { STAGE } else { want.max(SHORT_READ) })?;
        }
        Ok(span(self.rx.filled()))
    }

    fn expect_messages(&mut self) {
        self.packed = true;
    }

    fn consume(&mut self, len: usize) {
        self.rx.drain(len);
    }

    fn outgoing(&mut self, want: usize) -> io::Result<Span> {
        if self.tx.room().len() < want {
            self.push(SendFlags::empty())?;
        }
        Ok(span(self.tx.room()))
    }

    fn produce(&mut self, len: usize) {
        self.tx.fill(len);
    }

    fn flush(&mut self) -> io::Result<()> {
        self.due = !self.push(SendFlags::empty())?;
        self.discard_peeked()
    }

    fn flush_soon(&mut self) -> io::Result<()> {
        if self.due || self.tx.len() >= HELD { self.flush() } else { Ok(()) }
    }

    unsafe fn send(&mut self, spans: &mut Spans, lend: bool, _: Destination) -> io::Result<usize> {
        if !lend && !is_direct(spans) {
            let room = self.outgoing(1)?;
            // SAFETY: the caller vouches for the spans, and the room is ours.
            let len = unsafe { spans.gather(room, Destination::Cached) };
            self.tx.fill(len);
            return Ok(len);
        }
        if !self.push(SendFlags::MORE)? {
            return Ok(0);
        }
        // SAFETY: the caller's promise.
        unsafe { self.send_in_place(first(spans, &mut None), lend) }.inspect(|len| spans.advance(*len))
    }

    unsafe fn receive(&mut self, spans: &mut Spans, destination: Destination) -> io::Result<usize> {
        if self.rx.len() == 0 && self.readable {
            self.packed = !spans.average_at_least(DIRECT_BLOCK);
            if is_direct(spans) {
                self.discard_peeked()?;
                let mut part = None;
                let first = first(spans, &mut part);
                // SAFETY: a span is laid out as an iovec, and the caller vouches for them.
                let result =
                    checked(unsafe { libc::readv(self.fd.as_raw_fd(), first.as_ptr().cast(), first.len() as _) });
                let wanted = first.iter().map(|span| span.len).sum();
                return self.was_read(result, wanted).inspect(|len| spans.advance(*len));
            }
            self.read_ahead(if self.packed { STAGE } else { spans.left() + SHORT_READ })?;
        } else if self.rx.len() < spans.least() {
            // The rest of a word. If that empties the buffer, the next call may read in place again.
            self.read_ahead(spans.least() - self.rx.len())?;
        }
        // SAFETY: the caller vouches for the spans, and the bytes are ours.
        let len = unsafe { spans.scatter(span(self.rx.filled()), destination) };
        self.rx.drain(len);
        Ok(len)
    }

    fn would_lend(&self, spans: &Spans) -> bool {
        let least = if self.role == Role::Target { LENT_READ } else { LENT_WRITE };
        spans.left() >= least && is_direct(spans) && !self.refused
    }
}

/// Within one host the receiver's copy sets the pace. Each setting is only for speed, so a refusal is ignored.
fn tune_for_one_host(fd: &OwnedFd) {
    // There is no network to protect, and BBR's pacing would only slow the copy.
    let _ = sockopt::set_tcp_congestion(fd, "reno");
    // Bytes that wait for room in the window are sent by the core that makes the room, which is the receiver's. So have
    // few wait, and a wide window. Raising `SO_RCVLOWAT` for a moment widens it for good, within `tcp_rmem`; `SO_RCVBUF`
    // would end the kernel's own tuning, and is held to `rmem_max`, which is often far less.
    let options: [(_, _, libc::c_int); 3] = [
        (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, 128 << 10),
        (libc::SOL_SOCKET, libc::SO_RCVLOWAT, 8 << 20),
        (libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    ];
    for (level, name, value) in options {
        // SAFETY: each option takes an integer, which the kernel only reads.
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, (&raw const value).cast(), size_of_val(&value) as _) };
    }
}

fn is_direct(spans: &Spans) -> bool {
    spans.left() >= DIRECT_PAYLOAD && spans.average_at_least(DIRECT_BLOCK)
}

/// As many of `spans` as one system call takes. If that is part of the first, it is put in `part`.
fn first<'a>(spans: &'a Spans, part: &'a mut Option<Span>) -> &'a [Span] {
    let (rest, mut bytes) = (spans.rest(), 0);
    match rest.iter().take(MAX_SPANS).take_while(|span| (bytes += span.len, bytes <= CALL).1).count() {
        0 => std::slice::from_ref(part.insert(Span { len: CALL, ..rest[0] })),
        count => &rest[..count],
    }
}

/// The result of a libc call that returns a length.
pub fn checked(len: isize) -> Result<usize, Errno> {
    usize::try_from(len).map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

fn or_zero(result: Result<usize, Errno>) -> io::Result<usize> {
    if result == Err(Errno::AGAIN) { Ok(0) } else { Ok(result?) }
}
