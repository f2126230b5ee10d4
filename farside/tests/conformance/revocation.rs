//! The owner can take memory back, and what is stale moves nothing.

use crate::{Outcome, bed::*};
use farside::ErrorKind;
use std::time::Duration;

crate::cases![
    grant_counts_from_its_start_until_revoked,
    granted_pages_are_numbered_in_order,
    closed_region_is_stale_and_its_successor_works,
    revoking_in_mid_write_spares_other_transfers,
    closing_our_region_ends_its_read,
    cancelled_read_is_quiet_and_never_notifies,
];

fn grant_counts_from_its_start_until_revoked(bed: &Bed) -> Outcome {
    for kind in KINDS {
        let pair = bed.pair();
        let (local, (number, whole)) = (region(&pair.engine, kind, 100, 1), pair.remote(kind, 1000, 0));
        let descriptor = pair.far.call(number, |side, number| side.keep(side.regions[number].grant(304, 100).unwrap()));
        let granted = pair.peer.region(descriptor).unwrap();
        assert_eq!(granted.len(), 100);
        finish(pair.peer.write(&local, 0, &granted, 10, 90, "live")).unwrap();
        pair.far.call((), |side, ()| side.grants[0].revoke().unwrap());
        assert_stale(finish(pair.peer.write(&local, 0, &granted, 0, 100, "stale")));
        assert_stale(finish(pair.peer.read(&local, 0, &granted, 0, 100, "stale")));
        assert_stale(pair.peer.fetch_add(&granted, 0, 1).map(drop));
        finish(pair.peer.write(&local, 0, &whole, 0, 5, "whole")).unwrap();
        let mut want = pattern(1000, 0);
        want[..5].copy_from_slice(&pattern(100, 1)[..5]);
        want[314..404].copy_from_slice(&pattern(100, 1)[..90]);
        assert_same(&pair.far.contents(number), &want);
        assert_same(&contents(&local), &pattern(100, 1));
        assert_eq!(pair.far.notes(), [&b"live"[..], b"whole"]);
    }
    Ok(())
}

fn granted_pages_are_numbered_in_order(bed: &Bed) -> Outcome {
    const PAGE: usize = 5000;
    const GRANTED: [usize; 5] = [17, 3, 4, 9, 19];
    let pair = bed.pair();
    let locals = [1, 2].map(|seed| region(&pair.engine, Kind::User, 5 * PAGE, seed));
    let numbers = KINDS.map(|kind| pair.far.region(kind, 20 * PAGE, 0).0);
    let descriptor = pair
        .far
        .call((), |side, ()| side.keep(side.engine.pages(&side.regions, PAGE).unwrap().grant(GRANTED).unwrap()));
    let (mine, theirs) = (pair.engine.pages(&locals, PAGE).unwrap(), pair.peer.granted_pages(descriptor).unwrap());
    assert_eq!(theirs.count(), 5);
    finish(pair.peer.write_pages(&mine, 0..5, &theirs, 0..5, None)).unwrap();
    finish(pair.peer.read_pages(&mine, 0, &theirs, 4, None)).unwrap();
    pair.far.call((), |side, ()| side.grants.clear());
    assert_stale(finish(pair.peer.write_pages(&mine, 0, &theirs, 1, None)));
    for number in numbers {
        let (source, mut want) = (pattern(5 * PAGE, number as u64 + 1), pattern(20 * PAGE, 0));
        source.chunks(PAGE).zip(GRANTED).for_each(|(page, place)| want[place * PAGE..][..PAGE].copy_from_slice(page));
        assert_same(&pair.far.contents(number), &want);
        assert_same(&contents(&locals[number])[..PAGE], &source[4 * PAGE..]);
    }
    Ok(())
}

