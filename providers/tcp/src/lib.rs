//! Transfers over TCP, by IPv4 or IPv6.
//!
//! A link is the authenticated socket that it was set up on. Small blocks are packed into a buffer, and large ones
//! are lent to the kernel without a copy.

mod buffer;
mod lender;
mod queue;
mod socket;
#[cfg(test)]
mod tests;

use farside_verbs_core::{Caps, Contact, Domain, Endpoint, Queue, Result};
use farside_wire::{Exports, Interface, Listen, stream};
use std::sync::Arc;

/// The TCP domain.
pub struct Tcp {
    caps: Caps,
    exports: Arc<Exports>,
}

impl Tcp {
    /// A domain that serves `exports`, and stripes large transfers over `links` connections.
    pub fn new(exports: Arc<Exports>, links: usize) -> Self {
        // Long chunks save system calls, and short ones spread a transfer over more links.
        let chunk = if links == 1 { 2 << 20 } else { 1 << 20 };
        let caps = Caps { chunk, window: 8 * chunk, links, ..stream::caps("tcp", "sockets") };
        Self { caps, exports }
    }
}

impl Domain for Tcp {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn details(&self) -> Vec<(String, String)> {
        let describe = |interface: Interface| {
            let speed = interface.megabits.map(|megabits| format!(", {megabits} Mbit/s")).unwrap_or_default();
            let about = format!("{}/{}{speed}, {}", interface.ip, interface.prefix, interface.site());
            (format!("interface {}", interface.name), about)
        };
        Interface::usable(Listen::default())
            .into_iter()
            .filter(|interface| !interface.ip.is_loopback())
            .map(describe)
            .collect()
    }

    fn reaches(&self, _: Contact<'_>) -> Result<(), String> {
        Ok(())
    }

    fn rides_tcp(&self) -> bool {
        true
    }

    fn endpoint(&self, _: Endpoint) -> Result<Vec<Box<dyn Queue>>> {
        Ok(vec![Box::new(queue::TcpQueue::new(self.exports.clone())?)])
    }
}
