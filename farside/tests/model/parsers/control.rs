//! Control messages from a caller that has proved the secret, to a whole engine on its Unix socket.
//!
//! The input is pieces, each behind a byte with its length. Those with that byte's top bit set go on a second socket,
//! once the first has been answered, so that they can ask for a link of the session which the first began.

use super::{
    caller::{Caller, Way, frame},
    encode,
};
use farside::{Builder, Engine, EngineId};
use farside_sim::{Profile, Sim};
use farside_wire::{DomainCard, Hello, Interface, LinkRequest};
use std::{sync::LazyLock, time::Duration};

const TOKEN: [u8; 16] = [9; 16];
const PROVIDERS: [&str; 3] = ["sim", "shm", "tcp"];

/// An engine with each of `PROVIDERS` that this build has. If its threads die, later callers get no answer.
pub fn builder() -> Builder {
    let built = [cfg!(feature = "shm"), cfg!(feature = "tcp")];
    let providers = PROVIDERS[1..].iter().zip(built).filter(|(_, built)| *built).map(|(name, _)| name);
    Engine::builder().domain(Sim::new(Profile::ordered(), 0)).providers(providers).contexts(1).spin(Duration::ZERO)
}

/// Begins a session.
pub fn hello() -> Vec<u8> {
    let card = |name: &str| DomainCard { provider: name.into(), device: "d".into(), card: vec![1], megabits: None };
    let (timeout, domains) = (Duration::from_secs(600), PROVIDERS.map(card).into());
    let interfaces =
        vec![Interface { name: "lo".into(), ip: [127, 0, 0, 2].into(), prefix: 8, megabits: Some(1), index: None }];
    encode(&(
        0u32,
        TOKEN,
        Hello { engine: EngineId(1), name: "caller".into(), timeout, domains, interfaces, routes: Vec::new() },
    ))
}

/// The two messages that ask for a link of that session, from one of `PROVIDERS` to a domain of the engine.
pub fn link(from_domain: usize, to_domain: usize) -> [Vec<u8>; 2] {
    let (card, keys) = (vec![2; 16], vec![3]);
    let request = LinkRequest { lane: 1, serial: 1, from_domain, to_domain, card, keys, ..LinkRequest::default() };
    [encode(&(1u32, TOKEN)), encode(&request)]
}

pub fn seeds() -> Vec<Vec<u8>> {
    // A heartbeat, a call back, a question about a file and its answer, credit, no call, and goodbye.
    let control =
        [vec![0], vec![2, 1, 0, 0], vec![3, 1, 7], vec![4, 1, 1], encode(&(5u32, u64::MAX)), vec![6, 1], vec![1]];
    let pieces = |socket: u8, messages: &[Vec<u8>]| -> Vec<u8> {
        messages.iter().flat_map(|message| [&[socket << 7 | message.len() as u8], &message[..]].concat()).collect()
    };
    let mut rests = vec![pieces(0, &control), pieces(1, &[encode(&(2u32, TOKEN, 1u64))]), pieces(1, &[hello()])];
    rests.push(pieces(1, &[encode(&(3u32, TOKEN, 0usize)), vec![0]]));
    rests.extend((0..PROVIDERS.len()).map(|domain| pieces(1, &link(domain, domain))));
    rests.into_iter().map(|rest| [pieces(0, &[hello()]), rest].concat()).collect()
}

pub fn check(mut input: &[u8]) -> bool {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| builder().open().unwrap());
    let mut said = [Vec::new(), Vec::new()];
    while let Some((head, rest)) = input.split_first() {
        let message;
        (message, input) = rest.split_at(rest.len().min(usize::from(head & 0x7f)));
        said[usize::from(head >> 7)].extend(frame(message));
    }
    let mut first = Caller::invited(&ENGINE, Way::Unix);
    first.say(&said[0]);
    let accepted = !said[0].is_empty() && first.hear().is_some();
    if !said[1].is_empty() {
        let mut second = Caller::invited(&ENGINE, Way::Unix);
        second.say(&said[1]);
        second.leave();
    }
    first.leave();
    while ENGINE.next_peer_event(Some(Duration::ZERO)).unwrap().is_some() {}
    accepted
}
