//! Regions that reuse addresses, overlap, or are many.

use crate::{Outcome, bed::*, child::alone, machine::Census};
use farside::{Engine, ErrorKind, Memory, MemoryKind, Region};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use std::{ptr::NonNull, sync::Arc};

crate::cases![
    new_mapping_at_an_old_address_gives_the_new_bytes,
    overlapping_regions_are_released_in_any_order,
    tens_of_thousands_of_regions_come_and_go,
];

/// Registers `len` bytes at `offset` in `memory`.
fn part(engine: &Engine, memory: &Arc<Memory>, offset: usize, len: usize) -> Region {
    memory.check_range("registration", offset, len).unwrap();
    let start = NonNull::new(memory.as_ptr().wrapping_add(offset)).unwrap();
    // SAFETY: the range is within `memory`, which yields no references.
    engine.register(unsafe { Memory::borrowed(start, len, MemoryKind::Host, true, memory.clone()) }).unwrap()
}

fn new_mapping_at_an_old_address_gives_the_new_bytes(bed: &Bed) -> Outcome {
    const MOST: usize = 100_000;
    let (pair, mut rng) = (bed.pair(), fastrand::Rng::with_seed(7));
    let arena = Arc::new(Memory::private(MOST).unwrap());
    let (spared, mut old) = (region(&pair.engine, Kind::User, MOST, 1), Vec::new());
    pair.far.connect(&pair.engine);
    pair.far.region(Kind::User, 2 * MOST, 0);
    for seed in 2..bed.count(200, 1000) as u64 + 2 {
        let len = rng.usize(1..=MOST);
        // A fixed mapping unmaps what was there, and leaves no moment in which another thread could take the address.
        for (len, access) in [(MOST, ProtFlags::empty()), (len, ProtFlags::READ | ProtFlags::WRITE)] {
            // SAFETY: the arena is ours, its last region is closed, and only the accessible part is used.
            unsafe { mmap_anonymous(arena.as_ptr().cast(), len, access, MapFlags::PRIVATE | MapFlags::FIXED) }.unwrap();
        }
        let fresh = part(&pair.engine, &arena, 0, len);
        fresh.write(0, &pattern(len, seed)).unwrap();
        let descriptors = (spared.descriptor(), std::mem::replace(&mut old, fresh.descriptor()), fresh.descriptor());
        pair.far.call((descriptors, len, seed), |side, ((spared, old, fresh), len, seed)| {
            let (peer, sink) = (&side.peers[0], &side.regions[0]);
            let read = |descriptor, at, len| peer.read(sink, at, &peer.region(descriptor)?, 0, len, None);
            sink.write(0, &pattern(2 * MOST, 0)).unwrap();
            let bystander = read(spared, MOST, MOST);
            let stale = (!old.is_empty()).then(|| read(old, 0, 1));
            finish(read(fresh, 0, len)).unwrap();
            stale.map(|stale| assert_fails(finish(stale), ErrorKind::Stale, &["\"near\""]));
            finish(bystander).unwrap();
            assert_same(&contents(sink), &[pattern(len, seed), pattern(MOST - len, 0), pattern(MOST, 1)].concat());
        });
        fresh.close().unwrap();
    }
    Ok(())
}

fn overlapping_regions_are_released_in_any_order(bed: &Bed) -> Outcome {
    /// A buffer twice, a part of it, and a range that straddles its end.
    const RANGES: [(usize, usize); 4] = [(0, 20_000), (0, 20_000), (5000, 3001), (19_000, 9000)];
    let (pair, memory) = (bed.pair(), Arc::new(Memory::from(pattern(28_000, 0))));
    let (number, scratch) = pair.remote(Kind::User, 20_000, 0);
    pair.far.connect(&pair.engine);
    // Each number picks its order as the digits of a factorial base do.
    for (order, seed) in (0..24).step_by(if bed.is_slow() { 5 } else { 1 }).map(|order| (order, order as u64 + 1)) {
        let register = |(offset, len)| (offset, part(&pair.engine, &memory, offset, len));
        let (mut left, mut digits) = (RANGES.map(register).to_vec(), order);
        while !left.is_empty() {
            let bytes = pattern(memory.len(), 4 * seed + left.len() as u64);
            for (offset, region) in &left {
                // The bytes go out with the region as a source, and come back with it as a target.
                memory.write(0, &bytes).unwrap();
                finish(pair.peer.write(region, 0, &scratch, 0, region.len(), None)).unwrap();
                memory.write(0, &pattern(memory.len(), 0)).unwrap();
                pair.far.call((number, region.descriptor()), |side, (number, descriptor)| {
                    let remote = side.peers[0].region(descriptor).unwrap();
                    finish(side.peers[0].write(&side.regions[number], 0, &remote, 0, remote.len(), None)).unwrap();
                });
                assert_same(&contents(region), &bytes[*offset..][..region.len()]);
            }
            let choices = left.len();
            left.remove(digits % choices).1.close().unwrap();
            digits /= choices;
            eventually("the region lets its memory go", || Arc::strong_count(&memory) == 1 + left.len());
        }
    }
    Ok(())
}

fn tens_of_thousands_of_regions_come_and_go(bed: &Bed) -> Outcome {
    const LEN: usize = 64;
    alone(bed, |bed| {
        let (pair, count) = (bed.pair(), if bed.is_slow() { 400 } else { bed.count(20_000, 50_000) });
        pair.assert_works(1 << 20);
        let before = Census::take();
        let kind = |number: usize| if number.is_multiple_of(16) { Kind::Library } else { Kind::User };
        let kinds: Vec<Kind> = (0..count).map(kind).collect();
        let descriptors: Vec<Vec<u8>> = pair.far.call(kinds.clone(), |side, kinds| {
            side.regions = kinds.into_iter().map(|kind| region(&side.engine, kind, LEN, 0)).collect();
            side.regions.iter().map(Region::descriptor).collect()
        });
        let locals: Vec<_> = (1..).zip(kinds).map(|(seed, kind)| region(&pair.engine, kind, LEN, seed)).collect();
        let remotes: Vec<_> = descriptors.iter().map(|descriptor| pair.peer.region(descriptor).unwrap()).collect();
        let (mine, theirs) = (pair.engine.pages(&locals, 32).unwrap(), pair.peer.pages(&remotes, 32).unwrap());
        finish(pair.peer.write_pages(&mine, 0, &theirs, 0, None)).unwrap();
        let write = |(local, remote)| pair.peer.write(local, 32, remote, 32, 32, None);
        let transfers: Vec<_> = locals.iter().zip(&remotes).map(write).collect();
        transfers.into_iter().for_each(|transfer| finish(transfer).unwrap());
        pair.far.call((), |side, ()| {
            let regions = (1..).zip(side.regions.drain(..));
            regions.for_each(|(seed, region)| assert_same(&contents(&region), &pattern(LEN, seed)));
        });
        assert_stale(finish(pair.peer.write_pages(&mine, 0, &theirs, 0, None)));
        drop((mine, theirs, locals, remotes));
        // Small transfers may have opened one more link.
        Census { descriptors: before.descriptors + 4, shared_mappings: before.shared_mappings + 4, ..before }
            .await_return();
        Ok(())
    })
}
