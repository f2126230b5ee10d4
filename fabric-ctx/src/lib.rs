//! Contexts: queues with their freelists and ledger, which carry operations to their end on any provider.
//!
//! An *operation* is a [`Job`] for one [`Peer`]. It fills [`Group`]s of work, which wait on a *lane* for send-queue
//! credit and stay in the ledger until they retire. A lane outlives its provider's links: when one breaks, the lane
//! fences it, connects another, and repeats what is safe to repeat. When a rail fails, its lanes do that over another.
//!
//! A runtime owns a [`Context`] and drives it. Everyone else shares a [`Pool`].

mod context;
mod endpoints;
mod fabric;
mod group;
mod job;
mod lane;
mod mailbox;
mod message;
mod pace;
mod peer;
mod pool;
mod rail;
mod record;
mod simple;
mod staging;
mod tether;

pub use context::{Context, Ticket};
pub use fabric::{Fabric, Settings};
pub use farside_wire::Moved;
pub use group::{Group, Keys, Lanes, Load};
pub use job::{Job, Want};
pub use message::{MAX_MESSAGE, Message, Tag};
pub use peer::{Direction, MAX_EXPRESS, Peer};
pub use pool::{Pool, Selection, Shared, Watched, interruptible};
pub use rail::{Gauge, Rail};
