//! The `farside` command.

use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let relaunch = || std::env::current_exe().map(Command::new);
    farside_cli::main(std::env::args_os().skip(1), relaunch).into()
}
