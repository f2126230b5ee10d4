//! `cargo xtask test-device`: `farside_device.cuh`, on threads as lanes or on a real GPU.

use crate::{bindings::fresh, install, matrix::Step, workspace};
use anyhow::Result;
use std::path::Path;

const STRICT: &str = "-Wall -Wextra -Werror";

#[derive(clap::Args)]
pub struct Options {
    /// Build the kernels with this compiler, and run and time them on this machine's GPU
    #[arg(long, value_enum, ignore_case = true, value_name = "COMPILER")]
    gpu: Option<Compiler>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Compiler {
    Nvcc,
    Hipcc,
}

pub fn run(Options { gpu }: &Options) -> Result<()> {
    let prefix = fresh("device")?;
    install::run(&install::Options { prefix: prefix.clone(), debug: gpu.is_none() })?;
    let compiler = match gpu {
        Some(Compiler::Nvcc) => "nvcc -x cu -arch=native -O2".into(),
        Some(Compiler::Hipcc) => "hipcc -x hip -O2".into(),
        None => without_a_gpu(&prefix).map(|()| format!("c++ -pthread -O1 -Wpedantic {STRICT}"))?,
    };
    let source = workspace::root().join("bindings/c/tests/device.cpp");
    let compile = Step::new(&format!("{compiler} -std=c++17 -Iinclude -o bin/device")).args([source]);
    compile.args(["-Llib", "-lfarside"]).folder(&prefix).run_on_terminal()?;
    // The GPU runtime may be on the path too.
    let run =
        |provider| Step::new("sh -c").args([format!("LD_LIBRARY_PATH=lib:$LD_LIBRARY_PATH bin/device {provider}")]);
    ["shm", "tcp"].into_iter().try_for_each(|provider| run(provider).folder(&prefix).run_on_terminal())
}

/// Checks the recorded mlx5 entries against the installed `mlx5dv.h`, compiles the header for both GPUs, and runs
/// it under ThreadSanitizer.
fn without_a_gpu(prefix: &Path) -> Result<()> {
    let (tests, run) = (workspace::root().join("gda-model/tests"), |step: Step| step.folder(prefix).run_on_terminal());
    run(Step::new(&format!("cc {STRICT} -o bin/mlx5dv")).args([tests.join("mlx5dv.c")]))?;
    run(Step::new("sh -c").args(["bin/mlx5dv | diff \"$1\" -", "sh"]).args([tests.join("mlx5dv.txt")]))?;
    // The two AMD GPUs have waves of 64 and of 32.
    for (language, gpu) in [("cuda", "sm_70"), ("hip", "gfx90a"), ("hip", "gfx1030")] {
        let device = format!("-x {language} --offload-arch={gpu} --cuda-device-only -nogpuinc -nogpulib");
        let clang = Step::new(&format!("clang {device} -std=c++11 -O1 {STRICT} -Iinclude -S -o {gpu}.s"));
        run(clang.args([tests.join("kernel.cu")]))?;
    }
    let sanitized = format!("c++ -std=c++17 -pthread -fsanitize=thread {STRICT} -Iinclude -o bin/order");
    run(Step::new(&sanitized).args([tests.join("order.cpp")]))?;
    // The sanitizer cannot start under the wide address randomisation of some kernels; some containers insist on theirs.
    let order = "if setarch -R true 2>/dev/null; then exec setarch -R bin/order; else exec bin/order; fi";
    run(Step::new("sh -c").args([order]).env("TSAN_OPTIONS", "halt_on_error=1"))
}
