//! Contexts for callers who do not own one.

mod interrupt;
mod shared;
mod wakers;
mod watched;

use crate::{
    Context, Fabric, Peer,
    endpoints::Endpoints,
    fabric::{MAX_CONTEXTS, check_count},
    mailbox::Letter,
};
use farside_verbs_core::{Result, sync::lock};
use farside_wire::{Channel, LinkReply, LinkRequest, engine_closed};
pub use interrupt::interruptible;
pub use shared::Shared;
use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicUsize, Ordering},
};
use thread_local::ThreadLocal;
pub use watched::Watched;

/// How a pool picks the context for a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Selection {
    /// Each thread gets one on first use and keeps it, so its notifications stay in order.
    #[default]
    ThreadLocal,
    /// Each call gets the next.
    RoundRobin,
}

/// A fixed number of [`Shared`] contexts, each opened on first use.
pub struct Pool {
    fabric: Arc<Fabric>,
    endpoints: Arc<Endpoints>,
    slots: Box<[OnceLock<Arc<Shared>>]>,
    selection: Selection,
    next: AtomicUsize,
    chosen: ThreadLocal<usize>,
    /// Gives a new context its handlers. A pool that has this serves peers.
    equip: Option<Equip>,
    /// Held while a context opens.
    closed: Mutex<bool>,
}

type Equip = Box<dyn Fn(&mut Context) + Send + Sync>;

impl Pool {
    /// A pool for posting.
    pub fn new(fabric: &Arc<Fabric>, size: usize, selection: Selection) -> Result<Self> {
        check_count("contexts", size, MAX_CONTEXTS)?;
        let endpoints = Endpoints::new(fabric.domains.len(), size);
        let (slots, (next, chosen, closed)) = ((0..size).map(|_| OnceLock::new()).collect(), Default::default());
        Ok(Self { fabric: fabric.clone(), endpoints, slots, selection, next, chosen, equip: None, closed })
    }

    /// A pool for serving peers. `equip` sets each context's handlers, which run under its lock and must not block.
    pub fn serving(
        fabric: &Arc<Fabric>,
        size: usize,
        equip: impl Fn(&mut Context) + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut pool = Self::new(fabric, size, Selection::RoundRobin)?;
        pool.equip = Some(Box::new(equip));
        Ok(pool)
    }

    /// The context for this call.
    #[inline]
    pub fn select(&self) -> Result<&Arc<Shared>> {
        // Relaxed: the count only spreads the load.
        let next = || self.next.fetch_add(1, Ordering::Relaxed) % self.slots.len();
        self.open(if self.selection == Selection::ThreadLocal { *self.chosen.get_or(next) } else { next() })
    }

    /// The context that this thread has been given, if any.
    pub fn current(&self) -> Option<&Arc<Shared>> {
        self.slots[*self.chosen.get()?].get()
    }

    #[inline]
    fn open(&self, index: usize) -> Result<&Arc<Shared>> {
        let slot = &self.slots[index];
        if let Some(shared) = slot.get() {
            return Ok(shared);
        }
        let closed = lock(&self.closed);
        match slot.get() {
            Some(shared) => Ok(shared),
            None if *closed => Err(engine_closed()),
            None => {
                let mut context = Context::new(&self.fabric, &self.endpoints, None, true)?;
                self.equip.iter().for_each(|equip| equip(&mut context));
                let shared = Shared::start(context, self.fabric.settings.spin, self.equip.is_some())?;
                Ok(slot.get_or_init(|| shared))
            }
        }
    }

    /// The contexts that are open.
    pub fn opened(&self) -> impl Iterator<Item = &Arc<Shared>> + Clone {
        self.slots.iter().filter_map(OnceLock::get)
    }

    /// Drives the open contexts until `done`, and returns true; or returns false once nothing has moved for a while.
    pub fn drive_until(&self, done: impl FnMut() -> bool) -> bool {
        shared::drive(self.opened(), None, done)
    }

    /// Has one of the contexts serve a peer's link. A lane always gets the same one, which can then fence the link
    /// before; and an express lane gets that of the first bulk lane, whose thread is awake when the data has come.
    pub fn accept(&self, peer: Arc<Peer>, request: LinkRequest, socket: Channel) {
        let place = peer.session().id().wrapping_add(request.lane >> 16) + (request.lane & 0xffff).saturating_sub(1);
        match self.open(place as usize % self.slots.len()) {
            Ok(shared) => shared.mailbox.post(|mail| mail.letters.push(Letter::Request(peer, request, socket))),
            // If this fails too, the closed socket tells the peer enough.
            Err(error) => drop(socket.send(&LinkReply::Refused(error.to_string()), None)),
        }
    }

    /// Cancels the operations whose local memory has been closed, and returns once they are quiet.
    pub fn abandon_closed(&self) {
        // SeqCst: as in `Fabric::region_closed`.
        for shared in self.opened().filter(|shared| shared.mailbox.busy.load(Ordering::SeqCst)) {
            shared.with(|context| context.abandon_closed(context.grace()));
        }
    }

    /// Closes every link that was accepted on `domain`, before it returns.
    pub fn reset(&self, domain: usize) {
        self.opened().for_each(|shared| shared.with(|context| context.reset(domain)).unwrap_or_default());
    }

    /// Fails all operations, fences all links, and ends the threads.
    pub fn close(&self) {
        *lock(&self.closed) = true;
        self.opened().for_each(|shared| shared.close());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}
