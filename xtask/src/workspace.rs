//! Where the workspace is, and what cargo builds in it.

use anyhow::{Context, Result};
use serde::Deserialize;
use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// Cargo's target folder, which holds this program as `debug/xtask`.
pub fn target() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("xtask is not in a target folder")?.into())
}

/// A program that cargo built.
#[derive(Clone, Deserialize)]
pub struct Artifact {
    pub executable: PathBuf,
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
}

#[derive(Clone, Deserialize)]
struct Target {
    name: String,
}

#[derive(Clone, Deserialize)]
struct Profile {
    test: bool,
}

impl Artifact {
    /// The programs among the lines of `cargo --message-format=json`.
    pub fn all_in(messages: &str) -> Vec<Self> {
        let mut all: Vec<Self> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        all.sort_by(|a, b| a.executable.cmp(&b.executable));
        all
    }

    /// The name of its cargo target.
    pub fn name(&self) -> &str {
        &self.target.name
    }

    pub fn is_test(&self) -> bool {
        self.profile.test
    }

    /// Its package's folder, where cargo would run it.
    pub fn folder(&self) -> &Path {
        self.manifest_path.parent().expect("a manifest is in a folder")
    }
}
