//! Locked memory, access rights, atomics and forks.

use crate::{
    Outcome,
    bare::{LEN, connected},
    bed::*,
    child::alone,
    choice::check_works,
    ends, verbs,
};
use farside::{Engine, ErrorKind, Memory, MemoryKind, Peer, RemoteRegion};
use farside_verbs_core::{DeviceKey, Registration};
use rustix::{
    process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid},
    thread::{CapabilitySet, CapabilitySets, set_capabilities},
};
use std::{
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

const OTHERS: [(&str, bool); 2] = [("shm", cfg!(feature = "shm")), ("tcp", cfg!(feature = "tcp"))];

pub fn memlock_error_has_the_limit_the_need_and_the_remedy() -> Outcome {
    alone(&verbs("", "")?, |bed| {
        let (none, limit) = (CapabilitySet::empty(), Some(64 << 10));
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).unwrap();
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        let words = ["limited to 64 KiB", "needs 655", "ulimit -l"];
        assert_fails(bed.near().alloc(64 << 20), ErrorKind::Resource, &words);

        // A small region fits, but not the queue that would move it.
        let (near, far) = (bed.near(), bed.near());
        let (peer, region) = (near.connect(far.address()).unwrap(), far.alloc(8).unwrap());
        let outcome = round_trip(&near, &peer, &peer.region(region.descriptor()).unwrap(), 1);
        assert_fails(outcome, ErrorKind::Resource, &["limited to 64 KiB", "ulimit -l"]);

        let verbs = farside::info().into_iter().find(|provider| provider.name == "verbs").unwrap();
        assert!(verbs.devices[0].details.iter().any(|(name, value)| name == "memlock" && value.contains(words[0])));
        OTHERS.iter().filter(|(_, built)| *built).for_each(|(provider, _)| check_works(provider));
        Ok(())
    })
}

fn add(peer: &Peer, word: &RemoteRegion, count: usize) -> Vec<u64> {
    (0..count).map(|_| peer.fetch_add(word, 0, 1).unwrap()).collect()
}

#[track_caller]
fn assert_each_once(mut olds: Vec<u64>, total: &[u8]) {
    olds.sort_unstable();
    assert!(olds.iter().copied().eq(0..olds.len() as u64), "a value was fetched twice, or never");
    assert_eq!(total, (olds.len() as u64).to_ne_bytes());
}

pub fn owner_shm_peer_and_verbs_peer_count_one_word_exactly() -> Outcome {
    let [near, far] = ends()?;
    cfg!(feature = "shm").then_some(()).ok_or("it needs the feature shm")?;
    let bed = Bed::new(&format!("verbs:{near}|shm,verbs:{far}"));
    let (pair, count) = (bed.pair(), bed.count(10_000, 100_000));
    let (number, descriptor) = pair.far.region(Kind::Library, 8, 0);
    let peers = [pair.peer.clone(), Bed::new("shm").near().connect(&pair.far.address).unwrap()];
    assert_eq!(peers.each_ref().map(|peer| peer.path().provider), ["verbs", "shm"]);
    // The two that are fast are held back, so that all three count at once.
    let pause = || std::thread::sleep(Duration::from_micros(50));
    let owner = pair.far.begin((number, count), |side, (number, count)| {
        // SAFETY: the region is open, and starts on a page.
        let word = unsafe { AtomicU64::from_ptr(side.regions[number].as_ptr().cast()) };
        let add = |_| (std::thread::sleep(Duration::from_micros(50)), word.fetch_add(1, Ordering::SeqCst)).1;
        (0..count).map(add).collect::<Vec<u64>>()
    });
    let mut olds = in_threads(2, |thread| {
        let word = peers[thread].region(&descriptor).unwrap();
        (0..count).flat_map(|_| ((thread == 1).then(pause), add(&peers[thread], &word, 1)).1).collect::<Vec<u64>>()
    });
    olds.push(owner());
    assert_each_once(olds.concat(), &pair.far.contents(number));
    Ok(())
}

