//! Bad input gets an error that names the entry and the numbers, and nothing is posted.

use crate::{Outcome, bed::*, far::Far};
use farside::{ErrorKind, MAX_PAYLOAD, Memory, MemoryKind, RemoteState, Result};
use std::{fmt::Debug, ptr::NonNull};

crate::cases![
    bad_batches_are_refused_whole,
    bad_pages_are_refused_whole,
    garbled_addresses_and_descriptors_are_refused,
    closed_handles_say_so,
    read_only_memory_is_only_a_source,
];

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    assert_eq!(assert_fails(result, kind, words).remote(), RemoteState::Untouched);
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T>, words: &[&str]) {
    assert_refused(result, ErrorKind::InvalidArgument, words);
}

fn bad_batches_are_refused_whole(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    for kind in KINDS {
        let (local, (number, remote)) = (region(&pair.engine, kind, 1000, 1), pair.remote(kind, 4096, 0));
        let peer = &pair.peer;
        assert_invalid(
            peer.write(&local, [0, 8], &remote, [0, 8, 16], 8, "x"),
            &["2 local offsets", "3 remote offsets"],
        );
        let wraps = [0, u64::MAX - 7];
        assert_invalid(
            peer.write(&local, 0, &remote, wraps, 16, "x"),
            &["entry 1", "18446744073709551608", "\"far\"", "4096"],
        );
        assert_invalid(
            peer.write(&local, [0, 0, 993], &remote, 0, 8, "x"),
            &["entry 2", "993", "local region", "1000"],
        );
        assert_invalid(peer.read(&local, 0, &remote, 0, usize::MAX, "x"), &["entry 0", "18446744073709551615"]);
        assert_invalid(peer.write(&local, [0, -8], &remote, 0, 8, "x"), &["entry 1", "-8", "negative"]);
        assert_invalid(peer.write(&local, 0, &remote, 0, 8, &vec![0; MAX_PAYLOAD + 1]), &["1048577", "1048576"]);
        assert_invalid(peer.fetch_add(&remote, 4, 1), &["offset 4", "multiple of 8"]);
        assert_invalid(peer.fetch_add(&remote, u64::MAX - 7, 1), &["overruns", "4096"]);
        assert_invalid(local.grant(990, 11), &["11 bytes", "990", "1000"]);
        let stranger = bed.builder("near 2").open().unwrap().alloc(8).unwrap();
        assert_invalid(peer.write(&stranger, 0, &remote, 0, 8, "x"), &["another engine"]);
        peer.notify("only this").unwrap();
        assert_eq!(pair.far.notes(), [b"only this"]);
        assert_same(&pair.far.contents(number), &pattern(4096, 0));
    }
    Ok(())
}

fn bad_pages_are_refused_whole(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    let (local, (number, remote)) = (region(&pair.engine, Kind::User, 1000, 1), pair.remote(Kind::User, 500, 0));
    let (peer, mine) = (&pair.peer, pair.engine.pages([&local], 100).unwrap());
    let theirs = peer.pages([&remote], 100).unwrap();
    assert_invalid(peer.write_pages(&mine, [0, 1], &theirs, [0, 5], "x"), &["entry 1", "page 5", "5 remote pages"]);
    assert_invalid(peer.write_pages(&mine, [0, -1], &theirs, [0, 1], "x"), &["entry 1", "page -1", "10 local pages"]);
    assert_invalid(peer.write_pages(&mine, [0], &theirs, [0, 1], "x"), &["1 local indices", "2 remote indices"]);
    assert_invalid(peer.write_pages(&mine, 0, &peer.pages([&remote], 50).unwrap(), 0, "x"), &["100", "50"]);
    assert_invalid(peer.write_pages(&mine, 0, &peer.pages([&remote, &remote], 100).unwrap(), 0, "x"), &["in 2"]);
    assert_invalid(pair.engine.pages([&local], 0), &["0 bytes"]);
    assert_invalid(pair.engine.pages([], 8), &["at least one region"]);
    assert_invalid(mine.grant([3, 10]), &["entry 1", "page 10"]);
    assert!(pair.far.notes().is_empty());
    assert_same(&pair.far.contents(number), &pattern(500, 0));
    Ok(())
}

