//! The promises, as what each operation allows of memory, notifications and its outcome.

use super::{
    node::layer_of,
    schedule::{Schedule, number},
    world::World,
};
use crate::rig::notes;
use farside::{Counter, Error, ErrorKind, RemoteState, Result, Selection, Transfer};
use std::{fmt, ops::Range, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Write,
    Read,
    Atomic,
    Notify,
}

/// How the peer hears of an operation.
pub enum Word {
    None,
    /// The id, this many times over.
    Payload(usize),
    Immediate,
    /// A counter that has room for a second arrival, which must never come.
    Count(Counter),
}

pub struct Operation {
    pub id: u32,
    /// The initiator.
    pub side: usize,
    pub word: Word,
    /// `None` once its end has been seen.
    pub transfer: Option<Transfer>,
    pub cancelled: bool,
    /// What its destination held, and is to hold.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    kind: Kind,
    door: usize,
    layers: Range<usize>,
    /// Each is a side and bytes of it.
    source: (usize, Vec<usize>),
    destination: (usize, Vec<usize>),
    /// It has bytes to move, through a door that was shut before it started.
    doomed: bool,
    closed_links: usize,
    notified: bool,
    /// The target was notified of all the data, and has put its own there since.
    consumed: bool,
    outcome: Option<Result<u64>>,
}

impl Operation {
    /// Fills the source of an operation that is about to start, and lets its destination change.
    pub fn new(
        world: &mut World,
        side: usize,
        kind: Kind,
        door: usize,
        layers: Range<usize>,
        (near, mut far): (Vec<usize>, Vec<usize>),
        rng: &mut fastrand::Rng,
    ) -> Self {
        let id = world.next_id;
        world.next_id += 1;
        if kind == Kind::Atomic && rng.bool() {
            far.truncate(4);
        }
        let (source, destination) = match kind {
            Kind::Read => ((1 - side, far), (side, near)),
            Kind::Write => ((side, near), (1 - side, far)),
            Kind::Atomic | Kind::Notify => ((side, Vec::new()), (1 - side, far)),
        };
        let old = world.nodes[destination.0].load(&destination.1);
        let new: Vec<u8> = old.iter().map(|byte| byte.wrapping_add(rng.u8(1..))).collect();
        let doomed = !new.is_empty() && !world.nodes[1 - side].doors[door].open;
        let closed = kind != Kind::Atomic && world.nodes[side].closed[layers.clone()].contains(&true);
        world.nodes[source.0].store(&source.1, &new);
        // The other regions of a grant stay open when one is closed.
        let partly_open = world.nodes[1 - side].doors[door].layers.len() > 1 && door < super::node::STALE;
        let ajar = partly_open && world.nodes[1 - side].closed.contains(&true);
        for (byte, value) in destination.1.iter().zip(&new).filter(|_| !closed && (!doomed || ajar)) {
            if !world.nodes[destination.0].closed[layer_of(*byte)] {
                world.nodes[destination.0].coming[*byte] = *value;
            }
        }
        let word = match rng.u8(u8::from(kind == Kind::Notify)..6) {
            _ if kind == Kind::Atomic => Word::None,
            0 => Word::None,
            1 => Word::Immediate,
            2 => Word::Count(world.ends[1 - side].engine.counter(id, 2).unwrap()),
            3 => Word::Payload(rng.usize(12..40)),
            _ => Word::Payload(2),
        };
        let (transfer, outcome, cancelled, notified, consumed) = Default::default();
        let closed_links = world.closed_links(side);
        Self {
            id,
            side,
            word,
            transfer,
            cancelled,
            old,
            new,
            kind,
            door,
            layers,
            source,
            destination,
            doomed,
            closed_links,
            notified,
            consumed,
            outcome,
        }
    }

    /// The bytes of its notification.
    pub fn payload(&self) -> Vec<u8> {
        self.id.to_le_bytes().repeat(if let Word::Payload(times) = self.word { times } else { 1 })
    }

    fn is_delivered(&self, world: &World) -> bool {
        self.consumed || world.nodes[self.destination.0].load(&self.destination.1) == self.new
    }

    /// Overwrites the source, as a program does that was told that it may.
    fn reuse_source(&self, world: &mut World, only_layer: Option<usize>) {
        let reused = self.source.1.iter().zip(&self.new).map(|(byte, value)| (*byte, !value));
        let (bytes, values): (Vec<_>, Vec<_>) =
            reused.filter(|(byte, _)| only_layer.is_none_or(|layer| layer_of(*byte) == layer)).unzip();
        world.nodes[self.source.0].store(&bytes, &values);
    }

    fn seal_destination(&self, world: &mut World) {
        world.nodes[self.destination.0].seal(self.destination.1.iter().copied());
    }
}

