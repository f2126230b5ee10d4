//! How a run stands against the project's targets. A target whose cells did not run is left out.

use super::{amount, times};
use crate::results::{Cell, Role, Unit};
use std::collections::BTreeMap;

const KV_SPEED_UP: f64 = 2.5;
/// The most that Farside may take, as a multiple of a peer's figure.
const BEHIND: f64 = 1.05;
/// The most that ten times the work may cost.
const GROWTH: f64 = 12.0;
const NOTIFICATION_MICROS: f64 = 1000.0;

pub fn targets(cells: &[Cell]) -> String {
    let parts = [kv(cells), behind(cells), scaling(cells), notification(cells), variants(cells)];
    let text: String = parts.into_iter().flatten().collect();
    if text.is_empty() { text } else { format!("\n## Targets\n\n{text}") }
}

fn kv(cells: &[Cell]) -> Option<String> {
    let cells = cells.iter().filter(|cell| cell.suite == "kv" && ["alloc", "tcp"].contains(&cell.path.as_str()));
    let timed = cells.filter(|cell| cell.unit == Unit::Micros);
    let [ours, limit] = [Role::Farside, Role::Limit]
        .map(|role| Vec::from_iter(timed.clone().filter_map(|cell| cell.ratio(Role::Peer, role))));
    let mean = geometric_mean(&ours)?;
    let claim = format!("KV batches on `alloc` memory and TCP are at least {KV_SPEED_UP}x the best peer");
    let mut details = vec![format!("Farside: {mean:.2}x, the geometric mean of {} cells", ours.len())];
    details.extend(geometric_mean(&limit).map(|mean| format!("the limit: {mean:.2}x, of {} cells", limit.len())));
    Some(verdict(mean >= KV_SPEED_UP, &claim, details))
}

fn behind(cells: &[Cell]) -> Option<String> {
    let lag = |cell: &Cell| {
        let (ratio, (peer, _)) = (cell.ratio(Role::Farside, Role::Peer)?, cell.best(Role::Peer)?);
        Some((ratio, format!("{}: {ratio:.2}x the figure of {}", cell.label(), peer.who)))
    };
    let all = worst_first(cells.iter().filter_map(lag))?;
    let claim = format!("none of {} cells is more than {:.0}% behind a peer", all.len(), 100.0 * (BEHIND - 1.0));
    Some(verdict(
        all[0].0 <= BEHIND,
        &claim,
        all.into_iter().filter(|(ratio, _)| *ratio > BEHIND).map(|(_, line)| line),
    ))
}

fn scaling(cells: &[Cell]) -> Option<String> {
    let cells = cells.iter().filter(|cell| cell.suite == "scaling");
    let growth = |large: &Cell| {
        let label = large.label();
        let what = label.strip_suffix(", 10x")?;
        let small = cells.clone().find(|cell| cell.label().strip_suffix(", 1x") == Some(what))?;
        let ratio = large.best(Role::Farside)?.1 / small.best(Role::Farside)?.1;
        ratio.is_finite().then(|| (ratio, format!("{what}: {ratio:.1}x")))
    };
    let all = worst_first(cells.clone().filter_map(growth))?;
    let claim = format!("ten times as much costs at most {GROWTH} times as much");
    Some(verdict(all[0].0 <= GROWTH, &claim, all.into_iter().map(|(_, line)| line)))
}

fn notification(cells: &[Cell]) -> Option<String> {
    let wait = |cell: &Cell| {
        let (_, micros) = cell.best(Role::Farside)?;
        Some((micros, format!("{}: {}", cell.label(), amount(micros, cell.unit))))
    };
    let all =
        worst_first(cells.iter().filter(|cell| cell.name.starts_with("notification behind 1 GiB")).filter_map(wait))?;
    let claim = "a notification passes a transfer of 1 GiB within 1 ms";
    Some(verdict(all[0].0 <= NOTIFICATION_MICROS, claim, all.into_iter().map(|(_, line)| line)))
}

fn variants(cells: &[Cell]) -> Option<String> {
    let mut variants: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for cell in cells.iter().filter(|cell| cell.unit == Unit::Micros) {
        for entry in cell.entries.iter().filter(|entry| entry.role == Role::Variant) {
            let ratio = entry.median().zip(cell.best(Role::Farside)).map(|(theirs, (_, ours))| theirs / ours);
            variants.entry(&entry.who).or_default().extend(ratio.map(|ratio| (ratio, cell.label())));
        }
    }
    let line = |(who, ratios): (_, Vec<_>)| {
        let all = worst_first(ratios.into_iter())?;
        let mean = times(geometric_mean(&Vec::from_iter(all.iter().map(|(ratio, _)| *ratio))));
        Some(format!("  - {who}: {mean} over {} cells; at worst {:.2}x ({})\n", all.len(), all[0].0, all[0].1))
    };
    let lines: String = variants.into_iter().filter_map(line).collect();
    (!lines.is_empty()).then(|| format!("- Farside's other ways, as a multiple of its default's time:\n{lines}"))
}

fn verdict(met: bool, claim: &str, details: impl IntoIterator<Item = String>) -> String {
    let details: String = details.into_iter().map(|detail| format!("  - {detail}\n")).collect();
    format!("- **{}:** {claim}.\n{details}", if met { "Met" } else { "Missed" })
}

/// `None` if there are none.
fn worst_first(lines: impl Iterator<Item = (f64, String)>) -> Option<Vec<(f64, String)>> {
    let mut lines = Vec::from_iter(lines);
    lines.sort_by(|a, b| b.0.total_cmp(&a.0));
    (!lines.is_empty()).then_some(lines)
}

fn geometric_mean(ratios: &[f64]) -> Option<f64> {
    (!ratios.is_empty()).then(|| (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp())
}
