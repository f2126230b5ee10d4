//! Times Farside beside its peers and the machine's limits. `cargo xtask bench` builds and runs this.

mod contenders;
mod options;
mod report;
mod results;
mod side;
mod stages;
mod suites;
mod sweep;
mod tools;

use anyhow::Result;
use clap::Parser;
use options::Options;
use results::Run;
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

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
    /// Show what changed between two runs, each given as its folder or its JSON
    Compare { old: PathBuf, new: PathBuf },
    /// Print a stored run again, and remake its table and plot
    Show { run: PathBuf },
    /// One part of the run that is in a folder
    #[command(hide = true)]
    Stage { folder: PathBuf, name: String },
    /// The second process of a suite
    #[command(hide = true)]
    Target { json: String },
    /// One side of a contender
    #[command(hide = true)]
    Side {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<String>,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match cli.other {
        None => stages::run_all(cli.options),
        Some(Other::Compare { old, new }) => compare(&old, &new),
        Some(Other::Show { run }) => show(&run),
        Some(Other::Stage { folder, name }) => stages::run_one(&folder, &name),
        Some(Other::Target { json }) => suites::target::run(&json),
        Some(Other::Side { args }) => side::run(&args),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn compare(old: &Path, new: &Path) -> Result<()> {
    report::print(&report::compare(&Run::load(old)?, &Run::load(new)?))
}

fn show(path: &Path) -> Result<()> {
    let run = Run::load(path)?;
    report::print(&report::page(&run))?;
    report::write(&run, if path.is_dir() { path } else { path.parent().unwrap_or(path) })
}
