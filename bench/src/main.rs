//! Times Farside beside its peers and the machine's limits. `cargo xtask bench` builds and runs this.

// Until the suites are in.
#![allow(dead_code)]

mod options;
mod results;

use anyhow::{Result, bail};
use clap::Parser;
use options::Options;
use std::process::ExitCode;

/// Times Farside beside its peers and the machine's limits.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    other: Option<Other>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Other {
    /// One side of a contender
    #[command(hide = true)]
    Side {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let result: Result<()> = match cli.other {
        Some(Other::Side { args }) => side(&args),
        None => run(&cli.options),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn side(args: &[String]) -> Result<()> {
    bail!("there is no side {args:?}")
}

fn run(options: &Options) -> Result<()> {
    options.check(&[], &[])?;
    bail!("there are no suites")
}
