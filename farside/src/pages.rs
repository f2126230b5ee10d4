//! Page tables: regions that are checked once, and then addressed by lists of page numbers.

use crate::{Error, Grant, Numbers, Region, Result, core::Core};
use farside_transfer::{PageTable, Regions, page_indices};
use farside_verbs_core::{Registered, Remote};
use std::{fmt, sync::Arc};

/// Local regions, each cut into pages of one size. A page number means that page of every region.
#[derive(Clone)]
pub struct Pages(pub(crate) PageTable<Layers>);

pub(crate) struct Layers {
    pub handles: Vec<Region>,
    pub registered: Arc<[Arc<Registered>]>,
}

// SAFETY: the field never changes.
unsafe impl Regions for Layers {
    fn regions(&self) -> &[Arc<Registered>] {
        &self.registered
    }
}

/// A peer's regions or granted pages, as [`Pages`] are ours.
#[derive(Clone)]
pub struct RemotePages(pub(crate) PageTable<[Arc<Remote>]>);

impl Pages {
    pub(crate) fn new<'a>(
        core: &Core,
        regions: impl IntoIterator<Item = &'a Region>,
        page_bytes: usize,
    ) -> Result<Self> {
        let handles: Vec<Region> = regions.into_iter().cloned().collect();
        for (index, region) in handles.iter().enumerate() {
            if region.0.core.id != core.id {
                return Err(Error::invalid(format!(
                    "region {index} belongs to another engine; register it with this one"
                )));
            }
            region.registered().check_open()?;
        }
        let registered = handles.iter().map(|region| region.registered().clone()).collect();
        PageTable::local(Arc::new(Layers { handles, registered }), page_bytes).map(Self)
    }

    /// One revocable grant over those pages of every region. The peer numbers them from 0, in this order.
    pub fn grant(&self, indices: impl Numbers) -> Result<Grant> {
        Grant::pages(self, page_indices(indices, self.count())?)
    }
}

macro_rules! page_table {
    ($($name:ident)*) => {$(
        impl $name {
            /// The size of a page.
            pub fn page_bytes(&self) -> usize {
                self.0.page_bytes()
            }

            /// How many pages each region has: the whole ones in the shortest.
            pub fn count(&self) -> usize {
                self.0.count()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("page_bytes", &self.page_bytes()).field("count", &self.count()).finish()
            }
        }
    )*};
}

page_table!(Pages RemotePages);
