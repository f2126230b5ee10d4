//! A peer as a context sees it, and the checks that every operation on it starts with.

use crate::{
    Gauge, Rail,
    rail::{Rails, first_of},
};
use farside_verbs_core::{
    Atomic, EngineId, Error, Mapping, MemoryKind, Registered, Remote, RemoteState, Result, Segment,
    copy::{self, Block, Destination},
};
use farside_wire::{MAX_RAILS, Moved, Session};
use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

/// A transfer of up to this many bytes takes the express lane.
pub const MAX_EXPRESS: usize = 32 << 10;
/// Copying this much mapped memory takes less time than waking a helper. Each range counts as so many bytes more.
const ON_THE_SPOT: usize = 256 << 10;
const RANGE_COST: usize = 256;

/// A session and the rails that lead to its other end.
pub struct Peer {
    session: Arc<Session>,
    /// Our own engine.
    engine: EngineId,
    rails: Vec<Rail>,
    gauges: Vec<Gauge>,
    /// The rails that have failed. Relaxed: it only steers work, which is safe on any rail.
    down: AtomicU32,
}

/// Which way bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer to us.
    Read,
    /// From us to the peer.
    Write,
}

impl Direction {
    /// `bytes` that go this way.
    #[inline]
    pub fn moved(self, bytes: usize) -> Moved {
        if self == Self::Write { Moved { written: bytes, read: 0 } } else { Moved { written: 0, read: bytes } }
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Read { "read" } else { "write" })
    }
}

impl Peer {
    /// `session`, of our `engine`, over `rails`: at least one, all of one provider, the best first.
    pub fn new(session: Arc<Session>, engine: EngineId, rails: Vec<(Rail, Gauge)>) -> Self {
        assert!((1..=MAX_RAILS).contains(&rails.len()));
        let (rails, gauges) = rails.into_iter().unzip();
        Self { session, engine, rails, gauges, down: AtomicU32::new(0) }
    }

    /// The session.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    /// The rails.
    #[inline]
    pub fn rails(&self) -> &[Rail] {
        &self.rails
    }

    /// What is known of each rail.
    #[inline]
    pub fn gauges(&self) -> &[Gauge] {
        &self.gauges
    }

    /// Whether the rail with that index is thought to work.
    pub fn works(&self, rail: usize) -> bool {
        self.working() >> rail & 1 != 0
    }

    fn such(&self, which: impl Fn(usize) -> bool) -> Rails {
        (0..self.rails.len()).map(|rail| Rails::from(which(rail)) << rail).sum()
    }

    /// The rails that are worth a try; at least one.
    pub(crate) fn reachable(&self) -> Rails {
        first_of([self.lined(), self.such(|_| true)])
    }

    pub(crate) fn down(&self) -> Rails {
        self.down.load(Relaxed)
    }

    /// The rails that need no way of the session, or whose way carries heartbeats.
    pub(crate) fn lined(&self) -> Rails {
        self.such(|rail| self.rails[rail].way.is_none_or(|way| self.session.has_line(way)))
    }

    pub(crate) fn working(&self) -> Rails {
        self.lined() & !self.down()
    }

    /// The rails that large transfers should use; at least one.
    #[inline]
    pub(crate) fn striped(&self) -> Rails {
        if self.rails.len() == 1 {
            return 1;
        }
        let working = self.working();
        first_of([working & self.such(|rail| !self.gauges[rail].standby), working, self.reachable()])
    }

    /// Marks a rail as down, and returns whether that is news.
    pub(crate) fn fail_rail(&self, rail: usize, why: &dyn fmt::Display) -> bool {
        let is_news = self.down.fetch_or(1 << rail, Relaxed) >> rail & 1 == 0;
        if is_news {
            tracing::warn!(peer = self.session.label(), rail, %why, "a rail is down");
        }
        is_news
    }

    pub(crate) fn restore_rail(&self, rail: usize) {
        if self.down.fetch_and(!(1 << rail), Relaxed) >> rail & 1 != 0 {
            tracing::info!(peer = self.session.label(), rail, "a rail is back");
        }
    }

    /// Counts an operation that ended inside its call, and passes its outcome on.
    #[inline]
    pub fn counted<T>(&self, moved: Moved, result: Result<T>) -> Result<T> {
        self.session.tally().count(result.is_ok().then_some(moved), Duration::ZERO);
        result
    }

    /// Checks that bytes may move between the two regions in that direction.
    #[inline]
    pub fn check(&self, direction: Direction, local: &Registered, remote: &Remote) -> Result<()> {
        if local.engine() != self.engine {
            return Err(Error::invalid("the local region belongs to another engine; register it with this one"));
        }
        local.check_open()?;
        if direction == Direction::Read && !local.memory().is_writable() {
            return Err(Error::invalid("cannot read into a local region that is read-only"));
        }
        self.check_remote(remote, direction == Direction::Write)
    }

    #[inline]
    fn check_remote(&self, remote: &Remote, writing: bool) -> Result<()> {
        if remote.engine != self.session.hello().engine {
            return Err(self.invalid("the remote region does not belong to"));
        }
        if remote.software.mapping.as_ref().is_some_and(|mapping| mapping.size() as u64 != remote.len) {
            return Err(self.invalid("the mapping is not as long as the region of"));
        }
        if writing && !remote.writable {
            return Err(self.invalid("cannot change a read-only region of"));
        }
        Ok(())
    }

