//! Choosing ports, and settling each one's addresses and limits.

use crate::{
    device::{self, Device},
    gids::{self, Gid},
    library::name_of,
    memlock,
    options::Options,
    unavailable,
};
use farside_verbs_core::{Choice, Error, Result};
use rdma_sys::{ibv_atomic_cap, ibv_port_attr, ibv_port_state};
use std::sync::Arc;

/// The most GIDs that a port offers its peers.
const MAX_GIDS: usize = 16;

/// An active port, with the overrides applied.
pub struct Port {
    pub device: Arc<Device>,
    pub number: u8,
    /// The device's name, with the number if it has several ports.
    pub name: String,
    /// Its state when it was opened.
    pub state: ibv_port_attr,
    /// The GIDs that it may use, best first; at least one.
    pub gids: Vec<Gid>,
    pub options: Options,
    /// The user asked for verbs by name.
    pub named: bool,
    /// Why other ports were left out.
    pub left_out: Vec<String>,
}

/// Opens the ports of `choice`, fastest first; at least one.
pub fn open(choice: Choice<'_>) -> Result<Vec<Arc<Port>>> {
    let options = if let Choice::Named(Some(text)) = choice { Options::parse(text)? } else { Options::default() };
    let mut outcomes = Vec::new();
    for device in device::open(&options)? {
        match device {
            Ok(device) => {
                let mut numbers = options.ports_of(&device.name);
                if numbers.is_empty() {
                    numbers.extend(1..=device.limits.phys_port_cnt);
                }
                let ports: Vec<_> = numbers.iter().map(|port| Port::open(&device, *port, &options, choice)).collect();
                // What was named must work: a port itself, or some port of a device.
                let is_enough = if options.ports_of(&device.name).is_empty() { Iterator::any } else { Iterator::all };
                let suffices = is_enough(&mut ports.iter(), Result::is_ok);
                outcomes.push((suffices, ports));
            }
            Err(error) => outcomes.push((false, vec![Err(error)])),
        }
    }
    let lacks_named = !options.devices.is_empty() && outcomes.iter().any(|(suffices, _)| !suffices);
    let (mut ports, mut problems) = (Vec::new(), Vec::<Error>::new());
    for outcome in outcomes.into_iter().flat_map(|(_, ports)| ports) {
        outcome.map_or_else(|error| problems.push(error), |port| ports.push(port));
    }
    let reasons: Vec<String> = problems.iter().map(Error::to_string).collect();
    if ports.is_empty() || lacks_named {
        let kind = problems.first().map_or(farside_verbs_core::ErrorKind::Unavailable, Error::kind);
        return Err(Error::new(kind, reasons.join("; ")));
    }
    if let Some(shortage) = memlock::shortage().filter(|_| choice == Choice::Automatic) {
        // A region that the device refused could not be moved at all, where TCP would have moved it.
        return Err(unavailable(format!("{shortage}; {}, or ask for verbs by name", memlock::REMEDY)));
    }
    ports[0].left_out = reasons;
    ports.sort_by_cached_key(|port| std::cmp::Reverse(port.gigabits()));
    Ok(ports.into_iter().map(Arc::new).collect())
}

impl Port {
    fn open(device: &Arc<Device>, number: u8, options: &Options, choice: Choice<'_>) -> Result<Self> {
        let (count, limits) = (device.limits.phys_port_cnt, &device.limits);
        if number > count {
            return Err(Error::invalid(format!("{} has no port {number}; its ports are 1 to {count}", device.name)));
        }
        let name = if count == 1 { device.name.clone() } else { format!("{}:{number}", device.name) };
        if choice == Choice::Automatic && device.is_software() {
            return Err(unavailable(format!("{name} is Soft-RoCE, which is slower than TCP; ask for it by name")));
        }
        let state = device.port(number)?;
        if state.state != ibv_port_state::IBV_PORT_ACTIVE {
            let state = name_of(device.library.ibv_port_state_str, state.state);
            let remedy = "check its cable, its network interface, and on InfiniBand the subnet manager";
            return Err(unavailable(format!("{name} is not active but {state}; {remedy}")));
        }
        let (named, options) = (matches!(choice, Choice::Named(_)), options.clone());
        let (device, gids, left_out) = (device.clone(), Vec::new(), Vec::new());
        let mut port = Self { device, number, name, state, gids, options, named, left_out };
        port.gids = port.usable_gids()?;
        let Self { name, options, .. } = &port;
        let at_most = |setting: &str, value: Option<u16>, most: u16| match value.filter(|value| *value > most) {
            Some(value) => Err(Error::invalid(format!("{setting}={value} is over the limit of {name}, {most}"))),
            None => Ok(()),
        };
        at_most("mtu", options.mtu, mtu_bytes(state.active_mtu))?;
        at_most("reads", options.reads.map(u16::from), port.most_reads().into())?;
        at_most("pkey", Some(options.pkey_index), state.pkey_tbl_len.saturating_sub(1))?;
        if port.options.native_atomics && limits.atomic_cap == ibv_atomic_cap::IBV_ATOMIC_NONE {
            return Err(Error::invalid(format!("{name} has no atomics; leave out atomics=nic")));
        }
        Ok(port)
    }

