//! Callers who should not get in, on both sockets of an engine that the test starts. Each is refused alone.

use crate::{
    heap,
    parsers::{
        caller::{Caller, Way, frame, knock, secret},
        control, encode,
    },
    rig::*,
};
use farside::{Engine, ErrorKind, PeerEvent};
use farside_sim::Profile;
use farside_wire::{
    Address, FORMAT_VERSION,
    envelope::{self, Kind},
};
use std::time::Duration;

const WAYS: [Way; 2] = [Way::Unix, Way::Loopback];
/// A challenge with its length: all that a stranger is ever told.
const CHALLENGE: usize = 4 + 1 + 16 + 32;

/// Checks that the far engine's memory is as it was, that it has met nobody else, and that it serves on.
#[track_caller]
fn assert_unharmed(rig: &Rig) {
    rig.take_written(&[], 0);
    finish(rig.write(&[0], Rig::LEN, "served"));
    rig.take_written(&[0], Rig::LEN);
    assert_eq!(notes(&rig.far.engine), [b"served"]);
    while let Some(event) = rig.far.engine.next_peer_event(Some(Duration::ZERO)).unwrap() {
        assert!(matches!(&event, PeerEvent::Joined(peer) if peer.name() == "near"), "{event:?}");
    }
    heap::assert_nothing_large_was_allocated();
}

/// The address of `engine` with one bit of its secret wrong.
pub fn wrong_address(engine: &Engine) -> Vec<u8> {
    let (address, mut secret) = (Address::parse(engine.address().as_bytes()).unwrap(), secret(engine));
    secret[0] ^= 1;
    envelope::seal(Kind::Address, &(address.engine, address.sockets, secret))
}

#[test]
fn stranger_is_hung_up_on_and_told_nothing() {
    let rig = Rig::new(Profile::ordered());
    let oversized = |length: u32| [&length.to_le_bytes()[..], &[1; 200]].concat();
    for way in WAYS {
        for bytes in
            [b"GET / HTTP/1.1\r\n\r\n".into(), vec![0; 64], oversized(129), oversized(u32::MAX), frame(&[1; 5])]
        {
            let mut caller = Caller::new(&rig.far.engine, way);
            caller.say(&bytes);
            assert_eq!(caller.rest(), [], "{way:?} {bytes:?}");
        }
    }
    assert_unharmed(&rig);
}

#[test]
fn wrong_replayed_or_reflected_proof_opens_no_session() {
    let rig = Rig::new(Profile::ordered());
    let engine = &rig.far.engine;
    type Forge = fn(&mut Caller, &Engine, Way) -> Vec<u8>;
    let forgeries: [Forge; 4] = [
        |caller, _, _| caller.proof(&[0; 32]),
        |caller, engine, way| (caller.proof(&[0; 32]), Caller::new(engine, way).proof(&secret(engine))).1,
        |caller, _, _| (caller.say(&knock(FORMAT_VERSION)), frame(&caller.hear().unwrap()[17..])).1,
        |caller, _, _| (caller.proof(&[0; 32]), Vec::new()).1,
    ];
    for (way, forge) in WAYS.into_iter().flat_map(|way| forgeries.map(|forge| (way, forge))) {
        let mut caller = Caller::new(engine, way);
        let proof = forge(&mut caller, engine, way);
        caller.say(&[proof, frame(&control::hello())].concat());
        assert_eq!(caller.rest(), []);
    }
    let error = rig.near.engine.connect(wrong_address(engine)).unwrap_err();
    assert!(error.kind() == ErrorKind::Stale && error.to_string().contains("get its new address"), "{error}");
    assert_unharmed(&rig);
}

#[test]
fn other_format_version_is_told_ours_and_refused() {
    let rig = Rig::new(Profile::ordered());
    for way in WAYS {
        let mut caller = Caller::new(&rig.far.engine, way);
        caller.say(&knock(FORMAT_VERSION + 1));
        let said = caller.rest();
        assert_eq!((said.len(), said[4]), (CHALLENGE, FORMAT_VERSION));
    }
    assert_unharmed(&rig);
}

#[test]
fn handshake_that_is_cut_short_anywhere_opens_no_session() {
    let rig = Rig::new(Profile::ordered());
    for way in WAYS {
        for cut in 0..knock(FORMAT_VERSION).len() {
            let mut caller = Caller::new(&rig.far.engine, way);
            caller.say(&knock(FORMAT_VERSION)[..cut]);
            assert_eq!(caller.leave(), []);
        }
        for cut in 0..4 + 32 + frame(&control::hello()).len() {
            let mut caller = Caller::new(&rig.far.engine, way);
            let rest = [caller.proof(&secret(&rig.far.engine)), frame(&control::hello())].concat();
            caller.say(&rest[..cut]);
            assert_eq!(caller.leave(), []);
        }
    }
    assert_unharmed(&rig);
}

