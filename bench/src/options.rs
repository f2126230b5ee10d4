//! What to run, as the user asked for it.

use anyhow::{Result, ensure};
use farside_cli::units::{parse_duration, parse_size};
use serde::{Deserialize, Serialize};
use std::{path::PathBuf, time::Duration};

/// A filter that is left out lets everything through. Letter case does not matter in any.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Options {
    /// Only these suites
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = plain)]
    pub suite: Vec<String>,
    /// Only these paths
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = plain)]
    pub path: Vec<String>,
    /// Only contenders with one of these in their name; `=farside` is just the one of that name
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = plain)]
    pub who: Vec<String>,
    /// Only cells with this in their name. May be given several times
    #[arg(long, value_name = "TEXT", value_parser = plain)]
    pub cell: Vec<String>,
    /// Fixes the shapes that are drawn [default: random]
    #[arg(long, value_name = "N", default_value_t = fastrand::u32(..).into(), hide_default_value = true)]
    pub seed: u64,
    /// How many turns each contender has in a cell
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=1000))]
    pub rounds: usize,
    /// Each contender's time in each round
    #[arg(long, value_name = "TIME", default_value = "25ms", value_parser = parse_duration)]
    pub turn: Duration,
    /// The memory that batches are spread over, on each side
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = region)]
    pub region: usize,
    /// Install and time no other library
    #[arg(long)]
    pub no_peers: bool,
    /// Where the results go [default: a new folder in target/bench]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

impl Options {
    /// Refuses a suite or path that is not among those given.
    pub fn check(&self, suites: &[&str], paths: &[&str]) -> Result<()> {
        for (kind, asked, known) in [("suite", &self.suite, suites), ("path", &self.path, paths)] {
            for name in asked {
                ensure!(
                    known.contains(&name.as_str()),
                    "there is no {kind} {name:?}; choose from {}",
                    known.join(", ")
                );
            }
        }
        Ok(())
    }

    pub fn wants_suite(&self, suite: &str) -> bool {
        passes(&self.suite, |asked| asked == suite)
    }

    pub fn wants_path(&self, path: &str) -> bool {
        passes(&self.path, |asked| asked == path)
    }

    pub fn wants_who(&self, who: &str) -> bool {
        let who = who.to_lowercase();
        passes(&self.who, |asked| asked.strip_prefix('=').map_or(who.contains(asked), |whole| who == whole))
    }

    pub fn wants_cell(&self, name: &str) -> bool {
        passes(&self.cell, |asked| name.to_lowercase().contains(asked))
    }
}

fn passes(filter: &[String], matches: impl Fn(&str) -> bool) -> bool {
    filter.is_empty() || filter.iter().any(|asked| matches(asked))
}

fn plain(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "it is empty");
    Ok(text.trim().to_lowercase())
}

fn region(text: &str) -> Result<usize> {
    let bytes = parse_size(text)?;
    ensure!(bytes >= 1 << 20, "it must be at least 1MiB");
    Ok(bytes)
}
