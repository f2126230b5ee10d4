//! A transfer as a context's job, and the freelist that its buffers go back to.

use crate::{
    entries::Entries,
    handle::Outcome,
    planner::{Cursor, Limits},
    stripe,
};
use crossbeam_queue::ArrayQueue;
use farside_fabric_ctx::{Direction, Group, Job, Lanes, MAX_EXPRESS, Moved, Peer, Want};
use farside_notify::Outgoing;
use farside_verbs_core::{Atomic, Error, Registered, Remote, RemoteState, Result, Segment, gpu::Marks};
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The most that a freelist keeps.
const SPARE_BATCHES: usize = 1024;
const SPARE_BYTES: usize = 64 << 20;

/// Local regions, which a transfer holds until it ends.
///
/// # Safety
/// `regions` returns the same regions every time.
pub unsafe trait Regions: Send + Sync {
    /// The regions; at least one.
    fn regions(&self) -> &[Arc<Registered>];
}

/// The same entries, moved between each pair of regions in turn; or an atomic. Then the notification.
#[derive(Default)]
pub struct Batch {
    pub entries: Entries,
    pub notice: Outgoing,
    /// `None` while it is free.
    pub task: Option<Task>,
}

pub struct Task {
    pub peer: Arc<Peer>,
    pub work: Work,
    pub outcome: Arc<Outcome>,
    pub spares: Arc<Spares>,
}

pub enum Work {
    Nothing,
    Copy(Copy),
    /// It was checked. It is `None` once posted.
    Atomic(Arc<Remote>, u64, Option<Atomic>),
}

/// The entries were checked against every pair of these regions.
pub struct Copy {
    pub direction: Direction,
    pub local: Arc<dyn Regions>,
    pub remote: Arc<[Arc<Remote>]>,
    /// The pair of regions in hand; all of them once everything is posted.
    pub pair: usize,
    pub cursor: Cursor,
    /// Over all pairs.
    pub bytes: usize,
    /// Those that have been planned.
    pub planned: usize,
    /// Its destination is not in cache, and is too large to be worth bringing there.
    pub cold: bool,
    /// The submitter has written some of it, which no context knows of.
    pub touched: bool,
    /// The GPU work that it comes after, if any of its local memory is a GPU's.
    pub marks: Option<Box<Marks>>,
}

impl Work {
    /// `error`, with what the submitter has already done to the peer.
    pub fn blame(&self, error: Error) -> Error {
        if matches!(self, Self::Copy(copy) if copy.touched) { error.with_remote(RemoteState::Unknown) } else { error }
    }
}

impl Copy {
    /// Copies as much of a small transfer as it can on the spot.
    pub fn try_inline(&mut self, peer: &Peer, entries: &[Segment]) -> Result<()> {
        while self.marks.is_none()
            && let (Some(local), Some(remote)) = (self.local.regions().get(self.pair), self.remote.get(self.pair))
            // SAFETY: each pair of regions was checked, and the entries against them.
            && let Some(result) = unsafe { peer.copy_inline(self.direction, local, remote, entries, self.bytes) }
        {
            result?;
            (self.pair, self.touched) = (self.pair + 1, self.direction == Direction::Write);
        }
        Ok(())
    }

    pub fn is_posted(&self) -> bool {
        self.pair == self.remote.len()
    }

    fn fill(&mut self, group: &mut Group<'_>, entries: &[Segment]) -> Result<()> {
        self.marks.as_deref().map(Marks::are_reached).transpose()?;
        while !self.is_posted() && !group.is_full() {
            let (local, remote) = (&self.local.regions()[self.pair], &self.remote[self.pair]);
            if !group.suits(local, remote) {
                break;
            }
            let keys = group.keys(local, remote)?;
            let limits = Limits::new(group.caps(), self.direction);
            while self.cursor.entry < entries.len() && !group.is_full() {
                // SAFETY: the entries were checked against these regions, the cursor kept to the limits, and the
                // batch holds the regions until it ends.
                unsafe {
                    let bytes =
                        self.cursor.next(entries, limits, (keys.local_base, keys.remote_base), group.segments());
                    group.transfer(self.direction, keys, bytes, self.cold);
                    self.planned += bytes;
                }
            }
            if self.cursor.entry == entries.len() {
                (self.pair, self.cursor) = (self.pair + 1, Cursor::default());
            }
        }
        Ok(())
    }
}

impl Batch {
    fn work(&self) -> &Work {
        self.task.as_ref().map_or(&Work::Nothing, |task| &task.work)
    }

