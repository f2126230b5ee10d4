//! Who is timed on each transport, and in which configuration.

use crate::{
    results::Role,
    tools::{Installed, Tools},
};
use std::ffi::{OsStr, OsString};

/// What carries the data, and between which kinds of memory.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Transport {
    /// One host, and memory that the library allocated.
    Alloc,
    /// One host, and the program's own memory. So have all that follow.
    User,
    Tcp,
    /// libfabric's `tcp` provider, under Farside and bare.
    Ofi,
    /// An RDMA device: the one that has the process's address.
    Verbs,
}

/// A driver in one configuration. The initiator and the targets all run its command.
#[derive(Clone)]
pub struct Contender {
    pub who: String,
    pub role: Role,
    pub command: Vec<OsString>,
    pub env: Vec<(String, OsString)>,
    /// The library allocates the region.
    pub allocates: bool,
    /// With one lane and one peer, it is fastest with the initiator on core 0 and the target on core 1.
    pub pinned: bool,
    /// Idling costs it no core.
    pub sleeps: bool,
    pub reads: bool,
    pub max_entries: u64,
    pub max_lanes: u64,
    pub max_peers: u64,
    /// Two processes may start batches to each other at once.
    pub both_ways: bool,
}

/// Farside comes first.
pub fn on(transport: Transport, tools: &Tools) -> Vec<Contender> {
    let provider = match transport {
        Transport::Alloc | Transport::User => "shm",
        Transport::Tcp => "tcp",
        Transport::Ofi => "ofi:tcp",
        Transport::Verbs => "verbs",
    };
    let rust = |who, role| Contender::threaded(who, role, &tools.bench).args(["side", provider]);
    let mut all = vec![rust("farside", Role::Farside)];
    if transport == Transport::Alloc {
        all.push(rust("farside, one thread", Role::Variant).args(["one-thread"]));
    }
    all.push(rust("farside, grants", Role::Variant).args(["grants"]));
    if let Some(installed) = &tools.installed {
        match transport {
            Transport::Ofi => all[0].env.push(("LD_LIBRARY_PATH".into(), installed.native.join("lib").into())),
            Transport::Verbs => {}
            _ => all.extend([
                Contender::threaded("farside, C", Role::Variant, installed.driver("farside")).args([provider]),
                python(installed, "farside, Python", Role::Variant, "farside").args([provider]),
            ]),
        }
        all.extend(others(transport, installed));
    }
    all.into_iter().map(|contender| Contender { allocates: transport == Transport::Alloc, ..contender }).collect()
}

/// The peers and the limit. Where no configuration of a peer is best in every cell, it has several.
fn others(transport: Transport, installed: &Installed) -> Vec<Contender> {
    let c = |who, role, name| Contender::threaded(who, role, installed.driver(name)).polling();
    let tuned = |contender: Contender, transports| match contender.env("UCX_TLS", transports) {
        contender if transport == Transport::Tcp => contender,
        // The default of 8 KiB slows large blocks through shared memory.
        contender => contender.env("UCX_MM_SEG_SIZE", "32k"),
    };
    let ucx = |who, transports| tuned(c(who, Role::Peer, "ucx"), transports);
    let asleep = |transports| Contender { sleeps: true, ..ucx("ucx, sleeping", transports).args(["sleep"]) };
    let libfabric = |provider, order| c("libfabric", Role::Peer, "libfabric").args([provider, "4", order]);
    let newest = |contender: Contender| contender.env("LD_LIBRARY_PATH", installed.native.join("lib"));
    let nixl = |transports| tuned(python(installed, "nixl", Role::Peer, "nixl").polling(), transports);
    let limit = |mode| Contender { max_lanes: 1, max_peers: 1, ..c("limit", Role::Limit, "limits").args([mode]) };
    // These make system calls for each entry, so a million take them ten seconds or more.
    let by_entry = |contender| Contender { max_entries: 50_000, ..contender };
    match transport {
        Transport::Alloc => {
            // Its target sleeps, and its second thread takes that core.
            vec![ucx("ucx", "posix,self"), asleep("posix,self"), Contender { pinned: false, ..limit("copy") }]
        }
        Transport::User => vec![
            ucx("ucx", "sm,self"),
            ucx("ucx, no cma", "posix,self"),
            newest(libfabric("shm", "plain")),
            nixl("posix,self"),
        ],
        Transport::Tcp => vec![
            by_entry(ucx("ucx", "tcp")),
            newest(libfabric("tcp", "ordered")),
            by_entry(nixl("tcp")),
            by_entry(python(installed, "mooncake", Role::Peer, "mooncake")),
            Contender { reads: false, both_ways: false, ..limit("tcp") },
        ],
        Transport::Ofi => vec![newest(libfabric("tcp", "ordered"))],
        // Soft-RoCE refuses the queue that rxm would make for its default of 1024 peers.
        Transport::Verbs => vec![libfabric("verbs;ofi_rxm", "ordered").env("FI_UNIVERSE_SIZE", "32")],
    }
}

fn python(installed: &Installed, who: &str, role: Role, name: &str) -> Contender {
    Contender::threaded(who, role, &installed.python)
        .args([OsStr::new("-B"), installed.sources.join(format!("{name}_driver.py")).as_os_str()])
        .env("BENCH_HARNESS", installed.harness())
        // NumPy would start a thread for each core.
        .env("OPENBLAS_NUM_THREADS", "1")
}

impl Contender {
    /// A library with threads of its own, which can do everything.
    fn threaded(who: &str, role: Role, program: impl Into<OsString>) -> Self {
        Self {
            who: who.into(),
            role,
            command: vec![program.into()],
            env: Vec::new(),
            allocates: false,
            pinned: false,
            sleeps: true,
            reads: true,
            max_entries: u64::MAX,
            max_lanes: u64::MAX,
            max_peers: u64::MAX,
            both_ways: true,
        }
    }

    /// A library that its caller drives, spinning.
    fn polling(self) -> Self {
        Self { pinned: true, sleeps: false, ..self }
    }

    fn args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.command.extend(args.into_iter().map(Into::into));
        self
    }

    fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }
}
