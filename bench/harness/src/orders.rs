//! What the benchmark tells a contender's processes, and what they answer: a line of JSON each way.

use crate::shape::Shape;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    time::Duration,
};

/// Each is answered by the type that it names.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// [`Opened`]. Always the first.
    Open(Opening),
    /// `Duration`: how long it took to connect to the processes with these cards.
    Connect(Vec<Vec<u8>>),
    /// `()`, once every page of each peer's region has been written, if true; and the peers have done the same.
    Touch(bool),
    /// `()`, once the sources of the first step of that seed hold a pattern.
    Stamp(Load, u64),
    /// `Option<u64>`: the first block among that step's destinations that does not hold the pattern.
    Check(Load, u64),
    /// [`Report`], once every process has done its part.
    Turn(Turn),
}

/// How a process starts.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// Its IPv4 address.
    pub host: String,
    /// 0 for the initiator, and from 1 for its targets.
    pub rank: usize,
    /// The file of the [`Board`](crate::Board).
    pub board: PathBuf,
    /// Whether the library allocates the region.
    pub allocates: bool,
    /// What the processes have in common.
    pub stage: Stage,
}

/// What is fixed for as long as a contender's processes run.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// The size of each process's region.
    pub region: u64,
    /// The most threads that start batches.
    pub lanes: u64,
    /// The number of targets.
    pub targets: usize,
    /// Whether the kernel may give huge pages.
    pub huge_pages: bool,
}

/// A process that has started.
#[derive(Serialize, Deserialize)]
pub struct Opened {
    /// Of the library.
    pub version: String,
    /// What peers need to reach it.
    pub card: Vec<u8>,
    /// Whether it has a fetch-add.
    pub atomics: bool,
    /// The time to start the library.
    pub open: Duration,
    /// The time to register the region, or to allocate it and touch each page.
    pub enroll: Duration,
}

/// What is done over and over. In a step, each lane starts `flight` batches to each target and waits for them all.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    /// Of each batch.
    pub shape: Shape,
    /// Or else read.
    pub write: bool,
    /// Whether a notification follows each batch.
    pub notify: bool,
    /// Threads that take steps.
    pub lanes: u64,
    /// Batches to each target in a step.
    pub flight: u64,
    /// The targets that take part.
    pub targets: usize,
    /// Whether the one target takes steps too.
    pub both_ways: bool,
    /// What is timed.
    pub method: Method,
}

/// What is timed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Method {
    /// Steps over fresh blocks, until they are done and their notifications are with the targets.
    Cold,
    /// Steps over the same blocks, which their sender has just written, until their receiver has read them.
    Hot,
    /// One fetch-add at a time.
    FetchAdd,
    /// A notification that follows this much idling, until the target's program has it.
    Latency(Duration),
    /// As `Latency`, for notifications that another thread sends during a step.
    Beside,
    /// As `Latency`, but from the start of a step, for a notification that is sent once that call returns.
    Behind,
}

/// One contender's time with the machine.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Turn {
    /// What it does.
    pub load: Load,
    /// Of the blocks.
    pub seed: u64,
    /// At least one step is taken. With 0, just one is.
    pub duration: Duration,
}

/// What a process saw of a turn. Times are in microseconds.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// For each step of one lane, over the number of lanes.
    pub mean: f64,
    /// For the methods that time notifications.
    pub median: f64,
    /// As `median`.
    pub p99: f64,
    /// Those that it wrote or read, warming up included.
    pub bytes: u64,
    /// User and system time, less what went into drawing blocks.
    pub cpu: Duration,
}

/// One end of the socket that orders and answers travel on.
pub struct Line(BufReader<UnixStream>);

impl Line {
    /// Takes over `socket`.
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    /// Sends one message.
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    /// The next message, or `None` if the other end has gone.
    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Option<Duration>) -> Result<Option<T>> {
        self.0.get_ref().set_read_timeout(timeout)?;
        let line = (&mut self.0).lines().next().transpose().ok().context("no answer came")?;
        Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
    }
}
