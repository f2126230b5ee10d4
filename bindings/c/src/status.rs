//! Status codes, the message that goes with one, and the guard that stops panics.

use farside::{Error, ErrorKind, RemoteState, Result};
use farside_status::*;
use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// The outcome of a call or an operation.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum farside_status {
    /// Success.
    FARSIDE_OK = 0,
    /// An argument is wrong.
    FARSIDE_INVALID_ARGUMENT = 1,
    /// A region, peer or engine of ours was closed, or was inherited through a fork.
    FARSIDE_CLOSED = 2,
    /// A descriptor or address belongs to memory or a process that is gone.
    FARSIDE_STALE = 3,
    /// The peer died, cannot be reached, or made no progress for the engine's timeout.
    FARSIDE_PEER_LOST = 4,
    /// A wait ran out of time, or a poll found nothing yet. The operation goes on.
    FARSIDE_TIMEOUT = 5,
    /// The caller cancelled the transfer.
    FARSIDE_CANCELLED = 6,
    /// A provider or device is missing, or cannot reach the peer.
    FARSIDE_UNAVAILABLE = 7,
    /// The machine withheld memory, descriptors, threads or a port.
    FARSIDE_RESOURCE = 8,
    /// The other side failed to prove the secret, or broke the wire format.
    FARSIDE_PROTOCOL = 9,
    /// A device or connection failed the operation.
    FARSIDE_TRANSPORT = 10,
    /// A fault in Farside itself. Close the engine.
    FARSIDE_INTERNAL = 11,
}

thread_local! {
    /// This thread's last failure.
    static LAST: RefCell<(CString, RemoteState)> = RefCell::new((CString::default(), RemoteState::Untouched));
}

/// Why this thread's last failed call failed, and what to do about it; in a completion callback, why its operation
/// did. The text lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn farside_error_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// Whether that failure left the peer unchanged and unnotified. If not, any part may have landed.
#[unsafe(no_mangle)]
pub extern "C" fn farside_error_remote_untouched() -> bool {
    LAST.try_with(|last| last.borrow().1 == RemoteState::Untouched).unwrap_or(false)
}

/// Text for C, which cannot hold a zero.
pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

fn remember(message: &str, remote: RemoteState) {
    // A thread that is ending has nowhere to keep it.
    let _ = LAST.try_with(|last| last.replace((c_text(message), remote)));
}

/// The status for `error`, which becomes this thread's last failure.
#[cold]
pub(crate) fn failure(error: Error) -> farside_status {
    remember(&error.to_string(), error.remote());
    match error.kind() {
        ErrorKind::InvalidArgument => FARSIDE_INVALID_ARGUMENT,
        ErrorKind::Closed => FARSIDE_CLOSED,
        ErrorKind::Stale => FARSIDE_STALE,
        ErrorKind::PeerLost => FARSIDE_PEER_LOST,
        ErrorKind::Timeout => FARSIDE_TIMEOUT,
        ErrorKind::Cancelled => FARSIDE_CANCELLED,
        ErrorKind::Unavailable => FARSIDE_UNAVAILABLE,
        ErrorKind::Resource => FARSIDE_RESOURCE,
        ErrorKind::Protocol => FARSIDE_PROTOCOL,
        ErrorKind::Transport => FARSIDE_TRANSPORT,
        _ => FARSIDE_INTERNAL,
    }
}

/// Runs the body of a call.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> farside_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => FARSIDE_OK,
        Ok(Err(error)) => failure(error),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            remember(&format!("a fault in Farside: {}", cause.unwrap_or("a panic")), RemoteState::Unknown);
            FARSIDE_INTERNAL
        }
    }
}

/// Runs the body of a call that returns no status. Without a `handle`, or after a panic, it gives the default.
#[inline]
pub(crate) fn quietly<H, T: Default>(handle: Option<H>, body: impl FnOnce(H) -> T) -> T {
    let mut value = None;
    guard(|| {
        value = handle.map(body);
        Ok(())
    });
    value.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_message() {
        assert!(guard(|| panic!("slot {} is\0empty", std::hint::black_box(3))) == FARSIDE_INTERNAL);
        // SAFETY: the message is a C string until the next failure.
        let message = unsafe { std::ffi::CStr::from_ptr(farside_error_message()) };
        assert_eq!(message, c"a fault in Farside: slot 3 is\\0empty");
        assert!(!farside_error_remote_untouched());
        assert!(!quietly(Some(()), |()| -> bool { panic!() }));
    }
}
