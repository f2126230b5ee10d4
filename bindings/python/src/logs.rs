//! Log records, written to a pipe that `_logs.py` reads. Writing takes no lock and never blocks.
//!
//! A record is its `logging` level as one byte, its text, and a zero.

use pyo3::prelude::*;
use std::{
    io::{self, Write},
    os::fd::{BorrowedFd, RawFd},
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// Relaxed: the number is all that it publishes.
static PIPE: AtomicI32 = AtomicI32::new(-1);

/// Sends records to `pipe`, which does not block and stays open until it is replaced; or with -1, nowhere.
#[pyfunction]
pub fn log_to(pipe: RawFd) {
    PIPE.store(pipe, Relaxed);
    if pipe >= 0 {
        let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false).with_ansi(false);
        // A forked child has its parent's subscriber already.
        let _ = tracing::subscriber::set_global_default(
            format.with_max_level(Level::DEBUG).with_writer(Record(0)).finish(),
        );
    }
}

/// Has the reader run, by an empty record.
pub fn wake_reader() {
    send(&[0]);
}

fn send(record: &[u8]) {
    let pipe = PIPE.load(Relaxed);
    if pipe >= 0 {
        // SAFETY: the pipe is closed only in a forked child, before that has another thread.
        let pipe = unsafe { BorrowedFd::borrow_raw(pipe) };
        // A full pipe loses the record, since an engine must not wait for Python.
        let _ = rustix::io::write(pipe, record);
    }
}

/// Writes records of one level.
struct Record(u8);

impl MakeWriter<'_> for Record {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(10)
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> Self {
        match *metadata.level() {
            Level::ERROR => Self(40),
            Level::WARN => Self(30),
            Level::INFO => Self(20),
            _ => self.make_writer(),
        }
    }
}

impl Write for Record {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A write of up to `PIPE_BUF` goes in whole or not at all.
        let text = line.trim_ascii().iter().copied().filter(|byte| *byte != 0).take(rustix::pipe::PIPE_BUF - 2);
        send(&[self.0].into_iter().chain(text).chain([0]).collect::<Vec<u8>>());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
