use super::*;
use crate::entries::Entries;

const VERBS: Limits = Limits { bytes: 1 << 30, segments: 4, remote_ranges: 1 };

fn plan(batch: &[(usize, u64, usize)], limits: Limits, request_cost_ns: u32) -> Vec<Vec<(usize, u64, usize)>> {
    let mut entries = Entries::default();
    entries.collect(batch.len(), |i| Ok(Segment { local: batch[i].0, remote: batch[i].1, len: batch[i].2 })).unwrap();
    entries.sort_if_it_pays(request_cost_ns);
    let (mut cursor, mut work) = (Cursor::default(), Vec::new());
    loop {
        let mut segments = Vec::new();
        let bytes = cursor.next(&entries.list, limits, (0, 0), &mut segments);
        if bytes == 0 {
            assert_eq!(cursor.entry, entries.list.len());
            return work;
        }
        assert_eq!(bytes, segments.iter().map(|s| s.len).sum());
        assert!(bytes <= limits.bytes && segments.len() <= limits.segments);
        assert!(segments.iter().all(|s| s.len > 0));
        assert!(segments.chunk_by(|a, b| a.remote + a.len as u64 == b.remote).count() <= limits.remote_ranges);
        work.push(segments.iter().map(|s| (s.local, s.remote, s.len)).collect());
    }
}

#[test]
fn random_batches_match_a_plain_copy() {
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let source: Vec<u8> = (0..2000).map(|_| rng.u8(1..)).collect();
        // Destinations that do not overlap, often adjacent on one side or both.
        let (mut batch, mut local, mut remote) = (Vec::new(), 0, 0);
        while remote < 1500 {
            let len = if rng.u8(..8) == 0 { rng.usize(..300) } else { rng.usize(..20) };
            local = if rng.bool() && local + len <= source.len() { local } else { rng.usize(..=source.len() - len) };
            remote += if rng.bool() { 0 } else { rng.u64(..30) };
            batch.push((local, remote, len));
            (local, remote) = (local + len, remote + len as u64);
        }
        match rng.u8(..3) {
            0 => rng.shuffle(&mut batch),
            1 => batch.reverse(),
            _ => {}
        }
        let limits = Limits { bytes: rng.usize(1..400), segments: rng.usize(1..9), remote_ranges: rng.usize(1..5) };
        let planned = plan(&batch, limits, [0, 500][rng.usize(..2)]).concat();
        let apply = |copies: &[(usize, u64, usize)]| {
            let mut target = vec![0u8; 2000];
            for &(local, remote, len) in copies {
                target[remote as usize..][..len].copy_from_slice(&source[local..][..len]);
            }
            (target, copies.iter().map(|copy| copy.2).sum::<usize>())
        };
        assert!(apply(&planned) == apply(&batch), "seed {seed}");
    }
}

#[test]
fn neighbours_merge_and_remote_runs_gather() {
    let batch = [(0, 0, 8), (8, 8, 8), (64, 16, 8), (0, 100, 8)];
    assert_eq!(plan(&batch, VERBS, 0), [vec![(0, 0, 16), (64, 16, 8)], vec![(0, 100, 8)]]);
}

#[test]
fn sorts_only_dense_batches_on_costly_providers() {
    let reversed = |stride: usize| (0..100).rev().map(|i| (i * stride, (i * stride) as u64, 8)).collect::<Vec<_>>();
    assert_eq!(plan(&reversed(8), VERBS, 100), [[(0, 0, 800)]]);
    assert_eq!(plan(&reversed(8), VERBS, 0).concat(), reversed(8));
    assert_eq!(plan(&reversed(8000), VERBS, 100).concat(), reversed(8000));
}

#[test]
fn entry_over_4_gib_is_split_at_the_message_limit() {
    let lengths: Vec<usize> = plan(&[(0, 0, (1 << 32) + 16)], VERBS, 0).concat().iter().map(|s| s.2).collect();
    assert_eq!(lengths, [1 << 30, 1 << 30, 1 << 30, 1 << 30, 16]);
}

#[test]
fn merging_stops_at_the_message_limit() {
    let part = 768 << 20;
    let work = plan(&[(0, 0, part), (part, part as u64, part)], VERBS, 0);
    assert_eq!(work, [[(0, 0, 1 << 30)], [(1 << 30, 1 << 30, 512 << 20)]]);
}

#[test]
fn empty_entries_make_no_work() {
    assert!(plan(&[(5, 5, 0), (9, 1, 0)], VERBS, 100).is_empty());
    assert_eq!(plan(&[(0, 0, 8), (50, 50, 0), (8, 8, 8)], VERBS, 0), [[(0, 0, 16)]]);
}
