//! The results: as tables that grow a row at a time, or as JSON at the end.

use super::{
    options::{Memory, Op, Options},
    small::{Message, PAGE, WINDOW},
    timing::Percentiles,
    workload::Shape,
};
use crate::{
    say,
    units::{figure, size},
};
use anyhow::Result;
use farside::Path;
use serde::Serialize;
use serde_json::json;
use std::{
    fmt,
    io::{self, IsTerminal, Write},
};

/// One result. It exists only once it has been verified.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Row {
    Batch(BatchRow),
    Message(MessageRow),
    Grant(GrantRow),
}

#[derive(Serialize)]
pub struct BatchRow {
    pub op: Op,
    pub memory: Memory,
    #[serde(flatten)]
    pub shape: Shape,
    pub us_per_batch: f64,
    pub gb_per_s: f64,
    pub latency_us: Percentiles,
    pub cpu_ms_per_gb: f64,
    /// How many were timed.
    pub batches: u64,
}

#[derive(Serialize)]
pub struct MessageRow {
    pub op: Message,
    pub memory: Memory,
    pub latency_us: Percentiles,
    pub per_s: f64,
}

#[derive(Serialize)]
pub struct GrantRow {
    pub pages: usize,
    pub us_per_grant: f64,
    pub latency_us: Percentiles,
}

impl Row {
    /// The title of its table, and of each column.
    fn heading(&self) -> String {
        match self {
            Self::Batch(row) => {
                line(&format!("Batches, {} memory", row.memory), ["GB/s", "µs/batch", "p50 µs", "p99 µs", "CPU ms/GB"])
            }
            Self::Message(row) => {
                let columns = ["million/s", "p50 µs", "p99 µs", "p99.9 µs"];
                line(&format!("Messages, {} memory", row.memory), columns) + &format!("  (rate: {WINDOW} in flight)")
            }
            Self::Grant(_) => line("Grants, made and revoked", ["µs/grant", "p50 µs", "p99 µs"]),
        }
    }

    fn line(&self) -> String {
        match self {
            Self::Batch(BatchRow { op, shape, gb_per_s, us_per_batch, latency_us, cpu_ms_per_gb, .. }) => {
                let figures = [*gb_per_s, *us_per_batch, latency_us.p50, latency_us.p99, *cpu_ms_per_gb];
                line(&format!("  {op:5} {shape}"), figures.map(figure))
            }
            Self::Message(MessageRow { op, latency_us, per_s, .. }) => {
                line(&format!("  {op}"), [per_s / 1e6, latency_us.p50, latency_us.p99, latency_us.p999].map(figure))
            }
            Self::Grant(GrantRow { pages, us_per_grant, latency_us }) => {
                let figures = [*us_per_grant, latency_us.p50, latency_us.p99];
                line(&format!("  {pages} x {}", size(PAGE)), figures.map(figure))
            }
        }
    }
}

fn line(label: &str, cells: impl IntoIterator<Item = impl fmt::Display>) -> String {
    cells.into_iter().fold(format!("{label:32}"), |line, cell| format!("{line} {cell:>9}"))
}

pub struct Report<'a> {
    options: &'a Options,
    path: Path,
    region: usize,
    rows: Vec<Row>,
}

impl<'a> Report<'a> {
    pub fn start(options: &'a Options, path: Path, region: usize) -> Result<Self> {
        if !options.json {
            let rails = path.rails.iter().map(|rail| format!("{} to {}", rail.device, rail.peer_device));
            let target = path.socket.map_or("a process on this host".into(), |socket| socket.to_string());
            say!("Provider  {} ({})", path.provider, rails.collect::<Vec<_>>().join(", "))?;
            if options.provider.is_none() {
                path.passed_over.iter().try_for_each(|other| say!("          {other}"))?;
            }
            say!("Target    {target}")?;
            say!("Regions   {} on each side", size(region))?;
            let copying = options.copy_threads.map(|count| format!(", and {count} more to copy"));
            say!("Threads   {}{}", options.threads, copying.unwrap_or_default())?;
        }
        Ok(Self { options, path, region, rows: Vec::new() })
    }

    /// Shows what is under way on a terminal, in place of what was shown last.
    pub fn progress(&self, text: fmt::Arguments<'_>) {
        if io::stderr().is_terminal() {
            let _ = io::stderr().write_all(format!("\r\x1b[K{text}").as_bytes());
        }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        self.progress(format_args!(""));
        if !self.options.json {
            if self.rows.last().map(Row::heading) != Some(row.heading()) {
                say!("\n{}", row.heading())?;
            }
            say!("{}", row.line())?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.progress(format_args!(""));
        let rows = |wanted: fn(&&Row) -> bool| self.rows.iter().filter(wanted).collect::<Vec<_>>();
        if self.options.json {
            let document = json!({
                "version": env!("CARGO_PKG_VERSION"),
                "path": self.path,
                "region_bytes": self.region,
                "threads": self.options.threads,
                "copy_threads": self.options.copy_threads,
                "verified": true,
                "batches": rows(|row| matches!(row, Row::Batch(_))),
                "messages": rows(|row| matches!(row, Row::Message(_))),
                "grants": rows(|row| matches!(row, Row::Grant(_))),
            });
            say!("{document:#}")?;
        } else if !rows(|row| !matches!(row, Row::Grant(_))).is_empty() {
            say!("\nVerified: the data of every row arrived intact, and so did every notification.")?;
        }
        Ok(())
    }
}

impl Drop for Report<'_> {
    /// Leaves the line clear for an error.
    fn drop(&mut self) {
        self.progress(format_args!(""));
    }
}
