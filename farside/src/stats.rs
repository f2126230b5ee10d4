//! What operators see of an engine's peers.

#[cfg(feature = "metrics")]
pub(crate) mod publish;

use crate::{Counts, EngineId};
use farside_verbs_core::{WeakMap, sync::lock};
use farside_wire::Session;
use serde::Serialize;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

/// One peer's counts, over all its connections with this engine.
#[derive(Clone, Debug, Serialize)]
pub struct PeerStats {
    /// The id of its engine.
    pub id: EngineId,
    /// The name of its engine.
    pub name: String,
    /// Whether it is connected.
    pub connected: bool,
    /// The counts.
    #[serde(flatten)]
    pub counts: Counts,
}

/// The sessions that still exist, by id: those that are connected, and lost ones that a handle or an event holds.
#[derive(Default)]
pub(crate) struct Roll(Mutex<WeakMap<Session>>);

impl Roll {
    pub fn add(&self, session: &Arc<Session>) {
        lock(&self.0).insert(session.id(), session);
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        lock(&self.0).live().collect()
    }

    pub fn stats(&self) -> Vec<PeerStats> {
        let mut peers = BTreeMap::new();
        for session in self.sessions() {
            let (id, name) = (session.hello().engine, session.hello().name.clone());
            let stats = peers.entry(id).or_insert(PeerStats { id, name, connected: false, counts: Counts::default() });
            stats.connected |= session.is_up();
            session.tally().add_to(&mut stats.counts);
        }
        peers.into_values().collect()
    }
}
