//! What a run measured. This is also the form of its JSON.

use serde::{Deserialize, Serialize};

/// One thing that was timed, with everyone who tried it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cell {
    /// Such as `kv`, `shapes` or `shmem`.
    pub suite: String,
    /// Such as `alloc` or `tcp`.
    pub path: String,
    /// What is the same in every run, whatever the seed: `write 4096 x 4 KiB`, or `read odd sizes, small`.
    pub name: String,
    /// What the seed made of it, if anything: `3121 x 5003 B`.
    pub drawn: Option<String>,
    pub unit: Unit,
    /// For a batch.
    pub batch: Option<Batch>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batch {
    pub write: bool,
    /// The mean of the entries' sizes.
    pub block_bytes: u64,
    pub bytes: u64,
}

/// Less is better in every unit.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Micros,
    Bytes,
    CpuMillisPerGb,
}

/// One contender's figures in one cell.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// With its configuration, where it has several: `ucx`, or `nixl, no error handling`.
    pub who: String,
    pub role: Role,
    /// One for each round. Contenders take turns within a round.
    pub samples: Vec<f64>,
    /// Why there are no samples.
    pub absent: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Farside with default settings, through the suite's own interface. A cell has one.
    Farside,
    /// Farside in another way: through Python or C, through grants, on one thread.
    Variant,
    Peer,
    /// A bare program that shows what the machine allows.
    Limit,
}

impl Entry {
    pub fn median(&self) -> Option<f64> {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        let (low, high) = (sorted.get(sorted.len().checked_sub(1)? / 2)?, sorted[sorted.len() / 2]);
        Some(f64::midpoint(*low, high))
    }
}
