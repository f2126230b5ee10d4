//! Counters that fire after a number of arrivals, from any peers and in any order.

use crate::cost;
use farside_fabric_ctx::{Shared, Watched};
use farside_verbs_core::{Error, ErrorKind, Result, sync::lock};
use farside_wire::{Birth, Session, engine_closed};
use rustc_hash::FxHashMap;
use std::{
    collections::{VecDeque, hash_map::Entry},
    sync::{Arc, Mutex},
    task::{Poll, Waker},
    time::Duration,
};

const ARRIVAL: usize = size_of::<u32>();
const MAX_ABANDONED: usize = 65536;

/// An engine's counters, by id.
#[derive(Default)]
pub struct Counters(Mutex<Table>);

#[derive(Default)]
struct Table {
    slots: FxHashMap<u32, Slot>,
    /// The ids of the latest counters to be abandoned.
    abandoned: VecDeque<u32>,
    closed: bool,
}

enum Slot {
    /// Arrivals that no counter has claimed. The first keeps its sender's credit, which bounds how many of these
    /// there can be.
    Early {
        arrivals: u64,
        first: Arc<Session>,
    },
    Awaited(Arc<Watched<Progress>>),
    /// The counter was dropped, and this many of its arrivals have yet to come and be discarded.
    Abandoned(u64),
}

#[derive(Default)]
struct Progress {
    missing: u64,
    closed: bool,
}

impl Progress {
    fn outcome(&mut self) -> Option<Result<()>> {
        if self.missing == 0 { Some(Ok(())) } else { self.closed.then(|| Err(engine_closed())) }
    }
}

/// Fires once its arrivals have come. Dropping it before then discards them, and those still to come.
pub struct Counter {
    counters: Arc<Counters>,
    id: u32,
    expected: u64,
    progress: Arc<Watched<Progress>>,
    /// A forked child may find the locks held for ever.
    birth: Birth,
}

impl Counters {
    /// A counter for the next `expected` arrivals with `id`, starting with any that came early.
    pub fn expect(self: &Arc<Self>, id: u32, expected: u64) -> Result<Counter> {
        let mut table = lock(&self.0);
        let (mut missing, mut creditor) = (expected, None);
        if table.closed {
            return Err(engine_closed());
        }
        match table.slots.get_mut(&id) {
            Some(Slot::Awaited(_)) => {
                return Err(Error::invalid(format!("counter {id} has yet to fire; drop it, or use another id")));
            }
            Some(Slot::Early { arrivals, .. }) if *arrivals > expected => {
                (*arrivals, missing) = (*arrivals - expected, 0)
            }
            Some(Slot::Early { arrivals, first }) => {
                (missing, creditor) = (expected - *arrivals, Some(first.clone()));
                table.slots.remove(&id);
            }
            Some(Slot::Abandoned(_)) => drop(table.slots.remove(&id)),
            None => {}
        }
        let progress = Arc::<Watched<Progress>>::default();
        progress.with(|progress| progress.missing = missing);
        table.slots.extend((missing > 0).then(|| (id, Slot::Awaited(progress.clone()))));
        drop(table);
        creditor.inspect(|session| session.consume(cost(ARRIVAL)));
        Ok(Counter { counters: self.clone(), id, expected, progress, birth: Birth::now() })
    }

    pub(crate) fn arrive(&self, id: u32, session: &Arc<Session>) {
        let fired = match lock(&self.0).slots.entry(id) {
            Entry::Vacant(entry) => {
                entry.insert(Slot::Early { arrivals: 1, first: session.clone() });
                return;
            }
            Entry::Occupied(mut entry) => match entry.get_mut() {
                Slot::Early { arrivals, .. } => {
                    *arrivals += 1;
                    None
                }
                Slot::Abandoned(missing) => {
                    *missing -= 1;
                    (*missing == 0).then(|| entry.remove())
                }
                Slot::Awaited(progress) => {
                    let missing = progress.with(|progress| {
                        progress.missing -= 1;
                        progress.missing
                    });
                    (missing == 0).then(|| entry.remove())
                }
            },
        };
        if let Some(Slot::Awaited(progress)) = fired {
            progress.update(|_| ());
        }
        session.consume(cost(ARRIVAL));
    }

    /// Fails the counters that have yet to fire.
    pub fn close(&self) {
        let table = std::mem::replace(&mut *lock(&self.0), Table { closed: true, ..Table::default() });
        for slot in table.slots.into_values() {
            if let Slot::Awaited(progress) = slot {
                progress.update(|progress| progress.closed = true);
            }
        }
    }
}

impl Counter {
    /// How many of its arrivals have come; 0 in a forked child.
    pub fn arrived(&self) -> u64 {
        if self.birth.is_inherited() {
            return 0;
        }
        self.expected - self.progress.with(|progress| progress.missing)
    }

    /// Waits until it fires, or for `timeout`. The caller helps to drive `contexts` meanwhile.
    pub fn wait<'a>(&self, contexts: impl Iterator<Item = &'a Arc<Shared>>, timeout: Option<Duration>) -> Result<()> {
        self.progress.wait(contexts, timeout, Progress::outcome).unwrap_or_else(|| {
            let text = format!("counter {} has had {} of {} arrivals so far", self.id, self.arrived(), self.expected);
            Err(Error::new(ErrorKind::Timeout, text))
        })
    }

    /// As [`Counter::wait`], for a task.
    pub fn poll<'a>(&self, contexts: impl Iterator<Item = &'a Arc<Shared>>, waker: &Waker) -> Poll<Result<()>> {
        self.progress.poll(contexts, waker, Progress::outcome)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        if self.birth.is_inherited() {
            return;
        }
        let Table { slots, abandoned, .. } = &mut *lock(&self.counters.0);
        if !matches!(slots.get(&self.id), Some(Slot::Awaited(progress)) if Arc::ptr_eq(progress, &self.progress)) {
            return;
        }
        slots.insert(self.id, Slot::Abandoned(self.progress.with(|progress| progress.missing)));
        abandoned.push_back(self.id);
        if abandoned.len() > MAX_ABANDONED
            && let Some(Entry::Occupied(oldest)) = abandoned.pop_front().map(|id| slots.entry(id))
            && matches!(oldest.get(), Slot::Abandoned(_))
        {
            oldest.remove();
        }
    }
}
