//! The ways between the interfaces of two engines that a session may use, and the routes that users ask for.

use crate::{Hello, Interface};
use farside_verbs_core::{Error, Result};
use serde::{Deserialize, Serialize};
use std::{fmt, net::SocketAddr, os::fd::OwnedFd, str::FromStr};

/// The most rails to one peer.
pub const MAX_RAILS: usize = 32;

/// A rail that the user asks for: one of our devices or interfaces, and one of the peer's.
///
/// It parses from `mlx5_0>mlx5_1`, or from `eth0` for the same name at both ends.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    /// Ours.
    pub device: String,
    /// The peer's.
    pub peer_device: String,
}

impl Route {
    /// The same rail, as the peer sees it.
    pub fn reversed(&self) -> Self {
        Self { device: self.peer_device.clone(), peer_device: self.device.clone() }
    }

    /// Whether it joins the devices with these names.
    pub fn joins(&self, device: &str, peer_device: &str) -> bool {
        self.device.eq_ignore_ascii_case(device) && self.peer_device.eq_ignore_ascii_case(peer_device)
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (ours, theirs) = text.split_once("->").or_else(|| text.split_once('>')).unwrap_or((text, text));
        let [device, peer_device] = [ours, theirs].map(|name| name.trim().to_owned());
        let is_name = |name: &str| !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || ">,".contains(c));
        if !(is_name(&device) && is_name(&peer_device)) {
            return Err(Error::invalid(format!("{text:?} is not one route; write it like eth0, or mlx5_0>mlx5_1")));
        }
        Ok(Self { device, peer_device })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}>{}", self.device.escape_debug(), self.peer_device.escape_debug())
    }
}

/// One of our interfaces and one of the peer's, which may reach each other.
#[derive(Clone, Debug)]
pub struct Way {
    /// Ours.
    pub ours: Interface,
    /// The peer's.
    pub theirs: Interface,
}

/// A session's ways, which both ends number alike. The number after the last is for a socket that takes none of them:
/// a Unix socket, or one that is routed, translated or tunnelled.
pub(crate) struct Ways {
    pub listed: Vec<Way>,
    /// The way of the socket that began the session.
    pub first: usize,
}

impl Ways {
    /// The `pairs` of an interface of the `dialler` and one of the `listener`, as the end with `socket` sees them.
    pub fn new(pairs: Vec<(usize, usize)>, [dialler, listener]: [&Hello; 2], dialled: bool, socket: &OwnedFd) -> Self {
        let way = |(from, to): (usize, usize)| {
            let (from, to) = (dialler.interfaces[from].clone(), listener.interfaces[to].clone());
            if dialled { Way { ours: from, theirs: to } } else { Way { ours: to, theirs: from } }
        };
        let ways = Self { listed: pairs.into_iter().take(MAX_RAILS - 1).map(way).collect(), first: 0 };
        Self { first: ways.of(socket), ..ways }
    }

    /// The number of the way that `socket` takes.
    pub fn of(&self, socket: &OwnedFd) -> usize {
        let ends = [rustix::net::getsockname(socket).ok(), rustix::net::getpeername(socket).ok().flatten()];
        let ends = ends.map(|end| Some(SocketAddr::try_from(end?).ok()?.ip().to_canonical()));
        let takes = |way: &Way| ends == [Some(way.ours.ip), Some(way.theirs.ip)];
        self.listed.iter().position(takes).unwrap_or(self.listed.len())
    }

    /// The numbers of those that can be dialled, with the first one first.
    pub fn numbers(&self) -> impl Iterator<Item = usize> {
        [self.first].into_iter().chain((0..self.listed.len()).filter(|way| *way != self.first))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_are_read_as_people_write_them() {
        for (text, want) in [(" eth0 ", "eth0>eth0"), ("mlx5_0:1>mlx5_1", "mlx5_0:1>mlx5_1"), ("a-b -> c", "a-b>c")] {
            assert_eq!(text.parse::<Route>().unwrap().to_string(), want);
        }
        for text in ["", "eth0>", "a>b>c", "eth0,eth1", "eth0 eth1"] {
            assert!(text.parse::<Route>().unwrap_err().to_string().contains("write it like"), "{text}");
        }
    }
}