pub fn device_carries_out_atomics_on_request() -> Outcome {
    let pair = verbs("atomics=nic", "atomics=nic")?.pair();
    let (number, word) = pair.remote(Kind::Library, 8, 0);
    assert_each_once(in_threads(2, |_| add(&pair.peer, &word, 100)).concat(), &pair.far.contents(number));
    // Only a device answers for a frozen owner.
    pair.far.signal(libc::SIGSTOP)?;
    assert_eq!(pair.peer.compare_swap(&word, 0, 7, 1).unwrap(), 200);
    assert_eq!(pair.peer.compare_swap(&word, 0, 200, 1 << 40).unwrap(), 200);
    assert_eq!(pair.peer.fetch_add(&word, 0, 0).unwrap(), 1 << 40);
    pair.far.signal(libc::SIGCONT)?;
    pair.far.call((), |side, ()| side.regions.clear());
    assert_stale(pair.peer.fetch_add(&word, 0, 1).map(drop));

    let mixed = verbs("atomics=owner", "")?.near().connect(&pair.far.address);
    assert_fails(mixed, ErrorKind::Unavailable, &["atomics=owner"]);
    Ok(())
}

/// Bytes on pages that the process cannot write.
fn read_only() -> (&'static [u8], Memory) {
    static BYTES: [u8; 10_000] = [5; 10_000];
    // SAFETY: a static is valid for reads for ever.
    (&BYTES, unsafe { Memory::borrowed(NonNull::from(&BYTES).cast(), BYTES.len(), MemoryKind::Host, false, ()) })
}

pub fn read_only_memory_can_be_read_and_not_written() -> Outcome {
    let ((mut near, far), (bytes, memory)) = (connected()?, read_only());
    let key = far.nic.register(&Arc::new(memory)).unwrap();
    near.pair.read(&near.key, 0..bytes.len(), key.remote_key()).unwrap();
    assert_same(&near.contents()[..bytes.len()], bytes);
    assert_fails(near.pair.write(&near.key, LEN - 8..LEN, key.remote_key(), None), ErrorKind::Stale, &["refused"]);

    let pair = verbs("", "")?.pair();
    let (source, (number, remote)) = (pair.engine.register(read_only().1).unwrap(), pair.remote(Kind::User, 10_000, 0));
    finish(pair.peer.write(&source, 0, &remote, 0, bytes.len(), None)).unwrap();
    assert_same(&pair.far.contents(number), bytes);
    Ok(())
}

pub fn reissued_key_does_not_open_old_addresses() -> Outcome {
    let (mut near, far) = connected()?;
    let old = far.key.remote_key();
    far.key.revoke().unwrap();
    // What an old descriptor would hold, had the device given the same memory the same key again.
    let again = far.nic.register(&far.memory).unwrap();
    let stale = DeviceKey { key: again.remote_key().key, ..old };
    assert_fails(near.pair.write(&near.key, 0..LEN, stale, None), ErrorKind::Stale, &["refused"]);
    assert_same(&far.contents(), &pattern(LEN, 0));
    Ok(())
}

pub fn forked_child_leaves_its_parent_alone() -> Outcome {
    alone(&verbs("", "")?, |bed| {
        let ((mut near, far), pair) = (connected()?, bed.pair());
        pair.assert_works(LEN);
        // SAFETY: the other threads are asleep, and the child leaves by `_exit`.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            assert_fails(near.pair.send(b"child"), ErrorKind::InvalidArgument, &["before a fork"]);
            drop((near, far, pair.peer, pair.engine));
            let own: Engine = bed.near();
            drop((own.alloc(LEN).unwrap(), own));
            // SAFETY: it runs none of the parent's exit handlers.
            unsafe { libc::_exit(0) }
        };
        // A store to a shared page must not part the process from the page that the device has.
        far.memory.write(0, &[9; LEN]).unwrap();
        assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
        near.pair.write(&near.key, 0..LEN, far.key.remote_key(), None).unwrap();
        assert_same(&far.contents(), &pattern(LEN, 1));
        pair.assert_works(LEN);
        Ok(())
    })
}