fn garbled_addresses_and_descriptors_are_refused(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    let (address, (_, descriptor)) = (&pair.far.address, pair.far.region(Kind::Library, 64, 0));
    assert_invalid(pair.engine.connect(&address[..address.len() - 3]), &["not an engine's address", "cut short"]);
    assert_invalid(pair.engine.connect("127.0.0.1:7000"), &["14 bytes", "not an engine's address"]);
    assert_invalid(pair.engine.connect(&descriptor), &["got a region's descriptor", "`region`"]);
    assert_invalid(pair.peer.region(address), &["got an engine's address", "`connect`"]);
    assert_invalid(pair.peer.granted_pages(&descriptor), &["got a region's descriptor"]);
    for at in 0..descriptor.len() {
        let mut changed = descriptor.clone();
        changed[at] ^= 1;
        assert_invalid(pair.peer.region(changed), &["descriptor"]);
        assert_invalid(pair.peer.region(&descriptor[..at]), &["descriptor"]);
    }
    let other = Far::start(bed, "far 2");
    let foreign = other.region(Kind::Library, 64, 0).1;
    assert_refused(pair.peer.region(&foreign), ErrorKind::Stale, &["\"far\"", "another engine or an earlier run"]);
    let foreign = pair.engine.connect(format!(" {}\n", other.address)).unwrap().region(foreign).unwrap();
    assert_invalid(pair.peer.fetch_add(&foreign, 0, 1), &["does not belong to", "\"far\""]);
    Ok(())
}

fn closed_handles_say_so(bed: &Bed) -> Outcome {
    let pair = bed.pair();
    let (local, (number, remote)) = (region(&pair.engine, Kind::Library, 64, 1), pair.remote(Kind::Library, 64, 0));
    let (closed, second) = (region(&pair.engine, Kind::User, 32, 1), pair.engine.connect(&pair.far.address).unwrap());
    closed.close().and_then(|()| closed.close()).unwrap();
    assert_refused(pair.peer.write(&closed, 0, &remote, 0, 8, "x"), ErrorKind::Closed, &["region of 32 bytes"]);
    assert_refused(closed.grant(0, 8), ErrorKind::Closed, &["closed"]);
    pair.peer.close();
    assert_refused(pair.peer.write(&local, 0, &remote, 0, 8, "x"), ErrorKind::Closed, &["\"far\"", "closed"]);
    second.notify("the other handle works").unwrap();
    pair.engine.close().and_then(|()| pair.engine.close()).unwrap();
    assert_refused(second.notify("x"), ErrorKind::Closed, &["engine is closed"]);
    assert_refused(pair.engine.alloc(8), ErrorKind::Closed, &["engine is closed"]);
    assert_refused(pair.engine.connect(&pair.far.address), ErrorKind::Closed, &["engine is closed"]);
    assert_refused(pair.engine.next_notification(None), ErrorKind::Closed, &["engine is closed"]);
    assert_refused(local.to_vec(0, 8), ErrorKind::Closed, &["closed"]);
    assert_eq!(pair.far.notes(), [b"the other handle works"]);
    assert_same(&pair.far.contents(number), &pattern(64, 0));
    Ok(())
}

fn read_only_memory_is_only_a_source(bed: &Bed) -> Outcome {
    static TEXT: [u8; 16] = *b"never to change.";
    let pair = bed.pair();
    // SAFETY: a static is valid for ever, and it is registered as read-only.
    let memory = unsafe { Memory::borrowed(NonNull::from(&TEXT).cast(), TEXT.len(), MemoryKind::Host, false, ()) };
    let (local, (number, remote)) = (pair.engine.register(memory).unwrap(), pair.remote(Kind::User, 16, 0));
    assert_invalid(pair.peer.read(&local, 0, &remote, 0, 16, None), &["read-only"]);
    finish(pair.peer.write(&local, 0, &remote, 0, 8, &local.descriptor())).unwrap();
    pair.far.call(number, |side, number| {
        let (note, sink) = (side.note(), &side.regions[number]);
        let source = note.peer.region(&note.payload).unwrap();
        assert_invalid(note.peer.write(sink, 0, &source, 0, 8, None), &["read-only", "\"near\""]);
        finish(note.peer.read(sink, 8, &source, 8, 8, None)).unwrap();
    });
    assert_same(&pair.far.contents(number), &TEXT);
    Ok(())
}
