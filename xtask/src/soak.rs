//! `cargo xtask soak`: the conformance suite's soak, for as long as is asked.

use anyhow::{Context, Result, ensure};
use std::{
    process::{Command, ExitCode},
    time::Duration,
};

#[derive(clap::Args)]
pub struct Options {
    /// How long to run
    #[arg(long, default_value_t = 20.0)]
    minutes: f64,
    /// A provider, such as `ofi:tcp`. Several run side by side
    #[arg(long = "provider", value_name = "PROVIDER", value_delimiter = ',', default_values = ["shm", "tcp"])]
    providers: Vec<String>,
    /// Fixes each process's choices, though not how they interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Fails if a promise is broken, or if the processes that survive grow.
pub fn run(options: &Options) -> Result<ExitCode> {
    let length = Duration::try_from_secs_f64(60.0 * options.minutes).ok().filter(|length| length.as_secs() >= 3);
    let seconds = length.context("--minutes must be at least 0.05")?.as_secs();
    let providers: Vec<String> = options.providers.iter().map(|provider| provider.replace(' ', "")).collect();
    let wanted = |feature: &&str| providers.iter().any(|provider| provider.to_lowercase().starts_with(feature));
    let features: Vec<&str> = ["verbs", "ofi"].into_iter().filter(wanted).collect();
    let status = Command::new(env!("CARGO"))
        .args(["test", "--package", "farside", "--test", "conformance", "--features", &features.join(",")])
        .args(["--", "::soak::", "--test-threads", &providers.len().to_string()])
        .env("FARSIDE_TEST_PROVIDERS", providers.join(" "))
        .env("FARSIDE_SOAK_SECONDS", seconds.to_string())
        .env("FARSIDE_SOAK_SEED", options.seed.to_string())
        .status()
        .context("cannot run cargo")?;
    ensure!(status.success(), "the soak failed with seed {}", options.seed);
    Ok(ExitCode::SUCCESS)
}
