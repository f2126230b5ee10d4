//! `cargo xtask test-gpu`: all that needs a real GPU.

use crate::{install, matrix::Step};
use anyhow::{Result, ensure};
use std::path::Path;

#[derive(clap::Args)]
pub struct Options {
    /// The providers to test GPU memory on, such as `verbs` or `ofi:efa`
    #[arg(default_values = ["shm", "tcp"])]
    providers: Vec<String>,
}

/// Runs every part, whether or not an earlier one failed.
pub fn run(Options { providers }: &Options) -> Result<()> {
    ensure!(
        Path::new("/dev/nvidiactl").exists(),
        "this machine shows no NVIDIA driver; `cargo xtask test-matrix` runs the same tests on a mock"
    );
    let cargo = Step::new(&format!("cargo test -p farside --features cuda,{}", install::providers()));
    // A test may hold up a stream, and each process takes memory on the GPU.
    let tests = cargo.args("--test conformance -- --test-threads=1 ::gpu::".split(' ')).env("FARSIDE_TEST_GPU", "1");
    let parts = [
        tests.env("FARSIDE_TEST_PROVIDERS", providers.join(" ")),
        Step::new("cargo xtask bench --path gpu --no-peers"),
        Step::new("cargo xtask test-device --gpu nvcc"),
    ];
    let failures: Vec<String> =
        parts.iter().filter_map(|part| Some(part.run_on_terminal().err()?.to_string())).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
