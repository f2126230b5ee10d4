//! `cargo xtask test-matrix`. `docs/testing.md` is its manual, and `rows.rs` says what it runs.

mod needs;
mod report;
mod rows;
mod runner;
mod step;

use anyhow::{Result, ensure};
pub use needs::Need;
use report::Outcome;
use rows::Row;
use runner::Runner;
use std::{collections::BTreeMap, env, iter, num::NonZero, process::ExitCode, sync::Mutex, thread};
pub use step::Step;

#[derive(clap::Args)]
pub struct Options {
    /// First install what the rows need: Debian packages, libfabric 2.6 and the Soft-RoCE guest
    #[arg(long)]
    install: bool,
    /// How many rows to run at once
    #[arg(long, short, default_value = "1", value_name = "COUNT")]
    jobs: NonZero<usize>,
    /// List the rows, and run nothing
    #[arg(long)]
    list: bool,
    /// Rows, or groups of them: `ofi` stands for every row that starts with `ofi-` [default: all]
    #[arg(value_name = "ROW")]
    rows: Vec<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let rows = select(rows::all()?, &options.rows)?;
    if options.list {
        rows.iter().for_each(|row| println!("{:22}{}", row.name, row.about));
        return Ok(ExitCode::SUCCESS);
    }
    if options.install {
        needs::install(&rows.iter().flat_map(|row| row.needs.iter().copied()).collect())?;
    }
    let may_skip = !env::var("CI").is_ok_and(|ci| ci.eq_ignore_ascii_case("true") || ci == "1");
    let (runner, queue) = (Runner::new()?, Mutex::new(rows.iter().enumerate()));
    // The first rows take turns at cargo's lock, and the last ones are the longest. So a second worker starts there.
    let next = |worker| {
        let mut queue = queue.lock().ok()?;
        let (index, row) = if worker == 1 { queue.next_back() } else { queue.next() }?;
        println!("[{}/{}] {}: {}", rows.len() - queue.len(), rows.len(), row.name, row.about);
        Some((index, row))
    };
    let run_row = |(index, row): (usize, &Row)| {
        let outcome = match row.needs.iter().find_map(|need| need.missing()) {
            Some(reason) => Ok(Outcome::not_run(&row.name, &reason, may_skip)),
            None => runner.run(row),
        };
        (index, outcome)
    };
    let work = |worker| iter::from_fn(|| next(worker)).map(run_row).collect::<Vec<_>>();
    let outcomes: BTreeMap<_, _> = thread::scope(|scope| {
        let workers: Vec<_> =
            (0..options.jobs.get().min(rows.len())).map(|worker| scope.spawn(move || work(worker))).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker does not panic")).collect()
    });
    let outcomes = outcomes.into_values().collect::<Result<Vec<_>>>()?;
    print!("\n{}", report::table(&outcomes));
    Ok(if outcomes.iter().any(Outcome::has_failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn select(mut rows: Vec<Row>, wanted: &[String]) -> Result<Vec<Row>> {
    let words = wanted.iter().flat_map(|words| words.split([',', ' '])).filter(|word| !word.is_empty());
    let wanted: Vec<String> = words.map(str::to_lowercase).collect();
    let matches = |row: &Row, word: &String| row.name == *word || row.name.starts_with(&format!("{word}-"));
    for word in &wanted {
        let names: Vec<&str> = rows.iter().map(|row| row.name.as_str()).collect();
        ensure!(
            rows.iter().any(|row| matches(row, word)),
            "there is no row {word:?}; choose from {}",
            names.join(", ")
        );
    }
    rows.retain(|row| wanted.is_empty() || wanted.iter().any(|word| matches(row, word)));
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(wanted: &[&str]) -> Result<Vec<String>> {
        let wanted: Vec<String> = wanted.iter().map(|&word| word.into()).collect();
        Ok(select(rows::all()?, &wanted)?.into_iter().map(|row| row.name).collect())
    }

    #[test]
    fn rows_are_chosen_by_name_or_group() {
        assert_eq!(names(&["TCP", "shm,tcp"]).unwrap(), ["shm", "tcp"]);
        assert_eq!(names(&["features"]).unwrap().len(), 9);
        assert!(names(&["sh"]).unwrap_err().to_string().contains("no row \"sh\"; choose from"));
    }

    #[test]
    fn the_manual_lists_every_row() {
        let manual = include_str!("../../docs/testing.md");
        for name in names(&[]).unwrap() {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
