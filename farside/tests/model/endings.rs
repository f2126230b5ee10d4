//! What holds when memory, a context or a peer goes away at an awkward moment.

use crate::rig::*;
use farside::{Context, Engine, ErrorKind, Numbers};
use farside_sim::Profile;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

fn on_channel(end: &End) -> Context {
    end.engine.contexts(1, Some(0)).unwrap().remove(0)
}

#[test]
fn delivered_write_is_done_even_if_its_target_closes_before_we_look() {
    for provider in software_providers() {
        let [near, far] = [(); 2].map(|()| Engine::builder().providers([provider]).open().unwrap());
        let (source, sink) = (near.register(pattern(16)).unwrap(), far.register(vec![0; 16]).unwrap());
        let (peer, mut context) = (near.connect(far.address()).unwrap(), near.context().unwrap());
        let remote = peer.region(sink.descriptor()).unwrap();
        context.put(&peer, (&source, 0), (&remote, 0), 8, None).and_then(|()| context.flush()).unwrap();
        context.put(&peer, (&source, 8), (&remote, 8), 8, None).unwrap();
        context.progress();
        eventually(|| contents(&sink) == pattern(16));
        far.close().unwrap();
        eventually(|| !peer.is_connected());
        context.flush().unwrap_or_else(|error| panic!("{provider}: {error}"));
    }
}

#[test]
fn peer_that_reopens_its_channel_fails_none_of_our_later_work() {
    let rig = Rig::new(Profile::ordered());
    let mut context = on_channel(&rig.near);
    for _ in 0..3 {
        let mut theirs = on_channel(&rig.far);
        context.put(&rig.peer, (&rig.source, 0), (&rig.remote, 0), 8, None).unwrap();
        eventually(|| !(theirs.progress() | context.progress()) && context.is_idle());
        context.flush().unwrap();
        rig.take_written(&[0], 8);
    }
}

#[test]
fn revocation_fences_a_link_that_a_runtime_accepted() {
    let rig = Rig::new(steady(Profile::unordered()));
    let (mut ours, mut theirs) = (on_channel(&rig.near), on_channel(&rig.far));
    rig.near.freeze(true);
    ours.put(&rig.peer, (&rig.source, 0), (&rig.remote, 0), 8, None).unwrap();
    eventually(|| !(theirs.progress() | ours.progress()) && rig.near.stats().work == 1);
    assert_eq!(rig.far.stats().open_links, 1);
    rig.sink.close().unwrap();
    assert_eq!(rig.far.stats().open_links, 0, "work under way on the link could still land");
}

#[test]
fn closing_a_region_ends_the_get_of_a_runtime() {
    let rig = Rig::new(steady(Profile::ordered()));
    let (mut context, view) = (rig.near.engine.context().unwrap(), rig.source.view().unwrap());
    rig.near.freeze(true);
    context.get(&rig.peer, (&rig.source, 0), (&rig.remote, 0), 8, None).unwrap();
    eventually(|| !context.progress() && rig.near.stats().work == 1);
    rig.source.close().unwrap();
    while rig.near.sim().step() {}
    let mut bytes = [0; 8];
    view.read(0, &mut bytes).unwrap();
    assert_eq!(bytes[..], pattern(8));
    assert_eq!(context.flush().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn numbers_beyond_64_bits_are_refused() {
    struct Any(i128);
    impl Numbers for Any {
        fn count(&self) -> Option<usize> {
            None
        }

        fn at(&self, _: usize) -> i128 {
            self.0
        }
    }
    let rig = Rig::new(Profile::ordered());
    for [here, there, size] in [[i128::MAX, 0, 1], [0, i128::MAX, 1], [1, 1, i128::MAX], [i128::MIN, 0, -1]] {
        let error = rig.peer.write(&rig.source, Any(here), &rig.remote, Any(there), Any(size), None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn waker_may_call_the_engine() {
    struct Eager(Engine, AtomicBool);
    impl std::task::Wake for Eager {
        fn wake(self: std::sync::Arc<Self>) {
            let heard = notes(&self.0).len() == 1;
            self.1.store(heard, SeqCst);
        }
    }
    // A thread that is stuck would also hold up the drop.
    let rig = std::mem::ManuallyDrop::new(Rig::new(Profile::ordered()));
    let eager = std::sync::Arc::new(Eager(rig.far.engine.clone(), AtomicBool::new(false)));
    assert!(rig.far.engine.poll_notification(&eager.clone().into()).is_pending());
    rig.peer.notify("wake up").unwrap();
    eventually(|| eager.1.load(SeqCst));
    drop(std::mem::ManuallyDrop::into_inner(rig));
}
