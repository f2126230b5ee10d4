//! Done means delivered, for batches of every shape.

use crate::{Outcome, bed::*};
use farside::Region;
use std::time::{Duration, Instant};

crate::cases![
    random_batches_match_a_plain_copy,
    pages_move_in_every_region,
    smallest_queue_and_message_change_only_speed,
    threads_share_the_shallowest_queue_and_collect_late,
    transfer_goes_on_while_nobody_calls,
    forgotten_transfer_keeps_its_region,
    lists_may_change_once_submitted,
    overlapping_entries_leave_one_of_their_values,
    extents_over_2_and_4_gib_move_whole,
    both_directions_at_once,
    engine_can_be_its_own_peer,
];

/// Entries whose destinations do not overlap, as (source, destination, size) lists.
fn random_batch(rng: &mut fastrand::Rng, len: usize) -> [Vec<usize>; 3] {
    let largest = [16, 300, 5000, 70_000, len / 2][rng.usize(..5)].min(len / 2);
    let (mut entries, mut from, mut to, most) = (Vec::new(), 0, 0, [1, 3, 100, 3000][rng.usize(..4)]);
    while entries.len() < most && to + 2 * largest <= len {
        let size = rng.usize(..=largest);
        from = if rng.bool() && from + size <= len { from } else { rng.usize(..=len - size) };
        to += if rng.bool() { 0 } else { rng.usize(..largest) };
        entries.push([from, to, size]);
        (from, to) = (from + size, to + size);
    }
    if rng.bool() {
        rng.shuffle(&mut entries);
    }
    [0, 1, 2].map(|list| entries.iter().map(|entry| entry[list]).collect())
}

fn check_random_batches(bed: &Bed, len: usize, rounds: usize) {
    let (pair, mut rng) = (bed.pair(), fastrand::Rng::with_seed(len as u64));
    for (near_kind, far_kind) in KINDS.into_iter().flat_map(|near| KINDS.map(|far| (near, far))) {
        let (local, (number, remote)) = (region(&pair.engine, near_kind, len, 1), pair.remote(far_kind, len, 2));
        let (mut near, mut far) = (pattern(len, 1), pattern(len, 2));
        for round in 0..rounds {
            let [from, to, sizes] = random_batch(&mut rng, len);
            let (source, destination) = if round % 2 == 0 {
                finish(pair.peer.write(&local, &from, &remote, &to, &sizes, None)).unwrap();
                (&near, &mut far)
            } else {
                finish(pair.peer.read(&local, &to, &remote, &from, &sizes, None)).unwrap();
                (&far, &mut near)
            };
            for entry in 0..sizes.len() {
                destination[to[entry]..][..sizes[entry]].copy_from_slice(&source[from[entry]..][..sizes[entry]]);
            }
            assert_same(&contents(&local), &near);
        }
        assert_same(&pair.far.contents(number), &far);
    }
}

fn random_batches_match_a_plain_copy(bed: &Bed) -> Outcome {
    check_random_batches(bed, bed.scale(8 << 20) + 13, 40);
    Ok(())
}

fn smallest_queue_and_message_change_only_speed(bed: &Bed) -> Outcome {
    for (depth, max_message) in [(1, 1000), (4, 333)] {
        let bed = Bed { queue_depth: Some(depth), max_message: Some(max_message), ..bed.clone() };
        check_random_batches(&bed, bed.scale(200_000), 6);
    }
    Ok(())
}

fn pages_move_in_every_region(bed: &Bed) -> Outcome {
    const PAGE: usize = 1000;
    let (pair, len) = (bed.pair(), 300 * PAGE + 7);
    let kind = |layer: u64| KINDS[layer as usize % 2];
    let locals: Vec<_> = (1..=5).map(|layer| region(&pair.engine, kind(layer), len, layer)).collect();
    let remotes: Vec<_> = (1..=5).map(|layer| pair.remote(kind(layer), len, 0).1).collect();
    let (mine, theirs) = (pair.engine.pages(&locals, PAGE).unwrap(), pair.peer.pages(&remotes, PAGE).unwrap());
    assert_eq!((mine.count(), theirs.count()), (300, 300));
    let mut places: Vec<u32> = (0..300).collect();
    fastrand::Rng::with_seed(3).shuffle(&mut places[..200]);
    finish(pair.peer.write_pages(&mine, 0..299, &theirs, &places[..299], "most")).unwrap();
    finish(pair.peer.write_pages(&mine, 299, &theirs, 299, "last")).unwrap();
    for (layer, local) in locals.iter().enumerate() {
        let (got, want) = (pair.far.contents(layer), pattern(len, layer as u64 + 1));
        for (page, place) in places.iter().enumerate() {
            assert_same(&got[*place as usize * PAGE..][..PAGE], &want[page * PAGE..][..PAGE]);
        }
        local.write(0, &vec![0; 300 * PAGE]).unwrap();
    }
    finish(pair.peer.read_pages(&mine, 0..300, &theirs, &places, None)).unwrap();
    (0..5).for_each(|layer| assert_same(&contents(&locals[layer]), &pattern(len, layer as u64 + 1)));
    assert_eq!(pair.far.notes(), [b"most", b"last"]);
    Ok(())
}

