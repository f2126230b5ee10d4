//! `farside.Transfer`.

use crate::{
    arguments::Seconds,
    bell::{Waker, coroutine},
    waiting::{unless_timed_out, wait},
};
use pyo3::{exceptions::PyTimeoutError, prelude::*};

/// A transfer that was submitted. It goes on, and holds its memory, whether or not this object is kept.
///
/// `await transfer` is `wait` for asyncio. Cancelling the task ends only the wait.
#[pyclass(module = "farside", frozen, weakref)]
pub struct Transfer(pub farside::Transfer);

#[pymethods]
impl Transfer {
    /// Waits until all of it is delivered, or raises why it failed.
    ///
    /// After `timeout` seconds it raises `TimeoutError`. The transfer then goes on, as it does after Ctrl-C.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        self.value(py, timeout).map(drop)
    }

    /// As `wait`, and returns an atomic's old value; for any other transfer, 0.
    #[pyo3(signature = (timeout=None))]
    pub fn value(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<u64> {
        wait(py, timeout, |slice| unless_timed_out(self.0.value(Some(slice))))?.ok_or_else(|| {
            let waited = timeout.map(|timeout| timeout.0).unwrap_or_default();
            PyTimeoutError::new_err(format!("the transfer is still running after {waited:?}; wait again, or cancel it"))
        })
    }

    /// Whether it has ended: done, failed or cancelled. `wait` then says which, at once.
    fn done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.done())
    }

    /// Stops it, and returns once nothing touches its local memory, even if the peer is frozen.
    ///
    /// `wait` then raises `farside.CancelledError`, unless it had ended already.
    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.0.cancel());
    }

    fn _poll(&self, py: Python<'_>, waker: &Waker) -> PyResult<Option<u64>> {
        waker.poll(py, |waker| self.0.poll_value(waker))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutine("end", this)?.call_method0("__await__")
    }
}