impl Schedule<'_> {
    /// Checks memory and notifications, and with `poll` the transfers too.
    pub fn check(&mut self, poll: bool) {
        let mut ended = Vec::new();
        for (index, operation) in self.operations.iter().enumerate().filter(|_| poll) {
            if let Some(transfer) = operation.transfer.as_ref().filter(|transfer| transfer.done()) {
                ended.push((index, transfer.value(Some(Duration::ZERO))));
            }
        }
        // This also has each engine carry out the atomics that have reached it.
        let heard = self.world.ends.each_ref().map(|end| notes(&end.engine));
        self.look();
        for (side, payloads) in heard.iter().enumerate() {
            for payload in payloads {
                let sent = |op: &Operation| matches!(op.word, Word::Payload(_) | Word::Immediate) && op.side != side;
                let index = self.operations.iter().position(|op| sent(op) && op.payload() == *payload);
                self.notified(index.unwrap_or_else(|| panic!("nothing under way sent the notification {payload:?}")));
            }
        }
        for index in 0..self.operations.len() {
            if let Word::Count(counter) = &self.operations[index].word {
                let before = self.operations[index].notified.into();
                (before..counter.arrived()).for_each(|_| self.notified(index));
            }
        }
        ended.into_iter().for_each(|(index, outcome)| self.end(index, outcome));
    }

    fn look(&mut self) {
        self.world.nodes.iter_mut().for_each(|node| node.look());
    }

    /// A notification arrives at most once, and only after all its data.
    fn notified(&mut self, index: usize) {
        self.record("notified", index);
        let (operation, later) = self.operations[index..].split_first_mut().unwrap();
        assert!(!std::mem::replace(&mut operation.notified, true), "{index} notified twice");
        assert!(operation.is_delivered(self.world), "{index} notified before its data was delivered");
        let untouched = |error: &Error| error.remote() == RemoteState::Untouched;
        assert!(!matches!(&operation.outcome, Some(Err(e)) if untouched(e)), "{index} was untouched, yet notified");
        let in_line = |op: &Operation| op.kind == Kind::Notify && !matches!(op.word, Word::Count(_));
        if self.world.selection == Selection::ThreadLocal && in_line(operation) && !self.lost {
            let overtook = |op: &Operation| in_line(op) && op.side == operation.side && op.notified;
            assert!(!later.iter().any(overtook), "{index} was overtaken by a later notification of its thread");
        }
        if operation.kind == Kind::Read {
            operation.reuse_source(self.world, None);
        } else {
            operation.consumed = true;
            self.world.nodes[operation.destination.0].store(&operation.destination.1, &operation.old);
        }
    }

    /// Done means delivered and notified; a failure has a cause that the schedule gave it; ended means quiet.
    pub fn end(&mut self, index: usize, outcome: Result<u64>) {
        let (operation, world) = (&mut self.operations[index], &mut *self.world);
        (operation.transfer, operation.outcome) = (None, Some(outcome.clone()));
        let (near, far) = (&world.nodes[operation.side], &world.nodes[1 - operation.side]);
        let what = match &outcome {
            Ok(value) => {
                assert!(!operation.doomed, "{index} went through a door that was shut");
                assert!(operation.is_delivered(world), "{index} is done, but not delivered");
                assert_eq!(
                    operation.notified,
                    !matches!(operation.word, Word::None),
                    "{index} is done, but unheard of"
                );
                assert_eq!(
                    *value,
                    if operation.kind == Kind::Atomic { number(&operation.old) } else { 0 },
                    "value of {index}"
                );
                "done"
            }
            Err(error) => {
                if error.remote() == RemoteState::Untouched {
                    let kept = operation.kind == Kind::Read || far.load(&operation.destination.1) == operation.old;
                    assert!(kept && !operation.notified, "{index} says that it left the peer untouched");
                }
                let reset =
                    operation.kind == Kind::Atomic && world.closed_links(operation.side) > operation.closed_links;
                match error.kind() {
                    ErrorKind::Stale if !far.doors[operation.door].open => "stale",
                    ErrorKind::Closed if near.closed[operation.layers.clone()].contains(&true) => "closed",
                    ErrorKind::Cancelled if operation.cancelled => "cancelled",
                    ErrorKind::PeerLost | ErrorKind::Unavailable if self.lost => "peer lost",
                    ErrorKind::Transport if error.to_string().ends_with("an injected fault") => "failed",
                    ErrorKind::Transport if reset && error.remote() == RemoteState::Unknown => "atomic unknown",
                    _ => panic!("{index} failed for no reason that the schedule gave it"),
                }
            }
        };
        operation.seal_destination(world);
        operation.reuse_source(world, None);
        self.record(what, index);
    }

    /// After a revocation nothing changes the owner's memory through that door, and nothing reads it.
    pub fn revoked(&mut self, owner: usize, door: usize) {
        self.look();
        self.world.nodes[owner].doors[door].open = false;
        for operation in self.operations.iter().filter(|op| op.side != owner && op.door == door) {
            match operation.kind {
                Kind::Read => operation.reuse_source(self.world, None),
                _ => operation.seal_destination(self.world),
            }
        }
    }

    /// After a close nothing changes the region, and nothing reads it: neither a peer's transfer nor the owner's.
    pub fn closed(&mut self, owner: usize, layer: usize) {
        self.look();
        let node = &mut self.world.nodes[owner];
        node.closed[layer] = true;
        node.doors.iter_mut().filter(|door| door.layers.contains(&layer)).for_each(|door| door.open = false);
        node.seal((0..node.held.len()).filter(|byte| layer_of(*byte) == layer));
        for operation in self.operations.iter().filter(|operation| operation.source.0 == owner) {
            operation.reuse_source(self.world, Some(layer));
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, side, door, layers, notified, outcome, destination, .. } = self;
        let cells: Vec<_> = destination.1.iter().step_by(super::node::CELL).collect();
        write!(f, "{kind:?} by {side} of {layers:?} through door {door} to bytes {cells:?}: {notified} {outcome:?}")
    }
}
