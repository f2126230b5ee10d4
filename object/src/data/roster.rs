//! How one engine finds the other. The client dials, so only the server has to be reachable.

use crate::{ErrorKind, Result, messages::Contact};
use farside::{Engine, EngineId, Peer, PeerEvent, RemoteRegion};
use farside_verbs_core::sync::lock;
use std::{
    collections::{HashMap, VecDeque},
    sync::{Condvar, Mutex, PoisonError},
    time::Duration,
};

/// How many of its clients' regions a server keeps mapped. Mapping one takes as long as copying 8 MiB.
const MAX_MAPPED: usize = 64;

/// An engine, with the clients that have dialled it or the server that it has dialled.
pub struct Roster {
    engine: Engine,
    contact: Contact,
    /// How long a server waits for a client's engine to appear.
    patience: Duration,
    callers: Mutex<HashMap<EngineId, Vec<Peer>>>,
    joined: Condvar,
    /// With their owners and descriptors, oldest first. A region's memory goes when its owner closes it.
    mapped: Mutex<VecDeque<(EngineId, Vec<u8>, RemoteRegion)>>,
    /// With its address.
    server: Mutex<Option<(String, Peer)>>,
}

impl Roster {
    pub fn of_client(engine: Engine) -> Self {
        Self::new(Contact::Caller(engine.id()), engine, Duration::ZERO)
    }

    /// It needs [`Roster::keep`].
    pub fn of_server(engine: Engine, patience: Duration) -> Self {
        Self::new(Contact::Address(engine.address()), engine, patience)
    }

    fn new(contact: Contact, engine: Engine, patience: Duration) -> Self {
        let (callers, joined, mapped, server) = Default::default();
        Self { engine, contact, patience, callers, joined, mapped, server }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn contact(&self) -> Contact {
        self.contact.clone()
    }

    /// Follows a server's peers until its engine closes, and tells `lost` of each client that is gone.
    pub fn keep(&self, lost: impl Fn(EngineId)) {
        while let Ok(Some(event)) = self.engine.next_peer_event(None) {
            let mut callers = lock(&self.callers);
            match event {
                PeerEvent::Joined(peer) => callers.entry(peer.id()).or_default().push(peer),
                PeerEvent::Lost(peer, _) => {
                    callers.retain(|_, sessions| {
                        sessions.retain(Peer::is_connected);
                        !sessions.is_empty()
                    });
                    let is_gone = !callers.contains_key(&peer.id());
                    drop(callers);
                    lock(&self.mapped).retain(|(owner, ..)| *owner != peer.id());
                    is_gone.then(|| lost(peer.id()));
                    // The protocol has no plain notifications, and unread ones would keep their sender's memory.
                    while let Ok(Some(_)) = self.engine.next_notification(Some(Duration::ZERO)) {}
                }
            }
            self.joined.notify_all();
        }
    }

    pub fn reach(&self, contact: &Contact) -> Result<Peer> {
        match contact {
            Contact::Address(address) => self.dial(address),
            Contact::Caller(id) => self.await_caller(*id, self.patience),
            Contact::Pair { .. } => unreachable!("it was read as farside-object-v1"),
        }
    }

    /// A client's server, if that is connected.
    pub fn dialled(&self) -> Option<Peer> {
        lock(&self.server).as_ref().map(|(_, peer)| peer.clone()).filter(Peer::is_connected)
    }

    /// Whether a server can [reach](Roster::reach) that client without waiting.
    pub fn knows(&self, client: &Contact) -> bool {
        matches!(client, Contact::Caller(id) if self.await_caller(*id, Duration::ZERO).is_ok())
    }

    /// As [`Peer::region`].
    pub fn region(&self, peer: &Peer, descriptor: &[u8]) -> Result<RemoteRegion> {
        let is_it = |(owner, known, _): &&(_, Vec<u8>, _)| *owner == peer.id() && known == descriptor;
        if let Some((.., region)) = lock(&self.mapped).iter().rfind(is_it) {
            return Ok(region.clone());
        }
        let region = peer.region(descriptor)?;
        if region.is_mapped() {
            let mut mapped = lock(&self.mapped);
            mapped.push_back((peer.id(), descriptor.into(), region.clone()));
            let excess = mapped.len().saturating_sub(MAX_MAPPED);
            mapped.drain(..excess);
        }
        Ok(region)
    }

    fn dial(&self, address: &str) -> Result<Peer> {
        let mut server = lock(&self.server);
        if let Some((_, peer)) = server.as_ref().filter(|(known, peer)| known == address && peer.is_connected()) {
            return Ok(peer.clone());
        }
        let peer = self.engine.connect(address)?;
        *server = Some((address.into(), peer.clone()));
        Ok(peer)
    }

    fn await_caller(&self, id: EngineId, patience: Duration) -> Result<Peer> {
        let mut found = None;
        let waited = self.joined.wait_timeout_while(lock(&self.callers), patience, |callers| {
            found = callers.get(&id).and_then(|sessions| sessions.iter().rfind(|peer| peer.is_connected())).cloned();
            found.is_none()
        });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found.ok_or_else(|| ErrorKind::Busy.because("the client's engine has not connected to the server's"))
    }

    /// Gives up a client's connection. Other users of its engine keep theirs.
    pub fn hang_up(&self) {
        lock(&self.server).take().inspect(|(_, peer)| peer.close());
    }
}
