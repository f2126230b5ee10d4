//! The queue: it advances the links that are awake, and lets idle ones sleep on their wait objects.

use crate::{
    device::{Device, DeviceCard},
    endpoint::{Endpoint, Tenant},
    link::{Link, Rest},
    shm::Files,
    turn::Turn,
};
use farside_verbs_core::{Card, Error, ErrorKind, Events, LinkId, Op, Queue, Result, Role, Sleep, Work, sync::lock};
use farside_wire::{Burst, Poller};
use slab::Slab;
use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

/// A link that has been polled in vain this often is left to its wait object, even if the queue is busy.
const PATIENCE: u32 = 1024;
/// With no wait object, a sleep lasts an eighth of the time for which nothing has happened, within these bounds.
const NAPS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(5));

/// The longest that a new link of `shm` waits for another to connect.
const COURTESY: Duration = Duration::from_secs(1);

/// The queues that were opened together. The links that they initiate to one peer share scalable endpoints.
struct Family {
    size: usize,
    endpoints: Mutex<Vec<Shared>>,
}

struct Shared {
    /// The peer's device, and our address.
    route: (u64, Option<IpAddr>),
    endpoint: Weak<Endpoint>,
    /// A bit for each context that has had a link. None gets a second, which might hear from the peer of the first.
    used: u32,
}

pub struct OfiQueue {
    device: Arc<Device>,
    family: Arc<Family>,
    /// Our place in the family, and our context in its endpoints.
    index: usize,
    links: Slab<Slot>,
    /// The links to poll, each once.
    awake: Vec<usize>,
    poller: Arc<Poller>,
    /// Lets small work that is posted in a burst share parcels, if the provider has them.
    burst: Option<Burst>,
    /// When the queue was first armed after anything last moved.
    idle_since: Option<Instant>,
}

struct Slot {
    role: Role,
    peer: DeviceCard,
    /// On `shm`: the file of the link's turn, until it is connected, and the names of its endpoints.
    file: Option<OwnedFd>,
    files: Option<Files>,
    link: Option<Link>,
    /// When it was opened, until it is given work.
    unused_since: Option<Instant>,
    /// Its polls since it last moved; `None` while it is not awake.
    idle: Option<u32>,
}

impl Slot {
    fn wake(&mut self, key: usize, awake: &mut Vec<usize>) {
        if self.link.is_some() && self.idle.replace(0).is_none() {
            awake.push(key);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.files.into_iter().for_each(Files::remove);
    }
}

impl OfiQueue {
    pub fn family(device: &Arc<Device>, size: usize) -> Result<Vec<Box<dyn Queue>>> {
        let family = Arc::new(Family { size, endpoints: Mutex::default() });
        let queue = |index| {
            let (device, family, poller) = (device.clone(), family.clone(), Arc::new(Poller::new()?));
            Ok(Box::new(Self {
                burst: (device.info.tuning().packs > 0).then(Burst::default),
                device,
                family,
                index,
                links: Slab::new(),
                awake: Vec::new(),
                poller,
                idle_since: None,
            }) as _)
        };
        (0..size).map(queue).collect()
    }

    /// A scalable endpoint on `route` whose context of ours is new.
    fn scalable(&self, route: (u64, Option<IpAddr>)) -> Result<Arc<Endpoint>> {
        let (mut endpoints, bit) = (lock(&self.family.endpoints), 1 << self.index);
        endpoints.retain(|shared| shared.endpoint.strong_count() > 0);
        for shared in endpoints.iter_mut().filter(|shared| shared.route == route && shared.used & bit == 0) {
            if let Some(endpoint) = shared.endpoint.upgrade().filter(|endpoint| endpoint.is_open()) {
                shared.used |= bit;
                return Ok(endpoint);
            }
        }
        let endpoint = Endpoint::open(&self.device, route.1, self.family.size, None)?;
        endpoints.push(Shared { route, endpoint: Arc::downgrade(&endpoint), used: bit });
        Ok(endpoint)
    }

    /// Whether a new link should take no work yet, because another to the same peer still has files in /dev/shm.
    /// So a pair that is killed once a transfer has begun leaves none.
    fn must_wait(&self, id: LinkId) -> bool {
        let slot = &self.links[id.0];
        let is_connecting = |other: &Slot| {
            (other.role, other.peer.id) == (Role::Initiator, slot.peer.id)
                && !other.link.as_ref().is_some_and(Link::has_met)
        };
        slot.unused_since
            .is_some_and(|since| slot.files.is_some() && slot.role == Role::Initiator && since.elapsed() < COURTESY)
            && self.links.iter().any(|(key, other)| key != id.0 && is_connecting(other))
    }

