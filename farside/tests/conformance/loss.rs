//! Failure takes bounded time: peers that die, freeze or start again.

use crate::{Outcome, bed::*, far::Far};
use farside::{ErrorKind, PeerEvent, Transfer};
use std::{
    collections::VecDeque,
    net::TcpListener,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

crate::cases![
    killed_peer_fails_its_transfers_by_name,
    frozen_peer_is_lost_and_comes_back,
    killed_peer_spares_the_other,
    frozen_peer_spares_the_other,
    target_learns_of_a_killed_initiator,
    target_learns_of_a_frozen_initiator,
    restarted_peer_refuses_old_requests,
    transfer_that_moves_in_fits_never_times_out,
];

const LEN: usize = 1 << 20;

/// Checks that the loss of a peer that got `signal` at `since` has been noticed in time. Noticing a death must not
/// take a timeout. The slack is for busy machines.
#[track_caller]
fn assert_prompt(bed: &Bed, signal: i32, since: Instant, what: &str) {
    let (took, timeout) = (since.elapsed(), bed.timeout());
    let (fate, most) = if signal == libc::SIGKILL { ("killed", timeout / 2) } else { ("frozen", 5 * timeout) };
    report(bed, format_args!("{fate}, with a timeout of {timeout:?}: {what} after {took:?}"));
    assert!(took < most, "{what} only after {took:?}");
}

fn killed_peer_fails_its_transfers_by_name(bed: &Bed) -> Outcome {
    for kind in KINDS {
        let pair = bed.pair();
        let (local, (_, remote)) = (region(&pair.engine, kind, LEN, 1), pair.remote(kind, LEN, 0));
        let endless = pair.peer.write(&local, endless(), &remote, 0, LEN, "never");
        pair.far.call((), |side, ()| await_data(&side.regions[0]));
        let since = Instant::now();
        pair.far.signal(libc::SIGKILL)?;
        assert_lost(finish(endless));
        assert_prompt(bed, libc::SIGKILL, since, "the transfer failed");
        let next_event = || pair.engine.next_peer_event(Some(PATIENCE)).unwrap().unwrap();
        assert!(matches!(next_event(), PeerEvent::Joined(peer) if peer == pair.peer));
        assert!(matches!(next_event(), PeerEvent::Lost(peer, _) if peer == pair.peer));
        assert_lost(finish(pair.peer.write(&local, 0, &remote, 0, 8, None)));
    }
    Ok(())
}

fn frozen_peer_is_lost_and_comes_back(bed: &Bed) -> Outcome {
    let bed = &bed.impatient();
    let pair = bed.pair();
    let (local, (number, remote)) = (region(&pair.engine, Kind::User, LEN, 1), pair.remote(Kind::User, LEN, 0));
    finish(pair.peer.write(&local, 0, &remote, 0, LEN / 2, None)).unwrap();
    pair.far.signal(libc::SIGSTOP)?;
    let since = Instant::now();
    assert_lost(finish(pair.peer.write(&local, endless(), &remote, 0, LEN, "never")));
    assert_prompt(bed, libc::SIGSTOP, since, "the transfer failed");
    pair.far.signal(libc::SIGCONT)?;
    pair.far.call((), |side, ()| await_loss(&side.engine, "near"));
    finish(pair.peer.write(&local, 0, &remote, 0, LEN, "again")).unwrap();
    assert_same(&pair.far.contents(number), &pattern(LEN, 1));
    assert_eq!(pair.far.notes(), [b"again"]);
    Ok(())
}

/// Keeps 64 writes in flight to each of two targets, from one context, and sends one of the two `signal`.
fn check_other_is_spared(bed: &Bed, signal: i32) -> Outcome {
    const SLOT: usize = 4096;
    let bed = &Bed { contexts: Some(1), ..bed.clone() };
    let (pair, other) = (bed.pair(), Far::start(bed, "far 2"));
    let victim = pair.far.process()?;
    let (local, (_, remote)) = (region(&pair.engine, Kind::User, LEN, 1), pair.remote(Kind::User, LEN, 0));
    let (healthy, (number, descriptor)) =
        (pair.engine.connect(&other.address).unwrap(), other.region(Kind::User, 64 * SLOT, 0));
    let (slots, over) = (healthy.region(descriptor).unwrap(), AtomicBool::new(false));
    finish(healthy.write(&local, 0, &slots, 0, SLOT, None)).unwrap();
    let post = || (0..64).map(|_| pair.peer.write(&local, &endless()[..10_000], &remote, 0, LEN, "never"));

    let traffic = || {
        let (mut window, mut longest) = (VecDeque::<Transfer>::new(), Duration::ZERO);
        let deadline = Instant::now() + PATIENCE;
        for slot in (0..64).cycle() {
            let started = Instant::now();
            // Relaxed: the flag guards nothing.
            if window.len() == 64 && (over.load(Relaxed) || started > deadline) {
                break;
            }
            window.push_back(healthy.write(&local, slot * SLOT, &slots, slot * SLOT, SLOT, None).unwrap());
            window.drain(..window.len().saturating_sub(64)).for_each(|oldest| finish(Ok(oldest)).unwrap());
            longest = longest.max(started.elapsed());
            thread::sleep(Duration::from_millis(1));
        }
        window.into_iter().for_each(|transfer| finish(Ok(transfer)).unwrap());
        report(bed, format_args!("the longest wait for the other peer was {longest:?}"));
    };
    thread::scope(|scope| {
        scope.spawn(traffic);
        let before: Vec<_> = post().collect();
        pair.far.call((), |side, ()| await_data(&side.regions[0]));
        let since = Instant::now();
        victim.signal(signal);
        before.into_iter().chain(post().collect::<Vec<_>>()).for_each(|transfer| assert_lost(finish(transfer)));
        assert_prompt(bed, signal, since, "128 transfers failed");
        let since = Instant::now();
        post().collect::<Vec<_>>().into_iter().for_each(|transfer| assert_lost(finish(transfer)));
        assert_prompt(bed, signal, since, "64 later transfers failed");
        over.store(true, Relaxed);
    });
    assert_same(&other.contents(number), &pattern(LEN, 1)[..64 * SLOT]);
    round_trip(&pair.engine, &healthy, &slots, 2).unwrap();
    Ok(())
}

fn killed_peer_spares_the_other(bed: &Bed) -> Outcome {
    check_other_is_spared(bed, libc::SIGKILL)
}

fn frozen_peer_spares_the_other(bed: &Bed) -> Outcome {
    check_other_is_spared(&bed.impatient(), libc::SIGSTOP)
}

fn check_target_learns(bed: &Bed, signal: i32) -> Outcome {
    let (engine, far) = (bed.near(), Far::start(bed, "far"));
    let (initiator, sink) = (far.process()?, region(&engine, Kind::User, LEN, 0));
    far.connect(&engine);
    far.write_endlessly(sink.descriptor());
    await_data(&sink);
    let since = Instant::now();
    initiator.signal(signal);
    await_loss(&engine, "far");
    assert_prompt(bed, signal, since, "the target was told");
    sink.close().unwrap();
    assert!(notes(&engine).is_empty());
    Ok(())
}

fn target_learns_of_a_killed_initiator(bed: &Bed) -> Outcome {
    check_target_learns(bed, libc::SIGKILL)
}

fn target_learns_of_a_frozen_initiator(bed: &Bed) -> Outcome {
    check_target_learns(&bed.impatient(), libc::SIGSTOP)
}

fn restarted_peer_refuses_old_requests(bed: &Bed) -> Outcome {
    const LEN: usize = 100_000;
    // It is below the ports that the kernel hands out, so that no connection takes it between two runs.
    let free = |_| TcpListener::bind(("127.0.0.1", fastrand::u16(10_000..30_000))).ok()?.local_addr().ok();
    let same_port = bed.listening((0..100).find_map(free).unwrap());
    let (engine, mut last_run) = (bed.near(), None);
    let local = region(&engine, Kind::User, LEN, 1);
    for run in 0..bed.count(20, 50) + 1 {
        let far = Far::start(&same_port, "far");
        let (number, descriptor) = far.region(KINDS[run / 2 % 2], LEN, 0);
        let peer = engine.connect(&far.address).unwrap();
        let remote = peer.region(&descriptor).unwrap();
        let this_run = (far.address.clone(), peer.clone(), descriptor, remote.clone());
        if let Some((old_address, old_peer, old_descriptor, old_remote)) = last_run.replace(this_run) {
            assert_fails(engine.connect(old_address), ErrorKind::Stale, &["new address"]);
            assert_stale(peer.region(old_descriptor).map(drop));
            assert_lost(finish(old_peer.write(&local, 0, &old_remote, 0, LEN, "old")));
            let mixed = peer.write(&local, 0, &old_remote, 0, LEN, "old");
            assert_fails(mixed, ErrorKind::InvalidArgument, &["does not belong"]);
        }
        assert_same(&far.contents(number), &pattern(LEN, 0));
        round_trip(&engine, &peer, &remote, run as u64 + 2).unwrap();
        assert_eq!(far.notes(), [b"trip"]);
        far.signal(libc::SIGKILL)?;
    }
    Ok(())
}

fn transfer_that_moves_in_fits_never_times_out(bed: &Bed) -> Outcome {
    let bed = &bed.impatient();
    let (pair, fit) = (bed.pair(), bed.timeout() / 4);
    let target = pair.far.process()?;
    let (local, (_, remote)) = (region(&pair.engine, Kind::User, LEN, 1), pair.remote(Kind::User, LEN, 0));
    let write = pair.peer.write(&local, endless(), &remote, 0, LEN, "never").unwrap();
    for _ in 0..5 {
        pair.far.call((), |side, ()| {
            // New bytes have landed twice, so the initiator has heard of some.
            for _ in 0..2 {
                side.regions[0].write(0, &[0]).unwrap();
                await_data(&side.regions[0]);
            }
            thread::sleep(Duration::from_millis(30));
        });
        target.signal(libc::SIGSTOP);
        assert_fails(write.wait_timeout(fit), ErrorKind::Timeout, &["still running"]);
        target.signal(libc::SIGCONT);
    }
    write.cancel();
    assert_fails(write.wait(), ErrorKind::Cancelled, &[]);
    Ok(())
}
