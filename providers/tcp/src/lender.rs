//! Sending pages without a copy: `vmsplice` them into a pipe, and `splice` the pipe into the socket.
//!
//! The receiver gets the pages as they are when it reads them, or when the NIC does.

use farside_wire::stream::Span;
use rustix::{
    io::{Errno, Result},
    pipe::{self, PipeFlags, SpliceFlags},
};
use std::{
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    ptr,
};

/// The most that an unprivileged process may ask for by default.
const PIPE_BYTES: usize = 1 << 20;

pub struct Lender {
    reader: OwnedFd,
    writer: OwnedFd,
    /// The bytes in the pipe.
    pub held: usize,
}

impl Lender {
    /// `None` if the machine withholds `splice`, or a pipe that is large enough to pay.
    pub fn new() -> Option<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        pipe::fcntl_setpipe_size(&writer, PIPE_BYTES).ok()?;
        // A sandbox may allow `vmsplice` and forbid this, which would strand the bytes in the pipe.
        pipe::splice(&reader, None, &writer, None, 0, SpliceFlags::NONBLOCK).ok()?;
        Some(Self { reader, writer, held: 0 })
    }

    /// Puts some of `spans` into the pipe.
    ///
    /// # Safety
    /// The spans are valid for reads, and no more than the kernel's `UIO_MAXIOV`.
    pub unsafe fn lend(&mut self, spans: &[Span]) -> Result<usize> {
        // SAFETY: a span is laid out as an iovec, and the kernel takes its own hold on the pages.
        let len = unsafe {
            libc::vmsplice(self.writer.as_raw_fd(), spans.as_ptr().cast(), spans.len(), libc::SPLICE_F_NONBLOCK)
        };
        crate::socket::checked(len).inspect(|len| self.held += len)
    }

    /// Moves some of the pipe into `socket`. With `more`, the kernel holds a short last packet until the next send.
    pub fn drain(&mut self, socket: BorrowedFd<'_>, more: bool) -> Result<usize> {
        let flags = SpliceFlags::NONBLOCK | if more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        without_sigpipe(self.held, || pipe::splice(&self.reader, None, socket, None, self.held, flags))
            .inspect(|len| self.held -= len)
    }
}

/// `splice` has no `MSG_NOSIGNAL`, and a program that embeds us may not ignore SIGPIPE. So block the signal, and take
/// it if the call fell short of `wanted`: it can be raised even when some bytes were sent.
fn without_sigpipe(wanted: usize, call: impl FnOnce() -> Result<usize>) -> Result<usize> {
    let (mut only_pipe, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in before it is read, and the calls change only this thread's mask, and restore it.
    unsafe {
        libc::sigemptyset(only_pipe.as_mut_ptr());
        libc::sigaddset(only_pipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, only_pipe.as_ptr(), before.as_mut_ptr());
        let result = call();
        if result != Ok(wanted) && result != Err(Errno::AGAIN) {
            libc::sigtimedwait(only_pipe.as_ptr(), ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result
    }
}