    /// Wakes the links that have stirred, and gives each that is awake a turn. Returns whether anything moved.
    fn advance(&mut self, events: &mut Events) -> bool {
        if self.awake.len() < self.links.len() {
            self.poller.wait(Some(Duration::ZERO), |key| {
                if let Some(slot) = self.links.get_mut(key).filter(|slot| slot.idle.is_none()) {
                    slot.link.iter_mut().for_each(Link::stir);
                    slot.wake(key, &mut self.awake);
                }
            });
        }
        let mut any = false;
        self.each_awake(|link, idle| {
            let moved = link.advance(events);
            (any, *idle) = (any | moved, if moved { 0 } else { idle.wrapping_add(1) });
            *idle % PATIENCE != PATIENCE - 1 || link.rest() != Rest::Asleep
        });
        self.idle_since.take_if(|_| any);
        any
    }

    /// Keeps awake the links for which `stays` says so.
    fn each_awake(&mut self, mut stays: impl FnMut(&mut Link, &mut u32) -> bool) {
        self.awake.retain(|key| {
            let Slot { link: Some(link), idle: idle @ Some(_), .. } = &mut self.links[*key] else { return false };
            idle.take_if(|idle| !stays(link, idle)).is_none()
        });
    }
}

// SAFETY: work ends only on libfabric's word, and closing an endpoint drops what it still holds.
unsafe impl Queue for OfiQueue {
    /// The endpoint waits for `connect`, whose socket shows which address leads to the peer.
    fn open(&mut self, role: Role, peer: &[u8]) -> Result<(LinkId, Card)> {
        let file = (role == Role::Initiator && self.device.is_shm()).then(Turn::file).transpose()?;
        let copy =
            file.as_ref().map(OwnedFd::try_clone).transpose().map_err(|cause| Error::os("share a file", cause))?;
        let token = file.as_ref().map(|_| farside_wire::random()).transpose()?;
        let files = token.map(|token| Files(u64::from_le_bytes(token)));
        let slot = Slot {
            role,
            peer: DeviceCard::parse(peer)?,
            file,
            files,
            link: None,
            unused_since: Some(Instant::now()),
            idle: None,
        };
        Ok((LinkId(self.links.insert(slot)), Card { bytes: token.into_iter().flatten().collect(), file: copy }))
    }

    fn connect(&mut self, id: LinkId, card: Card, socket: Arc<OwnedFd>) -> Result<()> {
        let (slot, address) = (&mut self.links[id.0], self.device.address(&socket));
        let (role, peer, file) = (slot.role, slot.peer.id, slot.file.take().or(card.file));
        let (endpoint, context) = if role == Role::Initiator && self.family.size > 1 {
            (self.scalable((peer, address))?, self.index)
        } else {
            slot.files = slot.files.or(card.bytes.try_into().ok().map(|token| Files(u64::from_le_bytes(token))));
            let turn = self.device.is_shm().then(|| match file.zip(slot.files) {
                Some(files) => Turn::new(files, role, socket.clone(), (slot.peer.process, slot.peer.beacon)),
                None => Err(Error::new(ErrorKind::Protocol, "the link came without its shared file")),
            });
            (Endpoint::open(&self.device, address, 1, turn.transpose()?)?, 0)
        };
        let tenant = Tenant { poller: self.poller.clone(), socket };
        self.links[id.0].link = Some(Link::new(id, role, &self.device, (endpoint, context), tenant)?);
        self.links[id.0].wake(id.0, &mut self.awake);
        self.idle_since = None;
        Ok(())
    }

    unsafe fn post(&mut self, id: LinkId, work: &[Work]) -> Result<usize> {
        if self.must_wait(id) {
            return Ok(0);
        }
        let slot = &mut self.links[id.0];
        slot.unused_since = None;
        self.burst.iter_mut().for_each(Burst::post);
        // SAFETY: our caller's promise, and `close` drops the link.
        unsafe { slot.link.as_mut().expect("only connected links are given work").post(work) };
        slot.wake(id.0, &mut self.awake);
        // Small work goes before the stints of other links.
        if work.first().is_some_and(|work| !work.bulk || matches!(work.op, Op::Send { .. })) {
            let place = self.awake.iter().rposition(|key| *key == id.0);
            self.awake.swap(0, place.unwrap_or(0));
        }
        self.idle_since = None;
        Ok(work.len())
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        let Some(mut burst) = self.burst.take() else { return self.advance(events) };
        let moved = burst.poll(Instant::now, || self.advance(events));
        self.burst = Some(burst);
        moved.unwrap_or(true)
    }

    fn moved(&self, id: LinkId) -> u64 {
        self.links[id.0].link.as_ref().map_or(0, |link| link.stirs)
    }

    fn arm(&mut self) -> Sleep {
        let mut least = Rest::Asleep;
        self.each_awake(|link, _| {
            let rest = link.rest();
            least = least.min(rest);
            rest != Rest::Asleep
        });
        match least {
            Rest::None => Sleep::No,
            Rest::Nap => {
                Sleep::AtMost((self.idle_since.get_or_insert_with(Instant::now).elapsed() / 8).clamp(NAPS.0, NAPS.1))
            }
            Rest::Asleep => Sleep::UntilWoken,
        }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn close(&mut self, id: LinkId, events: &mut Events) {
        self.awake.retain(|key| *key != id.0);
        self.links.remove(id.0).link.take().into_iter().for_each(|link| link.close(events));
    }
}
