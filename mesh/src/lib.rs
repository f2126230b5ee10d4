//! Who is where: the peers that an engine has dialled, the route to each, and the descriptors of their memory.

mod descriptor;
mod peers;
mod route;

pub use descriptor::{Described, GrantedPages, PagesDescriptor, RegionDescriptor};
pub use peers::{Hold, Peers};
pub use route::{PassedOver, Path, RailPath, Router};
