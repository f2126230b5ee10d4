//! `farside.Pages` and `farside.RemotePages`.

use crate::{
    arguments::Described,
    errors::OrRaise,
    holding::{Heavy, Slot},
    numbers::List,
    region::Grant,
};
use pyo3::prelude::*;
use std::sync::Arc;

/// Local regions, each cut into pages of one size. A page number means that page of every region.
#[pyclass(module = "farside", frozen, weakref)]
pub struct Pages {
    pub slot: Arc<Slot<farside::Pages>>,
    regions: Vec<Arc<Slot<farside::Region>>>,
    /// The size of a page.
    #[pyo3(get)]
    page_bytes: usize,
    count: usize,
}

impl Pages {
    pub fn new(pages: farside::Pages, regions: Vec<Arc<Slot<farside::Region>>>) -> Self {
        let (page_bytes, count) = (pages.page_bytes(), pages.count());
        let slot = Slot::new(pages, "a region of the local pages is closed");
        regions.iter().for_each(|region| region.adopt(&slot));
        Self { slot, regions, page_bytes, count }
    }
}

#[pymethods]
impl Pages {
    /// One revocable grant over those pages of every region. The peer numbers them from 0, in this order.
    fn grant(&self, py: Python<'_>, indices: List) -> PyResult<Grant> {
        let (pages, indices) = (self.slot.get()?, &indices);
        Ok(Grant::new(py.detach(move || pages.grant(indices)).or_raise()?, &self.regions))
    }

    fn __len__(&self) -> usize {
        self.count
    }

    fn __repr__(&self) -> String {
        format!(
            "<farside.Pages: {} of {} bytes in each of {} regions>",
            self.count,
            self.page_bytes,
            self.regions.len()
        )
    }
}

/// A peer's regions or granted pages, as `Pages` are ours.
#[pyclass(module = "farside", frozen, weakref)]
pub struct RemotePages(pub Heavy<farside::RemotePages>);

#[pymethods]
impl RemotePages {
    /// The size of a page.
    #[getter]
    fn page_bytes(&self) -> usize {
        self.0.page_bytes()
    }

    fn __len__(&self) -> usize {
        self.0.count()
    }

    fn __repr__(&self) -> String {
        format!("<farside.RemotePages: {} of {} bytes>", self.0.count(), self.0.page_bytes())
    }
}

impl Described for Pages {
    const WANTED: &str = "a Pages, from `engine.pages`";
}

impl Described for RemotePages {
    const WANTED: &str = "a RemotePages, from `peer.pages` or `peer.granted_pages`";
}
