//! Farside's ofi provider.

use farside_verbs_core::{Domain, Error, ErrorKind, Result, Wanted};
use std::sync::Arc;

/// Opens the domains that are wanted, best first; at least one.
pub fn open(_wanted: Wanted<'_>) -> Result<Vec<Arc<dyn Domain>>> {
    Err(Error::new(ErrorKind::Unavailable, "this provider is not written yet"))
}
