//! A provider that looks at each segment, moves nothing, and completes at once. What is left is the host's cost.

use farside_verbs_core::{Caps, Card, Contact, Domain, Endpoint, Events, LinkId, Queue, Result, Role, Sleep, Work};
use std::{
    hint::black_box,
    os::fd::{BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// The limits of a stream provider, and of a NIC.
pub fn shapes() -> [(&'static str, Caps); 2] {
    let stream = farside_wire::stream::caps("instant", "none");
    let nic = Caps {
        max_write_segments: 4,
        max_remote_ranges: 1,
        depth: 512,
        chunk: 1 << 20,
        request_cost_ns: 100,
        ordered_completions: true,
        ..stream.clone()
    };
    [("planning for shm or tcp", stream), ("host path for a NIC", nic)]
}

pub struct Instant {
    caps: Caps,
    /// Work and posts. Relaxed: only the counts matter.
    counts: Arc<[AtomicUsize; 2]>,
}

struct InstantQueue {
    counts: Arc<[AtomicUsize; 2]>,
    signalled: Vec<u64>,
    links: usize,
}

impl Instant {
    pub fn new(caps: Caps) -> Arc<Self> {
        Arc::new(Self { caps, counts: Arc::default() })
    }

    /// The work and the posts since the last call.
    pub fn take_counts(&self) -> (usize, usize) {
        (self.counts[0].swap(0, Relaxed), self.counts[1].swap(0, Relaxed))
    }
}

impl Domain for Instant {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn reaches(&self, _: Contact<'_>) -> Result<(), String> {
        Ok(())
    }

    fn endpoint(&self, _: Endpoint) -> Result<Vec<Box<dyn Queue>>> {
        Ok(vec![Box::new(InstantQueue { counts: self.counts.clone(), signalled: Vec::new(), links: 0 })])
    }
}

// SAFETY: it touches no memory, and reports each signalled piece of work once.
unsafe impl Queue for InstantQueue {
    fn open(&mut self, _: Role, _: &[u8]) -> Result<(LinkId, Card)> {
        self.links += 1;
        Ok((LinkId(self.links), Card::default()))
    }

    fn connect(&mut self, _: LinkId, _: Card, _: Arc<OwnedFd>) -> Result<()> {
        Ok(())
    }

    unsafe fn post(&mut self, _: LinkId, work: &[Work]) -> Result<usize> {
        for work in work {
            // SAFETY: the work is being posted.
            for segment in unsafe { work.segments() } {
                black_box(*segment);
            }
            self.signalled.extend(work.signalled.then_some(work.id));
        }
        self.counts[0].fetch_add(work.len(), Relaxed);
        self.counts[1].fetch_add(1, Relaxed);
        Ok(work.len())
    }

    fn poll(&mut self, events: &mut Events) -> bool {
        self.signalled.drain(..).map(|id| events.complete(id, Ok(0))).count() > 0
    }

    fn arm(&mut self) -> Sleep {
        if self.signalled.is_empty() { Sleep::UntilWoken } else { Sleep::No }
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn close(&mut self, _: LinkId, _: &mut Events) {
        self.signalled.clear();
    }
}
