//! Two engines on simulated devices, and what the tests ask of them.

use farside::{Builder, Engine, Peer, Region, RemoteRegion, Transfer};
use farside_sim::{Profile, Sim, Stats};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// Far longer than anything should take. Nothing is timed; this only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// An engine and its devices. Dropping it checks that the engine kept to the provider contract.
pub struct End {
    pub engine: Engine,
    pub sims: Vec<Arc<Sim>>,
}

impl End {
    pub fn new(name: &str, profiles: &[Profile], builder: Builder) -> Self {
        let sims: Vec<_> = profiles.iter().zip(1..).map(|(profile, seed)| Sim::new(profile.clone(), seed)).collect();
        let builder = sims.iter().fold(builder, |builder, sim| builder.domain(sim.clone()));
        Self { engine: builder.name(name).timeout(PATIENCE).open().unwrap(), sims }
    }

    /// The first device.
    pub fn sim(&self) -> &Sim {
        &self.sims[0]
    }

    pub fn stats(&self) -> Stats {
        self.sim().stats()
    }

    pub fn freeze(&self, frozen: bool) {
        self.sims.iter().for_each(|sim| sim.inject(|faults| faults.frozen = frozen));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        for sim in self.sims.iter().filter(|_| !std::thread::panicking()) {
            assert_eq!(sim.stats().violations, [""; 0]);
        }
    }
}

/// A near engine with a source, connected to a far one with a zeroed sink.
pub struct Rig {
    pub near: End,
    pub far: End,
    pub peer: Peer,
    pub source: Region,
    pub sink: Region,
    pub remote: RemoteRegion,
}

impl Rig {
    pub const LEN: usize = 1 << 16;

    pub fn new(profile: Profile) -> Self {
        Self::with(&[profile], Engine::builder())
    }

    /// A rail for each of `profiles`, and `builder` for the near end.
    pub fn with(profiles: &[Profile], builder: Builder) -> Self {
        let (near, far) = (End::new("near", profiles, builder), End::new("far", profiles, Engine::builder()));
        let peer = near.engine.connect(far.engine.address()).unwrap();
        let source = near.engine.register(pattern(Self::LEN)).unwrap();
        let sink = far.engine.register(vec![0; Self::LEN]).unwrap();
        Self { remote: peer.region(sink.descriptor()).unwrap(), near, far, peer, source, sink }
    }

    /// Starts writing `size` bytes at each of `offsets` to the same place in the sink.
    pub fn write<'a>(&self, offsets: &[usize], size: usize, notify: impl Into<farside::Notify<'a>>) -> Transfer {
        self.peer.write(&self.source, offsets, &self.remote, offsets, size, notify).unwrap()
    }

    /// Checks that the sink has those bytes of the source and no others, and zeroes it.
    #[track_caller]
    pub fn take_written(&self, offsets: &[usize], size: usize) {
        let (source, mut want) = (contents(&self.source), vec![0; Self::LEN]);
        offsets.iter().for_each(|at| want[*at..][..size].copy_from_slice(&source[*at..][..size]));
        assert!(contents(&self.sink) == want, "the sink has other bytes than were written");
        self.sink.write(0, &vec![0; Self::LEN]).unwrap();
    }
}

/// `profile`, taking every post whole.
pub fn steady(profile: Profile) -> Profile {
    Profile { partial_post: 0.0, ..profile }
}

pub fn profiles() -> [Profile; 2] {
    [Profile::ordered(), Profile::unordered()]
}

/// The offsets of `count` entries of `size` bytes, of which no two merge.
pub fn apart(count: usize, size: usize) -> Vec<usize> {
    (0..count).map(|entry| entry * (size + 8)).collect()
}

/// Bytes of which none is 0.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

pub fn contents(region: &Region) -> Vec<u8> {
    region.to_vec(0, region.len()).unwrap()
}

/// The payloads of the notifications that have arrived.
pub fn notes(engine: &Engine) -> Vec<Vec<u8>> {
    let next = || engine.next_notification(Some(Duration::ZERO)).unwrap();
    std::iter::from_fn(next).map(|note| note.payload.to_vec()).collect()
}

#[track_caller]
pub fn finish(transfer: Transfer) {
    transfer.wait_timeout(PATIENCE).unwrap();
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.trim().parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

/// The providers of this build that need no device.
pub fn software_providers() -> impl Iterator<Item = &'static str> {
    [("shm", cfg!(feature = "shm")), ("tcp", cfg!(feature = "tcp"))].into_iter().filter(|p| p.1).map(|p| p.0)
}