fn closed_region_is_stale_and_its_successor_works(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    let local = region(&pair.engine, Kind::User, 100_000, 1);
    for (kind, len) in KINDS.into_iter().flat_map(|kind| [(kind, 64), (kind, 100_000)]) {
        let (_, descriptor) = pair.far.region(kind, len, 0);
        let old = pair.peer.region(&descriptor).unwrap();
        let granted = pair.far.call((), |side, ()| side.keep(side.regions[0].grant(0, 64).unwrap()));
        pair.far.call((), |side, ()| side.regions.remove(0).close().unwrap());
        let (number, new) = pair.remote(kind, len, 0);
        assert_stale(finish(pair.peer.write(&local, 0, &old, 0, len, "stale")));
        for descriptor in [descriptor, granted] {
            assert_stale(
                pair.peer.region(descriptor).and_then(|old| finish(pair.peer.write(&local, 0, &old, 0, 64, None))),
            );
        }
        assert_same(&pair.far.contents(number), &pattern(len, 0));
        finish(pair.peer.write(&local, 0, &new, 0, len, "fresh")).unwrap();
        assert_same(&pair.far.contents(number), &contents(&local)[..len]);
        assert_eq!(pair.far.notes(), [b"fresh"]);
        pair.far.call((), |side, ()| side.regions.clear());
    }
    Ok(())
}

fn revoking_in_mid_write_spares_other_transfers(bed: &Bed) -> Outcome {
    let len = bed.scale(8 << 20);
    for (kind, by_grant) in KINDS.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let pair = bed.pair();
        let local = pair.engine.register(vec![1; len]).unwrap();
        let ((_, whole), (spared, other)) = (pair.remote(kind, len, 0), pair.remote(kind, len, 0));
        let granted = pair.far.call(len, |side, len| side.keep(side.regions[0].grant(0, len).unwrap()));
        let doomed = if by_grant { pair.peer.region(granted).unwrap() } else { whole };
        let endless = pair.peer.write(&local, endless(), &doomed, 0, len, "doomed");
        let bystander = pair.peer.write(&local, [0; 4], &other, 0, len, "spared");
        let quiet = pair.far.call((by_grant, len), |side, (by_grant, len)| {
            let view = side.regions[0].view().unwrap();
            await_data(&side.regions[0]);
            if by_grant { side.grants[0].revoke() } else { side.regions[0].close() }.unwrap();
            let (mut bytes, _) = (vec![9; len], view.write(0, &vec![9; len]).unwrap());
            std::thread::sleep(Duration::from_millis(100));
            view.read(0, &mut bytes).unwrap();
            bytes.iter().all(|byte| *byte == 9)
        });
        assert!(quiet, "{kind:?} changed after it was taken back");
        assert_stale(finish(endless));
        finish(bystander).unwrap();
        assert_same(&pair.far.contents(spared), &vec![1; len]);
        assert_eq!(pair.far.notes(), [b"spared"]);
    }
    Ok(())
}

/// Starts an endless read, ends it with `stop`, and checks that its memory is then quiet.
fn check_read_ends(bed: &Bed, why: ErrorKind, stop: impl Fn(&farside::Region, &farside::Transfer)) {
    let (pair, len) = (bed.pair(), bed.scale(8 << 20));
    for kind in KINDS {
        let (local, (_, remote)) = (region(&pair.engine, kind, len, 0), pair.remote(kind, len, 1));
        let (view, mut bytes) = (local.view().unwrap(), vec![9; len]);
        let endless = pair.peer.read(&local, endless(), &remote, 0, len, "never").unwrap();
        assert_eq!(endless.wait_timeout(Duration::from_millis(30)).unwrap_err().kind(), ErrorKind::Timeout);
        stop(&local, &endless);
        view.write(0, &bytes).unwrap();
        assert_eq!(endless.wait_timeout(PATIENCE).unwrap_err().kind(), why);
        std::thread::sleep(Duration::from_millis(50));
        view.read(0, &mut bytes).unwrap();
        assert_same(&bytes, &vec![9; len]);
        pair.peer.notify("next").unwrap();
        assert_eq!(pair.far.notes(), [b"next"]);
    }
}

fn closing_our_region_ends_its_read(bed: &Bed) -> Outcome {
    check_read_ends(bed, ErrorKind::Closed, |region, _| region.close().unwrap());
    Ok(())
}

fn cancelled_read_is_quiet_and_never_notifies(bed: &Bed) -> Outcome {
    check_read_ends(bed, ErrorKind::Cancelled, |_, transfer| transfer.cancel());
    Ok(())
}
