//! Contexts: how a pool picks one, the endpoints behind them, their bounds, and their end.

use crate::rig::*;
use farside::{Atomic, Context, Engine, ErrorKind, Selection};
use farside_sim::Profile;
use farside_verbs_core::Endpoint;
use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

fn pooled(contexts: usize, selection: Selection) -> Rig {
    Rig::with(&[Profile::ordered()], Engine::builder().contexts(contexts).selection(selection))
}

fn put(rig: &Rig, context: &mut Context, offset: usize, token: Option<u64>) {
    context.put(&rig.peer, (&rig.source, offset), (&rig.remote, offset as u64), 8, token).unwrap();
}

/// Has `context` count its successes.
fn count_completions(context: &mut Context) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    context.on_completion(move |_, _, result| _ = counted.fetch_add(result.is_ok().into(), SeqCst));
    count
}

/// Runs `body` on `count` threads that are all alive until the last has finished.
fn on_threads(count: usize, body: impl Fn(usize) + Sync) {
    let (finished, body) = (&Barrier::new(count), &body);
    std::thread::scope(|scope| {
        for thread in 0..count {
            scope.spawn(move || {
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(thread)));
                finished.wait();
                outcome.unwrap();
            });
        }
    });
}

#[test]
fn thread_keeps_one_context_of_each_pool() {
    let rigs = [4, 2].map(|contexts| pooled(contexts, Selection::ThreadLocal));
    (0..10).for_each(|turn| finish(rigs[turn % 2].write(&[0], 8, None)));
    for rig in &rigs {
        assert_eq!(rig.near.stats().work_by_queue, [5]);
        rig.take_written(&[0], 8);
    }
}

#[test]
fn each_pool_spreads_threads_over_its_own_contexts() {
    let (wide, narrow) = (pooled(4, Selection::ThreadLocal), pooled(1, Selection::ThreadLocal));
    on_threads(5, |thread| (0..10).for_each(|_| finish([&wide, &narrow][thread / 3].write(&[0], 8, None))));
    assert_eq!(wide.near.stats().work_by_queue, [10; 3]);
    assert_eq!(narrow.near.stats().work_by_queue, [20]);
}

#[test]
fn round_robin_takes_exact_turns_in_each_pool_under_racing_threads() {
    let rigs = [3, 2].map(|contexts| pooled(contexts, Selection::RoundRobin));
    let offsets = apart(4 * 150, 8);
    on_threads(4, |thread| {
        let batches = offsets.chunks(1).skip(thread).step_by(4);
        batches.for_each(|batch| rigs.iter().for_each(|rig| finish(rig.write(batch, 8, None))));
    });
    assert_eq!(rigs[0].near.stats().work_by_queue, [200; 3]);
    assert_eq!(rigs[1].near.stats().work_by_queue, [300; 2]);
    rigs.iter().for_each(|rig| rig.take_written(&offsets, 8));
}

#[test]
fn contexts_share_scalable_endpoints_or_get_normal_ones() {
    for (profile, count, endpoints) in [
        (Profile::unordered(), 1, vec![Endpoint::Normal]),
        (Profile::unordered(), 3, vec![Endpoint::Scalable(3)]),
        (Profile::unordered(), 8, vec![Endpoint::Scalable(4); 2]),
        (Profile::ordered(), 3, vec![Endpoint::Normal; 3]),
    ] {
        let (rig, offsets) = (Rig::new(profile), apart(count, 8));
        let mut contexts = rig.near.engine.contexts(count, None).unwrap();
        contexts.iter_mut().zip(&offsets).for_each(|(context, offset)| put(&rig, context, *offset, None));
        contexts.iter_mut().for_each(|context| context.flush().unwrap());
        rig.take_written(&offsets, 8);
        let stats = rig.near.stats();
        assert_eq!((stats.endpoints, stats.work_by_queue), (endpoints, vec![1; count]));
        drop(contexts);
        assert_eq!((rig.near.stats().open_queues, rig.near.stats().open_links), (0, 0));
    }
}

#[test]
fn endpoint_that_cannot_open_fails_only_that_transfer_and_leaks_nothing() {
    for (profile, at_the_peer) in profiles().into_iter().flat_map(|p| [(p.clone(), false), (p, true)]) {
        let rig = Rig::new(profile);
        let sick = if at_the_peer { &rig.far } else { &rig.near };
        sick.sim().inject(|faults| faults.no_endpoints = true);
        for _ in 0..3 {
            let error = rig.write(&[0], 8, "never").wait_timeout(PATIENCE).unwrap_err();
            assert_eq!(error.kind(), if at_the_peer { ErrorKind::Unavailable } else { ErrorKind::Resource });
            assert!(error.to_string().contains("has no endpoint"), "{error}");
        }
        assert_eq!((sick.stats().open_queues, rig.near.stats().open_links, rig.far.stats().open_links), (0, 0, 0));
        sick.sim().inject(|faults| faults.no_endpoints = false);
        finish(rig.write(&[16], 8, "now"));
        rig.take_written(&[16], 8);
        assert_eq!(notes(&rig.far.engine), [b"now"]);
        let sims = [rig.near.sims[0].clone(), rig.far.sims[0].clone()];
        drop(rig);
        eventually(|| sims.iter().all(|sim| sim.stats().open_queues == 0 && sim.stats().open_links == 0));
    }
}

