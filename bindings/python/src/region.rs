//! `farside.Region` and `farside.Grant`.

use crate::{
    arguments::{Described, Whole},
    errors::{OrRaise, leave},
    holding::{Heavy, Slot},
};
use farside::{MemoryKind, View};
use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyTuple};
use std::{
    ffi::c_int,
    sync::{Arc, OnceLock},
};

/// Memory of ours, which a peer that has its descriptor may read and write at any time.
///
/// It has the buffer protocol, as bytes. It closes on `close`, or once no name, view, page table, grant or transfer
/// holds it, so keep it for as long as peers need it.
#[pyclass(module = "farside", frozen, weakref)]
pub struct Region {
    /// Before `slot`, so that it goes first and the region need not be moved for its sake.
    pinned: OnceLock<Heavy<View>>,
    pub slot: Arc<Slot<farside::Region>>,
    /// The length in bytes.
    #[pyo3(get)]
    nbytes: usize,
}

impl Region {
    pub fn new(region: farside::Region) -> Self {
        Self { pinned: OnceLock::new(), nbytes: region.len(), slot: Slot::new(region, "the local region is closed") }
    }

    fn view(&self, py: Python<'_>) -> PyResult<Heavy<View>> {
        let region = self.slot.get()?;
        py.detach(move || region.view()).map(Heavy::new).or_raise()
    }
}

#[pymethods]
impl Region {
    /// What a peer gives to `Peer.region`. It holds the key to the whole region.
    fn descriptor(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let region = self.slot.get()?;
        Ok(py.detach(move || region.descriptor()))
    }

    /// Opens `length` bytes at `offset` under a key of their own, which can be revoked alone.
    fn grant(&self, py: Python<'_>, offset: Whole<usize>, length: Whole<usize>) -> PyResult<Grant> {
        let region = self.slot.get()?;
        let grant = py.detach(move || region.grant(offset.0, length.0)).or_raise()?;
        Ok(Grant::new(grant, std::slice::from_ref(&self.slot)))
    }

    /// Takes the memory back: after this returns, no peer changes a byte of it. It never waits for a peer.
    ///
    /// Its grants, page tables and transfers end. It lets go of the memory, but for views, which keep their bytes.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(region) = self.slot.peek() {
            py.detach(move || region.close()).or_raise()?;
            self.slot.empty();
        }
        Ok(())
    }

    /// Whether it, or its engine, was closed.
    #[getter]
    fn closed(&self) -> bool {
        self.slot.is_empty()
    }

    fn __len__(&self) -> usize {
        self.nbytes
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        leave(py, self.close(py))
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, buffer: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (py, region) = (this.py(), this.get());
        let view = region.view(py)?;
        if view.kind() != MemoryKind::Host {
            return Err(PyBufferError::new_err("the region is on a GPU; use the tensor that was registered"));
        }
        // `numpy.ndarray(buffer=region)`, which asks with this flag, releases the export at once, and goes on using the
        // memory for as long as it holds the region.
        if flags & ffi::PyBUF_ANY_CONTIGUOUS == ffi::PyBUF_ANY_CONTIGUOUS && region.pinned.get().is_none() {
            let _ = region.pinned.set(region.view(py)?);
        }
        let export = Bound::new(py, Export { view, _region: this.clone().unbind() })?;
        // SAFETY: the interpreter's arguments are passed on.
        unsafe { Export::__getbuffer__(export, buffer, flags) }
    }

    /// The export's owner does the work. Having this slot tells `numpy.frombuffer` to go through a `memoryview`.
    unsafe fn __releasebuffer__(&self, _buffer: *mut ffi::Py_buffer) {}

    fn __repr__(&self) -> String {
        format!("<farside.Region of {} bytes{}>", self.nbytes, if self.closed() { ", closed" } else { "" })
    }
}

/// The owner of a buffer that a region exported. `torch.frombuffer` keeps this, and not the export.
#[pyclass(module = "farside._native", frozen)]
struct Export {
    view: Heavy<View>,
    _region: Py<Region>,
}

#[pymethods]
impl Export {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, buffer: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let view = &this.get().view;
        let (start, len, read_only) = (view.as_ptr().cast(), view.len() as isize, !view.is_writable());
        // SAFETY: the interpreter gave the room, and the buffer takes a reference to `this`, which holds the memory.
        match unsafe { ffi::PyBuffer_FillInfo(buffer, this.as_ptr(), start, len, read_only.into(), flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// A peer's way in to a range or some pages. It is revoked when dropped, so keep it for as long as the peer needs it.
#[pyclass(module = "farside", frozen, weakref)]
pub struct Grant {
    slot: Arc<Slot<Arc<farside::Grant>>>,
    descriptor: Vec<u8>,
    /// Held so that closing their engine reaches this grant.
    _regions: Vec<Arc<Slot<farside::Region>>>,
}

impl Grant {
    pub fn new(grant: farside::Grant, regions: &[Arc<Slot<farside::Region>>]) -> Self {
        let (descriptor, slot) = (grant.descriptor(), Slot::new(Arc::new(grant), "the grant is revoked"));
        regions.iter().for_each(|region| region.adopt(&slot));
        Self { slot, descriptor, _regions: regions.to_vec() }
    }
}

#[pymethods]
impl Grant {
    /// What a peer gives to `Peer.region`, or for pages to `Peer.granted_pages`.
    fn descriptor(&self) -> PyResult<&[u8]> {
        self.slot.check_ours().map(|()| &self.descriptor[..])
    }

    /// Ends the grant: after this returns, no peer changes a byte through it. It never waits for a peer.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(grant) = self.slot.peek() {
            py.detach(move || grant.revoke()).or_raise()?;
            self.slot.empty();
        }
        Ok(())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        leave(py, self.revoke(py))
    }
}

impl Described for Region {
    const WANTED: &str = "a Region, from `engine.register` or `engine.alloc`";
}