fn threads_share_the_shallowest_queue_and_collect_late(bed: &Bed) -> Outcome {
    let (pair, pieces) = (Bed { queue_depth: Some(1), ..bed.clone() }.pair(), bed.scale(100_000));
    let len = 4 * pieces * 16;
    let [source, sink] = [1, 0].map(|seed| region(&pair.engine, Kind::User, len, seed));
    let (number, remote) = pair.remote(Kind::User, len, 0);
    for writing in [true, false] {
        let (peer, source, sink, remote) = (&pair.peer, &source, &sink, &remote);
        let start = move |thread: usize| {
            let at: Vec<usize> = (0..pieces).map(|piece| (piece * 4 + thread) * 16).collect();
            if writing {
                peer.write(source, &at, remote, &at, 16, "")
            } else {
                peer.read(sink, &at, remote, &at, 16, "")
            }
        };
        let transfers = in_threads(4, start);
        pair.far.call((), |side, ()| (0..4).for_each(|_| drop(side.note())));
        transfers.into_iter().for_each(|transfer| finish(transfer).unwrap());
    }
    assert_same(&pair.far.contents(number), &pattern(len, 1));
    assert_same(&contents(&sink), &pattern(len, 1));
    assert!(pair.far.notes().is_empty());
    Ok(())
}

fn transfer_goes_on_while_nobody_calls(bed: &Bed) -> Outcome {
    let (pair, len) = (bed.pair(), bed.scale(48 << 20));
    let local = region(&pair.engine, Kind::User, len, 1);
    for kind in KINDS {
        let (number, remote) = pair.remote(kind, len, 0);
        let transfer = pair.peer.write(&local, 0, &remote, 0, len, "whole").unwrap();
        assert!(pair.far.call((number, len), |side, (number, len)| {
            side.note();
            contents(&side.regions[number]) == pattern(len, 1)
        }));
        let deadline = Instant::now() + PATIENCE;
        while !transfer.done() {
            assert!(Instant::now() < deadline);
        }
        transfer.wait_timeout(Duration::ZERO).unwrap();
    }
    Ok(())
}

fn forgotten_transfer_keeps_its_region(bed: &Bed) -> Outcome {
    let (pair, len) = (bed.pair(), bed.scale(16 << 20));
    for (kind, forget) in [(Kind::User, true), (Kind::Library, false)] {
        let (local, (number, remote)) = (region(&pair.engine, kind, len, 1), pair.remote(kind, len, 0));
        let transfer = pair.peer.write(&local, 0, &remote, 0, len, "whole").unwrap();
        drop((local, remote));
        if forget {
            std::mem::forget(transfer)
        } else {
            drop(transfer)
        }
        pair.far.call((), |side, ()| drop(side.note()));
        assert_same(&pair.far.contents(number), &pattern(len, 1));
    }
    Ok(())
}

fn lists_may_change_once_submitted(bed: &Bed) -> Outcome {
    let (pair, len) = (bed.pair(), bed.scale(16 << 20));
    let (local, (number, remote)) = (region(&pair.engine, Kind::User, len, 1), pair.remote(Kind::User, len, 0));
    let mut offsets: Vec<usize> = (0..len).step_by(4096).rev().collect();
    let transfer = pair.peer.write(&local, &offsets, &remote, &offsets, 4096, None);
    offsets.fill(usize::MAX);
    finish(transfer).unwrap();
    assert_same(&pair.far.contents(number), &pattern(len, 1));
    Ok(())
}

fn overlapping_entries_leave_one_of_their_values(bed: &Bed) -> Outcome {
    let (pair, size) = (bed.pair(), 200_000);
    let local = pair.engine.register([vec![1; size], vec![2; size]].concat()).unwrap();
    for kind in KINDS {
        let (number, remote) = pair.remote(kind, size * 3 / 2, 0);
        finish(pair.peer.write(&local, [0, size], &remote, [0, size / 2], size, None)).unwrap();
        let allowed: [&[u8]; 3] = [&[1], &[1, 2], &[2]];
        let got = pair.far.contents(number);
        assert!(got.chunks(size / 2).zip(allowed).all(|(part, allowed)| part.iter().all(|b| allowed.contains(b))));
    }
    Ok(())
}

