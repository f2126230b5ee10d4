//! The rows of the matrix, as data.

use super::{
    needs::{self, Need},
    step::Step,
};
use crate::workspace;
use anyhow::Result;

pub struct Row {
    pub name: String,
    pub about: String,
    pub needs: Vec<Need>,
    pub checks: Vec<Check>,
    /// Whether its checks run in the Soft-RoCE guest.
    pub in_guest: bool,
}

/// One part of a row. But for `Command`, its programs come from one build with every feature, and its step holds
/// their arguments and environment.
pub enum Check {
    /// Any command, run in the workspace's root.
    Command(Step),
    /// A cargo command, which gets the packages and features of that build.
    Cargo(&'static str, Step),
    /// Each test target whose name is accepted.
    Tests(fn(&str) -> bool, Step),
    /// The `farside` command.
    Farside(Step),
    /// A script, which gets the paths of these examples.
    Examples(&'static [&'static str], Step),
}

const FEATURES: [&str; 7] = ["shm", "tcp", "verbs", "ofi", "cuda", "metrics", "object"];
/// The row's name, and libfabric's name for the provider.
const OFI_PROVIDERS: [(&str, &str); 4] =
    [("tcp", "tcp"), ("rxm", "tcp;ofi_rxm"), ("shm", "shm"), ("sockets", "sockets")];

fn is_conformance(target: &str) -> bool {
    target == "conformance"
}

fn is_benchmark(target: &str) -> bool {
    target == "benchmark"
}

fn needs_mpi(target: &str) -> bool {
    target == "launchers"
}

fn needs_rdma(target: &str) -> bool {
    target.starts_with("verbs")
}

fn small(settings: Step) -> Step {
    settings.env("FARSIDE_TEST_SMALL", "1")
}

