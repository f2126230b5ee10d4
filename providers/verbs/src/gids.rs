//! A port's addresses, and the choice of the pair that joins it to a peer's port.

use crate::library::GidEntry;
use farside_wire::{Interface, share_prefix};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, UdpSocket},
};

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    InfiniBand,
    RoceV2,
    RoceV1,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    pub index: u8,
    pub kind: Kind,
    pub bytes: [u8; 16],
    /// The leading bits that its neighbours share.
    pub prefix: u8,
    /// The index of its network interface, or 0.
    pub interface: u32,
    /// The LID of its subnet manager, or 0. Most fabrics keep the default prefix, so this helps to tell them apart.
    pub manager: u16,
}

/// What is known of the way between two GIDs, surest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// They are in one subnet.
    Subnet,
    /// There is a route, whose routers may or may not carry RoCE.
    Routed,
    /// It works only if the ports share a link, which their addresses cannot show.
    Link,
}

impl Gid {
    /// `None` for an entry that a queue pair cannot name.
    pub fn new(entry: &GidEntry, interfaces: &[Interface], manager: u16) -> Option<Self> {
        let kind = *[Kind::InfiniBand, Kind::RoceV1, Kind::RoceV2].get(entry.kind as usize)?;
        let index = entry.index.try_into().ok()?;
        let gid = Self { index, kind, bytes: entry.gid, prefix: 64, interface: entry.interface, manager };
        let own = interfaces.iter().find(|other| other.index == Some(gid.interface) && other.ip == gid.ip());
        // An IPv4 address is the last 32 bits of its GID.
        let (skipped, unknown) = if gid.ip().is_ipv4() { (96, 32) } else { (0, 64) };
        Some(Self { prefix: skipped + own.map_or(unknown, |own| own.prefix), ..gid })
    }

    /// Whether it is `entry`, wherever that now stands in the table.
    pub fn is(&self, entry: &Self) -> bool {
        (self.kind, self.bytes, self.interface) == (entry.kind, entry.bytes, entry.interface)
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.bytes).to_canonical()
    }

    fn is_link_local(&self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Lower is better.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.kind, self.is_link_local(), self.ip().is_ipv6())
    }

    fn way_to(&self, peer: &Self, is_routed: impl Fn(IpAddr, IpAddr) -> bool) -> Option<Way> {
        let class = |gid: &Self| (gid.kind, gid.ip().is_ipv4(), gid.is_link_local());
        let near = share_prefix(self.bytes.into(), peer.bytes.into(), self.prefix);
        match self.kind {
            _ if class(self) != class(peer) => None,
            Kind::InfiniBand => near.then_some(if self.manager == peer.manager { Way::Subnet } else { Way::Link }),
            _ if self.kind == Kind::RoceV1 || self.is_link_local() => Some(Way::Link),
            _ if near => Some(Way::Subnet),
            _ => is_routed(self.ip(), peer.ip()).then_some(Way::Routed),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::InfiniBand => "InfiniBand",
            Kind::RoceV2 => "RoCE v2",
            Kind::RoceV1 => "RoCE v1",
        };
        write!(f, "gid={} ({kind} {})", self.index, self.ip())
    }
}

pub fn list(gids: &[Gid]) -> String {
    if gids.is_empty() { "none".into() } else { gids.iter().map(Gid::to_string).collect::<Vec<_>>().join(", ") }
}

/// The best pair of one of `ours` and one of `theirs`.
pub fn choose(ours: &[Gid], theirs: &[Gid]) -> Option<(Way, Gid, Gid)> {
    // Asking the kernel for routes is left until it can change the answer.
    let near = best(ours, theirs, |_, _| false).filter(|(way, ..)| *way == Way::Subnet);
    near.or_else(|| {
        let interfaces = Interface::all().unwrap_or_default();
        best(ours, theirs, |from, to| is_routed(&interfaces, from, to))
    })
}

fn best(ours: &[Gid], theirs: &[Gid], is_routed: impl Fn(IpAddr, IpAddr) -> bool) -> Option<(Way, Gid, Gid)> {
    let pairs = ours.iter().flat_map(|our| theirs.iter().map(move |their| (our, their)));
    let ways = pairs.filter_map(|(our, their)| Some((our.way_to(their, &is_routed)?, *our, *their)));
    ways.min_by_key(|(way, our, _)| (*way, our.rank()))
}

/// Whether the kernel has a route from our address `from` to `to`, and `to` is not another interface's neighbour.
fn is_routed(interfaces: &[Interface], from: IpAddr, to: IpAddr) -> bool {
    const ROCE_PORT: u16 = 4791;
    let is_neighbour = |interface: &Interface| interface.is_beside(to);
    // Connecting a datagram socket looks the route up, and sends nothing.
    !interfaces.iter().any(is_neighbour) && UdpSocket::bind((from, 0)).and_then(|s| s.connect((to, ROCE_PORT))).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table as mlx5 lays it out: each address as RoCE v1, and then as v2.
    fn table(addresses: &[&str]) -> Vec<Gid> {
        let entries = addresses.iter().flat_map(|ip| [Kind::RoceV1, Kind::RoceV2].map(|kind| (ip, kind)));
        let gid = |((ip, kind), index): ((&&str, Kind), u8)| {
            let ip: IpAddr = ip.parse().unwrap();
            Gid {
                index,
                kind,
                bytes: match ip {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                    IpAddr::V6(ip) => ip.octets(),
                },
                prefix: if ip.is_ipv4() { 120 } else { 64 },
                interface: 2,
                manager: 0,
            }
        };
        entries.zip(0..).map(gid).collect()
    }

    #[test]
    fn prefers_a_shared_subnet_then_a_route_then_the_link() {
        let ours = table(&["fe80::1", "169.254.0.1", "fd00::1", "10.1.0.1", "10.2.0.1"]);
        for (theirs, routed, want) in [
            (&["fe80::2", "169.254.0.2", "fd00::2", "10.2.0.2"][..], true, Some((Way::Subnet, 9, 7))),
            (&["fe80::2", "10.3.0.2", "fd00::2"], true, Some((Way::Subnet, 5, 5))),
            (&["fe80::2", "10.3.0.2"], true, Some((Way::Routed, 7, 3))),
            (&["fe80::2", "10.3.0.2"], false, Some((Way::Link, 1, 1))),
            (&[], true, None),
        ] {
            let chosen = best(&ours, &table(theirs), |_, _| routed);
            assert_eq!(chosen.map(|(way, our, their)| (way, our.index, their.index)), want, "{theirs:?}");
        }
    }

    #[test]
    fn infiniband_needs_one_subnet_prefix_and_doubts_another_manager() {
        let port = |ip| [Gid { kind: Kind::InfiniBand, ..table(&[ip])[0] }];
        let way = |theirs: &[Gid]| best(&port("fe80::1"), theirs, |_, _| true).map(|(way, ..)| way);
        assert_eq!(way(&port("fe80::2")), Some(Way::Subnet));
        assert_eq!(way(&[Gid { manager: 9, ..port("fe80::2")[0] }]), Some(Way::Link));
        assert_eq!(way(&port("fe80:0:0:1::2")), None);
        assert_eq!(way(&table(&["fe80::2"])), None);
    }
}
