//! Every step of a region's life, for some regions and for ten times as many. Both engines are in this process.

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
            let pairs = life(path, few, turn)?.into_iter().zip(life(path, 10 * few, turn)?);
            Ok(Vec::from_iter(pairs.flat_map(<[f64; 2]>::from)))
        };
        bench.contest(path, figures.as_flattened(), [Contender::farside(both)])?;
    }
    Ok(())
}

/// The time of each of [`STEPS`].
fn life(path: &str, count: usize, turn: Duration) -> Result<[f64; STEPS.len()]> {
    let (near, far) = (engine(path)?, engine(path)?);
    let peer = near.connect(far.address())?;
    let (owned, make) = timed(|| each(0..count, |_| region(&far, path, LEN)))?;
    let (remote, import) = timed(|| each(&owned, |region| peer.region(region.descriptor())))?;
    // Private memory, which takes no descriptors, with other bytes in each region.
    let bytes = random_bytes(count + LEN);
    let local = each(bytes.windows(LEN).take(count), |bytes| near.register(bytes.to_vec()))?;

    let tables = || Ok::<_, farside::Error>((near.pages(&local, PAGE)?, peer.pages(&remote, PAGE)?));
    let (pages, (mine, theirs)) = (mean_micros(turn, tables)?, tables()?);
    let write = || peer.write_pages(&mine, [0, 2], &theirs, [3, 1], None)?.wait();
    let (first, later) = (timed(write)?.1, mean_micros(turn, write)?);
    for (region, bytes) in owned.iter().zip(bytes.windows(LEN)) {
        ensure!(region.to_vec(3 * PAGE, PAGE)? == bytes[..PAGE], "the wrong bytes arrived");
    }

    let (grants, grant) = timed(|| each(&owned, |region| region.grant(0, PAGE)))?;
    let revoke = timed(|| grants.iter().try_for_each(Grant::revoke))?.1;
    let table = far.pages(&owned, PAGE)?;
    let grant_pages = mean_micros(turn, || table.grant([3, 1])?.revoke())?;
    let close = timed(|| owned.iter().try_for_each(Region::close))?.1;
    Ok([make, import, pages, first, later, grant, revoke, grant_pages, close])
}

fn each<T, U>(
    items: impl IntoIterator<Item = T>,
    make: impl FnMut(T) -> farside::Result<U>,
) -> farside::Result<Vec<U>> {
    items.into_iter().map(make).collect()
}
