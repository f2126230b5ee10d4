//! A queue pair is usable with no engine.

use crate::{Outcome, bed::*, ends};
use farside::{ErrorKind, Memory, RemoteState};
use farside_verbs::{Coordinates, Key, Nic, QueuePair, Received};
use farside_verbs_core::{DeviceKey, Registration};
use std::{sync::Arc, time::Duration};

pub const LEN: usize = 100_000;

pub struct End {
    pub nic: Nic,
    pub pair: QueuePair,
    pub memory: Arc<Memory>,
    pub key: Key,
}

impl End {
    fn new(port: &str, seed: u64) -> Self {
        let (nic, memory) = (Nic::open(port).unwrap(), Arc::new(pattern(LEN, seed).into()));
        Self { pair: nic.queue_pair(PATIENCE).unwrap(), key: nic.register(&memory).unwrap(), nic, memory }
    }

    pub fn contents(&self) -> Vec<u8> {
        let mut bytes = vec![0; LEN];
        self.memory.read(0, &mut bytes).map(|()| bytes).unwrap()
    }

    fn at(&self, offset: u64) -> DeviceKey {
        DeviceKey { base: self.key.remote_key().base + offset, ..self.key.remote_key() }
    }
}

/// A near end with `pattern(1)`, connected to a far end with zeros.
pub fn connected() -> Result<(End, End), &'static str> {
    let [near, far] = ends()?;
    let (mut near, mut far) = (End::new(&near, 1), End::new(&format!("{far}:mtu=512"), 0));
    near.pair.connect(&far.pair.coordinates()).unwrap();
    far.pair.connect(&near.pair.coordinates()).unwrap();
    Ok((near, far))
}

pub fn pair_writes_reads_and_sends() -> Outcome {
    let (mut near, mut far) = connected()?;
    assert_eq!(far.pair.receive(Duration::from_millis(1)).unwrap(), None);
    near.pair.write(&near.key, 0..10, far.at(0), None).unwrap();
    near.pair.write(&near.key, 10..LEN, far.at(10), Some(0x0102_0304)).unwrap();
    assert_eq!(far.pair.receive(PATIENCE).unwrap(), Some(Received::Immediate { value: 0x0102_0304, len: LEN - 10 }));
    assert_same(&far.contents(), &pattern(LEN, 1));
    far.pair.read(&far.key, 0..LEN / 2, near.at(LEN as u64 / 2)).unwrap();
    assert_same(&far.contents(), &pattern(LEN, 1)[LEN / 2..].repeat(2));
    near.pair.write(&near.key, 0..0, far.at(0), Some(7)).unwrap();
    assert_eq!(far.pair.receive(PATIENCE).unwrap(), Some(Received::Immediate { value: 7, len: 0 }));
    // More than the receiver has buffers for, and of every way to carry them.
    let messages =
        || [0, 1, 220, 221, QueuePair::MAX_MESSAGE].repeat(40).into_iter().zip(1..).map(|(n, s)| pattern(n, s));
    std::thread::scope(|scope| {
        scope.spawn(|| messages().for_each(|message| far.pair.send(&message).unwrap()));
        messages().for_each(|want| assert_eq!(near.pair.receive(PATIENCE).unwrap(), Some(Received::Message(want))));
    });
    Ok(())
}

pub fn failure_closes_the_pair_and_keeps_what_had_come() -> Outcome {
    let (mut near, mut far) = connected()?;
    near.pair.send(b"before").unwrap();
    let error = assert_fails(near.pair.write(&near.key, 0..LEN, far.at(1), None), ErrorKind::Stale, &["refused"]);
    assert_eq!(error.remote(), RemoteState::Unknown);
    assert_fails(near.pair.send(b"after"), ErrorKind::Stale, &["refused"]);
    assert_eq!(far.pair.receive(PATIENCE).unwrap(), Some(Received::Message(b"before".into())));

    // A peer that never connects never answers.
    let (mut lonely, silent) = (near.nic.queue_pair(Duration::from_millis(50)).unwrap(), far.nic.queue_pair(PATIENCE));
    lonely.connect(&silent.as_ref().unwrap().coordinates()).unwrap();
    assert_fails(lonely.send(b"anyone?"), ErrorKind::PeerLost, &["50ms"]);
    Ok(())
}

pub fn bad_arguments_are_refused_and_close_nothing() -> Outcome {
    const INVALID: ErrorKind = ErrorKind::InvalidArgument;
    let (mut near, far) = connected()?;
    let (mut fresh, theirs) = (near.nic.queue_pair(PATIENCE).unwrap(), far.pair.coordinates());
    for bad in [Coordinates { qpn: 1 << 24, ..theirs }, Coordinates { mtu: 1500, ..theirs }] {
        assert_fails(fresh.connect(&bad), ErrorKind::Protocol, &["24 bits", "1024"]);
    }
    assert_fails(fresh.send(b"early"), INVALID, &["not connected"]);
    assert_fails(near.pair.connect(&theirs), INVALID, &["connected already"]);
    assert_fails(near.pair.write(&near.key, 1..LEN + 1, far.at(0), None), INVALID, &["overruns"]);
    assert_fails(near.pair.write(&far.key, 0..1, far.at(0), None), INVALID, &["another Nic"]);
    assert_fails(near.pair.send(&[0; QueuePair::MAX_MESSAGE + 1]), INVALID, &["limit of 1024"]);
    near.pair.write(&near.key, 0..LEN, far.at(0), None).unwrap();
    assert_same(&far.contents(), &near.contents());
    Ok(())
}
