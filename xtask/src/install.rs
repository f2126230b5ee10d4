//! `cargo xtask install`: the C libraries, their header and pkg-config file, and the `farside` command.

use crate::{
    matrix::{Need, Step},
    workspace,
};
use anyhow::{Context, Result, ensure};
use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// As `bindings/c/build.rs` gives it.
const SONAME: &str = concat!("libfarside.so.", env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"));

#[derive(clap::Args)]
pub struct Options {
    /// The folder that gets bin, include and lib
    #[arg(long, value_name = "DIR", value_parser = folder)]
    pub prefix: PathBuf,
    /// Build without optimisation, which is quicker
    #[arg(long)]
    pub debug: bool,
}

/// Chores run in the workspace's root, so a relative path is resolved before they go there.
fn folder(text: &str) -> Result<PathBuf> {
    ensure!(!text.starts_with('~'), "the shell did not expand the `~`; write $HOME in its place");
    Ok(std::path::absolute(text)?)
}

/// The cargo features of the providers, beyond shm and tcp, that this machine can build.
pub fn providers() -> &'static str {
    if Need::VerbsBuild.missing().is_none() {
        return "ofi,verbs";
    }
    println!("Building without the verbs provider, which needs libclang, libibverbs-dev and librdmacm-dev.");
    "ofi"
}

pub fn run(Options { prefix, debug }: &Options) -> Result<()> {
    // Before the long build, in case the prefix cannot be written.
    for folder in ["bin", "include", "lib/pkgconfig"].map(|name| prefix.join(name)) {
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {folder:?}; choose another --prefix"))?;
    }
    let (flag, folder) = if *debug { ("", "debug") } else { ("--release", "release") };
    Step::new(&format!("cargo build {flag} -p farside-c -p farside-cli --features {}", providers()))
        .run_on_terminal()?;

    let built = workspace::target()?.join(folder);
    for (from, to) in [
        (built.join("farside"), "bin/farside"),
        (built.join("libfarside_c.a"), "lib/libfarside.a"),
        (built.join("libfarside_c.so"), &format!("lib/{SONAME}")),
        ("bindings/c/include/farside.h".into(), "include/farside.h"),
    ] {
        replace(&prefix.join(to), |to| fs::copy(from, to).map(drop))?;
    }
    replace(&prefix.join("lib/libfarside.so"), |to| symlink(SONAME, to))?;
    let description = fs::read_to_string("bindings/c/farside.pc.in")?.replace("@VERSION@", VERSION);
    replace(&prefix.join("lib/pkgconfig/farside.pc"), |to| fs::write(to, description))?;
    println!("Installed in {prefix:?}. Add its lib/pkgconfig to PKG_CONFIG_PATH, and its lib to LD_LIBRARY_PATH.");
    Ok(())
}

/// Makes a new file and renames it into place, since a running program may have the old one mapped.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let new = path.with_added_extension(format!("new-{}", std::process::id()));
    make(&new).and_then(|()| fs::rename(&new, path)).with_context(|| format!("cannot install {path:?}"))
}
