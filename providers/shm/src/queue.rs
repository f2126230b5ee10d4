//! The shared-memory queue: it sends each piece of work the direct way or through the link's rings.

use crate::{
    crew::{self, Account, Crew},
    ring::{FILE_BYTES, Rings},
};
use farside_verbs_core::{
    Card, Completion, Error, ErrorKind, Events, LinkId, Mapping, Op, Queue, Result, Role, Sleep, Work,
};
use farside_wire::{Bell, Exports, Poller, Readiness, stream::Link};
use slab::Slab;
use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

const BELL: usize = usize::MAX;
/// With more links than this, one that has been idle for `PATIENT_POLLS` is left alone until its peer wakes it, so
/// that a poll costs the same however many peers there are.
const FEW_LINKS: usize = 8;
const PATIENT_POLLS: u32 = 256;
/// Work of so many segments is worth a helper, however short they are.
const MANY_SEGMENTS: usize = 128;

pub struct ShmQueue {
    exports: Arc<Exports>,
    crew: Arc<Crew>,
    links: Slab<Slot>,
    connected: usize,
    /// The connected links that are polled.
    active: Vec<usize>,
    poller: Poller,
    bell: Arc<Bell>,
    depth: usize,
}

enum Slot {
    Opened(Role, Option<Mapping>),
    Connected(Box<Connected>),
}

struct Connected {
    link: Link<Rings>,
    account: Arc<Account>,
    /// How much work the crew has, or has finished unbeknown to us.
    with_crew: usize,
    /// Work that `post` did on the spot.
    done: Vec<Completion>,
    /// The last direct write failed, so a send chained to it must not go out.
    write_failed: bool,
    active: bool,
    idle_polls: u32,
}

impl ShmQueue {
    pub fn new(exports: Arc<Exports>, crew: Arc<Crew>, depth: usize) -> Result<Self> {
        let (poller, bell) = (Poller::new()?, Arc::new(Bell::new()?));
        poller.add(&bell, BELL, Readiness::Readable)?;
        Ok(Self { exports, crew, links: Slab::new(), connected: 0, active: Vec::new(), poller, bell, depth })
    }

    /// Takes the wake-ups that have come, and polls their links from now on.
    fn hear(&mut self) {
        self.poller.wait(Some(Duration::ZERO), |key| match self.links.get_mut(key) {
            Some(Slot::Connected(link)) => {
                link.link.stream.silence();
                link.activate(key, &mut self.active);
            }
            _ => self.bell.silence(),
        });
    }
}

impl Connected {
    fn activate(&mut self, key: usize, active: &mut Vec<usize>) {
        self.idle_polls = 0;
        if !std::mem::replace(&mut self.active, true) {
            active.push(key);
        }
    }

    fn poll(&mut self, crew: &Crew, events: &mut Events) -> bool {
        self.link.stream.awake();
        let moved = self.link.advance(events) | (self.with_crew > 0 && crew.help());
        self.collect(events) | moved
    }

    /// Reports the direct work that is done, and returns whether there was any.
    fn collect(&mut self, events: &mut Events) -> bool {
        let before = events.completions.len();
        events.completions.append(&mut self.done);
        if self.with_crew > 0 {
            self.with_crew -= self.account.collect(events);
        }
        events.completions.len() > before
    }
}

// SAFETY: rings copy only while polled, and closing a link shuts the gate on the crew.
unsafe impl Queue for ShmQueue {
    fn open(&mut self, role: Role, _peer: &[u8]) -> Result<(LinkId, Card)> {
        let (mapping, file) = (role == Role::Initiator).then(|| Mapping::create(FILE_BYTES)).transpose()?.unzip();
        Ok((LinkId(self.links.insert(Slot::Opened(role, mapping))), Card { bytes: Vec::new(), file }))
    }

