//! One device of one libfabric provider: its capabilities, whom it reaches, and where its endpoints come from.

use crate::{
    endpoint::Endpoint,
    fid::{Mr, Realm, check_descriptors},
    info::{Info, Query, core_of, is_over_ip},
    library,
    link::MAX_SEND,
    port::{DEPTH, MAX_SEGMENTS},
    queue::OfiQueue,
    shm,
    tuning::Tuning,
    unavailable,
    window::Windows,
};
use farside_ofi_sys::*;
use farside_verbs_core::{
    Addressing, Atomics, Caps, Contact, Domain, Endpoint as Kind, Error, ErrorKind, Memory, MemoryKind, Queue,
    Registration, Result, Revocation, Site, gpu, sync::lock,
};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
};

const MAX_CONTEXTS: usize = 16;
/// The bits of an address that choose among that many contexts.
pub const CONTEXT_BITS: u32 = MAX_CONTEXTS.ilog2() + 1;

pub struct Ofi(pub Arc<Device>);

pub struct Device {
    pub caps: Caps,
    pub info: Info,
    pub windows: Arc<Windows>,
    /// The one domain of a real device, where registering is dear. In software each endpoint gets its own, since
    /// there a domain is one lock and one progress engine, and `sockets` does not recover from a closed endpoint.
    shared: Option<Arc<Realm>>,
    card: DeviceCard,
    /// The word of the card's beacon.
    _id: Arc<u64>,
    listen: Option<IpAddr>,
    answers: Mutex<FxHashMap<Query, Info>>,
}

/// What a device tells peers.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceCard {
    pub id: u64,
    pub process: u64,
    /// With its layers.
    provider: String,
    /// What else both ends must agree on.
    protocol: (u32, u32, bool, bool),
    /// Under rxm, the size of its buffers, on which both ends must agree too.
    buffer: Option<usize>,
    release: (u32, u32),
    /// It may bind other addresses than loopback.
    listens: bool,
    pub beacon: Option<shm::Beacon>,
}

impl DeviceCard {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).map_err(|_| {
            Error::new(ErrorKind::Protocol, "its libfabric device is ill described; give both ends the same Farside")
        })
    }
}

impl Ofi {
    pub fn open(label: &str, info: Info, listen: Option<IpAddr>) -> Result<Self> {
        let provider = info.provider();
        if provider == shm::PROVIDER {
            shm::check()?;
        }
        if provider == "tcp;ofi_rxm" && library::release() == (1, 17) {
            let why = "in libfabric 1.17 it crashes when a read from a stopped peer is cancelled";
            return Err(unavailable(format!("{why}; use ofi:tcp, or a later libfabric")));
        }
        let shared = (!info.is_software()).then(|| Realm::open(&info)).transpose()?;
        let windows = Windows::new(shared.clone().filter(|_| !info.needs(FI_MR_ENDPOINT)));
        let id = Arc::new(u64::from_ne_bytes(farside_wire::random()?));
        let card = DeviceCard {
            id: *id,
            beacon: (provider == shm::PROVIDER && shm::may_pull()).then(|| shm::Beacon::new(&id)),
            process: shm::process(),
            buffer: provider.ends_with("rxm").then(library::rxm_buffer),
            provider,
            protocol: (
                info.ep().protocol,
                info.ep().protocol_version,
                info.counts_writes(),
                info.fabric_name() == "efa-direct",
            ),
            release: library::release(),
            listens: listen.is_some(),
        };
        let mut device = Device {
            caps: caps(label, &info),
            info,
            windows,
            shared,
            card,
            _id: id,
            listen,
            answers: Mutex::default(),
        };
        device.caps.max_queues = device.count_contexts()?;
        Ok(Self(Arc::new(device)))
    }
}