#[test]
fn thread_that_outlives_an_engine_uses_the_next_one_afresh() {
    let old = pooled(2, Selection::ThreadLocal);
    finish(old.write(&[0], 8, None));
    old.near.engine.close().unwrap();
    let new = pooled(1, Selection::ThreadLocal);
    assert_eq!(old.peer.notify("stale").unwrap_err().kind(), ErrorKind::Closed);
    finish(new.write(&[0], 8, None));
    assert_eq!([&old, &new].map(|rig| rig.near.stats().work_by_queue), [[1], [1]]);
    assert_eq!(old.near.stats().open_queues, 0);
}

#[test]
fn one_poll_takes_any_number_of_completions() {
    let mut profile = steady(Profile::unordered());
    profile.caps.depth = 256;
    let rig = Rig::new(profile);
    let mut context = rig.near.engine.context().unwrap();
    let completed = count_completions(&mut context);
    rig.near.freeze(true);
    apart(256, 8).into_iter().for_each(|offset| put(&rig, &mut context, offset, Some(0)));
    eventually(|| !context.progress() && rig.near.stats().work == 256);
    while rig.near.sim().step() {}
    context.progress();
    assert_eq!(completed.load(SeqCst), 256);
    rig.take_written(&apart(256, 8), 8);
}

#[test]
fn nothing_is_done_until_the_device_has_delivered_it() {
    for profile in profiles() {
        let (rig, offsets) = (Rig::new(profile), apart(20, 8));
        rig.near.freeze(true);
        let transfer = rig.write(&offsets, 8, None);
        eventually(|| {
            rig.near.sim().step();
            transfer.done()
        });
        rig.take_written(&offsets, 8);
        assert!(!rig.near.sim().step());
    }
}

#[test]
fn target_that_makes_no_call_carries_out_the_atomics_that_its_device_lacks() {
    let rig = Rig::new(Profile::unordered());
    for old in 0..3 {
        // Long enough for the target's thread to have gone to sleep.
        std::thread::sleep(Duration::from_millis(5));
        assert_eq!(rig.peer.start_atomic(&rig.remote, 8, Atomic::add(1)).unwrap().value(Some(PATIENCE)).unwrap(), old);
    }
    assert_eq!(rig.far.stats().work, 3);
}

#[test]
fn full_pool_holds_its_submitter_back_and_loses_nothing() {
    let rig = Rig::with(&[Profile::ordered()], Engine::builder().contexts(1).max_operations(4));
    let (submitted, other) = (AtomicUsize::new(0), End::new("other", &[Profile::ordered()], Engine::builder()));
    rig.near.freeze(true);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let submit = |number: u8| (rig.write(&[0], 8, &[number]), submitted.fetch_add(1, SeqCst)).0;
            (0..20).map(submit).collect::<Vec<_>>().into_iter().for_each(finish);
        });
        eventually(|| submitted.load(SeqCst) == 4);
        // The bound is for each peer, so another is not held up.
        let bystander = rig.near.engine.connect(other.engine.address()).unwrap().start_notify("other");
        std::thread::sleep(Duration::from_millis(20));
        let held_at = submitted.load(SeqCst);
        rig.near.freeze(false);
        assert_eq!(held_at, 4);
        finish(bystander.unwrap());
    });
    assert_eq!(notes(&rig.far.engine), (0..20).map(|number| [number]).collect::<Vec<_>>());
}

#[test]
fn full_context_makes_progress_until_it_has_room() {
    let rig = Rig::with(&[Profile::unordered()], Engine::builder().max_operations(4));
    let mut context = rig.near.engine.context().unwrap();
    let completed = count_completions(&mut context);
    for (before, offset) in apart(200, 8).into_iter().enumerate() {
        put(&rig, &mut context, offset, Some(0));
        assert!(before + 1 - completed.load(SeqCst) <= 4);
    }
    context.flush().unwrap();
    rig.take_written(&apart(200, 8), 8);
}

#[test]
fn send_that_is_declined_a_million_times_allocates_nothing_and_arrives_once() {
    let rig = Rig::new(Profile::unordered());
    let [mut sender, mut receiver] =
        [&rig.near, &rig.far].map(|end| end.engine.contexts(1, Some(0)).unwrap().remove(0));
    let arrived = Arc::new(AtomicUsize::new(0));
    let counted = arrived.clone();
    receiver.on_message(1, move |_, message| _ = counted.fetch_add(message.payload.len(), SeqCst));
    rig.near.sim().inject(|faults| faults.declining = true);
    sender.send(&rig.peer, 1, b"once", None).unwrap();
    let declined = || rig.near.sim().with_stats(|stats| stats.declined);
    eventually(|| !(receiver.progress() | sender.progress()) && declined() > 10);
    let before = crate::heap::allocated_by_this_thread();
    for _ in 0..1_000_000 {
        sender.progress();
    }
    assert_eq!(crate::heap::allocated_by_this_thread(), before);
    assert!(declined() > 1_000_000);
    rig.near.sim().inject(|faults| faults.declining = false);
    sender.flush().unwrap();
    receiver.progress();
    assert_eq!((arrived.load(SeqCst), rig.near.stats().work), (4, 1));
}
