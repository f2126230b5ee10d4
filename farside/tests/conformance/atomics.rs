//! Atomics are exact, whoever carries them out.

use crate::{Outcome, bed::*};
use farside::{Atomic, AtomicOp, Peer, RemoteRegion, RemoteState, Width};
use std::{
    collections::HashSet,
    sync::atomic::{AtomicU64, Ordering},
};

crate::cases![every_operation_at_both_widths, owner_and_peer_count_one_word_exactly];

fn every_operation_at_both_widths(bed: &Bed) -> Outcome {
    if bed.is_sick() {
        return Err("its atomics may fail as unknown, which the counting test covers");
    }
    let pair = bed.pair();
    for kind in KINDS {
        let (number, remote) = pair.remote(kind, 24, 0);
        for (width, offset, top) in [(Width::U32, 4, u32::MAX.into()), (Width::U64, 8, u64::MAX)] {
            let mut old = 0;
            for (op, operand, new) in [
                (AtomicOp::Swap, top, top),
                (AtomicOp::Add, 6, 5),
                (AtomicOp::CompareSwap { expected: 4 }, 9, 5),
                (AtomicOp::CompareSwap { expected: 5 }, 12, 12),
                (AtomicOp::Or, 3, 15),
                (AtomicOp::And, 6, 6),
                (AtomicOp::Xor, 5, 3),
                (AtomicOp::Max, top - 1, top - 1),
                (AtomicOp::Min, 7, 7),
            ] {
                let transfer = pair.peer.start_atomic(&remote, offset, Atomic { op, width, operand }).unwrap();
                assert_eq!(transfer.value(Some(PATIENCE)).unwrap(), old, "{op:?} {width:?}");
                old = new;
            }
        }
        assert_eq!(pair.peer.compare_swap(&remote, 16, 0, 1).unwrap(), 0);
        assert_eq!(pair.peer.fetch_add(&remote, 16, 1).unwrap(), 1);
        assert_same(&pair.far.contents(number), &[7u64 << 32, 7, 2].map(u64::to_le_bytes).concat());
    }
    Ok(())
}

/// The old values of `count` additions; `None` for each whose outcome is unknown.
fn add(bed: &Bed, peer: &Peer, remote: &RemoteRegion, count: usize) -> Vec<Option<u64>> {
    let tolerated =
        |error: &farside::Error| assert!(bed.is_sick() && error.remote() == RemoteState::Unknown, "{error}");
    (0..count).map(|_| peer.fetch_add(remote, 0, 1).inspect_err(tolerated).ok()).collect()
}

fn owner_and_peer_count_one_word_exactly(bed: &Bed) -> Outcome {
    let (pair, count) = (bed.pair(), bed.scale(10_000));
    for kind in KINDS {
        let (number, remote) = pair.remote(kind, 8, 0);
        let owner = pair.far.begin((number, count), |side, (number, count)| {
            // SAFETY: the region is open, and its one word is aligned by its allocator.
            let word = unsafe { AtomicU64::from_ptr(side.regions[number].as_ptr().cast()) };
            let add =
                |_| (std::thread::sleep(std::time::Duration::from_micros(1)), word.fetch_add(1, Ordering::SeqCst)).1;
            (0..count).map(add).collect::<Vec<u64>>()
        });
        let mut olds = std::thread::scope(|scope| {
            let other = scope.spawn(|| add(bed, &pair.peer, &remote, count));
            [add(bed, &pair.peer, &remote, count), other.join().unwrap()].concat()
        });
        olds.extend(owner().into_iter().map(Some));
        let known: HashSet<u64> = olds.iter().flatten().copied().collect();
        assert_eq!(known.len(), olds.iter().flatten().count(), "a value was fetched twice");
        let total = u64::from_le_bytes(pair.far.contents(number).try_into().unwrap()) as usize;
        assert!((known.len()..=olds.len()).contains(&total), "{total} after {} known additions", known.len());
    }
    Ok(())
}
