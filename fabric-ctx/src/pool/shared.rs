//! One context of a pool: callers drive it while they wait, and a progress thread drives it when they do not.
//!
//! Only the thread ever sleeps on the context's descriptor. While callers come and go it naps instead, so that a loop
//! of submits and waits pays for no wake-up, and work that is left alone is taken over within one nap.

use super::{interrupt, wakers::HoldBack};
use crate::{
    Context, Job, Peer, Ticket,
    context::Ended,
    mailbox::{Mailbox, WAKE},
};
use farside_verbs_core::{Result, sync::lock};
use farside_wire::{Bell, Readiness, engine_closed, give_way, relax, spawn};
use smallvec::SmallVec;
use std::{
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

const NAP: Duration = Duration::from_micros(500);
/// How long the thread spins after it has delivered a message: the second, if its last sleep was shorter than that.
const AFTERGLOW: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(80)];
/// Bounds one [`Shared::poll`] while messages keep coming.
const POLL_ROUNDS: usize = 256;

/// A context behind a lock, with its progress thread.
///
/// Its atomics are relaxed: they only say who had best drive, the lock guards the state, and a nap ends by itself.
pub struct Shared {
    /// `None` once closed.
    context: Mutex<Option<Context>>,
    pub(crate) mailbox: Arc<Mailbox>,
    /// Trades places with the context's list of ended jobs.
    spare: Mutex<Ended>,
    /// Wakes the thread. Only the thread silences it, so no caller can swallow a wake-up.
    alarm: Bell,
    spin: Duration,
    /// Peers wait on this context, so its thread never naps unless a caller is driving.
    serves: bool,
    /// The thread sleeps on the descriptor. It changes under the lock.
    asleep: AtomicBool,
    /// The callers that are driving.
    drivers: AtomicUsize,
    /// A caller has driven since the thread last looked.
    visited: AtomicBool,
    /// Somebody relies on the thread for work that is under way.
    relied_on: AtomicBool,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Shared {
    pub(crate) fn start(context: Context, spin: Duration, serves: bool) -> Result<Arc<Self>> {
        let (asleep, drivers, visited, relied_on, thread, handle, spare) = Default::default();
        let alarm = Bell::new()?;
        context.mailbox.poller.add(&alarm, WAKE, Readiness::Readable)?;
        let (mailbox, context) = (context.mailbox.clone(), Mutex::new(Some(context)));
        let shared = Arc::new(Self {
            context,
            mailbox,
            spare,
            alarm,
            spin,
            serves,
            asleep,
            drivers,
            visited,
            relied_on,
            thread,
            handle,
        });
        let driven = shared.clone();
        let handle = spawn(if serves { "farside-serve" } else { "farside-progress" }, move || driven.run())?;
        shared.thread.get_or_init(|| handle.thread().clone());
        *lock(&shared.handle) = Some(handle);
        Ok(shared)
    }

    /// Fails in a forked child, where nothing else of this may be used.
    pub fn check_ours(&self) -> Result<()> {
        self.mailbox.birth.check()
    }

    /// Runs `call` on the context, unless that is closed.
    pub fn with<T>(&self, call: impl FnOnce(&mut Context) -> T) -> Option<T> {
        self.locked(lock(&self.context), call)
    }

    fn locked<T>(&self, mut guard: MutexGuard<'_, Option<Context>>, call: impl FnOnce(&mut Context) -> T) -> Option<T> {
        let context = guard.as_mut()?;
        let wakers = HoldBack::new();
        let value = call(context);
        context.dispatch();
        let wake = !context.armed && self.asleep.load(Relaxed) && self.asleep.swap(false, Relaxed);
        let spare = || std::mem::take(&mut *lock(&self.spare));
        let ended = (!context.ended.is_empty()).then(|| std::mem::replace(&mut context.ended, spare()));
        drop(guard);
        if wake {
            self.alarm.ring();
        }
        drop(wakers);
        // Jobs end outside the lock, because their ends may post again.
        if let Some(mut ended) = ended {
            ended.drain(..).for_each(|(job, result)| job.end(result));
            *lock(&self.spare) = ended;
        }
        Some(value)
    }

    /// Starts `job`, and gets its first work under way. If `peer` has its fill of operations, it waits for room.
    pub fn submit(&self, peer: &Arc<Peer>, job: Box<dyn Job>) -> Option<Ticket> {
        let mut job = Some(job);
        let (mut pause, mut due) = (Duration::from_micros(10), None);
        loop {
            self.arrive();
            let step = self.with(|context| {
                let ticket = job.take_if(|_| context.has_room(peer)).map(|job| context.submit(peer, job));
                (ticket, context.advance())
            });
            self.depart();
            match step {
                Some((Some(ticket), _)) => return Some(ticket),
                Some((None, true)) => {}
                Some((None, false)) => {
                    self.hand_over();
                    thread::sleep(pause);
                    pause = (2 * pause).min(Duration::from_millis(10));
                }
                None => return job.map(|job| job.end(Err(engine_closed()))).and(None),
            }
            if let Err(error) = interrupt::ask(&mut due) {
                return job.map(|job| job.end(Err(error))).and(None);
            }
        }
    }

    /// Counts the caller as a driver, which has the thread stand back.
    fn arrive(&self) {
        self.drivers.fetch_add(1, Relaxed);
    }

    fn depart(&self) {
        self.visited.store(true, Relaxed);
        if self.drivers.fetch_sub(1, Relaxed) == 1 && self.relied_on.load(Relaxed) {
            self.unpark();
        }
    }

    /// Advances once, unless another thread is at it. Returns whether anything moved.
    fn try_advance(&self) -> bool {
        self.context.try_lock().is_ok_and(|guard| self.locked(guard, Context::advance) == Some(true))
    }

    /// Takes in whatever has reached the context by now, without disturbing a thread that sleeps on nothing.
    pub fn poll(&self) {
        self.with(|context| {
            if !context.armed || self.mailbox.poller.sleep(Some(Duration::ZERO)) {
                // A device may hold more pieces of messages than one poll takes.
                for _ in 0..POLL_ROUNDS {
                    let before = context.arrivals;
                    if !context.advance() || context.arrivals == before {
                        break;
                    }
                }
            }
        });
    }

    /// Has the thread drive from now on, because somebody is about to sleep until its work ends.
    pub fn hand_over(&self) {
        self.relied_on.store(true, Relaxed);
        self.unpark();
    }

    fn unpark(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }

    fn run(&self) {
        let (mut active, mut afterglow) = (None, AFTERGLOW[0]);
        loop {
            if self.drivers.load(Relaxed) > 0 {
                active = None;
                thread::park_timeout(NAP);
                continue;
            }
            let round = |context: &mut Context| (context.step(), context.dispatch(), context.is_idle());
            let Some((moved, delivered, idle)) = self.with(round) else { return };
            if idle && !self.serves {
                self.relied_on.store(false, Relaxed);
                active = None;
            } else if delivered {
                // A notification usually ends its transfer, and whoever reads it needs a core more than we do.
                active = Some((Instant::now(), self.spin.min(afterglow)));
            } else if moved {
                active = Some((Instant::now(), self.spin));
            }
            if moved {
                give_way(active.map_or_else(Instant::now, |(since, _)| since));
                continue;
            }
            if active
                .map(|(since, spin)| (since.elapsed(), spin))
                .is_some_and(|(spun, spin)| spun < spin && relax(spun))
            {
                continue;
            }
            if !self.serves && !self.relied_on.load(Relaxed) && self.visited.swap(false, Relaxed) {
                thread::park_timeout(NAP);
            } else {
                let since = Instant::now();
                self.sleep();
                afterglow = AFTERGLOW[usize::from(since.elapsed() < AFTERGLOW[1])];
            }
        }
    }

    fn sleep(&self) {
        let mut guard = lock(&self.context);
        let Some(context) = guard.as_mut() else { return };
        let limit = context.arm();
        if limit != Some(Duration::ZERO) {
            // Whoever drives a serving context next may leave again without a word: a nap is soon enough.
            self.relied_on.fetch_and(!self.serves, Relaxed);
            self.asleep.store(true, Relaxed);
            drop(guard);
            self.mailbox.poller.sleep(limit);
            self.asleep.store(false, Relaxed);
            self.alarm.silence();
        }
    }

    pub(crate) fn close(&self) {
        self.with(Context::shut_down);
        let context = lock(&self.context).take();
        drop(context);
        self.alarm.ring();
        self.unpark();
        // A job's end can drop the last handle to an engine, on the thread itself.
        let handle = lock(&self.handle).take();
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id()) {
            let _ = handle.join();
        }
    }
}

/// Drives `contexts` on the calling thread until `done`, and returns true; or until `deadline`, or until nothing has
/// moved for a while, and returns false. Their threads then drive, and the caller may sleep.
pub(crate) fn drive<'a>(
    contexts: impl Iterator<Item = &'a Arc<Shared>>,
    deadline: Option<Instant>,
    mut done: impl FnMut() -> bool,
) -> bool {
    let contexts: SmallVec<[&Arc<Shared>; 12]> = contexts.collect();
    contexts.iter().for_each(|shared| shared.arrive());
    let spin = contexts.first().map_or(Duration::ZERO, |shared| shared.spin);
    let mut active = Instant::now();
    let finished = loop {
        let moved = contexts.iter().fold(false, |moved, shared| shared.try_advance() | moved);
        if done() {
            break true;
        }
        let now = Instant::now();
        active = if moved { now } else { active };
        if now - active >= spin || deadline.is_some_and(|deadline| now >= deadline) {
            break false;
        }
        if moved {
            give_way(now);
        } else if !relax(now - active) {
            break false;
        }
    };
    for shared in contexts {
        shared.depart();
        if !finished {
            shared.hand_over();
        }
    }
    finished
}
