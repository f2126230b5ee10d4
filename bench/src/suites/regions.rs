//! Every step of a region's life, for some regions and for ten times as many. Both engines are in this process.
//!
//! The smaller count runs in ten pairs of engines, and the larger in one. Both then touch as much memory, so their
//! ratio shows how the work grows, and not that the smaller fits in a cache.

use super::{
    contest::{Bench, Contender, Figure, mean_micros, timed},
    engine, random_bytes, region,
};
use anyhow::{Result, ensure};
use farside::{Grant, Region};
use std::time::Duration;

const PAGE: usize = 4096;
const LEN: usize = 4 * PAGE;
const STEPS: [&str; 9] = [
    "alloc or register",
    "peer.region",
    "pages",
    "first write_pages",
    "write_pages",
    "a grant of each",
    "revoke each",
    "grant and revoke pages of all",
    "close",
];

pub fn run(bench: &mut Bench<'_>) -> Result<()> {
    let (few, turn) = (bench.few(), bench.options.turn);
    let figures = STEPS.map(|step| Figure::time(format!("regions: {step}")).scaled(few));
    for path in ["alloc", "user", "tcp"] {
        let both = || {
            let pairs = life(path, 10, few, turn)?.into_iter().zip(life(path, 1, 10 * few, turn)?);
            Ok(Vec::from_iter(pairs.flat_map(<[f64; 2]>::from)))
        };
        bench.contest(path, figures.as_flattened(), [Contender::farside(both)])?;
    }
    Ok(())
}

/// The mean time of each of [`STEPS`], in that many pairs of engines that take each step in turn.
fn life(path: &str, pairs: usize, count: usize, turn: Duration) -> Result<[f64; STEPS.len()]> {
    let engines = each(0..pairs, |_| Ok((engine(path)?, engine(path)?)))?;
    let peers = each(&engines, |(near, far)| near.connect(far.address()))?;
    let (owned, make) = timed(|| each(&engines, |(_, far)| each(0..count, |_| region(far, path, LEN))))?;
    let import = |pair: usize| each(&owned[pair], |region| peers[pair].region(region.descriptor()));
    let (remote, import) = timed(|| each(0..pairs, import))?;
    // Private memory, which takes no descriptors, with other bytes in each region.
    let bytes = random_bytes(count + LEN);
    let sources = || bytes.windows(LEN).take(count);
    let local = each(&engines, |(near, _)| each(sources(), |bytes| near.register(bytes.to_vec())))?;

    let tables =
        |pair: usize| Ok((engines[pair].0.pages(&local[pair], PAGE)?, peers[pair].pages(&remote[pair], PAGE)?));
    let (pages, tables) = (mean_micros(turn, || each(0..pairs, tables))?, each(0..pairs, tables)?);
    let write = || {
        each(peers.iter().zip(&tables), |(peer, (mine, theirs))| {
            peer.write_pages(mine, [0, 2], theirs, [3, 1], None)?.wait()
        })
    };
    let (first, later) = (timed(write)?.1, mean_micros(turn, write)?);
    for (region, bytes) in owned.iter().flat_map(|owned| owned.iter().zip(sources())) {
        ensure!(region.to_vec(3 * PAGE, PAGE)? == bytes[..PAGE], "the wrong bytes arrived");
    }

    let (grants, grant) = timed(|| each(owned.iter().flatten(), |region| region.grant(0, PAGE)))?;
    let revoke = timed(|| grants.iter().try_for_each(Grant::revoke))?.1;
    let tables = each(engines.iter().zip(&owned), |((_, far), owned)| far.pages(owned, PAGE))?;
    let grant_pages = mean_micros(turn, || each(&tables, |table| table.grant([3, 1])?.revoke()))?;
    let close = timed(|| owned.iter().flatten().try_for_each(Region::close))?.1;
    Ok([make, import, pages, first, later, grant, revoke, grant_pages, close].map(|micros| micros / pairs as f64))
}

fn each<T, U>(
    items: impl IntoIterator<Item = T>,
    make: impl FnMut(T) -> farside::Result<U>,
) -> farside::Result<Vec<U>> {
    items.into_iter().map(make).collect()
}
