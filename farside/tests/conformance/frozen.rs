//! Taking memory back needs no help from a frozen peer, and the memory stays quiet when the peer thaws.

use crate::{Outcome, bed::*, far::Far};
use farside::{ErrorKind, View};
use std::{
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

crate::cases![
    owner_takes_memory_back_from_a_frozen_writer,
    read_from_a_frozen_peer_ends_and_is_quiet,
    source_reused_after_a_cancel_is_never_notified,
    cancelled_write_never_lands_on_a_later_one,
    write_to_a_frozen_peer_is_done_only_if_it_is_there,
];

/// Long enough for bytes that were on their way to land.
const MOMENT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    /// Cancelling the transfer, or revoking the grant.
    Itself,
    Region,
    Peer,
    Engine,
}

/// Runs `call`, and checks that it did not wait for the peer to be lost.
#[track_caller]
fn unaided(bed: &Bed, way: Way, call: impl FnOnce()) {
    let since = Instant::now();
    call();
    report(bed, format_args!("{way:?} returned against a frozen peer after {:?}", since.elapsed()));
    assert!(since.elapsed() < bed.timeout() / 2, "{way:?} took {:?}", since.elapsed());
}

/// Fills `view`, runs `meanwhile`, and checks that nothing else has written to it.
#[track_caller]
fn assert_quiet(view: &View, case: impl std::fmt::Debug, meanwhile: impl FnOnce()) {
    let nines = vec![9; view.len()];
    view.write(0, &nines).unwrap();
    meanwhile();
    std::thread::sleep(MOMENT);
    assert!(viewed(view) == nines, "{case:?}: the memory changed after it was taken back");
}

fn owner_takes_memory_back_from_a_frozen_writer(bed: &Bed) -> Outcome {
    let (far, len) = (Far::start(bed, "far"), bed.scale(16 << 20));
    let writer = far.process()?;
    for (kind, way) in KINDS.into_iter().flat_map(|kind| [Way::Itself, Way::Region, Way::Engine].map(|w| (kind, w))) {
        let engine = bed.near();
        let (doomed, spared) = (region(&engine, kind, len, 0), region(&engine, kind, 1000, 0));
        let (grant, view) = (doomed.grant(0, len).unwrap(), doomed.view().unwrap());
        far.connect(&engine);
        far.write_endlessly(if way == Way::Itself { grant.descriptor() } else { doomed.descriptor() });
        await_data(&doomed);
        writer.signal(libc::SIGSTOP);
        unaided(bed, way, || match way {
            Way::Itself => grant.revoke().unwrap(),
            Way::Region => doomed.close().unwrap(),
            _ => engine.close().unwrap(),
        });
        assert_quiet(&view, (kind, way), || {
            writer.signal(libc::SIGCONT);
            far.call(way == Way::Engine, |side, gone| {
                let error = finish(Ok(side.transfers.remove(0))).unwrap_err();
                assert!(error.kind() == ErrorKind::Stale || gone && error.kind() == ErrorKind::PeerLost, "{error:?}");
            });
        });
        if way != Way::Engine {
            far.call(spared.descriptor(), |side, descriptor| {
                let peer = side.peers.last().unwrap();
                round_trip(&side.engine, peer, &peer.region(descriptor).unwrap(), 2).unwrap();
            });
            assert_same(&contents(&spared), &pattern(1000, 2));
            assert_eq!(notes(&engine), [b"trip"]);
        }
    }
    Ok(())
}

fn read_from_a_frozen_peer_ends_and_is_quiet(bed: &Bed) -> Outcome {
    let (far, len) = (Far::start(bed, "far"), bed.scale(16 << 20));
    let target = far.process()?;
    for kind in KINDS {
        let (_, descriptor) = far.region(kind, len, 1);
        for way in [Way::Itself, Way::Region, Way::Peer, Way::Engine] {
            let engine = bed.near();
            let (peer, local) = (engine.connect(&far.address).unwrap(), region(&engine, kind, len, 0));
            let (remote, view) = (peer.region(&descriptor).unwrap(), local.view().unwrap());
            let read = peer.read(&local, endless(), &remote, 0, len, "never").unwrap();
            await_data(&local);
            target.signal(libc::SIGSTOP);
            unaided(bed, way, || match way {
                Way::Itself => read.cancel(),
                Way::Region => local.close().unwrap(),
                Way::Peer => {
                    peer.close();
                    // It is the end of the transfer that frees the memory.
                    read.wait_timeout(PATIENCE).unwrap_err();
                }
                Way::Engine => engine.close().unwrap(),
            });
            assert_quiet(&view, (kind, way), || {
                assert_fails(
                    read.wait(),
                    if way == Way::Itself { ErrorKind::Cancelled } else { ErrorKind::Closed },
                    &[],
                );
                target.signal(libc::SIGCONT);
                if matches!(way, Way::Itself | Way::Region) {
                    peer.notify("next").unwrap();
                    assert_eq!(far.notes(), [b"next"]);
                }
            });
        }
    }
    assert!(far.notes().is_empty());
    Ok(())
}

