//! The one error type of every Farside crate.

use std::{io, sync::Arc};

/// The result of a Farside call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, why, and what it may have done to the other side.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

/// Behind one pointer, so that the results of fast calls stay in registers.
#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    remote: RemoteState,
    message: String,
}

impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Details { kind, remote, message } = &*self.0;
        f.debug_struct("Error").field("kind", kind).field("remote", remote).field("message", message).finish()
    }
}

/// The classes of [`Error`] that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong. Nothing was posted.
    InvalidArgument,
    /// A region, peer or engine of ours was closed.
    Closed,
    /// A descriptor or address belongs to memory or a process that is gone.
    Stale,
    /// The peer died, cannot be reached, or made no progress for the engine's timeout.
    PeerLost,
    /// A wait ran out of time. The operation goes on.
    Timeout,
    /// The caller cancelled the transfer.
    Cancelled,
    /// A provider or device is missing, or cannot reach the peer.
    Unavailable,
    /// The machine withheld memory, descriptors, threads or a port.
    Resource,
    /// The other side failed to prove the secret, or broke the wire format.
    Protocol,
    /// A device or connection failed the operation.
    Transport,
}

/// What a failed operation did to the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteState {
    /// No byte of the peer changed, and it was not notified.
    Untouched,
    /// Any part may have landed, and the peer may have been notified.
    Unknown,
}

impl Error {
    /// An error that left the peer untouched.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, remote: RemoteState::Untouched, message: message.into() }))
    }

    /// An [`ErrorKind::InvalidArgument`] error.
    #[cold]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// An [`ErrorKind::Resource`] error for a system call that failed while trying to do `action`, with the remedy.
    #[cold]
    pub fn os(action: impl std::fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => "; close some files or peers, or raise `ulimit -n`",
            _ if cause.kind() == io::ErrorKind::OutOfMemory => {
                "; free some memory, or raise `ulimit -v` or the container's memory limit"
            }
            Some(libc::EAGAIN) => "; raise `ulimit -u` or the container's process limit",
            Some(libc::EFBIG) => "; raise `ulimit -f`",
            Some(libc::EPERM | libc::ENOSYS) => "; have the container's seccomp profile or the sandbox allow it",
            Some(libc::EADDRINUSE) => "; choose another port, or port 0 for any free one",
            Some(libc::EADDRNOTAVAIL) => "; use an address of this host, or 0.0.0.0 for all of them",
            _ => "",
        };
        Self::new(ErrorKind::Resource, format!("cannot {action}: {cause}{remedy}"))
    }

    /// The same error, with what it did to the peer.
    #[cold]
    pub fn with_remote(mut self, remote: RemoteState) -> Self {
        Arc::make_mut(&mut self.0).remote = remote;
        self
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the failed operation did to the peer.
    pub fn remote(&self) -> RemoteState {
        self.0.remote
    }
}