fn caps(label: &str, info: &Info) -> Caps {
    let (tx, provider) = (info.tx(), info.provider());
    let (segments, max_message) = (tx.iov_limit.clamp(1, MAX_SEGMENTS), info.ep().max_msg_size.min(1 << 30));
    // efa-direct reports the limit of its sends.
    let segments = if info.fabric_name() == "efa-direct" { 1 } else { segments };
    let Tuning { chunk, window, links, .. } = info.tuning();
    Caps {
        provider: label.into(),
        device: if is_over_ip(&provider) { "sockets".into() } else { info.device() },
        max_message,
        max_write_segments: segments,
        max_read_segments: segments,
        max_remote_ranges: tx.rma_iov_limit.clamp(1, MAX_SEGMENTS),
        max_send: MAX_SEND,
        depth: tx.size.clamp(1, DEPTH),
        max_queues: 1,
        chunk: max_message.min(chunk),
        window,
        links,
        request_cost_ns: if is_over_ip(&provider) { 1000 } else { 200 },
        ordered_completions: false,
        chained_sends: info.counts_writes(),
        immediates: false,
        // No provider promises that its atomics are coherent with the CPU's, or with another provider's.
        atomics: Atomics::None,
        addressing: Addressing::Device,
        revocation: Revocation::Fences,
        gpu_memory: gpu::is_present() && info.reaches_gpu(),
    }
}

impl Device {
    pub fn is_shm(&self) -> bool {
        self.card.provider == shm::PROVIDER
    }

    /// Whether the provider sends nothing until it is next polled.
    pub fn is_lazy(&self) -> bool {
        self.card.provider == "sockets"
    }

    /// The most contexts of a scalable endpoint, or 1. Some providers report several and have no such endpoint.
    fn count_contexts(&self) -> Result<usize> {
        let domain = self.info.domain();
        let most = domain.max_ep_tx_ctx.min(domain.max_ep_rx_ctx).min(MAX_CONTEXTS);
        if most < 2 || self.info.needs(FI_MR_ENDPOINT) {
            return Ok(1);
        }
        match self.realm(None, most, false).and_then(|(realm, info)| Endpoint::create(&realm, &info, most).map(drop)) {
            Err(error) if error.kind() == ErrorKind::Resource => Err(error),
            outcome => Ok(outcome.map_or(1, |()| most)),
        }
    }

    /// The domain and the description for a new endpoint with that many contexts.
    pub fn realm(&self, address: Option<IpAddr>, contexts: usize, pulls: bool) -> Result<(Arc<Realm>, Info)> {
        check_descriptors(16 + 4 * contexts)?;
        let mut query = Query { pulls, gpu: self.caps.gpu_memory, ..Query::new(&self.card.provider) };
        query.source = address.map(|address| address.to_string()).or(query.source);
        query.device = self.shared.is_some().then(|| self.info.device());
        query.contexts = if contexts > 1 || self.caps.max_queues > 1 { contexts } else { 0 };
        if self.is_shm() {
            shm::check_file_size()?;
        }
        let mut answers = lock(&self.answers);
        // Each query of shm checks that /dev/shm has room, without which an endpoint would fault.
        let info = match answers.get(&query).filter(|_| !self.is_shm()) {
            Some(info) => info.clone(),
            None => {
                let fits = |info: &Info| {
                    let same_network = self.shared.is_none()
                        || (info.fabric_name(), info.get().addr_format)
                            == (self.info.fabric_name(), self.info.get().addr_format);
                    info.provider() == self.card.provider && same_network
                };
                let gone = || {
                    let needs = if self.is_shm() { "room in /dev/shm" } else { "its device" };
                    unavailable(format!("libfabric no longer offers {}, which needs {needs}", self.card.provider))
                };
                let info = query.run().into_iter().flatten().find(fits).ok_or_else(gone)?;
                answers.insert(query, info.clone());
                info
            }
        };
        drop(answers);
        Ok((self.shared.clone().map_or_else(|| Realm::open(&info), Ok)?, info))
    }

    /// The address to bind for a link whose socket is `socket`, if that is ours to choose.
    pub fn address(&self, socket: &OwnedFd) -> Option<IpAddr> {
        is_over_ip(&self.card.provider).then(|| {
            let ours = rustix::net::getsockname(socket).ok().and_then(|name| SocketAddr::try_from(name).ok());
            match (self.listen, ours.map(|ours| ours.ip().to_canonical())) {
                (Some(listen), Some(ours)) if listen.is_unspecified() => ours,
                (Some(listen), Some(_)) => listen,
                _ => Ipv4Addr::LOCALHOST.into(),
            }
        })
    }
}

impl Domain for Ofi {
    fn caps(&self) -> &Caps {
        &self.0.caps
    }