pub fn all() -> Result<Vec<Row>> {
    let mut rows = vec![
        Row::new("lint-format", "rustfmt").command("cargo fmt --all --check"),
        Row::new("lint-clippy", "clippy on every target and feature")
            .needs(Need::VerbsBuild)
            .check(Check::Cargo("clippy", Step::new("--all-targets -- -D warnings"))),
        Row::new("lint-docs", "cargo doc, without a warning")
            .needs(Need::VerbsBuild)
            .check(Check::Cargo("doc", Step::new("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))),
        Row::new("lint-fuzz", "rustfmt and clippy on the fuzzers")
            .command("cargo fmt --manifest-path fuzz/Cargo.toml --check")
            .check(Check::Command(
                Step::new("cargo clippy --manifest-path fuzz/Cargo.toml --no-default-features --features=shm,tcp")
                    .args(["--", "-D", "warnings"])
                    .env("CARGO_TARGET_DIR", workspace::target()?),
            )),
        features("none", &[]),
    ];
    rows.extend(FEATURES.map(|feature| features(feature, &[feature])));
    rows.extend([
        features("all", &FEATURES),
        Row::new("tests", "unit tests, doc tests, and the test targets of no other row")
            .check(Check::Tests(
                |target| ![is_conformance, is_benchmark, needs_rdma, needs_mpi].iter().any(|other| other(target)),
                Step::new(""),
            ))
            .check(Check::Cargo("test", Step::new("--doc"))),
        Row::new("examples", "the Rust examples")
            .check(Check::Examples(&["hello", "send_file"], Step::new("ci/examples"))),
        Row::new("launchers", "jobs and the benchmark under mpirun and mpiexec")
            .needs(Need::Mpi)
            .needs(Need::Network)
            .check(Check::Tests(needs_mpi, Step::new("")))
            .check(Check::Examples(&["farside"], Step::new("ci/launched-bench"))),
        Row::new("bench", "a brief run of cargo xtask bench, with no peers")
            .needs(Need::Network)
            .check(Check::Tests(is_benchmark, Step::new(""))),
        Row::new("python", "the wheel: lints, stubs, tests and a bare environment")
            .needs(Need::Python)
            .command("cargo xtask test-python"),
        Row::new("c", "the installed C library: tests, and examples in C and C++")
            .needs(Need::CTools)
            .needs(Need::Mpi)
            .command("cargo xtask test-c"),
        Row::new("shmem", "the installed OpenSHMEM library, under mpirun and mpiexec")
            .needs(Need::CTools)
            .needs(Need::Mpi)
            .needs(Need::Libfabric)
            .command("cargo xtask test-shmem"),
        Row::new("device", "the header for kernels: compiled for CUDA and HIP, and run on threads")
            .needs(Need::CTools)
            .needs(Need::VerbsBuild)
            .command("cargo xtask test-device"),
        Row::new("loom", "the lock-free code, in every interleaving").check(Check::Command(
            Step::new("cargo test -p farside-verbs-core -p farside-shm -p farside-gda-model --lib model")
                .env("RUSTFLAGS", "--cfg loom")
                .env("CARGO_TARGET_DIR", workspace::target()?.join("loom")),
        )),
        Row::new("shm", "shared memory").provider("shm", "shm", Step::new("")),
        Row::new("tcp", "TCP").provider("tcp", "tcp", Step::new("")),
        Row::new("sim", "simulated devices that delay, reorder and fail").check(Check::Tests(
            is_conformance,
            Step::new("").env("FARSIDE_TEST_PROVIDERS", "sim-ordered sim-unordered sim-sick"),
        )),
    ]);

    let conda = Step::new("").env("LD_LIBRARY_PATH", needs::conda_libraries()?);
    let libraries = [
        ("system", "the system's libfabric", Need::Libfabric, Step::new("")),
        ("2.6", "libfabric 2.6", Need::CondaLibfabric, conda),
    ];
    for (version, library, need, settings) in libraries {
        // One provider shows that the older ABI works; all four on both would not fit in CI's time.
        let providers = OFI_PROVIDERS.into_iter().filter(|(name, _)| version != "system" || *name == "tcp");
        rows.extend(providers.map(|(name, provider)| {
            let spec = format!("ofi:{provider}");
            Row::new(&format!("ofi-{version}-{name}"), &format!("{provider} of {library}")).needs(need).provider(
                &spec,
                &spec,
                small(settings.clone()),
            )
        }));
    }

    let in_guest = !needs::has_rdma_device();
    let (place, [near, far], settings) = if in_guest {
        ("in the Soft-RoCE guest", ["verbs:rxe1", "verbs:rxe0"], small(Step::new("")))
    } else {
        ("on this machine's RDMA device", ["verbs", "verbs"], Step::new(""))
    };
    let rdma = |name, what| Row { in_guest, ..Row::new(name, &format!("{what} {place}")).needs(Need::Rdma) };
    let rxm = "ofi:verbs;ofi_rxm";
    // An emulated rxm endpoint is slow to open, and these modules open many. Every other libfabric row runs them.
    let slow: &[&str] = if in_guest {
        &["churn", "crowd", "device", "gpu", "idle", "loss", "regions", "soak", "withheld"]
    } else {
        &[]
    };
    rows.extend([
        rdma("verbs", "verbs")
            .needs(Need::VerbsBuild)
            .provider(near, far, settings.clone())
            .check(Check::Tests(needs_rdma, settings.clone())),
        rdma("ofi-verbs", "libfabric's verbs;ofi_rxm").needs(Need::Libfabric).provider_but(rxm, rxm, settings, slow),
    ]);
    Ok(rows)
}

/// The library and the command, with their tests and examples, built with only these features.
fn features(name: &str, features: &[&str]) -> Row {
    let about = if features.is_empty() { "no feature".into() } else { features.join(", ") };
    let clippy = "cargo clippy -p farside -p farside-cli --all-targets --no-default-features";
    let row = Row::new(&format!("features-{name}"), &format!("builds cleanly with {about}"))
        .command(&format!("{clippy} --features={} -- -D warnings", features.join(",")));
    if features.contains(&"verbs") { row.needs(Need::VerbsBuild) } else { row }
}

impl Row {
    fn new(name: &str, about: &str) -> Self {
        Self { name: name.into(), about: about.into(), needs: Vec::new(), checks: Vec::new(), in_guest: false }
    }

    fn needs(mut self, need: Need) -> Self {
        self.needs.push(need);
        self
    }

    fn check(mut self, check: Check) -> Self {
        self.checks.push(check);
        self
    }

    fn command(self, line: &str) -> Self {
        self.check(Check::Command(Step::new(line)))
    }

    /// The conformance suite and a brief benchmark, from provider `near` to provider `far`.
    fn provider(self, near: &str, far: &str, settings: Step) -> Self {
        self.provider_but(near, far, settings, &[])
    }

    /// As [`Row::provider`], without these modules of the suite.
    fn provider_but(self, near: &str, far: &str, settings: Step, modules: &[&str]) -> Self {
        let skips = modules.iter().map(|module| format!("--skip=::{module}::"));
        let ends = if near == far { near.into() } else { format!("{near}|{far}") };
        // Many of its tests mostly sleep. The guest is busy enough with one for each core.
        let threads = if self.in_guest { None } else { Some("--test-threads=4") };
        let bench = "bench --memory library,grant --region 2MiB --duration 10ms".split(' ');
        // The KV shapes take most of a minute there, and the suite has moved such batches.
        let shape = ["--blocks=64", "--only=batches,messages,grants"].into_iter().filter(|_| self.in_guest);
        let bench: Vec<&str> = bench.chain(shape).collect();
        self.needs(Need::Network)
            .check(Check::Tests(
                is_conformance,
                settings.clone().env("FARSIDE_TEST_PROVIDERS", ends).args(threads).args(skips),
            ))
            .check(Check::Farside(settings.args(bench).args(["--provider", near, "--peer-provider", far])))
    }
}