    fn connect(&mut self, id: LinkId, card: Card, socket: Arc<OwnedFd>) -> Result<()> {
        let Slot::Opened(role, ours) = &mut self.links[id.0] else { unreachable!("a link is connected once") };
        let mapping = match (ours.take(), card.file) {
            (Some(mapping), _) => mapping,
            (None, Some(file)) => Mapping::new(file, FILE_BYTES)?,
            (None, None) => return Err(Error::os("receive a ring's file", rustix::io::Errno::MFILE)),
        };
        self.poller.add(&socket, id.0, Readiness::Readable)?;
        let link = Link::new(id, Rings::new(mapping, *role, socket), *role, &self.exports);
        let account = Account::new(self.bell.clone(), self.depth);
        let link = Connected {
            link,
            account,
            with_crew: 0,
            done: Vec::new(),
            write_failed: false,
            active: true,
            idle_polls: 0,
        };
        self.connected += 1;
        self.active.push(id.0);
        self.links[id.0] = Slot::Connected(Box::new(link));
        Ok(())
    }

    unsafe fn post(&mut self, id: LinkId, slice: &[Work]) -> Result<usize> {
        let Slot::Connected(link) = &mut self.links[id.0] else { unreachable!("work follows `connect`") };
        link.activate(id.0, &mut self.active);
        for (taken, work) in slice.iter().enumerate() {
            // Short work that a send may be chained to must be done before that goes out.
            let is_followed = slice.get(taken + 1).is_some_and(|next| next.op == work.op);
            let is_many = work.segments.len() >= MANY_SEGMENTS && is_followed;
            if link.write_failed && work.op == (Op::Send { chained: true }) {
                let error = Error::new(ErrorKind::Transport, "a write failed before its notification");
                return if taken == 0 { Err(error) } else { Ok(taken) };
            }
            link.write_failed = false;
            // SAFETY: all three calls need only what our caller promises.
            unsafe {
                if crew::mapping(work).is_none() {
                    link.link.post(work)?;
                } else if (work.bytes > farside_verbs_core::MAX_CHAINED || is_many)
                    && self.crew.offer(*work, &link.account)
                {
                    link.with_crew += 1;
                } else {
                    let result = crew::execute(work);
                    link.write_failed = result.is_err();
                    link.done.push(Completion { id: work.id, result });
                }
            }
        }
        Ok(slice.len())
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        if self.active.len() < self.connected {
            self.hear();
        }
        let (mut moved, crowded) = (false, self.connected > FEW_LINKS);
        self.active.retain(|key| {
            let Slot::Connected(link) = &mut self.links[*key] else { return false };
            let stirred = link.poll(&self.crew, events);
            moved |= stirred;
            link.idle_polls = if stirred { 0 } else { link.idle_polls.saturating_add(1) };
            link.active =
                !(crowded && link.idle_polls >= PATIENT_POLLS && link.with_crew == 0 && link.link.stream.may_sleep());
            link.active
        });
        moved
    }

    fn moved(&self, id: LinkId) -> u64 {
        if let Slot::Connected(link) = &self.links[id.0] { link.link.moved() } else { 0 }
    }

    fn arm(&mut self) -> Sleep {
        self.hear();
        let idle = self.active.iter().all(|key| {
            let Slot::Connected(link) = &mut self.links[*key] else { return true };
            link.done.is_empty()
                && link.link.is_idle()
                && link.link.stream.may_sleep()
                && (link.with_crew == 0 || (self.crew.is_idle() && link.account.may_sleep()))
        });
        if idle { Sleep::UntilWoken } else { Sleep::No }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn close(&mut self, id: LinkId, events: &mut Events) {
        if let Slot::Connected(mut link) = self.links.remove(id.0) {
            self.poller.remove(link.link.stream.socket());
            link.link.stream.shut();
            link.link.salvage(events);
            link.account.close();
            link.collect(events);
            self.connected -= 1;
            self.active.retain(|key| *key != id.0);
        }
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.link.stream.shut();
        self.account.close();
    }
}