    /// The whole table, as it is now.
    pub fn gid_table(&self) -> Result<Vec<Gid>> {
        let interfaces = farside_wire::Interface::all()?;
        Ok(self
            .device
            .gids(self.number)?
            .iter()
            .filter_map(|entry| Gid::new(entry, &interfaces, self.state.sm_lid))
            .collect())
    }

    fn usable_gids(&self) -> Result<Vec<Gid>> {
        let (table, name) = (self.gid_table()?, &self.name);
        let mut usable = table.clone();
        usable.retain(|gid| self.options.gid.is_none_or(|index| gid.index == index));
        usable.sort_by_key(Gid::rank);
        usable.truncate(MAX_GIDS);
        match self.options.gid {
            _ if !usable.is_empty() => Ok(usable),
            Some(index) => {
                Err(Error::invalid(format!("{name} has no GID {index}; its entries are {}", gids::list(&table))))
            }
            None => Err(unavailable(format!("{name} has no GID; give its network interface an address"))),
        }
    }

    /// Where `gid` is in the table now. Entries move when an interface goes down and up.
    pub fn index_of(&self, gid: &Gid) -> Result<u8> {
        let entries = self.device.gids(self.number)?;
        let found = entries.iter().filter_map(|entry| Gid::new(entry, &[], 0)).find(|entry| gid.is(entry));
        found.map(|entry| entry.index).ok_or_else(|| unavailable(format!("{} has lost its {gid}", self.name)))
    }

    /// Its speed as the kernel words it.
    pub fn rate(&self) -> Option<String> {
        self.device.fact(format!("ports/{}/rate", self.number))
    }

    pub fn gigabits(&self) -> Option<u32> {
        self.rate()?.split(['.', ' ']).next()?.parse().ok()
    }

    /// The most bytes in a packet, in that state.
    pub fn mtu(&self, state: &ibv_port_attr) -> u16 {
        mtu_bytes(state.active_mtu).min(self.options.mtu.unwrap_or(u16::MAX))
    }

    /// The reads and atomics that a queue pair can both have in flight and serve.
    pub fn reads(&self) -> u8 {
        self.options.reads.unwrap_or(self.most_reads())
    }

    fn most_reads(&self) -> u8 {
        self.device.limits.max_qp_rd_atom.min(self.device.limits.max_qp_init_rd_atom).clamp(1, 128) as u8
    }

    /// Whether the links of one queue share their receives.
    pub fn has_srq(&self) -> bool {
        self.device.limits.max_srq > 0 && !self.options.no_srq
    }

    /// The most work in a send queue.
    pub fn depth(&self) -> usize {
        self.device.limits.max_qp_wr.min(self.device.limits.max_cqe).clamp(1, 256) as usize
    }

    /// The most local pieces of one request. Twelve keep an mlx5 request within 256 bytes.
    pub fn segments(&self) -> usize {
        self.device.limits.max_sge.clamp(1, 12) as usize
    }

    /// The most bytes in one read or write.
    pub fn max_message(&self) -> usize {
        self.state.max_msg_sz.min(1 << 30) as usize
    }
}

/// `enum ibv_mtu` counts from 1 for 256.
pub fn mtu_bytes(code: u32) -> u16 {
    128 << code.clamp(1, 5)
}
