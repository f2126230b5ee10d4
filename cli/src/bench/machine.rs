//! The memory and CPU time of this process.

use super::options::Memory;
use anyhow::Result;
use farside::{Engine, Region};
use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// The bytes that this process can take without swapping or passing its container's limit.
pub fn spare_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let contained = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(contained) as usize
}

/// A region with every page touched, so that no timing includes a first fault of its owner's.
pub fn touched_region(engine: &Engine, memory: Memory, len: usize) -> Result<Region> {
    let region = match memory {
        Memory::Library => engine.alloc(len)?,
        Memory::User | Memory::Grant => engine.register(farside::Memory::private(len)?)?,
    };
    let ones = vec![1; 1 << 20];
    (0..len).step_by(ones.len()).try_for_each(|at| region.write(at, &ones[..ones.len().min(len - at)]))?;
    Ok(region)
}

/// User and system time so far, over all threads.
pub fn cpu_time() -> Duration {
    time(ClockId::ProcessCPUTime)
}

/// As [`cpu_time`], for this thread alone.
pub fn thread_time() -> Duration {
    time(ClockId::ThreadCPUTime)
}

fn time(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().expect("CPU time is not negative")
}
