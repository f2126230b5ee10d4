//! What an engine hears from its peers.

use crate::{
    arguments::Seconds,
    bell::{Waker, coroutine},
    errors::raise,
    holding::{Anchor, Heavy},
    peer::Peer,
    waiting::{unless_timed_out, wait},
};
use pyo3::{exceptions::PyTimeoutError, prelude::*, types::PyBytes};

/// Word from a peer. If it came with a write, all of that write is in our memory; if with a read, the source is free.
#[pyclass(module = "farside", frozen)]
pub struct Notification(pub farside::Notification, pub Anchor);

#[pymethods]
impl Notification {
    /// The sender, which can be answered and transferred with.
    #[getter]
    fn peer(&self) -> Peer {
        Peer(self.0.peer.clone(), self.1.clone())
    }

    /// Its bytes; for an immediate, the value in little-endian order.
    #[getter]
    fn payload<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.payload)
    }

    /// The value, if it was sent as an `Immediate`.
    #[getter]
    fn immediate(&self) -> Option<u32> {
        self.0.immediate
    }

    fn __repr__(&self) -> String {
        format!("<farside.Notification of {} bytes from {:?}>", self.0.payload.len(), self.0.peer.name())
    }
}

/// Fires once its arrivals have come; `await counter` works too.
///
/// Dropping it before then discards its arrivals, late ones too. Give the next counter another id then.
#[pyclass(module = "farside", frozen)]
pub struct Counter {
    pub counter: Heavy<farside::Counter>,
    /// Its id.
    #[pyo3(get)]
    pub id: u32,
    /// How many arrivals it fires after.
    #[pyo3(get)]
    pub expected: u64,
}

#[pymethods]
impl Counter {
    /// Waits until it fires, or raises `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        wait(py, timeout, |slice| unless_timed_out(self.counter.wait(Some(slice))))?.ok_or_else(|| {
            let (id, arrived, expected) = (self.id, self.arrived(py), self.expected);
            PyTimeoutError::new_err(format!("counter {id} has had {arrived} of {expected} arrivals so far"))
        })
    }

    /// How many of its arrivals have come.
    #[getter]
    fn arrived(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.counter.arrived())
    }

    fn _poll(&self, py: Python<'_>, waker: &Waker) -> PyResult<Option<u64>> {
        Ok(waker.poll(py, |waker| self.counter.poll_fired(waker))?.map(|()| self.expected))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        coroutine("end", this)?.call_method0("__await__")
    }
}

/// A change in who is connected, whichever side dialled.
#[pyclass(module = "farside", frozen)]
pub struct PeerEvent {
    peer: farside::Peer,
    loss: Option<farside::Error>,
    anchor: Anchor,
}

impl PeerEvent {
    pub fn new(event: farside::PeerEvent, anchor: Anchor) -> Self {
        match event {
            farside::PeerEvent::Joined(peer) => Self { peer, loss: None, anchor },
            farside::PeerEvent::Lost(peer, error) => Self { peer, loss: Some(error), anchor },
        }
    }
}

#[pymethods]
impl PeerEvent {
    /// "joined", for the first time or again; or "lost".
    #[getter]
    fn kind(&self) -> &'static str {
        if self.loss.is_some() { "lost" } else { "joined" }
    }

    /// The peer.
    #[getter]
    fn peer(&self) -> Peer {
        Peer(self.peer.clone(), self.anchor.clone())
    }

    /// Why it was lost: it died, fell silent or was closed.
    #[getter]
    fn error(&self) -> Option<PyErr> {
        self.loss.clone().map(raise)
    }

    fn __repr__(&self) -> String {
        format!("<farside.PeerEvent: {:?} {}>", self.peer.name(), self.kind())
    }
}
