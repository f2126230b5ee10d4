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

pub struct ShmQueue {
    exports: Arc<Exports>,
    crew: Arc<Crew>,
    links: Slab<Slot>,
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
}

impl ShmQueue {
    pub fn new(exports: Arc<Exports>, crew: Arc<Crew>, depth: usize) -> Result<Self> {
        let (poller, bell) = (Poller::new()?, Arc::new(Bell::new()?));
        poller.add(&bell, BELL, Readiness::Readable)?;
        Ok(Self { exports, crew, links: Slab::new(), poller, bell, depth })
    }
}

fn connected(links: &mut Slab<Slot>) -> impl Iterator<Item = &mut Connected> {
    links.iter_mut().filter_map(|(_, slot)| if let Slot::Connected(link) = slot { Some(&mut **link) } else { None })
}

impl Queue for ShmQueue {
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
        let link = Connected { link, account, with_crew: 0, done: Vec::new(), write_failed: false };
        self.links[id.0] = Slot::Connected(Box::new(link));
        Ok(())
    }

    unsafe fn post(&mut self, id: LinkId, work: &[Work]) -> Result<usize> {
        let Slot::Connected(link) = &mut self.links[id.0] else { unreachable!("work follows `connect`") };
        for (taken, work) in work.iter().enumerate() {
            if link.write_failed && work.op == (Op::Send { chained: true }) {
                let error = Error::new(ErrorKind::Transport, "a write failed before its notification");
                return if taken == 0 { Err(error) } else { Ok(taken) };
            }
            link.write_failed = false;
            // SAFETY: all three calls need only what our caller promises.
            unsafe {
                if crew::mapping(work).is_none() {
                    link.link.post(work)?;
                } else if work.bytes > farside_verbs_core::MAX_CHAINED && self.crew.offer(*work, &link.account) {
                    link.with_crew += 1;
                } else {
                    let result = crew::execute(work);
                    link.write_failed = result.is_err();
                    link.done.push(Completion { id: work.id, result });
                }
            }
        }
        Ok(work.len())
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        let mut moved = false;
        for link in connected(&mut self.links) {
            link.link.stream.awake();
            moved |= !link.done.is_empty();
            events.completions.append(&mut link.done);
            moved |= link.link.advance(events);
            if link.with_crew > 0 {
                moved |= self.crew.help();
                let collected = link.account.collect(events);
                link.with_crew -= collected;
                moved |= collected > 0;
            }
        }
        moved
    }

    fn moved(&self, id: LinkId) -> u64 {
        if let Slot::Connected(link) = &self.links[id.0] { link.link.moved() } else { 0 }
    }

    fn arm(&mut self) -> Sleep {
        self.poller.wait(Some(Duration::ZERO), |token| match self.links.get(token) {
            Some(Slot::Connected(link)) => link.link.stream.silence(),
            _ => self.bell.silence(),
        });
        let idle = connected(&mut self.links).all(|link| {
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
        }
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.link.stream.shut();
        self.account.close();
    }
}
