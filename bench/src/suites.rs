//! The suites that no driver can run: Farside's other interfaces, and what the library itself costs.

mod contest;
mod device;
#[cfg_attr(not(feature = "cuda"), path = "suites/gpu_missing.rs")]
mod gpu;
mod heap;
mod objects;
mod overheads;
mod rails;
mod ranks;
mod regions;
mod shmem;
pub mod target;

use crate::{options::Options, results::Cell, tools::Tools};
use anyhow::{Context, Result};
use contest::Bench;
use farside::{Engine, Region};
pub use objects::install_nginx;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A suite, or the share of one that is not the sweep's.
pub struct Part {
    pub name: &'static str,
    pub suite: &'static str,
    pub paths: &'static [&'static str],
    /// Whether it needs a network namespace.
    pub has_network: bool,
    run: fn(&mut Bench<'_>) -> Result<()>,
}

pub const PARTS: &[Part] = &[
    Part::new("regions", "scaling", &["alloc", "user", "tcp"], regions::run),
    Part::new("ranks", "scaling", &["alloc"], ranks::run),
    Part::new("overheads", "overheads", &["none", "alloc", "user", "tcp"], overheads::run),
    Part::new("shmem", "shmem", &["alloc", "tcp"], shmem::run),
    Part::new("objects", "objects", &["alloc", "tcp"], objects::run),
    Part::new("device", "device", &["alloc", "tcp"], device::run),
    // Containers that have a GPU often allow no user namespace.
    Part { has_network: false, ..Part::new("gpu", "device", &["gpu"], gpu::run) },
    Part::new("rails", "rails", &["veth"], rails::run),
];

impl Part {
    const fn new(
        name: &'static str,
        suite: &'static str,
        paths: &'static [&'static str],
        run: fn(&mut Bench<'_>) -> Result<()>,
    ) -> Self {
        Self { name, suite, paths, has_network: true, run }
    }

    pub fn is_wanted(&self, options: &Options) -> bool {
        options.wants_suite(self.suite) && self.paths.iter().any(|path| options.wants_path(path))
    }

    pub fn run(&self, options: &Options, tools: &Tools, record: &mut dyn FnMut(Cell) -> Result<()>) -> Result<()> {
        if self.has_network {
            std::fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno").context("cannot choose Reno")?;
        }
        // Each region from `alloc` takes a descriptor.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let rng = fastrand::Rng::with_seed(options.seed);
        (self.run)(&mut Bench { options, tools, rng, suite: self.suite, record })
    }
}

/// An engine with the provider of `path` alone.
fn engine(path: &str) -> farside::Result<Engine> {
    Engine::builder().providers([if path == "tcp" { "tcp" } else { "shm" }]).open()
}

/// Library memory on the path `alloc`, and user memory on any other.
fn region(engine: &Engine, path: &str, len: usize) -> farside::Result<Region> {
    if path == "alloc" { engine.alloc(len) } else { engine.register(vec![1; len]) }
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}
