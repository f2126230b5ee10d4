//! A second process, which offers something and stays until its input ends.

use super::{device, gpu, objects};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    env,
    io::{self, BufRead, BufReader, Read},
    path::PathBuf,
    process::{Child, Command, Stdio},
};

#[derive(Serialize, Deserialize)]
pub enum Target {
    Heap { path: String },
    Gpu { len: usize },
    Objects { folder: PathBuf },
}

/// A process that ends with this.
pub struct Running(pub Child);

impl Target {
    /// Returns the process, and what it gave to [`offer`].
    pub fn start<Card: DeserializeOwned>(&self) -> Result<(Running, Card)> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("target").arg(serde_json::to_string(self)?).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut running, mut line) = (Running(command.spawn()?), String::new());
        BufReader::new(running.0.stdout.take().context("no pipe")?).read_line(&mut line)?;
        Ok((running, serde_json::from_str(&line).context("the target did not start")?))
    }
}

/// The second process's `main`.
pub fn run(json: &str) -> Result<()> {
    match serde_json::from_str(json)? {
        Target::Heap { path } => device::target(&path),
        Target::Gpu { len } => gpu::target(len),
        Target::Objects { folder } => objects::target(&folder),
    }
}

/// Sends `card` to the first process, and waits until that has finished.
pub fn offer(card: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(card)?);
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
