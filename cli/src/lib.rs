//! The `farside` command, as a library, so that other programs can ship it. `docs/cli.md` is its manual.

mod bench;
mod info;
#[cfg_attr(not(feature = "object"), path = "object_missing.rs")]
mod object;
pub mod units;

pub use bench::spare_memory;
use clap::Parser;
use std::{
    ffi::OsString,
    io::{self, Write},
    process::Command,
};

/// One-sided transfers over shared memory, TCP and RDMA.
#[derive(Parser)]
#[command(name = "farside", bin_name = "farside", version, no_binary_name = true)]
enum Cli {
    /// Show the providers, their devices and limits, and why any is unavailable
    Info(info::Options),
    /// Time and verify transfers to a second process, or to another host
    Bench(Box<bench::Options>),
    /// Serve, put and get S3 objects, with HTTP used only for control
    Object(Box<object::Options>),
}

/// Runs the command with `args`, which do not include the program's name, and returns its exit status.
///
/// `relaunch` gives the way to start a second copy of the command, such as `python -m farside`. Arguments are added.
pub fn main(
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    relaunch: impl FnOnce() -> io::Result<Command>,
) -> u8 {
    let result = match Cli::try_parse_from(args) {
        Ok(Cli::Info(options)) => info::run(&options),
        Ok(Cli::Bench(options)) => bench::run(&options, relaunch),
        Ok(Cli::Object(options)) => object::run(*options),
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    // Whoever reads our output may stop early, as `head` does.
    let unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match result {
        Err(error) if !error.downcast_ref().is_some_and(unread) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            1
        }
        _ => 0,
    }
}

/// As `println!`, but a failure is an error rather than a panic.
macro_rules! say {
    ($($text:tt)*) => {
        std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($text)*)))
    };
}
use say;
