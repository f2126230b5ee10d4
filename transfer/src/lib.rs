//! Batches: from the caller's lists of offsets or pages to work requests, and on to their end.
//!
//! Submitting copies the lists, checks the copy and merges neighbours. A context then asks for work a group at a
//! time; the planner cuts it to the provider's limits, and each group goes to the lane with the least in flight.

mod batch;
mod entries;
mod handle;
mod numbers;
mod planner;
mod recent;
mod stripe;
mod submit;

pub use batch::Regions;
pub use handle::Transfer;
pub use numbers::{Numbers, page_indices};
pub use submit::{PageTable, Transfers};
