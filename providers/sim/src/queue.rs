//! The simulated queue. Its work moves when it is polled.

use crate::{
    Shared,
    link::{Cable, Link, Socket, countdown},
};
use farside_verbs_core::{Card, Error, ErrorKind, Events, LinkId, Queue, Result, Role, Sleep, Work, sync::lock};
use farside_wire::Bell;
use slab::Slab;
use std::{
    collections::{BTreeMap, VecDeque},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

/// The steps that each link takes in one poll.
const STEPS: usize = 64;

/// The cables that initiators have opened, by the address that their cards hold.
static CABLES: Mutex<BTreeMap<Vec<u8>, Weak<Mutex<Cable>>>> = Mutex::new(BTreeMap::new());

pub struct SimQueue {
    shared: Arc<Shared>,
    links: Slab<Link>,
    bell: Arc<Bell>,
}

impl SimQueue {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let bell = Arc::new(Bell::new()?);
        lock(&shared.state).stats.open_queues += 1;
        Ok(Self { shared, links: Slab::new(), bell })
    }

    fn plug(&self, link: LinkId) {
        let socket = Socket { keys: self.shared.keys.clone(), bell: self.bell.clone(), inbox: VecDeque::new() };
        lock(&self.links[link.0].cable).ends[self.links[link.0].side] = Some(socket);
    }
}

fn broken() -> Error {
    Error::new(ErrorKind::Transport, "the simulated link broke")
}

impl Queue for SimQueue {
    fn open(&mut self, role: Role, _peer: &[u8]) -> Result<(LinkId, Card)> {
        let mut state = lock(&self.shared.state);
        let (cable, number) = (Arc::default(), state.stats.bytes_by_link.len());
        state.stats.bytes_by_link.push(0);
        state.stats.open_links += 1;
        drop(state);
        let mut card = Card::default();
        if role == Role::Initiator {
            card.bytes = farside_wire::random::<16>()?.into();
            let mut cables = lock(&CABLES);
            cables.retain(|_, cable| cable.strong_count() > 0);
            cables.insert(card.bytes.clone(), Arc::downgrade(&cable));
        }
        let link = LinkId(self.links.insert(Link {
            cable,
            side: role as usize,
            number,
            pending: VecDeque::new(),
            unsignalled: 0,
        }));
        self.plug(link);
        Ok((link, card))
    }

    fn connect(&mut self, link: LinkId, card: Card, _socket: Arc<OwnedFd>) -> Result<()> {
        if self.links[link.0].side == Role::Target as usize {
            self.links[link.0].cable =
                lock(&CABLES).remove(&card.bytes).and_then(|c| c.upgrade()).ok_or_else(broken)?;
            self.plug(link);
        }
        Ok(())
    }

    unsafe fn post(&mut self, link: LinkId, work: &[Work]) -> Result<usize> {
        let (link, profile, state) = (&mut self.links[link.0], &self.shared.profile, &mut *lock(&self.shared.state));
        if state.faults.fail_post_after.take_if(|left| *left == 0).is_some() || state.rng.f32() < profile.breakage {
            state.stats.breaks += 1;
            return Err(broken());
        }
        let most = if state.rng.f32() < profile.partial_post { state.rng.usize(..work.len()) } else { work.len() };
        let taken = most.min(state.faults.fail_post_after.unwrap_or(most));
        let mut breaches =
            Vec::from_iter(work.last().is_none_or(|last| !last.signalled).then_some("an unsignalled end"));
        for work in &work[..taken] {
            // SAFETY: our caller's promise.
            breaches.extend(unsafe { link.take(*work, &profile.caps, &self.shared.keys) });
            countdown(&mut state.faults.fail_post_after);
            state.stats.work += 1;
            state.stats.signalled += u64::from(work.signalled);
            state.stats.bytes_by_link[link.number] += work.bytes;
        }
        state.stats.posts += u64::from(taken > 0);
        state.stats.violations.extend(breaches.into_iter().map(String::from));
        Ok(taken)
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        let (state, mut moved) = (&mut *lock(&self.shared.state), false);
        for (id, link) in &mut self.links {
            if !link.pending.is_empty() && !state.faults.frozen {
                (0..STEPS).for_each(|_| link.step(&self.shared, state, events));
                moved = true;
            }
            if link.receive(LinkId(id), events) {
                events.broken.push((LinkId(id), broken()));
            }
        }
        moved
    }

    fn arm(&mut self) -> Sleep {
        self.bell.silence();
        let has_mail = |link: &Link| lock(&link.cable).ends[link.side].iter().any(|socket| !socket.inbox.is_empty());
        if self.links.iter().any(|(_, link)| has_mail(link)) {
            Sleep::No
        } else if self.links.iter().all(|(_, link)| link.pending.is_empty()) {
            Sleep::UntilWoken
        } else if lock(&self.shared.state).faults.frozen {
            Sleep::AtMost(Duration::from_millis(1))
        } else {
            Sleep::No
        }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.as_fd())
    }

    fn close(&mut self, id: LinkId, events: &mut Events) {
        let link = self.links.remove(id.0);
        lock(&link.cable).cut = true;
        link.receive(id, events);
        lock(&self.shared.state).stats.open_links -= 1;
    }
}

impl Drop for SimQueue {
    fn drop(&mut self) {
        for id in self.links.iter().map(|(id, _)| LinkId(id)).collect::<Vec<_>>() {
            self.close(id, &mut Events::default());
        }
        lock(&self.shared.state).stats.open_queues -= 1;
    }
}
