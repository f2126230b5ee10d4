//! Seeded mutations of valid input for each parser: a quick stand-in for the fuzzers in `fuzz/`.

use crate::{
    heap,
    parsers::{address, control, descriptor, stream},
};
use std::panic::catch_unwind;

/// The edges of fixed-size and variable-length integers.
const EDGES: [&[u8]; 6] = [
    &[0],
    &[0x7f],
    &[0xff; 4],
    &[0xff; 8],
    &[0xff, 0xff, 0xff, 0xff, 0x0f],
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
];

fn mutate(input: &mut Vec<u8>, other: &[u8], rng: &mut fastrand::Rng) {
    let start = rng.usize(..=input.len());
    let (new, replaced) = match rng.u8(..6) {
        0 => (vec![input.get(start).map_or(0, |byte| byte ^ 1 << rng.u8(..8))], 1),
        1 => (vec![rng.u8(..)], 1),
        2 => (Vec::new(), rng.usize(..=input.len())),
        3 => (other[rng.usize(..other.len())..].into(), 0),
        roll => {
            let edge = EDGES[rng.usize(..EDGES.len())];
            (edge.into(), if roll == 4 { edge.len() } else { 1 })
        }
    };
    input.splice(start..input.len().min(start + replaced), new);
}

fn survives(count: u64, seeds: Vec<Vec<u8>>, check: fn(&[u8]) -> bool) {
    assert!(seeds.iter().filter(|seed| check(seed)).count() * 2 >= seeds.len(), "the seeds are out of date");
    let accepted = (0..count).filter(|seed| {
        let rng = &mut fastrand::Rng::with_seed(*seed);
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        (0..rng.usize(1..4)).for_each(|_| mutate(&mut input, &seeds[rng.usize(..seeds.len())], rng));
        catch_unwind(|| check(&input)).unwrap_or_else(|_| panic!("seed {seed} gave the input {input:?}"))
    });
    assert!((1..count).contains(&(accepted.count() as u64)), "the mutations all met one fate");
    heap::assert_nothing_large_was_allocated();
}

#[test]
fn mutated_addresses_parse_or_are_refused() {
    survives(20_000, address::seeds(), address::check);
}

#[test]
fn mutated_descriptors_reach_only_what_was_granted() {
    survives(4000, descriptor::seeds(), descriptor::check);
}

#[test]
fn mutated_control_messages_leave_the_engine_serving() {
    survives(2000, control::seeds(), control::check);
}

#[test]
fn mutated_requests_reach_only_what_was_granted() {
    survives(20_000, stream::requests::seeds(), stream::requests::check);
}

#[test]
fn mutated_replies_touch_only_what_was_asked_for() {
    survives(20_000, stream::replies::seeds(), stream::replies::check);
}
