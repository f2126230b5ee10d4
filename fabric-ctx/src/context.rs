//! A context's state, and the loop that drives it. Each file beside this one is a step of that loop.

mod absorb;
mod calls;
mod failover;
mod links;
mod operations;
mod schedule;

use crate::{
    Fabric, Job, Message, Peer, Tag,
    endpoints::Endpoints,
    lane::{Lane, Link},
    mailbox::{Contents, Letter, Mailbox, WAKE},
    pace::Pace,
    record::Ledger,
};
use failover::RailWatch;
use farside_verbs_core::{Error, ErrorKind, Events, LinkId, Queue, Result, Sleep};
use farside_wire::engine_closed;
pub use operations::Ticket;
use operations::{Operation, Task};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

/// How often stalls and hang-ups are looked for, at most.
const TICK: Duration = Duration::from_millis(20);
/// How soon work that a provider declined is offered again, if nothing else happens.
const RETRY: Duration = Duration::from_micros(500);

/// How often a sleeping context looks at the streams that operations wait for.
const STREAM_POLL: Duration = Duration::from_micros(100);

pub(crate) type Ended = VecDeque<(Box<dyn Job>, Result<u64>)>;
type Handler = Arc<dyn Fn(&mut Context, Message<'_>) + Send + Sync>;
type Callback = Arc<dyn Fn(&mut Context, u64, Result<u64>) + Send + Sync>;

/// A queue in each domain, with one owner, who posts operations and calls [`Context::progress`] to move them on.
///
/// Callbacks and handlers run only inside this context's own methods. Dropping it fences its links, so that nothing
/// touches the memory of its unfinished operations afterwards.
pub struct Context {
    fabric: Arc<Fabric>,
    number: usize,
    channel: Option<u32>,
    pooled: bool,
    pub(crate) mailbox: Arc<Mailbox>,
    endpoints: Arc<Endpoints>,
    /// By domain, opened on first use.
    queues: Vec<Option<Box<dyn Queue>>>,
    events: Events,
    /// How many sends and immediates have come.
    pub(crate) arrivals: usize,
    ledger: Ledger,
    operations: Slab<Operation>,
    serials: u64,
    routes: Slab<Route>,
    /// By session.
    route_of: FxHashMap<u64, usize>,
    lanes: Slab<Lane>,
    /// By domain and link.
    lane_of: FxHashMap<(usize, LinkId), usize>,
    /// Routes that may have work to fill or post.
    ready: Vec<usize>,
    /// Routes whose provider declined work.
    declined: Vec<usize>,
    /// Operations that wait for a GPU. Some may have ended since.
    held: Vec<Ticket>,
    /// Lanes to recover: each with the serial number of its link, and the cause.
    broken: Vec<(usize, u64, Error)>,
    last_tick: Instant,
    /// Nothing has happened since [`Context::arm`].
    pub(crate) armed: bool,
    closed: bool,

    /// What is to be reported, once no step is under way.
    pub(crate) ended: Ended,
    completed: VecDeque<(u64, Result<u64>)>,
    received: VecDeque<(Arc<Peer>, Tag, Vec<u8>)>,
    /// The first failure since the last flush of an operation with no token.
    unreported: Option<Error>,
    handlers: FxHashMap<Tag, Handler>,
    callback: Option<Callback>,
    /// Spare buffers for messages.
    buffers: Vec<Vec<u8>>,
    /// Scratch space for `flush`.
    awaited: Vec<Ticket>,
}

/// All that a context has to do with one peer, until the session is next lost.
struct Route {
    peer: Arc<Peer>,
    losses: u64,
    /// The express lane and then the bulk lanes; empty until the first operation.
    outbound: Vec<usize>,
    /// By rail, if there are several and it has lanes.
    rails: Vec<RailWatch>,
    paces: Vec<Pace>,
    /// By the lane's id.
    inbound: FxHashMap<u64, usize>,
    /// The operations that wait for room, by what they want: express, message, bulk. Some may have ended since.
    waiting: [VecDeque<Ticket>; 3],
    /// The bytes that the first bulk operation has posted in its turn.
    turn: usize,
    operations: usize,
    ready: bool,
}

impl Context {
    pub(crate) fn new(
        fabric: &Arc<Fabric>,
        endpoints: &Arc<Endpoints>,
        channel: Option<u32>,
        pooled: bool,
    ) -> Result<Self> {
        let mailbox = Mailbox::new()?;
        Ok(Self {
            number: fabric.enrol(&mailbox, channel, pooled)?,
            fabric: fabric.clone(),
            channel,
            pooled,
            mailbox,
            endpoints: endpoints.clone(),
            queues: fabric.domains.iter().map(|_| None).collect(),
            events: Events::with_capacity(256),
            arrivals: 0,
            ledger: Ledger::default(),
            operations: Slab::new(),
            serials: 0,
            routes: Slab::new(),
            route_of: FxHashMap::default(),
            lanes: Slab::new(),
            lane_of: FxHashMap::default(),
            ready: Vec::new(),
            declined: Vec::new(),
            held: Vec::new(),
            broken: Vec::new(),
            last_tick: Instant::now(),
            armed: false,
            closed: false,
            ended: VecDeque::new(),
            completed: VecDeque::new(),
            received: VecDeque::new(),
            unreported: None,
            handlers: FxHashMap::default(),
            callback: None,
            buffers: Vec::new(),
            awaited: Vec::new(),
        })
    }

    /// Does a bounded amount of work without blocking, serves peers, and runs callbacks and handlers.
    /// Returns whether anything happened.
    pub fn progress(&mut self) -> bool {
        if self.mailbox.birth.is_inherited() {
            return false;
        }
        let mut moved = self.advance();
        while let Some((job, result)) = self.ended.pop_front() {
            job.end(result);
            moved = true;
        }
        // Callbacks that post more wait for the next call, so that this one ends.
        for _ in 0..self.completed.len() {
            if let (Some((token, result)), Some(callback)) = (self.completed.pop_front(), self.callback.clone()) {
                callback(self, token, result);
            }
            moved = true;
        }
        moved
    }

    /// As `progress`, but leaves ended operations to be collected.
    pub(crate) fn advance(&mut self) -> bool {
        let moved = self.step();
        self.dispatch() || moved
    }

    /// Runs the handlers of the messages that have come.
    pub(crate) fn dispatch(&mut self) -> bool {
        let count = self.received.len();
        for _ in 0..count {
            let Some((peer, tag, payload)) = self.received.pop_front() else { break };
            match self.handlers.get(&tag).cloned() {
                Some(handler) => handler(self, Message { peer: &peer, tag, payload: &payload }),
                None => refuse(&peer, format_args!("it sent a message with tag {tag}, which has no handler here")),
            }
            self.recycle(payload);
        }
        count > 0
    }

    /// One round of everything that runs no user code.
    pub(crate) fn step(&mut self) -> bool {
        self.armed = false;
        let mut moved = self.mailbox.is_flagged();
        if moved {
            self.read_mail(self.mailbox.take());
        }
        while let Some(route) = self.declined.pop() {
            self.mark_ready(route);
        }
        if !self.held.is_empty() {
            self.settle_held();
        }
        self.schedule();
        for domain in 0..self.queues.len() {
            if let Some(queue) = &mut self.queues[domain] {
                moved |= queue.poll(&mut self.events) | !self.events.is_empty();
                self.absorb(domain);
            }
        }
        if self.last_tick.elapsed() >= self.tick() {
            self.on_tick();
        }
        moved |= self.recover();
        self.schedule() || moved
    }

    fn read_mail(&mut self, mail: Contents) {
        if mail.engine_closed {
            return self.shut_down();
        }
        if mail.sessions_changed {
            for route in keys(&self.routes) {
                self.review(route);
            }
        }

        if mail.regions_closed {
            self.abandon_closed(Duration::ZERO);
        }
        for letter in mail.letters {
            match letter {
                Letter::Request(peer, request, socket) => self.accept(&peer, request, socket),
                Letter::Dialled { lane, serial, outcome } => self.dialled(lane, serial, outcome),
            }
        }
    }

    fn tick(&self) -> Duration {
        TICK.min(self.fabric.settings.timeout / 8)
    }

    /// Gives up on peers whose work is stuck.
    fn on_tick(&mut self) {
        // A long gap means that we were not running, which is no fault of the peer's.
        let gap = self.last_tick.elapsed().min(2 * self.tick());
        self.last_tick = Instant::now();
        self.note_hang_ups();
        let timeout = self.fabric.settings.timeout;
        for (_, lane) in &mut self.lanes {
            let moved = match (&lane.link, &self.queues[lane.rail.local]) {
                (Link::Up(link, _), Some(queue)) => queue.moved(*link),
                _ => 0,
            };
            let (has_duty, watch) = (lane.has_duty(), &mut lane.watch);
            watch.moving = std::mem::take(&mut watch.completed) | (std::mem::replace(&mut watch.moved, moved) < moved);
            watch.stalled =
                if !has_duty || (watch.moving && lane.breaks == 0) { Duration::ZERO } else { watch.stalled + gap };
            // A dial has a deadline of its own, and a better reason to give.
            if watch.stalled >= timeout && !matches!(lane.link, Link::Dialling(_)) {
                let session = self.routes[lane.route].peer.session();
                let cause = watch.cause.iter().filter(|_| lane.breaks > 0).map(|cause| format!(" ({cause})"));
                let cause: String = cause.collect();
                session.lose(session.lost(format_args!("its transfers made no progress for {timeout:?}{cause}")));
            }
        }
        for key in 0..self.routes.capacity() {
            if self.routes.get(key).is_some_and(|route| !route.rails.is_empty()) {
                self.watch_rails(key, gap);
            }
        }
        // Credit that another context gave back wakes nobody.
        for (key, route) in &self.routes {
            self.declined.extend((!route.waiting[1].is_empty()).then_some(key));
        }
    }

    fn note_hang_ups(&mut self) {
        let mut woken = false;
        self.mailbox.poller.wait(Some(Duration::ZERO), |token| match self.lanes.get(token) {
            Some(lane) => {
                let cause = Error::new(ErrorKind::Transport, "the other end closed the link");
                self.broken.push((token, lane.serial, cause));
            }
            None => woken |= token == WAKE,
        });
        if woken {
            self.mailbox.bell.silence();
        }
    }

    /// Prepares to sleep on this context's [descriptor](AsFd), and returns for how long at most; `None` is no limit.
    /// Call it after a [`Context::progress`] in which nothing happened, and call that again after the sleep.
    pub fn arm(&mut self) -> Option<Duration> {
        if self.mailbox.birth.is_inherited() {
            return Some(TICK);
        }
        self.note_hang_ups();
        let reports = self.ended.len() + self.completed.len() + self.received.len();
        if self.mailbox.is_flagged() || reports + self.broken.len() + self.ready.len() > 0 {
            return Some(Duration::ZERO);
        }
        let mut limit = (!self.declined.is_empty()).then_some(RETRY);
        let mut at_most = |time: Duration| limit = Some(limit.map_or(time, |limit| limit.min(time)));
        if !self.held.is_empty() {
            at_most(STREAM_POLL);
        }
        if !self.is_idle() {
            at_most(self.tick().saturating_sub(self.last_tick.elapsed()));
        }
        for queue in self.queues.iter_mut().flatten() {
            match queue.arm() {
                Sleep::No => return Some(Duration::ZERO),
                Sleep::AtMost(time) => at_most(time),
                Sleep::UntilWoken => {}
            }
        }
        self.armed = true;
        limit
    }

    /// Makes progress until something happens or `timeout` passes, spinning briefly and then sleeping.
    /// Returns whether something happened.
    pub fn wait(&mut self, timeout: Option<Duration>) -> bool {
        !self.mailbox.birth.is_inherited() && self.wait_with(timeout, Self::progress)
    }

    fn wait_with(&mut self, timeout: Option<Duration>, step: fn(&mut Self) -> bool) -> bool {
        let start = Instant::now();
        loop {
            if step(self) {
                return true;
            }
            let elapsed = start.elapsed();
            let left = timeout.map(|timeout| timeout.saturating_sub(elapsed));
            if left == Some(Duration::ZERO) {
                return false;
            }
            if elapsed >= self.fabric.settings.spin || !farside_wire::relax(elapsed) {
                let limit = self.arm().into_iter().chain(left).min();
                self.mailbox.poller.sleep(limit);
            }
        }
    }

    /// Fails once progress has found the engine closed, or in a fork. Nothing more will happen, so stop waiting then.
    pub fn check_open(&self) -> Result<()> {
        self.mailbox.birth.check()?;
        if self.closed { Err(engine_closed()) } else { Ok(()) }
    }

    /// Whether it has no unfinished operation.
    pub fn is_idle(&self) -> bool {
        self.operations.is_empty()
    }

    /// Fences every link, and fails every operation, now and to come.
    pub(crate) fn shut_down(&mut self) {
        self.closed = true;
        for route in keys(&self.routes) {
            self.drop_route(route, &engine_closed());
        }
        self.queues.fill_with(|| None);
    }

    /// A spare buffer that holds `parts`, joined.
    fn buffer_of(&mut self, parts: &[&[u8]]) -> Vec<u8> {
        let mut buffer = self.buffers.pop().unwrap_or_default();
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        buffer
    }

    fn recycle(&mut self, mut buffer: Vec<u8>) {
        if self.buffers.len() < 256 && buffer.capacity() <= 128 << 10 {
            buffer.clear();
            self.buffers.push(buffer);
        }
    }
}

/// The descriptor that [`Context::arm`] prepares. It is the same for the context's whole life.
impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.poller.as_fd()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.mailbox.birth.is_inherited() {
            // Closing any of this would close it for the parent too.
            return std::mem::forget((
                std::mem::take(&mut self.queues),
                std::mem::take(&mut self.operations),
                self.fabric.clone(),
                self.endpoints.clone(),
            ));
        }
        self.shut_down();
        self.fabric.leave(self.number);
        self.ended.drain(..).for_each(|(job, result)| job.end(result));
    }
}

fn keys<T>(slab: &Slab<T>) -> Vec<usize> {
    slab.iter().map(|(key, _)| key).collect()
}

/// Gives up a peer that broke the protocol.
fn refuse(peer: &Peer, why: impl std::fmt::Display) {
    peer.session().lose(Error::new(ErrorKind::Protocol, format!("dropped {}: {why}", peer.session().label())));
}
