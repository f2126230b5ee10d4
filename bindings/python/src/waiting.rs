//! Blocking without the GIL, in a way that Ctrl-C interrupts.

use crate::{arguments::Seconds, calling::call_method, errors::OrRaise, transfer::Transfer};
use farside::{Error, ErrorKind, Result};
use farside_verbs_core::sync::lock;
use pyo3::prelude::*;
use std::{
    collections::VecDeque,
    sync::{Mutex, mpsc},
    time::{Duration, Instant},
};

/// How long the main thread waits between looks for signals.
const SLICE: Duration = Duration::from_millis(50);

/// Gives `attempt` the time to wait for, in slices, until it has something or `timeout` has passed.
#[inline]
pub fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<Seconds>,
    attempt: impl Fn(Duration) -> Result<Option<T>> + Sync,
) -> PyResult<Option<T>> {
    let mut left = timeout.map_or(Duration::MAX, |timeout| timeout.0);
    let deadline = timeout.and_then(|_| Instant::now().checked_add(left));
    let mut slice = SLICE;
    loop {
        let outcome = py.detach(|| attempt(left.min(slice))).or_raise()?;
        if outcome.is_some() || left <= slice {
            return Ok(outcome);
        }
        py.check_signals()?;
        left = deadline.map_or(left, |deadline| deadline.saturating_duration_since(Instant::now()));
        // Only the main thread hears signals, so the others may sleep through.
        slice = if on_main_thread(py)? { SLICE } else { Duration::MAX };
    }
}

/// What was taken from an engine by a wait that a signal then ended. The next wait gives it. Locked only with the GIL.
pub struct Unread<T>(Mutex<VecDeque<T>>);

impl<T: Send> Unread<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn take(&self) -> Option<T> {
        lock(&self.0).pop_front()
    }

    /// As [`wait`]. A signal's exception would be raised as soon as the call returned, and its result lost.
    pub fn wait(
        &self,
        py: Python<'_>,
        timeout: Option<Seconds>,
        attempt: impl Fn(Duration) -> Result<Option<T>> + Sync,
    ) -> PyResult<Option<T>> {
        let mut item = self.take().map_or_else(|| wait(py, timeout, attempt), |item| Ok(Some(item)))?;
        py.check_signals().inspect_err(|_| lock(&self.0).extend(item.take()))?;
        Ok(item)
    }
}

/// Starts a transfer. If that has to wait for room, a signal ends the wait, and the transfer with it.
#[inline]
pub fn submit(py: Python<'_>, call: impl FnOnce() -> Result<farside::Transfer> + Send) -> PyResult<Transfer> {
    let transfer = py.detach(|| farside_fabric_ctx::interruptible(hear_signals, call));
    PyErr::take(py).map_or_else(|| transfer.map(Transfer).or_raise(), Err)
}

/// Leaves a signal's exception with the interpreter, for [`submit`] to take.
fn hear_signals() -> Result<()> {
    let is_raised = |py: Python<'_>| py.check_signals().map_err(|exception| exception.restore(py)).is_err();
    let interrupted = Python::try_attach(is_raised) == Some(true);
    if interrupted { Err(Error::new(ErrorKind::Cancelled, "the submit was interrupted")) } else { Ok(()) }
}

fn on_main_thread(py: Python<'_>) -> PyResult<bool> {
    let threading = py.import("threading")?;
    call_method(&threading, "main_thread", None)?.getattr("ident")?.eq(threading.call_method0("get_ident")?)
}

/// The outcome of a wait whose time is not yet up, if it has one.
#[inline]
pub fn unless_timed_out<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        result => result.map(Some),
    }
}

/// Makes a call that waits for a peer and has no timed form. After an interrupt it ends on its own, unheard.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    farside_wire::spawn("farside-call", move || drop(sender.send(call()))).or_raise()?;
    let receiver = Mutex::new(receiver);
    let attempt = |slice| match lock(&receiver).recv_timeout(slice) {
        Ok(result) => result.map(Some),
        Err(mpsc::RecvTimeoutError::Timeout) => Ok(None),
        Err(mpsc::RecvTimeoutError::Disconnected) => Err(Error::new(ErrorKind::Transport, "the call panicked")),
    };
    Ok(wait(py, None, attempt)?.expect("there is no timeout"))
}