#[test]
fn invited_caller_is_refused_an_oversized_frame_or_the_link_of_another() {
    let rig = Rig::new(Profile::ordered());
    let endless_name = [encode(&(0u32, [1u8; 16], 1u64, u32::MAX)), vec![b'a'; 50]].concat();
    let [link, request] = control::link(0, 0).map(|message| frame(&message));
    for way in WAYS {
        for bytes in [u32::MAX.to_le_bytes().into(), frame(&endless_name), [&link[..], &request].concat()] {
            let mut caller = Caller::invited(&rig.far.engine, way);
            caller.say(&bytes);
            assert_eq!(caller.rest(), []);
        }
    }
    assert_unharmed(&rig);
}

#[test]
fn silent_callers_keep_nobody_out() {
    let rig = Rig::new(Profile::ordered());
    // More than the engine admits at once on each socket.
    let silent = WAYS.map(|way| (0..160).map(|_| Caller::new(&rig.far.engine, way)).collect::<Vec<_>>());
    // Its links are new connections, which queue behind the silent ones.
    assert_unharmed(&rig);
    let mut invited = Caller::invited(&rig.far.engine, Way::Loopback);
    invited.say(&frame(&control::hello()));
    assert!(invited.hear().is_some());
    silent.into_iter().for_each(|mut callers| assert_eq!(callers.swap_remove(0).rest(), []));
}

#[test]
fn silent_caller_is_hung_up_on_after_the_timeout() {
    let engine = control::builder().timeout(Duration::from_millis(50)).open().unwrap();
    let mut callers = WAYS.map(|way| Caller::new(&engine, way));
    callers.iter_mut().for_each(|caller| caller.say(&[17]));
    callers.into_iter().for_each(|caller| assert_eq!(caller.rest(), []));
}

#[cfg(feature = "tcp")]
#[test]
fn forged_request_on_a_tcp_link_moves_nothing() {
    use crate::parsers::stream::{range, request};
    const REFUSED: [u8; 16] = 2u128.to_le_bytes();
    let engine = Engine::builder().providers(["tcp"]).open().unwrap();
    let region = engine.register(pattern(4096)).unwrap();
    let grant = region.grant(1024, 1024).unwrap();
    let key = envelope::open::<(u64, u64)>(Kind::Region, &grant.descriptor()).unwrap().1;
    let (guess, key) = ((key ^ 1).to_le_bytes(), key.to_le_bytes());
    let link = |way| {
        let (mut session, mut link) = (Caller::invited(&engine, way), Caller::invited(&engine, way));
        session.say(&frame(&control::hello()));
        session.hear().unwrap();
        link.say(&control::link(2, 0).map(|message| frame(&message)).concat());
        assert_eq!(link.hear().unwrap()[0], 0, "the link was refused");
        (session, link)
    };
    for way in WAYS {
        let (_session, mut caller) = link(way);
        let good_then_bad = [range(0, 4), range(1021, 4)].concat();
        for (key, ranges) in [(guess, range(0, 8)), (key, range(1020, 8)), (key, range(!3, 8)), (key, good_then_bad)] {
            caller.say(&[request(1, 0, key, &ranges), vec![0; 8], request(2, 0, key, &ranges)].concat());
            assert_eq!(caller.take(32).unwrap(), [REFUSED; 2].concat());
        }
        caller.say(&request(2, 0, key, &range(1020, 4)));
        assert_eq!(caller.take(16 + 4).unwrap()[16..], pattern(2048)[2044..]);

        let oversized = request(5, 0, key, &[0; 60_000])[..16].into();
        for bytes in
            [request(2, 0, key, &range(0, u32::MAX)), request(1, 0, key, &[0; 13]), request(9, 0, key, &[]), oversized]
        {
            let (session, mut caller) = link(way);
            caller.say(&bytes);
            assert_eq!(caller.rest(), []);
            session.rest();
        }
    }
    assert!(contents(&region) == pattern(4096));
    engine.connect(engine.address()).unwrap().notify("served").unwrap();
    assert_eq!(notes(&engine), [b"served"]);
    heap::assert_nothing_large_was_allocated();
}