    fn footprint(&self) -> usize {
        self.entries.list.capacity() * size_of::<Segment>() + self.notice.footprint()
    }
}

impl Job for Batch {
    fn want(&self, idle: bool) -> Want {
        match self.work() {
            Work::Copy(Copy { marks: Some(marks), .. }) if marks.holds_up() => Want::Later,
            Work::Copy(copy) if !copy.is_posted() && copy.bytes > MAX_EXPRESS => Want::Bulk,
            Work::Copy(copy) if !copy.is_posted() => Want::Express,
            Work::Atomic(_, _, Some(_)) => Want::Express,
            // Every piece of the data has been delivered, whichever lane it took.
            _ if idle && self.notice.is_pending() => Want::Message,
            _ => Want::Nothing,
        }
    }

    fn fill(&mut self, lanes: Lanes<'_>) -> Result<()> {
        let peer = lanes.peer();
        match &mut self.task.as_mut().expect("a batch is submitted with its task").work {
            Work::Copy(copy) if !copy.is_posted() => {
                let is_first = (copy.pair, copy.cursor) == (0, Cursor::default());
                let (memory, rest) = (copy.local.regions()[copy.pair].memory(), copy.bytes - copy.planned);
                let Some(lane) = stripe::choose(&lanes, memory, rest) else { return Ok(()) };
                let mut group = lanes.group(lane);
                copy.fill(&mut group, &self.entries.list)?;
                // A transfer that is one small write need not wait for it before notifying.
                let chains = is_first && copy.is_posted() && self.notice.is_pending() && group.takes_message();
                if chains && self.notice.reserve(peer) {
                    self.notice.send(group);
                }
            }
            Work::Atomic(remote, offset, atomic @ Some(_)) => {
                // SAFETY: it was checked, and the batch holds the region until it ends.
                atomic.take().map(|atomic| unsafe { lanes.first().atomic(remote, *offset, atomic) }).transpose()?;
            }
            _ => {
                self.check()?;
                if self.notice.reserve(peer) {
                    self.notice.send(lanes.first());
                }
            }
        }
        Ok(())
    }

    fn moved(&self) -> Moved {
        if let Work::Copy(copy) = self.work() { copy.direction.moved(copy.bytes) } else { Moved::default() }
    }

    fn check(&self) -> Result<()> {
        let Work::Copy(copy) = self.work() else { return Ok(()) };
        copy.local.regions().iter().try_for_each(|region| region.check_open())
    }

    fn end(mut self: Box<Self>, result: Result<u64>) {
        let Some(Task { peer, work, outcome, spares }) = self.task.take() else { return };
        if result.is_err() {
            self.notice.abandon(&peer);
        }
        let result = match (result, &work) {
            // Whoever hears of the end may be a kernel that is already running.
            (Ok(value), Work::Copy(Copy { direction: Direction::Read, marks: Some(marks), .. })) => {
                marks.flush().map(|()| value)
            }
            (result, _) => result.map_err(|error| work.blame(error)),
        };
        // Whoever sees the end finds the regions let go and the buffers free.
        drop(work);
        spares.put(self);
        outcome.update(|slot| *slot = Some(result));
    }
}

/// Batches and outcomes for reuse.
pub struct Spares {
    batches: ArrayQueue<Box<Batch>>,
    /// The footprint of `batches`. Relaxed: the bound is approximate.
    bytes: AtomicUsize,
    pub outcomes: ArrayQueue<Arc<Outcome>>,
}

impl Spares {
    pub fn new() -> Arc<Self> {
        let (batches, outcomes) = (ArrayQueue::new(SPARE_BATCHES), ArrayQueue::new(SPARE_BATCHES));
        Arc::new(Self { batches, bytes: AtomicUsize::new(0), outcomes })
    }

    pub fn take(&self) -> Box<Batch> {
        let batch = self.batches.pop().unwrap_or_default();
        self.bytes.fetch_sub(batch.footprint(), Relaxed);
        batch
    }

    pub fn put(&self, batch: Box<Batch>) {
        let footprint = batch.footprint();
        if self.bytes.fetch_add(footprint, Relaxed) + footprint > SPARE_BYTES || self.batches.push(batch).is_err() {
            self.bytes.fetch_sub(footprint, Relaxed);
        }
    }

    /// A handle gives its outcome back only after the end, and the job that ended it never touches the value again.
    pub fn outcome(&self) -> Arc<Outcome> {
        self.outcomes.pop().inspect(|outcome| outcome.with(|slot| *slot = None)).unwrap_or_default()
    }
}