    fn details(&self) -> Vec<(String, String)> {
        let Device { info, caps, .. } = &*self.0;
        let modes = [
            (FI_MR_LOCAL, "LOCAL"),
            (FI_MR_VIRT_ADDR, "VIRT_ADDR"),
            (FI_MR_ALLOCATED, "ALLOCATED"),
            (FI_MR_PROV_KEY, "PROV_KEY"),
            (FI_MR_ENDPOINT, "ENDPOINT"),
        ];
        let modes: Vec<&str> = modes.iter().filter(|(bit, _)| info.needs(*bit)).map(|(_, name)| *name).collect();
        let delivery = if info.counts_writes() { "counted by the target" } else { "FI_DELIVERY_COMPLETE" };
        let details = [
            ("libfabric", library::version()),
            ("libfabric provider", info.provider()),
            ("fabric", info.fabric_name()),
            ("memory modes", if modes.is_empty() { "none".into() } else { modes.join(" ") }),
            ("endpoints", if caps.max_queues > 1 { "normal and scalable" } else { "normal" }.into()),
            ("delivery", delivery.into()),
        ];
        details.map(|(name, value)| (name.into(), value)).into()
    }

    fn card(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.0.card).expect("a card is plain data")
    }

    fn reaches(&self, peer: Contact<'_>) -> Result<(), String> {
        let (ours, theirs) = (&self.0.card, DeviceCard::parse(peer.card).map_err(|error| error.to_string())?);
        let core = core_of(&ours.provider);
        let same_layout = core != shm::PROVIDER || ours.release == theirs.release;
        if (&ours.provider, ours.protocol) != (&theirs.provider, theirs.protocol) || !same_layout {
            let name =
                |card: &DeviceCard| format!("{:?} of libfabric {}.{}", card.provider, card.release.0, card.release.1);
            Err(format!("{} cannot talk to the peer's {}; give both the same", name(ours), name(&theirs)))
        } else if let Some((ours, theirs)) = ours.buffer.zip(theirs.buffer).filter(|(ours, theirs)| ours != theirs) {
            Err(format!(
                "rxm's buffers are {ours} bytes, and the peer's {theirs}; set FI_OFI_RXM_BUFFER_SIZE alike on both"
            ))
        } else if peer.same_host {
            // Others reach their own host by a shared-memory path of theirs, in which the peer writes to our memory.
            let fences = is_over_ip(core) || matches!(core, "verbs" | "cxi" | shm::PROVIDER);
            fences
                .then_some(())
                .ok_or_else(|| format!("within one host {core} cannot be stopped from writing; use shm"))
        } else if core == shm::PROVIDER {
            Err("the peer is on another host".into())
        } else if is_over_ip(core) && !(ours.listens && theirs.listens) {
            Err("between hosts both ends accept connections, so both engines need `listen`".into())
        } else {
            Ok(())
        }
    }

    fn site(&self) -> Site {
        // EFA's domains are called after their devices, with a suffix such as `-rdm`.
        let name = self.0.info.device();
        let class = if core_of(&self.0.card.provider) == "cxi" { "cxi" } else { "infiniband" };
        Site::of_device(format!("/sys/class/{class}/{}", name.strip_suffix("-rdm").unwrap_or(&name)))
    }

    fn rides_tcp(&self) -> bool {
        // A scalable endpoint has one address for all its links.
        is_over_ip(&self.0.card.provider) && self.0.caps.max_queues == 1
    }

    fn register(&self, memory: &Arc<Memory>) -> Result<Option<Box<dyn Registration>>> {
        // Where each endpoint registers for itself, a refusal would come too late for the memory to be staged.
        let on_trial = memory.kind() != MemoryKind::Host && self.0.info.needs(FI_MR_ENDPOINT);
        if let Some(realm) = self.0.shared.as_ref().filter(|_| on_trial) {
            // SAFETY: no endpoint gets the region, which is closed at once.
            unsafe { Mr::new(realm, (memory.address(), memory.len()), memory.kind(), FI_WRITE, None) }?;
        }
        self.0.windows.register(memory).map(Some)
    }

    fn endpoint(&self, kind: Kind) -> Result<Vec<Box<dyn Queue>>> {
        let count = if let Kind::Scalable(count) = kind { count } else { 1 };
        if !(1..=self.0.caps.max_queues).contains(&count) {
            return Err(Error::invalid(format!("{} has no endpoint of {count} queues", self.0.caps.provider)));
        }
        OfiQueue::family(&self.0, count)
    }
}
