//! Every cell, with a table for each suite and path.

use super::{Columns, amount, times};
use crate::results::{Cell, Entry, Role};
use std::ptr;

const COLUMNS: Columns<6> =
    Columns([("", 52), ("Farside", 9), ("best peer", 24), ("speed-up", 8), ("of limit", 8), ("others", 0)]);

pub fn all(cells: &[Cell]) -> String {
    let mut sorted = Vec::from_iter(cells);
    sorted.sort_by_cached_key(|cell| cells.iter().position(|first| share_a_table(first, cell)));
    let before = std::iter::once(None).chain(sorted.iter().copied().map(Some));
    before.zip(&sorted).map(|(before, cell)| row(before, cell)).collect()
}

/// The line of `cell`, under a heading unless it goes on from `before`.
pub fn row(before: Option<&Cell>, cell: &Cell) -> String {
    let described = |entry: &Entry| match entry.median() {
        Some(median) => format!("{} {}", amount(median, cell.unit), entry.who),
        None => format!("no {} ({})", entry.who, entry.absent.as_deref().unwrap_or("no samples")),
    };
    let (ours, peer) = (cell.best(Role::Farside), cell.best(Role::Peer));
    let has_column = |entry: &Entry| [ours, peer].iter().flatten().any(|(shown, _)| ptr::eq(*shown, entry));
    let others = Vec::from_iter(cell.entries.iter().filter(|entry| !has_column(entry)).map(described));
    let line = COLUMNS.line([
        cell.drawn.as_ref().map_or(cell.name.clone(), |drawn| format!("{} ({drawn})", cell.name)),
        ours.map(|(_, median)| amount(median, cell.unit)).unwrap_or_default(),
        peer.map(|(entry, _)| described(entry)).unwrap_or_default(),
        times(cell.ratio(Role::Peer, Role::Farside)),
        times(cell.ratio(Role::Farside, Role::Limit)),
        others.join("; "),
    ]);
    if before.is_some_and(|before| share_a_table(before, cell)) {
        return line;
    }
    format!("\n## {}, {}\n\n{}{line}", cell.suite, cell.path, COLUMNS.head())
}

fn share_a_table(a: &Cell, b: &Cell) -> bool {
    (&a.suite, &a.path) == (&b.suite, &b.path)
}
