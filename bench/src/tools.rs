//! Installs the peers from their registries, and builds the drivers and Farside's other interfaces.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    env,
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

const CONDA: &str = "ucx=1.22 libfabric=2.6 openmpi=5.0.11";
/// Installed without dependencies: NIXL declares torch, which transfers of host memory do not need.
const PYPI: &str = "numpy nixl-cu12==1.5.2 mooncake-transfer-engine-non-cuda==0.3.13.post1";

/// The programs that a run starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tools {
    /// This program.
    pub bench: PathBuf,
    /// Without it, only Farside's Rust interface can be timed.
    pub installed: Option<Installed>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Installed {
    /// Where `cargo xtask install` put Farside: `bin` has `oshcc` and `oshrun`.
    pub prefix: PathBuf,
    /// The prefix of UCX, libfabric and Open MPI.
    pub native: PathBuf,
    /// An interpreter that has NumPy, NIXL, Mooncake and Farside.
    pub python: PathBuf,
    /// The drivers' source.
    pub sources: PathBuf,
    /// The drivers in C, and the harness.
    built: PathBuf,
}

/// Installs under cargo's target folder whatever is missing or out of date. That needs the network.
pub fn install(peers: bool) -> Result<Tools> {
    let bench = env::current_exe()?;
    if !peers {
        return Ok(Tools { bench, installed: None });
    }
    let profile = bench.parent().context("the benchmark is in no folder")?;
    let (peers, ours) = (profile.with_file_name("peers"), profile.join("bench-tools"));
    let installed = Installed {
        prefix: ours.join("farside"),
        native: peers.join("native"),
        python: peers.join("venv/bin/python"),
        sources: Path::new(env!("CARGO_MANIFEST_DIR")).join("drivers"),
        built: ours.join("drivers"),
    };
    [&peers, &installed.built].into_iter().try_for_each(fs::create_dir_all)?;
    installed.peers(&peers)?;
    installed.farside(profile)?;
    installed.drivers()?;
    Ok(Tools { bench, installed: Some(installed) })
}

impl Installed {
    pub fn driver(&self, name: &str) -> PathBuf {
        self.built.join(name)
    }

    pub fn harness(&self) -> PathBuf {
        self.built.join("libfarside_harness.so")
    }

    fn peers(&self, folder: &Path) -> Result<()> {
        once(&folder.join("native.list"), CONDA, || {
            let create = "micromamba create --yes --quiet --override-channels --channel conda-forge --prefix";
            run(command(create).arg(&self.native).args(CONDA.split(' ')))
                .context("UCX, libfabric and Open MPI come from conda-forge, which needs micromamba on the PATH")
        })?;
        once(&folder.join("venv.list"), PYPI, || {
            run(command("python3 -m venv").arg(folder.join("venv")))
                .context("the Python drivers need Python 3.11 or later with venv (Debian's python3-venv)")?;
            run(self.pip().args(PYPI.split(' '))).context("cannot install NIXL and Mooncake from PyPI")
        })
    }

    /// Builds in the profile of this program, whose folder is `profile`.
    fn farside(&self, profile: &Path) -> Result<()> {
        let debug = profile.ends_with("debug");
        let cargo = |line: &str| {
            let mut cargo = command(&format!("cargo {line}"));
            cargo.current_dir(&self.sources);
            cargo
        };
        run(cargo("build --quiet -p farside-harness").args((!debug).then_some("--release")))?;
        let _ = fs::remove_file(self.harness());
        fs::copy(profile.join("libfarside_harness.so"), self.harness()).context("cannot copy the harness")?;
        let flag = debug.then_some("--debug");
        run(cargo("xtask install --prefix").arg(&self.prefix).args(flag))?;
        run(cargo("xtask install-python").arg(&self.python).args(flag))
    }

    fn drivers(&self) -> Result<()> {
        let compile = |name: &str, prefix: Option<&Path>, libraries: &str| {
            let mut cc = command("cc -O2 -Wall -pthread -D_GNU_SOURCE -o");
            cc.arg(self.driver(name)).arg(self.sources.join(name).with_extension("c"));
            if let Some(prefix) = prefix {
                cc.arg("-I").arg(prefix.join("include"));
            }
            for folder in prefix.map(|prefix| prefix.join("lib")).iter().chain([&self.built]) {
                cc.arg("-L").arg(folder).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(folder);
            }
            run(cc.arg("-lfarside_harness").args(libraries.split_whitespace()))
        };
        compile("limits", None, "").context("the drivers need a C compiler (Debian's build-essential)")?;
        compile("farside", Some(&self.prefix), "-lfarside")?;
        compile("ucx", Some(&self.native), "-lucp -lucs")?;
        // conda-forge's libfabric has no headers, so the driver is built against the system's.
        compile("libfabric", None, "-lfabric").context("a driver needs libfabric's headers (Debian's libfabric-dev)")
    }

    fn pip(&self) -> Command {
        let mut pip = Command::new(&self.python);
        pip.args("-m pip install --quiet --no-deps".split(' '));
        pip
    }
}

/// Installs `packages`, unless the file `list` says that this was done.
fn once(list: &Path, packages: &str, install: impl FnOnce() -> Result<()>) -> Result<()> {
    if fs::read_to_string(list).is_ok_and(|listed| listed == packages) {
        return Ok(());
    }
    eprintln!("Installing {packages}");
    install()?;
    fs::write(list, packages).with_context(|| format!("cannot write {list:?}"))
}

fn command(line: &str) -> Command {
    let mut words = line.split(' ').map(OsStr::new);
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Standard output is kept for the results.
fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_owned();
    let status = command.stdout(io::stderr()).status().with_context(|| format!("cannot start {program:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}