/// The parts of an extent that carry data, as offsets and sizes: all of it, or a thousand bytes and the last.
fn marks(len: usize, dense: bool) -> impl Iterator<Item = (usize, usize)> {
    let (step, size) = if dense { (1 << 20, 1 << 20) } else { (len / 1021, 1) };
    (0..len - 1).step_by(step).map(move |offset| (offset, size.min(len - 1 - offset))).chain([(len - 1, 1)])
}

fn mark((offset, size): (usize, usize)) -> Vec<u8> {
    let mut bytes = pattern(size, offset as u64 + 1);
    bytes[0] |= 1;
    bytes
}

fn put_marks(region: &Region, dense: bool) {
    marks(region.len(), dense).for_each(|part| region.write(part.0, &mark(part)).unwrap());
}

fn check_marks(region: &Region, dense: bool) {
    marks(region.len(), dense).for_each(|part| assert_same(&region.to_vec(part.0, part.1).unwrap(), &mark(part)));
}

fn extents_over_2_and_4_gib_move_whole(bed: &Bed) -> Outcome {
    // A slow device gets the same splitting from a lower message limit.
    let (unit, max_message) = if bed.is_slow() { (1 << 20, Some(4096)) } else { (1 << 30, None) };
    let (over_2, over_4, dense) = (2 * unit + 1, 4 * unit + 4097, bed.is_full());
    let cases = [(over_4, true), (over_2, false), (over_4, false), (over_2, true)];
    for &(len, writing) in &cases[..if dense { 4 } else { 2 }] {
        // The source is sparse, so that only one end needs real memory.
        let pair = Bed { max_message, ..bed.clone() }.pair();
        let [near, far] = if writing { [Kind::User, Kind::Library] } else { [Kind::Library, Kind::User] };
        let (local, (_, remote)) = (region(&pair.engine, near, len, 0), pair.remote(far, len, 0));
        if writing {
            put_marks(&local, dense);
            finish(pair.peer.write(&local, 0, &remote, 0, len, "one")).unwrap();
            pair.far.call(dense, |side, dense| check_marks(&side.regions[0], dense));
        } else {
            pair.far.call(dense, |side, dense| put_marks(&side.regions[0], dense));
            finish(pair.peer.read(&local, 0, &remote, 0, len, "one")).unwrap();
            check_marks(&local, dense);
        }
        assert_eq!(pair.far.notes(), [b"one"]);

        local.write(len - 9, b"ends").unwrap();
        finish(pair.peer.write(&local, len - 9, &remote, len - 4, 4, None)).unwrap();
        assert_eq!(pair.far.call(len, |side, len| side.regions[0].to_vec(len - 4, 4).unwrap()), b"ends");
        finish(pair.peer.read(&local, len - 3, &remote, len - 4, 3, None)).unwrap();
        assert_eq!(local.to_vec(len - 3, 3).unwrap(), b"end");
    }
    Ok(())
}

fn both_directions_at_once(bed: &Bed) -> Outcome {
    let (pair, len) = (bed.pair(), bed.scale(16 << 20));
    let (source, sink) = (region(&pair.engine, Kind::User, len, 1), region(&pair.engine, Kind::User, len, 0));
    let (number, remote) = pair.remote(Kind::User, len, 0);
    pair.peer.notify(&sink.descriptor()).unwrap();
    let far_done = pair.far.begin(len, |side, len| {
        let (note, source) = (side.note(), region(&side.engine, Kind::User, len, 2));
        finish(note.peer.write(&source, 0, &note.peer.region(&note.payload).unwrap(), 0, len, None)).unwrap();
    });
    finish(pair.peer.write(&source, 0, &remote, 0, len, None)).unwrap();
    far_done();
    assert_same(&contents(&sink), &pattern(len, 2));
    assert_same(&pair.far.contents(number), &pattern(len, 1));
    Ok(())
}

fn engine_can_be_its_own_peer(bed: &Bed) -> Outcome {
    let engine = bed.builder("near").open().unwrap();
    let peer = engine.connect(engine.address()).unwrap();
    let (source, sink) = (region(&engine, Kind::User, 300_000, 1), region(&engine, Kind::Library, 300_000, 0));
    finish(peer.write(&source, 0, &peer.region(sink.descriptor()).unwrap(), 0, 300_000, "me")).unwrap();
    assert_eq!(engine.next_notification(Some(PATIENCE)).unwrap().unwrap().peer, peer);
    assert_same(&contents(&sink), &pattern(300_000, 1));
    Ok(())
}
