//! How other threads reach a context.

use crate::{Peer, tether::Tether};
use farside_verbs_core::{Result, Role, sync::lock};
use farside_wire::{Bell, Birth, Channel, LinkReply, LinkRequest, Poller, Readiness};
use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicBool, Ordering},
};

/// The poller's token for what needs no more than a wake-up. Any other token is the key of a lane.
pub const WAKE: usize = usize::MAX;

pub struct Mailbox {
    /// Everything that the context sleeps on.
    pub poller: Poller,
    pub bell: Bell,
    /// The context has operations, and so must hear of regions that close.
    pub busy: AtomicBool,
    pub birth: Birth,
    /// The queues of a context that a runtime owns, each with its domain.
    pub tethers: Mutex<Vec<(usize, Weak<Tether>)>>,
    flagged: AtomicBool,
    contents: Mutex<Contents>,
}

#[derive(Default)]
pub struct Contents {
    pub letters: Vec<Letter>,
    /// A session was lost or gave credit back.
    pub sessions_changed: bool,
    pub regions_closed: bool,

    pub engine_closed: bool,
}

pub enum Letter {
    /// A peer wants a link.
    Request(Arc<Peer>, LinkRequest, Channel),
    /// The link request with this serial number was answered, or failed.
    Dialled { lane: usize, serial: u64, outcome: Result<(LinkReply, Channel)> },
}

impl Mailbox {
    pub fn new() -> Result<Arc<Self>> {
        let (poller, bell) = (Poller::new()?, Bell::new()?);
        poller.add(&bell, WAKE, Readiness::Readable)?;
        let (busy, tethers, flagged, contents) = Default::default();
        Ok(Arc::new(Self { poller, bell, busy, birth: Birth::now(), tethers, flagged, contents }))
    }

    /// Fences the links with `role` in the domains that `which` picks, and wakes the owner to recover.
    pub fn cut(&self, role: Role, which: impl Fn(usize) -> bool) {
        let tethers = lock(&self.tethers).clone();
        tethers
            .iter()
            .filter(|tether| which(tether.0))
            .filter_map(|tether| tether.1.upgrade())
            .for_each(|tether| tether.cut(role));
        self.post(|_| ());
    }

    pub fn post(&self, change: impl FnOnce(&mut Contents)) {
        change(&mut lock(&self.contents));
        // SeqCst: the owner silences the bell and then reads the flag, so it sees the flag or hears the bell.
        if !self.flagged.swap(true, Ordering::SeqCst) {
            self.bell.ring();
        }
    }

    #[inline]
    pub fn is_flagged(&self) -> bool {
        // SeqCst: see `post`.
        self.flagged.load(Ordering::SeqCst)
    }

    pub fn take(&self) -> Contents {
        // SeqCst: see `post`. Mail that comes after this raises the flag again.
        self.flagged.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(&self.contents))
    }
}
