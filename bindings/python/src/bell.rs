//! Waking an event loop from an engine's threads, for `_tasks.py`.

use crate::errors::OrRaise;
use farside_verbs_core::sync::lock;
use pyo3::prelude::*;
use std::{
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{Arc, Mutex, Weak},
    task::{self, Poll, Wake},
};

/// A descriptor that is readable while any of its wakers has been woken.
#[pyclass(module = "farside._native", frozen)]
pub struct Bell(Arc<Shared>);

struct Shared {
    bell: farside_wire::Bell,
    woken: Mutex<Vec<usize>>,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Shared { bell: farside_wire::Bell::new().or_raise()?, woken: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.bell.as_fd().as_raw_fd()
    }

    fn waker(&self, token: usize) -> Waker {
        Waker { token, waker: Arc::new(Ringer { bell: Arc::downgrade(&self.0), token }).into() }
    }

    /// The tokens of the wakers that were woken since the last call.
    fn take(&self) -> Vec<usize> {
        // In this order, a waker that misses the list rings again.
        self.0.bell.silence();
        std::mem::take(&mut lock(&self.0.woken))
    }
}

#[pyclass(module = "farside._native", frozen)]
pub struct Waker {
    #[pyo3(get)]
    token: usize,
    waker: task::Waker,
}

impl Waker {
    /// What `poll` gives, or `None` if this will be woken.
    pub fn poll<T: Send>(
        &self,
        py: Python<'_>,
        poll: impl FnOnce(&task::Waker) -> Poll<farside::Result<T>> + Send,
    ) -> PyResult<Option<T>> {
        match py.detach(|| poll(&self.waker)) {
            Poll::Ready(result) => result.map(Some).or_raise(),
            Poll::Pending => Ok(None),
        }
    }
}

struct Ringer {
    bell: Weak<Shared>,
    token: usize,
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let Some(shared) = self.bell.upgrade() else { return };
        let mut woken = lock(&shared.woken);
        woken.push(self.token);
        if woken.len() == 1 {
            shared.bell.ring();
        }
    }
}

/// The coroutine `name` of `_tasks.py`, for `source`. That module imports asyncio, so it is loaded on first use.
pub fn coroutine<'py>(name: &str, source: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    source.py().import("farside._tasks")?.call_method1(name, (source,))
}
