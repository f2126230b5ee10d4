//! The network interfaces of a host.

use crate::Listen;
use farside_verbs_core::{Error, Result, Site};
use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};
use std::{fs, net::IpAddr, path::PathBuf};

/// The most addresses that an engine tells a peer of.
pub(crate) const MAX_INTERFACES: usize = 64;

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The leading bits that its subnet shares.
    pub prefix: u8,
    /// The speed of its link in Mbit/s, if the driver tells.
    pub megabits: Option<u32>,
    /// The kernel's number for the interface, if it is one of ours.
    #[serde(skip)]
    pub index: Option<u32>,
}

impl Interface {
    /// Those of this host that a peer could dial, IPv4 first.
    pub fn all() -> Result<Vec<Self>> {
        let found = if_addrs::get_if_addrs().map_err(|cause| Error::os("list the network interfaces", cause))?;
        let describe = |interface: if_addrs::Interface| {
            let (ip, prefix) = match interface.addr {
                IfAddr::V4(address) => (address.ip.into(), address.prefixlen),
                IfAddr::V6(address) if address.ip.is_unicast_link_local() => return None,
                IfAddr::V6(address) => (address.ip.into(), address.prefixlen),
            };
            Some(Self { name: interface.name, ip, prefix, megabits: None, index: interface.index })
        };
        let mut all: Vec<Self> = found.into_iter().filter_map(describe).collect();
        all.sort_by_key(|interface| interface.ip.is_ipv6());
        Ok(all)
    }

    /// Those that an engine which listens at `listen` may dial from, with their speeds.
    pub fn usable(listen: Listen) -> Vec<Self> {
        let ip = listen.0.ip();
        let mut all = Self::all().unwrap_or_default();
        all.retain(|interface| ip.is_unspecified() || ip.is_loopback() || interface.ip == ip);
        all.truncate(MAX_INTERFACES);
        for interface in &mut all {
            let speed = fs::read_to_string(interface.folder().join("speed")).unwrap_or_default();
            interface.megabits = speed.trim().parse().ok().filter(|megabits| *megabits > 0);
        }
        all
    }

    fn folder(&self) -> PathBuf {
        // A second address may have a label such as `eth0:1`.
        ["/sys/class/net", self.name.split(':').next().unwrap_or_default()].iter().collect()
    }

    /// Where this interface of ours is.
    pub fn site(&self) -> Site {
        Site::of_device(self.folder())
    }

    /// Whether `ip` is in its subnet.
    pub fn is_beside(&self, ip: IpAddr) -> bool {
        share_prefix(self.ip, ip, self.prefix)
    }
}

/// Whether two addresses are of one family, and start with the same `bits`.
pub fn share_prefix(one: IpAddr, other: IpAddr, bits: u8) -> bool {
    let shared = match (one, other) {
        (IpAddr::V4(one), IpAddr::V4(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        (IpAddr::V6(one), IpAddr::V6(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        _ => return false,
    };
    shared >= bits.into()
}
