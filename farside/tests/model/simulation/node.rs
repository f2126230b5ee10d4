//! One engine's memory, the ways in to it, and the model of what each byte may hold.

use farside::{Engine, Grant, Pages, Peer, Region, RemotePages, RemoteRegion, View};
use std::ops::Range;

/// Transfers move whole cells, and no two of one schedule share one. A cell is also a page. The model follows this
/// many bytes at the end of each; any before them are there to make transfers large.
pub const CELL: usize = 8;
pub const CELLS: usize = 64;
pub const LAYERS: usize = 2;
const LAYER: usize = CELLS * CELL;

/// Regions of one engine. The model numbers their bytes one region after the other.
pub struct Node {
    pub regions: [Region; LAYERS],
    /// The size of a cell.
    pub stride: usize,
    pub closed: [bool; LAYERS],
    pub pages: Pages,
    pub doors: Vec<Door>,
    views: [View; LAYERS],
    /// What each byte held at the last look, and the only other value that it may come to hold.
    pub held: Vec<u8>,
    pub coming: Vec<u8>,
}

/// A descriptor, as the other engine has imported it.
pub struct Door {
    pub remote: Remote,
    pub layers: Range<usize>,
    /// The cells that it leads to, in its own order.
    pub cells: Vec<usize>,
    pub grant: Option<Grant>,
    pub open: bool,
}

pub enum Remote {
    Region(RemoteRegion),
    Pages(RemotePages),
}

/// The doors: each whole region, a granted range, granted pages. After them may come one that was shut earlier.
pub const GRANTS: Range<usize> = LAYERS..LAYERS + 2;
pub const STALE: usize = GRANTS.end;

/// The model's numbers for the bytes of `cells` in each of `layers`.
pub fn bytes(layers: Range<usize>, cells: &[usize]) -> Vec<usize> {
    let starts = layers.flat_map(|layer| cells.iter().map(move |cell| layer * LAYER + cell * CELL));
    starts.flat_map(|start| start..start + CELL).collect()
}

pub fn layer_of(byte: usize) -> usize {
    byte / LAYER
}

impl Node {
    /// Memory of `engine`, which the other engine knows as `peer`.
    pub fn new(engine: &Engine, peer: &Peer, stride: usize, rng: &mut fastrand::Rng) -> Self {
        let regions = [(); LAYERS].map(|()| engine.register(vec![0; CELLS * stride]).unwrap());
        let (pages, views) = (engine.pages(&regions, stride).unwrap(), regions.each_ref().map(|r| r.view().unwrap()));
        let (held, coming) = (vec![0; LAYERS * LAYER], vec![0; LAYERS * LAYER]);
        let mut node = Self { regions, stride, closed: [false; LAYERS], pages, doors: Vec::new(), views, held, coming };
        node.doors = (0..GRANTS.end).map(|door| node.door(door, peer, rng)).collect();
        node
    }

    fn door(&self, door: usize, peer: &Peer, rng: &mut fastrand::Rng) -> Door {
        let region = |descriptor| Remote::Region(peer.region(descriptor).unwrap());
        let mut cells: Vec<usize> = (0..CELLS).collect();
        let (remote, layers, grant) = if door < GRANTS.start {
            (region(self.regions[door].descriptor()), door..door + 1, None)
        } else if door == GRANTS.start {
            let (layer, first) = (rng.usize(..LAYERS), rng.usize(..CELLS / 2));
            cells = cells[first..][..CELLS / 2].into();
            let grant = self.regions[layer].grant(first * self.stride, cells.len() * self.stride).unwrap();
            (region(grant.descriptor()), layer..layer + 1, Some(grant))
        } else {
            rng.shuffle(&mut cells[CELLS / 4..]);
            cells.truncate(CELLS / 2);
            let grant = self.pages.grant(&cells).unwrap();
            (Remote::Pages(peer.granted_pages(grant.descriptor()).unwrap()), 0..LAYERS, Some(grant))
        };
        Door { remote, layers, cells, grant, open: true }
    }

    /// Replaces what was closed or revoked, and keeps one old door. The device hands its key out again.
    pub fn renew(&mut self, engine: &Engine, peer: &Peer, rng: &mut fastrand::Rng) {
        while let Some(shut) = self.doors[..STALE].iter().position(|door| !door.open) {
            self.doors[shut].grant = None;
            let old = if self.closed.contains(&true) {
                std::mem::replace(self, Self::new(engine, peer, self.stride, rng)).doors.swap_remove(shut)
            } else {
                let new = self.door(shut, peer, rng);
                std::mem::replace(&mut self.doors[shut], new)
            };
            self.doors.truncate(STALE);
            self.doors.push(old);
        }
    }

    /// Where the modelled bytes of `cell` are.
    pub fn offset(&self, cell: usize) -> usize {
        (cell + 1) * self.stride - CELL
    }

    /// Checks that every byte holds what it did, or what is on its way to it.
    pub fn look(&mut self) {
        let mut now = [0; LAYERS * LAYER];
        let piece = if self.stride == CELL { LAYER } else { CELL };
        for (index, bytes) in now.chunks_mut(piece).enumerate() {
            self.views[layer_of(index * piece)].read(self.offset(index * piece % LAYER / CELL), bytes).unwrap();
        }
        if now[..] == self.held {
            return;
        }
        for (row, (now, held)) in now.chunks(64).zip(self.held.chunks(64)).enumerate().filter(|(_, (a, b))| a != b) {
            for at in (0..now.len()).filter(|at| now[*at] != held[*at]) {
                let byte = row * 64 + at;
                assert_eq!(now[at], self.coming[byte], "byte {byte} changed from {}, which nothing allows", held[at]);
            }
        }
        self.held.copy_from_slice(&now);
    }

    /// Stores `values` in `bytes`, which are whole cells, as the owner's program would. They must then stay so.
    pub fn store(&mut self, bytes: &[usize], values: &[u8]) {
        for (cell, values) in bytes.chunks(CELL).zip(values.chunks(CELL)) {
            self.views[layer_of(cell[0])].write(self.offset(cell[0] % LAYER / CELL), values).unwrap();
            self.held[cell[0]..][..CELL].copy_from_slice(values);
            self.coming[cell[0]..][..CELL].copy_from_slice(values);
        }
    }

    pub fn load(&self, bytes: &[usize]) -> Vec<u8> {
        bytes.iter().map(|byte| self.held[*byte]).collect()
    }

    /// From now on `bytes` must not change.
    pub fn seal(&mut self, bytes: impl IntoIterator<Item = usize>) {
        bytes.into_iter().for_each(|byte| self.coming[byte] = self.held[byte]);
    }
}
