//! The GPU's cells, in a build without the feature `cuda`. `cargo xtask bench` adds that where there is a driver.

use super::contest::Bench;
use anyhow::{Result, bail};

const WHY: &str = "this build has no CUDA, which `cargo xtask bench` adds if the machine shows an NVIDIA driver";

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    bench.skip("gpu", "pages of GPU memory", WHY)
}

pub fn target(_: usize) -> Result<()> {
    bail!(WHY)
}
