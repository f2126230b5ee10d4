//! Makes the engines of one test, and the data that they move.

use crate::far::Far;
use farside::{Builder, Engine, Error, ErrorKind, Peer, PeerEvent, Region, RemoteRegion, Transfer, View};
use farside_sim::{Profile, Sim};
use serde::{Deserialize, Serialize};
use std::{
    fmt::Debug,
    time::{Duration, Instant},
};

pub const SIMS: [&str; 3] = ["sim-ordered", "sim-unordered", "sim-sick"];
/// In place of a provider: the engine's own choice.
pub const AUTOMATIC: &str = "automatic";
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
    pub contexts: Option<usize>,
    /// The command that child processes are started behind.
    pub launcher: Vec<String>,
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

    pub fn is_slow(&self) -> bool {
        self.is_sim() || std::env::var_os("FARSIDE_TEST_SMALL").is_some()
    }

    pub fn is_full(&self) -> bool {
        !self.is_slow() && std::env::var_os("FARSIDE_TEST_FULL").is_some()
    }

    /// `usual`, or a sixteenth of it on slow devices.
    pub fn scale(&self, usual: usize) -> usize {
        if self.is_slow() { usual.div_ceil(16) } else { usual }
    }

    /// As [`Bed::scale`], or `full` when there is time for it.
    pub fn count(&self, usual: usize, full: usize) -> usize {
        if self.is_full() { full } else { self.scale(usual) }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(PATIENCE / 2)
    }

    /// With a timeout that a test can wait out, and that a busy machine does not run into.
    pub fn impatient(&self) -> Self {
        Self { timeout: Some(Duration::from_secs(if self.is_slow() { 6 } else { 2 })), ..self.clone() }
    }

    pub fn listening(&self, at: impl ToString) -> Self {
        Self { listen: Some(at.to_string()), ..self.clone() }
    }

    pub fn behind(&self, launcher: &str) -> Self {
        Self { launcher: launcher.split_whitespace().map(String::from).collect(), ..self.clone() }
    }

    pub fn near(&self) -> Engine {
        self.builder("near").open().unwrap()
    }

    /// The settings of the engine called `name`. One whose name starts with "far" gets the far end's provider.
    pub fn builder(&self, name: &str) -> Builder {
        let (near, far) = self.provider.split_once('|').unwrap_or((&self.provider, &self.provider));
        let sim = |profile| Engine::builder().domain(Sim::new(profile, name.len() as u64));
        let mut builder = match if name.starts_with("far") { far } else { near } {
            "sim-ordered" => sim(Profile::ordered()),
            "sim-unordered" => sim(Profile::unordered()),
            "sim-sick" => sim(Profile { breakage: 0.002, partial_post: 0.5, ..Profile::ordered() }),
            AUTOMATIC => Engine::builder(),
            provider => Engine::builder().providers([provider]),
        };
        builder = self.queue_depth.into_iter().fold(builder, Builder::queue_depth);
        builder = self.max_message.into_iter().fold(builder, Builder::max_message);
        builder = self.listen.iter().fold(builder, Builder::listen);
        builder = self.contexts.into_iter().fold(builder, Builder::contexts);
        builder.name(name).timeout(self.timeout())
    }

    pub fn pair(&self) -> Pair {
        let (engine, far) = (self.near(), Far::start(self, "far"));
        Pair { peer: engine.connect(&far.address).unwrap(), engine, far }
    }
}

impl Pair {
    /// A far region filled with `pattern(seed)`, with its number there.
    pub fn remote(&self, kind: Kind, len: usize, seed: u64) -> (usize, RemoteRegion) {
        let (number, descriptor) = self.far.region(kind, len, seed);
        (number, self.peer.region(descriptor).unwrap())
    }

    /// Checks [`round_trip`] to each kind of memory.
    #[track_caller]
    pub fn assert_works(&self, len: usize) {
        for kind in KINDS {
            let (number, remote) = self.remote(kind, len, 0);
            round_trip(&self.engine, &self.peer, &remote, 7).unwrap();
            assert_same(&self.far.contents(number), &pattern(len, 7));
        }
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

pub fn viewed(view: &View) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    view.read(0, &mut bytes).map(|()| bytes).unwrap()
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

/// Checks for an error of that `kind` that has all of `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: farside::Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
    error
}

#[track_caller]
pub fn assert_stale(result: farside::Result<()>) {
    assert_fails(result, ErrorKind::Stale, &["\"far\""]);
}

#[track_caller]
pub fn assert_lost(result: farside::Result<()>) {
    assert_fails(result, ErrorKind::PeerLost, &["\"far\""]);
}

/// Writes `pattern(seed)` over all of `remote`, reads it back with the notification "trip", and compares.
pub fn round_trip(engine: &Engine, peer: &Peer, remote: &RemoteRegion, seed: u64) -> farside::Result<()> {
    let len = remote.len() as usize;
    let (source, sink) = (engine.register(pattern(len, seed))?, engine.alloc(len)?);
    finish(peer.write(&source, 0, remote, 0, len, None))?;
    finish(peer.read(&sink, 0, remote, 0, len, "trip"))?;
    assert_same(&contents(&sink), &contents(&source));
    Ok(())
}

/// Offsets for a transfer of the same bytes again and again. With a MiB or more each, no test sees its end.
pub fn endless() -> &'static [u8] {
    &[0; 500_000]
}

/// The payloads of the notifications that have arrived.
pub fn notes(engine: &Engine) -> Vec<Vec<u8>> {
    let next = || engine.next_notification(Some(Duration::ZERO)).unwrap();
    std::iter::from_fn(next).map(|note| note.payload.to_vec()).collect()
}

/// Waits until `engine` reports the peer called `name` lost.
pub fn await_loss(engine: &Engine, name: &str) {
    loop {
        let event = engine.next_peer_event(Some(PATIENCE)).unwrap().expect("no loss was reported");
        if let PeerEvent::Lost(peer, error) = event {
            assert_eq!(peer.name(), name, "{error}");
            return drop(assert_fails(Err::<(), _>(error), ErrorKind::PeerLost, &[name]));
        }
    }
}

/// Waits until the first byte of `region` is not zero.
pub fn await_data(region: &Region) {
    eventually("data comes", || region.to_vec(0, 1).unwrap() != [0]);
}

/// Whether `condition` comes to hold.
pub fn within_patience(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within_patience(condition), "waited in vain until {what}");
}

/// Prints a figure for whoever asked for the full counts.
pub fn report(bed: &Bed, figure: std::fmt::Arguments<'_>) {
    if bed.is_full() {
        eprintln!("[{}] {figure}", bed.provider);
    }
}

/// Runs `body` on `count` threads at once, giving each its number.
pub fn in_threads<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || body(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