    #[cold]
    fn invalid(&self, text: impl fmt::Display) -> Error {
        Error::invalid(format!("{text} {}", self.session.label()))
    }

    /// Checks one range of each region, and returns it with offsets for addresses.
    #[inline(always)]
    pub fn check_range(&self, direction: Direction, sizes: (usize, u64), range: [i128; 3]) -> Result<Segment> {
        let [local, remote, len] = range;
        if (local | remote | len) >> 64 != 0 || local + len > sizes.0 as i128 || remote + len > sizes.1.into() {
            return Err(self.bad_range(direction, sizes, local, remote, len));
        }
        Ok(Segment { local: local as usize, remote: remote as u64, len: len as usize })
    }

    #[cold]
    fn bad_range(&self, direction: Direction, sizes: (usize, u64), local: i128, remote: i128, len: i128) -> Error {
        let what = format!("{direction} of {len} bytes");
        Error::invalid(if (local | remote | len) < 0 {
            format!("{what} at local offset {local} and remote offset {remote}: none of them may be negative")
        } else if local.saturating_add(len) > sizes.0 as i128 {
            format!("{what} at local offset {local} overruns the local region ({} bytes)", sizes.0)
        } else {
            format!(
                "{what} at remote offset {remote} overruns the region of {} ({} bytes)",
                self.session.label(),
                sizes.1
            )
        })
    }

    /// Checks that `atomic` may operate on the word at `offset`.
    #[inline]
    pub fn check_atomic(&self, remote: &Remote, offset: u64, atomic: &Atomic) -> Result<()> {
        self.check_remote(remote, true)?;
        let (width, len) = (atomic.width.bytes() as u64, remote.len);
        if offset > len || width > len - offset {
            return Err(self.invalid(format_args!(
                "atomic of {width} bytes at offset {offset} overruns the {len}-byte region of"
            )));
        }
        let past = offset.wrapping_add(remote.misalignment.into()) & (width - 1);
        if past != 0 {
            return Err(self.invalid(format_args!(
                "atomic at offset {offset} is {past} bytes past a multiple of {width} in the memory of"
            )));
        }
        Ok(())
    }

    /// The mapping of `remote`, if it has one and nothing stands in the way of using it at once.
    #[inline]
    fn mapping<'a>(&self, remote: &'a Remote) -> Option<&'a Mapping> {
        remote.software.mapping.as_ref().filter(|_| self.session.is_up() && !self.session.has_strays())
    }

    #[inline]
    fn through<T>(&self, mapping: &Mapping, access: impl FnOnce(*mut u8) -> T) -> Result<T> {
        if !mapping.live().is_up() {
            return Err(self.session.stale());
        }
        let value = access(mapping.as_ptr());
        if mapping.live().confirm() { Ok(value) } else { Err(self.session.stale().with_remote(RemoteState::Unknown)) }
    }

    /// Copies `ranges`, which are `bytes` long together, on the spot. It is `None` if they need a queue.
    ///
    /// # Safety
    /// [`Peer::check`] passed, and each of `ranges` came from [`Peer::check_range`] for these regions.
    #[inline]
    pub unsafe fn copy_inline(
        &self,
        direction: Direction,
        local: &Registered,
        remote: &Remote,
        ranges: &[Segment],
        bytes: usize,
    ) -> Option<Result<()>> {
        let memory = local.memory();
        let is_brief = bytes.saturating_add(ranges.len() * RANGE_COST) <= ON_THE_SPOT;
        let mapping = self.mapping(remote).filter(|_| is_brief && memory.kind() == MemoryKind::Host)?;
        Some(self.through(mapping, |far| {
            let block = |index: usize| {
                let Segment { local, remote, len } = ranges[index];
                let (near, far) = (memory.as_ptr().wrapping_add(local), far.wrapping_add(remote as usize));
                let (from, to) = if direction == Direction::Write { (near, far) } else { (far, near) };
                Block { from, to, len }
            };
            // SAFETY: the caller's checks, and a mapping is as long as its remote region.
            unsafe {
                match ranges.len() {
                    1 => copy::bytes(block(0).from, block(0).to, block(0).len),
                    count => copy::blocks(count, block, Destination::Cached),
                }
            }
        }))
    }

    /// Checks `atomic`, and carries it out on the spot. The value is `None` if it needs a queue.
    #[inline]
    pub fn atomic_inline(&self, remote: &Remote, offset: u64, atomic: &Atomic) -> Result<Option<Result<u64>>> {
        self.check_atomic(remote, offset, atomic)?;
        Ok(self.mapping(remote).map(|mapping| {
            // SAFETY: the word is within the remote region, and so within its mapping.
            let old = self.through(mapping, |far| unsafe { atomic.apply(far.add(offset as usize)) });
            let misaligned = || self.invalid("the atomic is misaligned in the memory of");
            self.counted(Moved::default(), old.and_then(|old| old.ok_or_else(misaligned)))
        }))
    }
}
