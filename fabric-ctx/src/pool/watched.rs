//! State that a pool's contexts change and that callers wait for.

use super::{Shared, shared::drive};
use farside_verbs_core::sync::lock;
use smallvec::SmallVec;
use std::{
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// A value that threads and tasks can wait on.
#[derive(Default)]
pub struct Watched<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
    /// Counts updates, so that a spinning waiter leaves the lock alone. Relaxed: the lock guards the value.
    version: AtomicU64,
}

#[derive(Default)]
struct State<T> {
    value: T,
    sleepers: usize,
    wakers: SmallVec<[Waker; 1]>,
}

impl<T> Watched<T> {
    /// Uses the value, and wakes nobody.
    pub fn with<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        look(&mut lock(&self.state).value)
    }

    /// Changes the value, and wakes everyone who waits on it.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = lock(&self.state);
        let result = change(&mut state.value);
        let (sleepers, wakers) = (state.sleepers, std::mem::take(&mut state.wakers));
        drop(state);
        self.version.fetch_add(1, Relaxed);
        if sleepers > 0 {
            self.changed.notify_all();
            farside_wire::expect_company();
        }
        wakers.into_iter().for_each(super::wakers::wake);
        result
    }

    /// Waits until `take` gives something, or for `timeout`. It drives `contexts` for as long as they move, then sleeps.
    pub fn wait<'a, R>(
        &self,
        contexts: impl Iterator<Item = &'a Arc<Shared>>,
        timeout: Option<Duration>,
        mut take: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let mut seen = self.version.load(Relaxed);
        let mut taken = self.with(&mut take);
        if taken.is_some() {
            return taken;
        }
        if timeout == Some(Duration::ZERO) {
            contexts.for_each(|shared| shared.poll());
            return self.with(take);
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let finished = drive(contexts, deadline, || {
            let version = self.version.load(Relaxed);
            if std::mem::replace(&mut seen, version) != version {
                taken = self.with(&mut take);
            }
            taken.is_some()
        });
        if finished { taken } else { self.sleep(deadline, take) }
    }

    fn sleep<R>(&self, deadline: Option<Instant>, mut take: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        let mut state = lock(&self.state);
        loop {
            let taken = take(&mut state.value);
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
            if taken.is_some() || left.is_zero() {
                return taken;
            }
            state.sleepers += 1;
            state = self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.sleepers -= 1;
        }
    }

    /// As [`Watched::wait`], for a task: the threads of `contexts` drive, and `waker` hears of the next update.
    pub fn poll<'a, R>(
        &self,
        contexts: impl Iterator<Item = &'a Arc<Shared>>,
        waker: &Waker,
        take: impl FnOnce(&mut T) -> Option<R>,
    ) -> Poll<R> {
        let mut state = lock(&self.state);
        if let Some(taken) = take(&mut state.value) {
            return Poll::Ready(taken);
        }
        if !state.wakers.iter().any(|known| known.will_wake(waker)) {
            state.wakers.push(waker.clone());
        }
        drop(state);
        contexts.for_each(|shared| shared.hand_over());
        Poll::Pending
    }
}
