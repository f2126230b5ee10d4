//! Results for people: tables in Markdown that also read well on a terminal, and a plot.

mod compare;
mod plot;
mod table;
mod targets;
#[cfg(test)]
mod tests;

use crate::results::{Run, Unit};
use anyhow::{Context, Result};
pub use compare::compare;
use farside_cli::units::figure;
use std::{
    fs,
    io::{self, Write},
    path::Path,
};
pub use table::row;
pub use targets::targets;

/// Writes the table into `folder`, and the plot if the run has its cells.
pub fn write(run: &Run, folder: &Path) -> Result<()> {
    let files = [("results.md", Some(page(run))), ("throughput.svg", plot::throughput(&run.cells)?)];
    for (file, text) in files.into_iter().filter_map(|(name, text)| Some((folder.join(name), text?))) {
        fs::write(&file, text).with_context(|| format!("cannot write {file:?}"))?;
    }
    Ok(())
}

pub fn page(run: &Run) -> String {
    heading(run) + &table::all(&run.cells) + &targets(&run.cells)
}

pub fn heading(Run { date, commit, cpu, kernel, options, .. }: &Run) -> String {
    format!(
        "# Farside {commit}, {date}\n\n{cpu}, Linux {kernel}. Seed {}; medians of {} rounds; less is better.\n",
        options.seed, options.rounds
    )
}

/// Whoever reads our output may stop early, as `head` does. The run goes on, since its files hold everything.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// `value` in the largest multiple of its unit that leaves at least 1.
fn amount(value: f64, unit: Unit) -> String {
    let multiples: &[(f64, &str)] = match unit {
        Unit::Micros => &[(1e-3, "ns"), (1.0, "µs"), (1e3, "ms"), (1e6, "s")],
        Unit::Bytes => &[(1.0, "B"), (1024.0, "KiB"), (1024.0 * 1024.0, "MiB")],
        Unit::CpuMillisPerGb => &[(1.0, "ms/GB")],
        Unit::Count => return format!("{value}"),
    };
    let (size, name) = multiples.iter().rfind(|(size, _)| value >= *size).unwrap_or(&multiples[0]);
    format!("{} {name}", if value == 0.0 { "0".into() } else { figure(value / size) })
}

/// Empty if there is none.
fn times(ratio: Option<f64>) -> String {
    ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default()
}

/// The titles of a table's columns, and their widths.
struct Columns<const N: usize>([(&'static str, usize); N]);

impl<const N: usize> Columns<N> {
    fn head(&self) -> String {
        self.line(self.0.map(|(title, _)| title.into())) + &self.line(self.0.map(|(_, width)| "-".repeat(width.max(3))))
    }

    fn line(&self, texts: [String; N]) -> String {
        let field = |(text, (_, width)): (&String, (_, usize))| format!("| {:width$} ", text.replace(['|', '\n'], " "));
        texts.iter().zip(self.0).map(field).collect::<String>() + "|\n"
    }
}
