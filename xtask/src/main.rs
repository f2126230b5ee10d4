//! Farside's chores, run as `cargo xtask`.

mod matrix;
mod soak;
mod workspace;

use clap::Parser;
use std::process::ExitCode;

/// Farside's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Run the lints and every test, per provider and feature set
    TestMatrix(matrix::Options),
    Soak(soak::Soak),
}

fn main() -> ExitCode {
    let result = std::env::set_current_dir(workspace::root()).map_err(Into::into).and_then(|()| match Chore::parse() {
        Chore::TestMatrix(options) => matrix::run(&options),
        Chore::Soak(soak) => soak.run().map(|()| ExitCode::SUCCESS),
    });
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
