//! `cargo xtask bench`: builds the benchmark for this machine, and becomes it. `docs/benchmark.md` is its manual.

use crate::{
    matrix::{Need, Step},
    workspace,
};
use anyhow::{Context, Result};
use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    /// The benchmark's own; --help lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// `here` is the user's folder, which relative paths start from.
pub fn run(Options { args }: &Options, here: &Path) -> Result<ExitCode> {
    let has = |text| args.iter().any(|word| word.to_string_lossy().to_lowercase().contains(text));
    let wants_verbs = has("verbs") || !has("--path");
    let verbs = if wants_verbs && Need::VerbsBuild.missing().is_none() { ",verbs" } else { "" };
    let cuda = if Path::new("/dev/nvidiactl").exists() { ",cuda" } else { "" };
    Step::new(&format!("cargo build --release -p farside-bench --features ofi{verbs}{cuda}")).run_on_terminal()?;
    let program = workspace::target()?.join("release/farside-bench");
    Err(Command::new(&program).args(args).current_dir(here).exec()).with_context(|| format!("cannot run {program:?}"))
}
