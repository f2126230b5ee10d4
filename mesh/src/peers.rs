//! The peers that an engine has dialled. Connecting to one again shares its session.

use crate::Router;
use farside_fabric_ctx::Peer;
use farside_verbs_core::{EngineId, Result, sync::lock};
use farside_wire::{Address, Birth, Session, Switchboard};
use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// The dialled peers that are connected.
#[derive(Default)]
pub struct Peers(Mutex<HashMap<EngineId, Arc<Dialled>>>);

struct Dialled {
    address: Address,
    peer: Arc<Peer>,
    /// A forked child may find `holds` locked for ever.
    birth: Birth,
    /// How many holds are unreleased; `None` once the last has asked to close.
    holds: Mutex<Option<usize>>,
}

/// One caller's claim on a dialled peer. Dropping it leaves the session up, since the peer may still answer on it.
pub struct Hold {
    dialled: Arc<Dialled>,
    /// Relaxed: it guards no other memory.
    released: AtomicBool,
}

impl Peers {
    /// Connects to the engine at `address`, unless it is connected already.
    pub fn connect(&self, switchboard: &Switchboard, router: &Router, address: Address) -> Result<Hold> {
        let known = lock(&self.0).get(&address.engine).cloned();
        let usable = |known: &Arc<Dialled>| known.address == address && known.peer.session().check_up();
        if let Some(dialled) = known.filter(usable)
            && lock(&dialled.holds).as_mut().map(|holds| *holds += 1).is_some()
        {
            return Ok(Hold { dialled, released: AtomicBool::new(false) });
        }
        let session = switchboard.connect(&address)?;
        let peer = router.route(&session).inspect_err(|error| session.close(error.clone()))?;
        tracing::info!(peer = session.label(), path = %router.path(&peer), "connected");
        let dialled = Arc::new(Dialled { address, peer, birth: Birth::now(), holds: Mutex::new(Some(1)) });
        lock(&self.0).insert(dialled.address.engine, dialled.clone());
        if !session.is_up() {
            self.forget(&session);
        }
        Ok(Hold { dialled, released: AtomicBool::new(false) })
    }

    /// Forgets a session that was lost.
    pub fn forget(&self, session: &Session) {
        let (mut peers, engine) = (lock(&self.0), session.hello().engine);
        if peers.get(&engine).is_some_and(|known| known.peer.session().id() == session.id()) {
            peers.remove(&engine);
        }
    }
}

impl Hold {
    /// The peer.
    pub fn peer(&self) -> &Arc<Peer> {
        &self.dialled.peer
    }

    /// Gives the claim up, and returns whether it was the last, so that the session should now be closed.
    pub fn close(&self) -> bool {
        self.release(true)
    }

    /// Whether the claim was given up.
    #[inline]
    pub fn is_released(&self) -> bool {
        self.released.load(Relaxed)
    }

    fn release(&self, closing: bool) -> bool {
        if self.dialled.birth.is_inherited() || self.released.swap(true, Relaxed) {
            return false;
        }
        let mut holds = lock(&self.dialled.holds);
        *holds = holds.map(|holds| holds - 1).filter(|holds| *holds > 0 || !closing);
        holds.is_none()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release(false);
    }
}
