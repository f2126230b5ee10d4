//! The operations that a runtime posts on its own context.

use crate::{Direction, Job, Lanes, MAX_EXPRESS, Tag, Want};
use farside_verbs_core::{Atomic, InUse, Registered, Remote, Result, Segment, gpu::Marks};
use farside_wire::Moved;
use std::{sync::Arc, vec};

/// From this many bytes, a copy is not worth keeping in cache. A runtime's data is mostly used soon after it comes.
const BULK: usize = 16 << 20;

/// A checked operation, and what is left of it.
pub enum Simple {
    Copy {
        direction: Direction,
        local: InUse,
        remote: Arc<Remote>,
        blocks: Blocks,
        len: usize,
        marks: Option<Box<Marks>>,
    },
    Atomic {
        remote: Arc<Remote>,
        offset: u64,
        atomic: Option<Atomic>,
    },
    Send {
        tag: Tag,
        payload: Vec<u8>,
        unhurried: bool,
        sent: bool,
    },
}

/// What is left of a copy's blocks.
pub struct Blocks {
    /// Empty only at the end.
    first: Segment,
    /// None is empty.
    later: vec::IntoIter<Segment>,
}

impl Blocks {
    /// Takes at most `most` bytes off the first block.
    fn take(&mut self, most: usize) -> Segment {
        let Segment { local, remote, len } = self.first;
        self.first = match len.checked_sub(most) {
            None | Some(0) => self.later.next().unwrap_or_default(),
            Some(left) => Segment { local: local + most, remote: remote + most as u64, len: left },
        };
        Segment { local, remote, len: len.min(most) }
    }
}

impl Simple {
    pub fn copy(direction: Direction, local: &Arc<Registered>, remote: &Arc<Remote>, block: Segment) -> Result<Self> {
        let blocks = Blocks { first: block, later: Default::default() };
        Self::of(direction, (local, remote), blocks, block.len)
    }

    /// A copy of `blocks`, none of them empty, which are `len` bytes together.
    pub fn copies(
        direction: Direction,
        (local, remote): (&Arc<Registered>, &Arc<Remote>),
        blocks: Vec<Segment>,
        len: usize,
    ) -> Result<Self> {
        let mut later = blocks.into_iter();
        let blocks = Blocks { first: later.next().unwrap_or_default(), later };
        Self::of(direction, (local, remote), blocks, len)
    }

    fn of(
        direction: Direction,
        (local, remote): (&Arc<Registered>, &Arc<Remote>),
        blocks: Blocks,
        len: usize,
    ) -> Result<Self> {
        let marks = Marks::of([&**local.memory()])?;
        Ok(Self::Copy { direction, local: InUse::new(local), remote: remote.clone(), blocks, len, marks })
    }
}

impl Job for Simple {
    fn want(&self, _idle: bool) -> Want {
        match self {
            Self::Copy { blocks, .. } if blocks.first.len == 0 => Want::Nothing,
            Self::Copy { marks: Some(marks), .. } if marks.holds_up() => Want::Later,
            Self::Copy { len, .. } if *len > MAX_EXPRESS => Want::Bulk,
            Self::Copy { .. } | Self::Atomic { atomic: Some(_), .. } => Want::Express,
            Self::Send { sent: false, .. } => Want::Message,
            Self::Atomic { .. } | Self::Send { .. } => Want::Nothing,
        }
    }

    fn fill(&mut self, lanes: Lanes<'_>) -> Result<()> {
        let mut group = lanes.first();
        match self {
            Self::Copy { direction, local, remote, blocks, len, marks } => {
                marks.as_deref().map(Marks::are_reached).transpose()?;
                let (keys, caps) = (group.keys(local, remote)?, group.caps());
                let most = if *direction == Direction::Read { caps.max_read_segments } else { caps.max_write_segments };
                while blocks.first.len > 0 && !group.is_full() {
                    let (mut count, mut bytes) = (0, 0);
                    // A block is cut only if no piece of work could take it whole.
                    while count < most.min(caps.max_remote_ranges)
                        && (count == 0 || (1..=caps.chunk - bytes).contains(&blocks.first.len))
                    {
                        let Segment { local, remote, len } = blocks.take(caps.chunk);
                        let (local, remote) = (keys.local_base + local, keys.remote_base.wrapping_add(remote));
                        // SAFETY: the segments go to `transfer` just below.
                        unsafe { group.segments().push(Segment { local, remote, len }) };
                        (count, bytes) = (count + 1, bytes + len);
                    }
                    // SAFETY: the blocks were checked, these keep to the limits, and `self` holds both regions.
                    unsafe { group.transfer(*direction, keys, bytes, *len >= BULK) };
                }
            }
            Self::Atomic { remote, offset, atomic } => {
                // SAFETY: it was checked, and `self` holds the region.
                atomic.take().map(|atomic| unsafe { group.atomic(remote, *offset, atomic) }).transpose()?;
            }
            Self::Send { tag, payload, unhurried, sent } => {
                group.unhurried = *unhurried;
                group.message(*tag, payload);
                *sent = true;
            }
        }
        Ok(())
    }

    fn moved(&self) -> Moved {
        if let Self::Copy { direction, len, .. } = self { direction.moved(*len) } else { Moved::default() }
    }

    fn check(&self) -> Result<()> {
        let Self::Copy { direction, local, marks, .. } = self else { return Ok(()) };
        // This is also the last call before the end, which a kernel that is already running may hear of.
        marks.as_deref().filter(|_| *direction == Direction::Read).map(Marks::flush).transpose()?;
        local.check_open()
    }

    /// The context holds these unboxed, and reports their outcome itself.
    fn end(self: Box<Self>, _: Result<u64>) {}
}
