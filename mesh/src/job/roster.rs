//! Who is in a job: the host and the address of each rank, and the routes to it.

use super::{Group, Step, Table};
use crate::Route;
use farside_verbs_core::{EngineId, Error, Result};
use farside_wire::{Address, Interface};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, fs, os::unix::fs::MetadataExt};

const MAX_RANKS: usize = 1 << 24;

/// Which ranks share a host: the first thing that they agree on, since it decides where they listen.
pub struct Hosts {
    /// For each rank its host, numbered in the order of their first ranks.
    of_rank: Vec<usize>,
    /// The ranks on ours.
    local: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    rank: usize,
    size: usize,
    host: Host,
}

/// What reaches itself over loopback: one network namespace of one running kernel.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Host {
    /// This tells machines apart where there is no `/proc`, or where they were restored from one snapshot.
    name: String,
    boot: Option<String>,
    network: Option<u64>,
}

/// What a rank tells the others of its engine.
#[derive(Serialize, Deserialize)]
pub struct Card {
    /// Where it listens.
    pub address: Address,
    /// The names that routes to it may give.
    pub devices: Vec<String>,
}

/// Each rank's address, and our routes to it.
pub struct Roster {
    addresses: Vec<Address>,
    ranks: HashMap<EngineId, usize>,
    table: Table,
}

impl Hosts {
    /// Collective: agrees on the size of the job and on each rank's place in it.
    pub fn gather(group: &Group) -> Result<Self> {
        let (rank, size) = (group.rank(), group.size());
        let host = Host {
            name: rustix::system::uname().nodename().to_string_lossy().into(),
            boot: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            network: fs::metadata("/proc/thread-self/ns/net").ok().map(|namespace| namespace.ino()),
        };
        let greetings = group.gather(Step::Join, check_rank(rank, size).map(|()| Greeting { rank, size, host }))?;
        let (mut numbers, mut of_rank) = (HashMap::new(), Vec::with_capacity(size));
        for (place, theirs) in greetings.iter().enumerate() {
            if (theirs.rank, theirs.size) != (place, size) {
                let claim = format!("rank {} of {}", theirs.rank, theirs.size);
                return Err(Error::invalid(format!("rank {place} of {size} takes itself for {claim}")));
            }
            let next = numbers.len();
            of_rank.push(*numbers.entry(&theirs.host).or_insert(next));
        }
        Ok(Self { local: (0..size).filter(|other| of_rank[*other] == of_rank[rank]).collect(), of_rank })
    }

    /// The host of each rank, numbered from 0 in the order of their first ranks.
    pub fn of_ranks(&self) -> &[usize] {
        &self.of_rank
    }

    /// The ranks on this host, in order.
    pub fn local(&self) -> &[usize] {
        &self.local
    }

    /// Where to listen for the other ranks, if loopback will not do: everywhere, by IPv4 if this host has that.
    pub fn listen(&self) -> Option<&'static str> {
        let outward = |interface: &Interface| interface.ip.is_ipv4() && !interface.ip.is_loopback();
        let has_ipv4 = || Interface::all().map_or(true, |interfaces| interfaces.iter().any(outward));
        (self.local.len() < self.of_rank.len()).then(|| if has_ipv4() { "0.0.0.0" } else { "::" })
    }
}

impl Roster {
    /// Collective: gathers each rank's card, or why it has none, and checks every rank's table against them.
    pub fn gather(group: &Group, mine: Result<(Card, Table)>) -> Result<Self> {
        let mut table = Table::default();
        let mine = mine.map(|(card, ours)| {
            table = ours;
            (card, table.is_empty())
        });
        let cards = group.gather(Step::Join, mine)?;
        if cards.iter().any(|(_, has_no_routes)| !has_no_routes) {
            let checked = cards.iter().enumerate().try_for_each(|(rank, (card, _))| table.check(rank, &card.devices));
            group.gather(Step::Join, checked)?;
        }
        let mut addresses: Vec<Address> = cards.into_iter().map(|(card, _)| card.address).collect();
        addresses.shrink_to_fit();
        let ranks = addresses.iter().enumerate().map(|(rank, address)| (address.engine, rank)).collect();
        Ok(Self { addresses, ranks, table })
    }

    /// Our routes to `rank`.
    pub fn routes(&self, rank: usize) -> &[Route] {
        self.table.routes(rank)
    }

    /// The address of `rank`, which is in the job.
    pub fn address(&self, rank: usize) -> &Address {
        &self.addresses[rank]
    }

    /// The rank that has `engine`.
    pub fn rank_of(&self, engine: EngineId) -> Option<usize> {
        self.ranks.get(&engine).copied()
    }
}

/// Checks that a job of `size` ranks can be, and has `rank`.
pub fn check_rank(rank: usize, size: usize) -> Result<()> {
    if size > MAX_RANKS {
        return Err(Error::invalid(format!("a job of {size} ranks is over the limit of {MAX_RANKS}")));
    }
    if rank >= size {
        return Err(Error::invalid(format!("there is no rank {rank} in a job of {size}; ranks count from 0")));
    }
    Ok(())
}
