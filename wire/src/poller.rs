//! Sleeping on many descriptors, and waking the sleeper.

use farside_verbs_core::{Error, Result};
use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec, epoll};
use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

/// What to watch a descriptor for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// Reported for as long as it is readable.
    Readable,
    /// Reported when it is readable, and then not until [`Poller::renew`].
    Once,
    /// Reported each time that it becomes readable or writable.
    Edges,
    /// Reported for as long as the other end has hung up.
    HungUp,
}

impl Readiness {
    fn flags(self) -> epoll::EventFlags {
        use epoll::EventFlags as F;
        match self {
            Self::Readable => F::IN,
            Self::Once => F::IN | F::ONESHOT,
            Self::Edges => F::IN | F::OUT | F::ET,
            Self::HungUp => F::RDHUP,
        }
    }
}

/// A set of watched descriptors. It is itself readable while any of them is ready.
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self).map_err(|cause| Error::os("create an epoll set", cause))
    }

    /// Watches `fd`, which [`Poller::wait`] reports as `token`.
    pub fn add(&self, fd: impl AsFd, token: usize, readiness: Readiness) -> Result<()> {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(token as u64), readiness.flags())
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Has `fd`, which is watched [once](Readiness::Once), reported once more. Returns whether it will be.
    pub fn renew(&self, fd: impl AsFd, token: usize) -> bool {
        epoll::modify(&self.0, fd, epoll::EventData::new_u64(token as u64), Readiness::Once.flags()).is_ok()
    }

    /// Stops watching `fd`, if it was watched.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Waits for up to `timeout` (`None` is for ever) and gives some ready tokens to `ready`. A signal ends the wait.
    pub fn wait(&self, timeout: Option<Duration>, mut ready: impl FnMut(usize)) {
        let mut events = [MaybeUninit::uninit(); 64];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, timespec(timeout).as_ref()) {
            events.iter().for_each(|event| ready({ event.data }.u64() as usize));
        }
    }

    /// Sleeps until something is ready, for up to `timeout`, and takes no report. Returns whether something is.
    pub fn sleep(&self, timeout: Option<Duration>) -> bool {
        await_ready(self.as_fd(), PollFlags::IN, timeout)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until `fd` has one of `flags`, `timeout` passes or a signal comes. Returns whether it has.
pub(crate) fn await_ready(fd: BorrowedFd<'_>, flags: PollFlags, timeout: Option<Duration>) -> bool {
    event::poll(&mut [PollFd::from_borrowed_fd(fd, flags)], timespec(timeout).as_ref()) == Ok(1)
}

/// Long waits are cut to an hour, which every kernel call takes. Callers loop on their deadlines anyway.
fn timespec(timeout: Option<Duration>) -> Option<Timespec> {
    timeout.and_then(|timeout| timeout.min(Duration::from_secs(3600)).try_into().ok())
}

/// A descriptor that any thread can make readable.
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent bell.
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        event::eventfd(0, flags).map(Self).map_err(|cause| Error::os("create an eventfd", cause))
    }

    /// Makes it readable.
    pub fn ring(&self) {
        // Only a full counter fails, and that is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable.
    pub fn silence(&self) {
        // Only a silent bell fails.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
