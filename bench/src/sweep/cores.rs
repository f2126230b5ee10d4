//! Which cores a process gets, and keeping them busy.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::{
    iter,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

pub struct Cores(Vec<usize>);

impl Cores {
    /// Those that this thread may use.
    pub fn all() -> Result<Self> {
        let set = sched_getaffinity(None)?;
        Ok(Self((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()))
    }

    /// The lower or `upper` half of them, or just the first `one` of that.
    pub fn half(upper: bool, one: bool) -> Result<Self> {
        let Self(all) = Self::all()?;
        let half = if upper { &all[all.len() / 2..] } else { &all[..all.len().div_ceil(2)] };
        Ok(Self(half[..if one { 1 } else { half.len() }].into()))
    }

    /// Calls `action` on these cores. A process or thread that it starts stays on them.
    pub fn within<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        let (before, mut set) = (sched_getaffinity(None)?, CpuSet::new());
        self.0.iter().for_each(|&core| set.set(core));
        sched_setaffinity(None, &set)?;
        let result = action();
        sched_setaffinity(None, &before)?;
        Ok(result)
    }

    /// Calls `action` while a thread spins on each of these cores.
    pub fn busy_during<T>(&self, action: impl FnOnce() -> T) -> Result<T> {
        // Relaxed: the flag carries nothing else.
        let done = AtomicBool::new(false);
        let work = || iter::repeat(()).take_while(|()| !done.load(Relaxed)).count();
        thread::scope(|scope| {
            let spin = |&core: &usize| Self(vec![core]).within(|| _ = scope.spawn(work));
            let result = self.0.iter().try_for_each(spin).map(|()| action());
            done.store(true, Relaxed);
            result
        })
    }
}
