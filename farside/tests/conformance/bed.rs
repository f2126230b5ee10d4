//! Makes the engines of one test, and the data that they move.

use crate::far::Far;
use farside::{Builder, Engine, Peer, Region, RemoteRegion, Transfer};
use farside_sim::{Profile, Sim};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const SIMS: [&str; 3] = ["sim-ordered", "sim-unordered", "sim-sick"];
/// Far longer than anything should take. Nothing is timed; this only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A provider and the settings for both ends.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bed {
    pub provider: String,
    pub timeout: Option<Duration>,
    pub queue_depth: Option<usize>,
    pub max_message: Option<usize>,
    pub listen: Option<String>,
}

/// Where a region's memory comes from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    Library,
    User,
}

pub const KINDS: [Kind; 2] = [Kind::Library, Kind::User];

/// A near engine, connected to a far one.
pub struct Pair {
    pub engine: Engine,
    pub peer: Peer,
    pub far: Far,
}

impl Bed {
    pub fn new(provider: &str) -> Self {
        Self { provider: provider.into(), ..Self::default() }
    }

    pub fn is_sim(&self) -> bool {
        SIMS.contains(&self.provider.as_str())
    }

    /// Whether links break for no reason, so that an atomic may fail as unknown.
    pub fn is_sick(&self) -> bool {
        self.provider == "sim-sick"
    }

    /// `full`, or a sixteenth of it on slow devices.
    pub fn scale(&self, full: usize) -> usize {
        if self.is_sim() || std::env::var_os("FARSIDE_TEST_SMALL").is_some() { full.div_ceil(16) } else { full }
    }

    /// The settings of the engine called `name`. One whose name starts with "far" gets the far end's provider.
    pub fn builder(&self, name: &str) -> Builder {
        let (near, far) = self.provider.split_once('|').unwrap_or((&self.provider, &self.provider));
        let sim = |profile| Engine::builder().domain(Sim::new(profile, name.len() as u64));
        let mut builder = match if name.starts_with("far") { far } else { near } {
            "sim-ordered" => sim(Profile::ordered()),
            "sim-unordered" => sim(Profile::unordered()),
            "sim-sick" => sim(Profile { breakage: 0.002, partial_post: 0.5, ..Profile::ordered() }),
            provider => Engine::builder().providers([provider]),
        };
        builder = self.queue_depth.into_iter().fold(builder, Builder::queue_depth);
        builder = self.max_message.into_iter().fold(builder, Builder::max_message);
        builder = self.listen.iter().fold(builder, Builder::listen);
        builder.name(name).timeout(self.timeout.unwrap_or(PATIENCE / 2))
    }

    pub fn pair(&self) -> Pair {
        let (engine, far) = (self.builder("near").open().unwrap(), Far::start(self, "far"));
        Pair { peer: engine.connect(&far.address).unwrap(), engine, far }
    }
}

impl Pair {
    /// A far region filled with `pattern(seed)`, with its number there.
    pub fn remote(&self, kind: Kind, len: usize, seed: u64) -> (usize, RemoteRegion) {
        let (number, descriptor) = self.far.region(kind, len, seed);
        (number, self.peer.region(descriptor).unwrap())
    }
}

/// Zeros for seed 0, and otherwise bytes that depend on the seed and their place.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    if seed != 0 {
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
    }
    bytes
}

pub fn region(engine: &Engine, kind: Kind, len: usize, seed: u64) -> Region {
    match kind {
        Kind::User => engine.register(pattern(len, seed)).unwrap(),
        Kind::Library => {
            let region = engine.alloc(len).unwrap();
            (seed != 0).then(|| region.write(0, &pattern(len, seed)).unwrap());
            region
        }
    }
}

pub fn contents(region: &Region) -> Vec<u8> {
    region.to_vec(0, region.len()).unwrap()
}

/// The outcome of a call that starts a transfer.
pub fn finish(transfer: farside::Result<Transfer>) -> farside::Result<()> {
    transfer?.wait_timeout(PATIENCE)
}

#[track_caller]
pub fn assert_same(got: &[u8], want: &[u8]) {
    assert_eq!(got.len(), want.len());
    assert!(got == want, "first difference at {:?}", got.iter().zip(want).position(|(a, b)| a != b));
}