/// Sizes that travel with their notification, that fit in a socket's buffers, and that do not.
fn cases(bed: &Bed) -> impl Iterator<Item = (Kind, usize)> {
    KINDS.into_iter().flat_map(|kind| [1000, 100_000, bed.scale(12 << 20)].map(|len| (kind, len)))
}

fn source_reused_after_a_cancel_is_never_notified(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    let target = pair.far.process()?;
    for (kind, len) in cases(bed) {
        let (local, (number, remote)) = (region(&pair.engine, kind, len, 2), pair.remote(kind, len, 0));
        round_trip(&pair.engine, &pair.peer, &remote, 1).unwrap();
        target.signal(libc::SIGSTOP);
        let write = pair.peer.write(&local, 0, &remote, 0, len, "maybe").unwrap();
        let _ = write.wait_timeout(MOMENT / 5);
        unaided(bed, Way::Itself, || write.cancel());
        local.write(0, &pattern(len, 3)).unwrap();
        target.signal(libc::SIGCONT);
        pair.peer.notify("next").unwrap();
        std::thread::sleep(MOMENT);
        let notified = pair.far.notes().contains(&b"maybe".into());
        assert!(notified || write.wait().is_err());
        if notified {
            assert_same(&pair.far.contents(number), &pattern(len, 2));
        }
    }
    Ok(())
}

fn cancelled_write_never_lands_on_a_later_one(bed: &Bed) -> Outcome {
    let (bed, far) = (Bed { contexts: Some(2), ..bed.clone() }, Far::start(bed, "far"));
    let target = far.process()?;
    for ((kind, len), same_thread) in cases(&bed).flat_map(|case| [(case, true), (case, false)]) {
        let engine = bed.near();
        let (peer, (number, descriptor)) = (engine.connect(&far.address).unwrap(), far.region(kind, len, 0));
        let remote = peer.region(descriptor).unwrap();
        let [ones, twos] = [1, 2].map(|value| engine.register(vec![value; len]).unwrap());
        round_trip(&engine, &peer, &remote, 1).unwrap();
        let cancel = |_| {
            round_trip(&engine, &peer, &remote, 1).unwrap();
            target.signal(libc::SIGSTOP);
            let write = peer.write(&ones, 0, &remote, 0, len, None).unwrap();
            let _ = write.wait_timeout(MOMENT / 5);
            write.cancel();
        };
        if same_thread {
            cancel(0)
        } else {
            in_threads(1, cancel).remove(0)
        }
        // So small a write takes a link of its own, on which it can overtake.
        let offsets: Vec<usize> = (0..len - 8).step_by(len / 100).collect();
        let later = peer.write(&twos, &offsets, &remote, &offsets, 8, None);
        target.signal(libc::SIGCONT);
        finish(later).unwrap();
        let spoilt = far.call((number, offsets), |side, (number, offsets)| {
            std::thread::sleep(MOMENT / 2);
            offsets.iter().filter(|at| side.regions[number].to_vec(**at, 8).unwrap() != [2; 8]).count()
        });
        assert_eq!(spoilt, 0, "{kind:?}, {len} bytes, same thread: {same_thread}");
    }
    Ok(())
}

fn write_to_a_frozen_peer_is_done_only_if_it_is_there(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    let target = pair.far.process()?;
    let memory = std::fs::File::open(format!("/proc/{}/mem", target.id()));
    let memory = memory.map_err(|_| "this process may not look into its children")?;
    for (kind, len) in cases(bed) {
        let (local, (number, remote)) = (region(&pair.engine, kind, len, 2), pair.remote(kind, len, 0));
        let address = pair.far.call(number, |side, number| side.regions[number].as_ptr() as u64);
        round_trip(&pair.engine, &pair.peer, &remote, 1).unwrap();
        target.signal(libc::SIGSTOP);
        let write = pair.peer.write(&local, 0, &remote, 0, len, None).unwrap();
        // A mapping or a NIC needs nothing of the target.
        if write.wait_timeout(MOMENT).is_err() {
            target.signal(libc::SIGCONT);
            write.wait_timeout(PATIENCE).unwrap();
        }
        let mut bytes = vec![0; len];
        memory.read_exact_at(&mut bytes, address).unwrap();
        assert_same(&bytes, &pattern(len, 2));
        target.signal(libc::SIGCONT);
    }
    Ok(())
}
