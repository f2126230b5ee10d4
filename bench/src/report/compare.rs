//! What changed between two runs.
//!
//! The machine drifts, and that moves Farside's own figure. It moves the peers' too, so the speed-up is steadier.

use super::{Columns, amount, times};
use crate::results::{Cell, Role, Run};

/// A smaller change is never marked, however close the rounds were.
const LEAST_CHANGE: f64 = 1.02;

const COLUMNS: Columns<7> = Columns([
    ("", 64),
    ("old", 9),
    ("new", 9),
    ("change", 12),
    ("old speed-up", 12),
    ("new speed-up", 12),
    ("change", 12),
]);

pub fn compare(old: &Run, new: &Run) -> String {
    let mut text = String::new();
    for (age, run) in [("Old", old), ("New", new)] {
        text += &format!("- {age}: {}, {}, on {}, with seed {}\n", run.commit, run.date, run.cpu, run.options.seed);
    }
    if old.options.seed != new.options.seed {
        text += "- The seeds differ, so the cells marked * had other shapes. Give --seed to repeat a run's shapes.\n";
    }
    if old.options.region != new.options.region {
        text += "- The sizes of the regions differ.\n";
    }
    let pairs = Vec::from_iter(new.cells.iter().filter_map(|cell| Some((counterpart(old, cell)?, cell))));
    text += &format!("\n{}", COLUMNS.head());
    text.extend(pairs.iter().map(|(old, new)| line(old, new)));
    text += "\n`better` and `worse` mark a change beyond the spread of the rounds.\n";
    for (age, run) in [("old", old), ("new", new)].into_iter().filter(|(_, run)| run.cells.len() > pairs.len()) {
        text += &format!("Only the {age} run has {} more.\n", run.cells.len() - pairs.len());
    }
    text
}

fn counterpart<'a>(run: &'a Run, cell: &Cell) -> Option<&'a Cell> {
    run.cells.iter().find(|other| other.label() == cell.label() && other.unit == cell.unit)
}

fn line(old: &Cell, new: &Cell) -> String {
    let ours = |cell: &Cell| cell.best(Role::Farside).map(|(_, median)| amount(median, cell.unit)).unwrap_or_default();
    let speed_up = |cell: &Cell| times(cell.ratio(Role::Peer, Role::Farside));
    let changed = |of: fn(&Cell) -> Option<Spread>, up, down| Some(of(old)?.change(&of(new)?, up, down));
    COLUMNS.line([
        new.label() + if old.drawn == new.drawn { "" } else { " *" },
        ours(old),
        ours(new),
        changed(Spread::of_farside, "worse", "better").unwrap_or_default(),
        speed_up(old),
        speed_up(new),
        changed(Spread::of_speed_up, "better", "worse").unwrap_or_default(),
    ])
}

/// A figure, and what it was in each round.
struct Spread {
    middle: f64,
    rounds: Vec<f64>,
}

impl Spread {
    fn of_farside(cell: &Cell) -> Option<Self> {
        cell.best(Role::Farside).map(|(entry, middle)| Self { middle, rounds: entry.samples.clone() })
    }

    fn of_speed_up(cell: &Cell) -> Option<Self> {
        let rounds = cell.best(Role::Peer)?.0.samples.iter().zip(&cell.best(Role::Farside)?.0.samples);
        let rounds = rounds.map(|(theirs, ours)| theirs / ours).collect();
        Some(Self { middle: cell.ratio(Role::Peer, Role::Farside)?, rounds })
    }

    /// The change to `new`, with the word for a clear rise or fall.
    fn change(&self, new: &Self, up: &str, down: &str) -> String {
        let word = match (new.is_above(self), self.is_above(new)) {
            (true, _) => up,
            (_, true) => down,
            _ => "",
        };
        let percent = 100.0 * (new.middle / self.middle - 1.0);
        if percent.is_finite() { format!("{percent:+.0}% {word}") } else { word.into() }
    }

    /// Whether its every round is above all of `other`'s. A single round has no spread to go by.
    fn is_above(&self, other: &Self) -> bool {
        let apart = self.rounds.iter().all(|ours| other.rounds.iter().all(|theirs| ours > theirs));
        apart && self.rounds.len().min(other.rounds.len()) > 1 && self.middle > LEAST_CHANGE * other.middle
    }
}
