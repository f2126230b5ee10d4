//! The TCP queue: it advances the links that have work or whose sockets have changed.

use crate::socket::Socket;
use farside_verbs_core::{Card, Events, LinkId, Queue, Result, Role, Sleep, Work};
use farside_wire::{
    Burst, Exports, Poller, Readiness,
    stream::{Link, Stream},
};
use slab::Slab;
use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

/// The longest that a link holds replies back.
const HOLD: Duration = Duration::from_millis(1);
/// The most links that are read on the off chance.
const FEW_LINKS: usize = 3;
/// A link that moves this many bytes in a turn carries a stream.
const STREAM: u64 = 64 << 10;
/// A link that nobody waits on is read once in so many looks.
const SELDOM: u64 = 8;

pub struct TcpQueue {
    exports: Arc<Exports>,
    links: Slab<Slot>,
    /// The links that may be able to move, each once.
    active: Vec<usize>,
    poller: Poller,
    burst: Burst,
    /// Work was posted since the last poll.
    posted: bool,
    /// The last poll did not ask the kernel what has changed.
    hurried: bool,
    /// The last link to move anything carries a stream.
    streaming: bool,
    /// The last poll gave no stream a turn, because other links had moved.
    deferred: bool,
    looks: u64,
    /// The links that may be holding replies back, each once, and since when.
    holding: Vec<(usize, Instant)>,
}

struct Slot {
    role: Role,
    link: Option<Link<Socket>>,
    active: bool,
    /// It moved much in its last turn that moved anything, or has more of a payload to come.
    streams: bool,
    holding: bool,
}

impl TcpQueue {
    pub fn new(exports: Arc<Exports>) -> Result<Self> {
        let (links, active, burst, posted, hurried, streaming, deferred, looks, holding) = Default::default();
        Ok(Self {
            exports,
            links,
            active,
            poller: Poller::new()?,
            burst,
            posted,
            hurried,
            streaming,
            deferred,
            looks,
            holding,
        })
    }

    /// Activates the links on which something may have happened.
    ///
    /// Reading a socket on the off chance saves a system call when it does have bytes. That pays only for a few links
    /// and short exchanges: amid a stream, it would keep taking the socket's lock from the core that fills it.
    fn look(&mut self) {
        let is_full = |(_, slot): (_, &Slot)| slot.link.as_ref().is_some_and(|link| link.stream.is_full());
        if self.streaming || self.links.len() > FEW_LINKS || self.links.iter().any(is_full) {
            return self.ask_kernel();
        }
        self.looks += 1;
        for (key, slot) in &mut self.links {
            if slot.link.as_ref().is_some_and(|link| link.is_expectant() || self.looks.is_multiple_of(SELDOM)) {
                slot.activate(key, &mut self.active).stream.wake();
            }
        }
    }

    fn ask_kernel(&mut self) {
        self.poller.wait(Some(Duration::ZERO), |key| self.links[key].activate(key, &mut self.active).stream.wake());
    }

    /// Gives a turn to each active link that has short exchanges, and then to one that carries a stream. That turn is
    /// long, so it waits for the next poll if the others have just moved, though never twice in a row.
    fn advance(&mut self, events: &mut Events) {
        let (mut active, mut moved) = (std::mem::take(&mut self.active), false);
        active.retain(|key| {
            let waits = self.links[*key].streams;
            let stirred = !waits && self.turn(*key, events);
            moved |= stirred;
            waits || stirred
        });
        self.deferred = moved && !self.deferred;
        while !self.deferred
            && let Some(place) = active.iter().position(|key| self.links[*key].streams)
        {
            let key = active.remove(place);
            if self.turn(key, events) {
                active.push(key);
                break;
            }
        }
        self.active = active;
    }

    /// Returns whether the link is still active.
    fn turn(&mut self, key: usize, events: &mut Events) -> bool {
        let slot = &mut self.links[key];
        let link = slot.link.as_mut().expect("only connected links are active");
        let before = link.moved();
        slot.active = link.advance(events);
        if slot.active {
            slot.streams = link.moved() - before >= STREAM || link.is_midway();
            self.streaming = slot.streams;
        }
        if link.stream.holds_back() && !std::mem::replace(&mut slot.holding, true) {
            self.holding.push((key, Instant::now()));
        }
        slot.active
    }

    /// Has the next poll send the replies that were held back.
    fn release(&mut self) {
        for (key, _) in self.holding.drain(..) {
            let slot = &mut self.links[key];
            slot.holding = false;
            slot.activate(key, &mut self.active).stream.due = true;
        }
    }
}

impl Slot {
    fn activate(&mut self, key: usize, active: &mut Vec<usize>) -> &mut Link<Socket> {
        if !std::mem::replace(&mut self.active, true) {
            active.push(key);
        }
        self.link.as_mut().expect("only connected links are watched or given work")
    }
}

// SAFETY: memory is touched only inside `poll`, for unretired work; the kernel holds lent pages itself.
unsafe impl Queue for TcpQueue {
    fn open(&mut self, role: Role, _peer: &[u8]) -> Result<(LinkId, Card)> {
        Ok((
            LinkId(self.links.insert(Slot { role, link: None, active: false, streams: false, holding: false })),
            Card::default(),
        ))
    }

    fn connect(&mut self, id: LinkId, _card: Card, socket: Arc<OwnedFd>) -> Result<()> {
        self.poller.add(&socket, id.0, Readiness::Edges)?;
        let slot = &mut self.links[id.0];
        slot.link = Some(Link::new(id, Socket::new(socket, slot.role), slot.role, &self.exports));
        Ok(())
    }

    unsafe fn post(&mut self, id: LinkId, work: &[Work]) -> Result<usize> {
        let link = self.links[id.0].activate(id.0, &mut self.active);
        self.burst.post();
        self.posted = true;
        // SAFETY: our caller's promise, and `close` drops the link.
        work.iter().try_for_each(|work| unsafe { link.post(work) }).map(|()| work.len())
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        if self.holding.first().is_some_and(|(_, since)| since.elapsed() >= HOLD) {
            self.release();
        }
        let mut burst = std::mem::take(&mut self.burst);
        burst.poll(Instant::now, || {
            // New work goes out before anything is looked for, but never twice in a row.
            self.hurried = std::mem::take(&mut self.posted) && !self.hurried;
            if !self.hurried {
                self.look();
            }
            self.advance(events);
        });
        self.burst = burst;
        self.hurried || !self.active.is_empty()
    }

    fn moved(&self, id: LinkId) -> u64 {
        self.links[id.0].link.as_ref().map_or(0, Link::heard)
    }

    fn arm(&mut self) -> Sleep {
        self.release();
        // Reports of what was read on the off chance would end the sleep at once.
        self.ask_kernel();
        if self.active.is_empty() { Sleep::UntilWoken } else { Sleep::No }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn close(&mut self, id: LinkId, events: &mut Events) {
        self.active.retain(|key| *key != id.0);
        self.holding.retain(|(key, _)| *key != id.0);
        if let Slot { link: Some(mut link), role, .. } = self.links.remove(id.0) {
            self.poller.remove(&link.stream.fd);
            link.stream.wake();
            link.salvage(events);
            if role == Role::Target {
                // If this fails, the initiator learns from its next link what was delivered.
                let _ = link.stream.flush();
            }
            if role == Role::Initiator {
                // What is still unsent was abandoned. A reset drops it, and leaves no socket in TIME_WAIT.
                let _ = rustix::net::sockopt::set_socket_linger(&link.stream.fd, Some(Duration::ZERO));
            }
        }
    }
}
