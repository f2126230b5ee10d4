//! Idle is idle: nothing spins, and whoever sleeps is woken.

use crate::{Outcome, bed::*, child::alone, notifications::block_on};
use farside::MAX_PAYLOAD;
use rustix::time::{ClockId, clock_gettime};
use std::{
    pin::pin,
    thread,
    time::{Duration, Instant},
};

crate::cases![connected_peers_sleep, waiters_on_stalled_transfers_sleep, event_loop_is_polled_only_for_news];

/// A tenth of a core is far above the real figure, even in an emulator, and far below a thread that spins.
const MOST_LOAD: f64 = 0.1;

/// The share of one core that this process uses, from the first `window` in which it is low.
fn settled_load(window: Duration) -> f64 {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let measure = |_| {
        let (before, since) = (used(), Instant::now());
        thread::sleep(window);
        (used() - before).div_duration_f64(since.elapsed())
    };
    let mut loads = (0..PATIENCE.div_duration_f64(4 * window) as usize).map(measure);
    loads.find(|load| *load < MOST_LOAD).expect("the process stays busy")
}

fn window(bed: &Bed) -> Duration {
    Duration::from_millis(if bed.is_full() { 10_000 } else { 300 })
}

fn assert_asleep(bed: &Bed, who: &str) {
    let load = settled_load(window(bed));
    report(bed, format_args!("{who}: {:.3}% of a core", 100.0 * load));
}

fn connected_peers_sleep(bed: &Bed) -> Outcome {
    alone(bed, |bed| {
        let pair = bed.pair();
        pair.assert_works(1 << 20);
        let target = pair.far.begin(bed.clone(), |_, bed| assert_asleep(&bed, "an idle target"));
        assert_asleep(bed, "an idle initiator");
        target();
        pair.assert_works(1 << 20);
        Ok(())
    })
}

fn waiters_on_stalled_transfers_sleep(bed: &Bed) -> Outcome {
    alone(bed, |bed| {
        let (pair, len) = (bed.pair(), 100_000);
        let target = pair.far.process()?;
        let (local, (_, remote)) = (region(&pair.engine, Kind::User, len, 1), pair.remote(Kind::User, len, 0));
        let together = std::sync::Barrier::new(9);
        // A NIC takes data for a frozen process, but has no room for such notifications.
        let payload = vec![0; MAX_PAYLOAD];
        let ends = in_threads(9, |thread| {
            finish(pair.peer.write(&local, 0, &remote, 0, len, "links are up")).unwrap();
            together.wait();
            (thread == 0).then(|| target.signal(libc::SIGSTOP));
            together.wait();
            if thread > 0 {
                finish(pair.peer.write(&local, 0, &remote, 0, len, &payload)).unwrap();
                return Instant::now();
            }
            thread::sleep(Duration::from_millis(50));
            assert_asleep(bed, "eight threads that wait");
            let thawed = Instant::now();
            target.signal(libc::SIGCONT);
            thawed
        });
        let woken = ends.iter().max().unwrap().duration_since(ends[0]);
        report(bed, format_args!("eight threads had finished {woken:?} after the thaw"));
        assert!(!woken.is_zero(), "no transfer was stalled");
        Ok(())
    })
}

fn event_loop_is_polled_only_for_news(bed: &Bed) -> Outcome {
    alone(bed, |bed| {
        let pair = bed.pair();
        pair.peer.notify("hello").unwrap();
        let polls = in_threads(2, |thread| {
            let (mut note, mut polls) = (pin!(pair.engine.notification()), 0);
            if thread == 0 {
                assert_asleep(bed, "an event loop");
                pair.far.call((), |side, ()| side.note().peer.notify("news").unwrap());
            } else {
                let counted = std::future::poll_fn(|task| {
                    polls += 1;
                    note.as_mut().poll(task)
                });
                assert_eq!(&block_on(counted).unwrap().payload[..], b"news");
            }
            polls
        });
        assert!(polls[1] < 10, "the task was polled {} times", polls[1]);
        Ok(())
    })
}
