//! Two connected engines, on devices with limits so small that a few cells meet them all.

use super::node::{CELL, Node};
use crate::rig::{End, PATIENCE, eventually};
use farside::{Engine, Peer, Selection};
use farside_sim::Profile;
use farside_verbs_core::{Atomics, Revocation};
use farside_wire::Session;
use std::{sync::Arc, time::Duration};

/// Each array has side 0, which dials, and then side 1.
pub struct World {
    pub nodes: [Node; 2],
    /// Each side's handle on the other.
    pub peers: [Peer; 2],
    pub ends: [End; 2],
    pub profile: Profile,
    pub selection: Selection,
    /// The rail that may be unplugged, if there are two.
    pub weak_rail: usize,
    /// Names the next operation, in its notification.
    pub next_id: u32,
}

/// Three cells of this size make a transfer that is striped over the bulk lanes.
const WIDE: usize = (farside_fabric_ctx::MAX_EXPRESS / 3 + 1).next_multiple_of(CELL);

fn profile(stride: usize, rng: &mut fastrand::Rng) -> Profile {
    let mut profile = if rng.bool() { Profile::ordered() } else { Profile::unordered() };
    let caps = &mut profile.caps;
    (caps.max_write_segments, caps.max_read_segments) = (rng.usize(1..5), rng.usize(1..5));
    (caps.max_remote_ranges, caps.max_send, caps.links) = (rng.usize(1..4), 64, rng.usize(1..4));
    (caps.depth, caps.chunk) = ([1, 2, 4, 64][rng.usize(..4)], [5, 16, 64, 4096][rng.usize(..4)] * stride / CELL);
    (caps.window, caps.request_cost_ns) = ([2, 1000][rng.usize(..2)] * stride, [0, 500][rng.usize(..2)]);
    caps.chained_sends &= rng.u8(..4) > 0;
    caps.immediates &= caps.chained_sends && rng.bool();
    caps.atomics = [Atomics::None, Atomics::Basic, Atomics::All][rng.usize(..3)];
    caps.revocation = if rng.bool() { Revocation::Fences } else { Revocation::NeedsReset };
    Profile { partial_post: [0.0, 0.3][rng.usize(..2)], ..profile }
}

fn connect(ends: &[End; 2]) -> [Peer; 2] {
    let dialled = ends[0].engine.connect(ends[1].engine.address()).unwrap();
    ends[0].freeze(false);
    dialled.notify("hello").unwrap();
    ends[0].freeze(true);
    [dialled, ends[1].engine.next_notification(Some(PATIENCE)).unwrap().unwrap().peer]
}

impl World {
    pub fn new(seed: u64) -> Self {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let stride = if rng.u8(..3) == 0 { WIDE } else { CELL };
        let (profile, rails) = (profile(stride, rng), 1 + usize::from(rng.u8(..3) == 0));
        let selection = if rng.u8(..4) == 0 { Selection::RoundRobin } else { Selection::ThreadLocal };
        let contexts = if selection == Selection::RoundRobin { 2 } else { 1 };
        let builder = Engine::builder().contexts(contexts).selection(selection).spin(Duration::ZERO);
        let ends = ["side 0", "side 1"].map(|name| End::new(name, &vec![profile.clone(); rails], builder.clone()));
        ends[1].freeze(true);
        let peers = connect(&ends);
        let nodes = [0, 1].map(|side| Node::new(&ends[side].engine, &peers[1 - side], stride, rng));
        Self { nodes, peers, ends, profile, selection, weak_rail: rng.usize(..2), next_id: 0 }
    }

    pub fn session(&self, side: usize) -> &Arc<Session> {
        AsRef::<Arc<farside_fabric_ctx::Peer>>::as_ref(&self.peers[side]).session()
    }

    /// How many links the devices of `side` have closed.
    pub fn closed_links(&self, side: usize) -> usize {
        self.ends[side].sims.iter().map(|sim| sim.with_stats(|s| s.bytes_by_link.len() - s.open_links)).sum()
    }

    /// Checks that a lost session comes back by use, and then starts a new one, which no echo of the loss can reach.
    pub fn reconnect(&mut self) {
        eventually(|| self.session(0).losses() > 0 && self.session(1).losses() > 0);
        self.ends[0].freeze(false);
        eventually(|| self.peers[0].notify("again").is_ok());
        assert!(crate::rig::notes(&self.ends[1].engine).contains(&b"again".to_vec()));
        self.peers[0].close();
        self.peers = connect(&self.ends);
    }
}
