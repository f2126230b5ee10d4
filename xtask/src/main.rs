//! Farside's chores, run as `cargo xtask`.

mod bench;
mod bindings;
mod device;
mod gpu;
mod install;
mod matrix;
mod shmem;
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
    /// Lint the Python package, build its wheel and test that
    TestPython,
    /// Install the C library under target/, and build and run its tests and examples
    TestC,
    /// Test the header for GPU kernels: on threads, or with --gpu on a real GPU
    TestDevice(device::Options),
    /// Install OpenSHMEM under target/, and run its tests under the launchers
    TestShmem,
    /// Test and time GPU memory and the device queues on this machine's NVIDIA GPU
    TestGpu(gpu::Options),
    /// Kill, freeze and restart processes while they transfer, verifying every byte
    Soak(soak::Options),
    /// Time Farside beside its peers and the machine's limits
    Bench(bench::Options),
    /// Install the C library, OpenSHMEM and the commands
    Install(install::Options),
    /// Build the Python package, and install it for an interpreter
    InstallPython(bindings::PythonOptions),
    /// Build the Python wheel for release, with every provider, into target/wheel
    Wheel,
}

fn main() -> ExitCode {
    // Parsing comes before the change of folder, so that a relative path means what the user typed.
    let (chore, succeeded) = (Chore::parse(), |()| ExitCode::SUCCESS);
    let here = std::env::current_dir().unwrap_or_else(|_| workspace::root().into());
    let result = std::env::set_current_dir(workspace::root()).map_err(Into::into).and_then(|()| match chore {
        Chore::TestMatrix(options) => matrix::run(&options),
        Chore::TestPython => bindings::test_python().map(succeeded),
        Chore::TestC => bindings::test_c().map(succeeded),
        Chore::TestShmem => shmem::test().map(succeeded),
        Chore::TestDevice(options) => device::run(&options).map(succeeded),
        Chore::TestGpu(options) => gpu::run(&options).map(succeeded),
        Chore::Soak(options) => soak::run(&options),
        Chore::Bench(options) => bench::run(&options, &here),
        Chore::Install(options) => install::run(&options).map(succeeded),
        Chore::InstallPython(options) => bindings::install_python(&options).map(|_| ExitCode::SUCCESS),
        Chore::Wheel => bindings::wheel().map(succeeded),
    });
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
