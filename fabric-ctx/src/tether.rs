//! Lets another thread cut the links of a context that a runtime owns, so that taking memory back never waits for the
//! runtime to call `progress`. The context later finds those links broken, and recovers as it always does.

use farside_verbs_core::{Card, Error, ErrorKind, Events, LinkId, Queue, Result, Role, Sleep, Work, sync::lock};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::{
    os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{Arc, Mutex},
};

/// A queue behind a lock. Its links have numbers of its own, since the provider may reuse that of one which was cut.
pub struct Tether {
    state: Mutex<State>,
    wait_fd: Option<RawFd>,
}

struct State {
    queue: Box<dyn Queue>,
    /// Each link's role, and the provider's name for it unless it was cut.
    links: Slab<(Role, Option<LinkId>)>,
    names: FxHashMap<LinkId, LinkId>,
    /// What cutting reported, for the next poll.
    held: Events,
}

fn was_cut() -> Error {
    Error::new(ErrorKind::Transport, "the link was cut to take memory back")
}

impl Tether {
    pub fn new(queue: Box<dyn Queue>) -> Arc<Self> {
        let (wait_fd, (links, names, held)) = (queue.wait_fd().map(|fd| fd.as_raw_fd()), Default::default());
        Arc::new(Self { state: Mutex::new(State { queue, links, names, held }), wait_fd })
    }

    /// Fences every link of which the queue is that end.
    pub fn cut(&self, role: Role) {
        let state = &mut *lock(&self.state);
        let mut held = std::mem::take(&mut state.held);
        for link in state.names.values().copied().filter(|link| state.links[link.0].0 == role).collect::<Vec<_>>() {
            state.close(link, &mut held);
            held.broken.push((link, was_cut()));
        }
        state.held = held;
    }
}

impl State {
    fn inner(&self, link: LinkId) -> Result<LinkId> {
        self.links[link.0].1.ok_or_else(was_cut)
    }

    /// Runs `call`, and renames the links in what it reports.
    fn reporting<T>(&mut self, events: &mut Events, call: impl FnOnce(&mut dyn Queue, &mut Events) -> T) -> T {
        events.append(&mut self.held);
        let (arrivals, broken) = (events.arrivals.len(), events.broken.len());
        let value = call(&mut *self.queue, events);
        let arrivals = events.arrivals[arrivals..].iter_mut().map(|arrival| &mut arrival.0);
        let links = arrivals.chain(events.broken[broken..].iter_mut().map(|broken| &mut broken.0));
        links.for_each(|link| *link = self.names[link]);
        value
    }

    fn close(&mut self, link: LinkId, events: &mut Events) {
        let inner = self.links[link.0].1.take();
        self.reporting(events, |queue, events| inner.into_iter().for_each(|inner| queue.close(inner, events)));
        inner.and_then(|inner| self.names.remove(&inner));
    }
}

/// The context's end of a [`Tether`].
pub struct Tethered(pub Arc<Tether>);

// SAFETY: it passes on what the queue inside reports, and closes links no later than asked.
unsafe impl Queue for Tethered {
    fn open(&mut self, role: Role, peer: &[u8]) -> Result<(LinkId, Card)> {
        let mut state = lock(&self.0.state);
        let (inner, card) = state.queue.open(role, peer)?;
        let link = LinkId(state.links.insert((role, Some(inner))));
        state.names.insert(inner, link);
        Ok((link, card))
    }

    fn connect(&mut self, link: LinkId, card: Card, socket: Arc<OwnedFd>) -> Result<()> {
        let mut state = lock(&self.0.state);
        // One that was cut is reported as broken, and so is tried again.
        state.inner(link).map_or(Ok(()), |inner| state.queue.connect(inner, card, socket))
    }

    unsafe fn post(&mut self, link: LinkId, work: &[Work]) -> Result<usize> {
        let mut state = lock(&self.0.state);
        let inner = state.inner(link)?;
        // SAFETY: our caller's promise.
        unsafe { state.queue.post(inner, work) }
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        lock(&self.0.state).reporting(events, |queue, events| queue.poll(events))
    }

    fn moved(&self, link: LinkId) -> u64 {
        let state = lock(&self.0.state);
        state.inner(link).map_or(0, |inner| state.queue.moved(inner))
    }

    fn arm(&mut self) -> Sleep {
        let mut state = lock(&self.0.state);
        if state.held.is_empty() { state.queue.arm() } else { Sleep::No }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the descriptor lasts as long as the queue, which `self` holds.
        self.0.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    fn close(&mut self, link: LinkId, events: &mut Events) {
        let mut state = lock(&self.0.state);
        state.close(link, events);
        state.links.remove(link.0);
    }
}
