//! Farside's vocabulary: registered memory, work requests and the traits that a provider implements.
//!
//! This crate opens no socket and holds no policy. [`Domain`] and [`Queue`] are the provider contract.

mod atomic;
mod caps;
pub mod copy;
mod error;
mod events;
mod memory;
mod provider;
mod region;
mod site;
pub mod sync;
mod weak;
mod work;

pub use atomic::{Atomic, AtomicOp, Width};
pub use caps::{Addressing, Atomics, Caps, Revocation};
pub use error::{Error, ErrorKind, RemoteState, Result};
pub use events::{Arrival, Completion, Events, Fault};
pub use memory::{Mapping, Memory, MemoryKind, gpu};
pub use provider::{Card, Choice, Contact, Domain, Endpoint, LinkId, Queue, Registration, Role, Sleep, Wanted};
pub use region::{DeviceKey, EngineId, InUse, Registered, Remote, RemoteKey};
pub use site::Site;
pub use weak::WeakMap;
pub use work::{MAX_CHAINED, Op, Segment, Work};
