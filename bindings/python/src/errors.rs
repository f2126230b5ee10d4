//! Errors of the engine as exceptions. The classes are in `_errors.py`.

use farside::{Error, ErrorKind, RemoteState};
use pyo3::{exceptions::PyTimeoutError, prelude::*};

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for farside::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(raise)
    }
}

#[cold]
pub fn raise(error: Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Timeout => return PyTimeoutError::new_err(error.to_string()),
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Closed => "ClosedError",
        ErrorKind::Stale => "StaleError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::Cancelled => "CancelledError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::Resource => "ResourceError",
        ErrorKind::Protocol => "ProtocolError",
        ErrorKind::Transport => "TransportError",
        _ => "Error",
    };
    exception(class, &error)
}

/// The outcome of leaving a `with` block. A forked child leaves its parent's too, and has nothing of theirs to close.
pub fn leave(py: Python<'_>, closing: PyResult<()>) -> PyResult<()> {
    match closing {
        Err(error) if error.get_type(py).name()? == "ClosedError" => Ok(()),
        result => result,
    }
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    raise(Error::invalid(message))
}

/// `found` is not of the type that is `wanted`.
pub fn wrong_type(wanted: &str, found: &Bound<'_, PyAny>) -> PyErr {
    match found.get_type().name() {
        Ok(name) => type_error(format!("expected {wanted}, not {name}")),
        Err(error) => error,
    }
}

pub fn type_error(message: impl Into<String>) -> PyErr {
    exception("InvalidTypeError", &Error::invalid(message))
}

/// The caller is attached already.
fn exception(class: &str, error: &Error) -> PyErr {
    let make = |py: Python<'_>| {
        let exception = py.import("farside._errors")?.getattr(class)?.call1((error.to_string(),))?;
        exception.setattr("remote_untouched", error.remote() == RemoteState::Untouched)?;
        Ok(PyErr::from_value(exception))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}
