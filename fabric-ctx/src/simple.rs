//! The operations that a runtime posts on its own context.

use crate::{Direction, Job, Lanes, MAX_INLINE, Tag, Want};
use farside_verbs_core::{Atomic, InUse, Registered, Remote, Result, Segment};
use farside_wire::Moved;
use std::sync::Arc;

/// A checked operation, and what is left of it.
pub enum Simple {
    Copy { direction: Direction, local: InUse, remote: Arc<Remote>, rest: Segment, len: usize },
    Atomic { remote: Arc<Remote>, offset: u64, atomic: Option<Atomic> },
    Send { tag: Tag, payload: Vec<u8>, sent: bool },
}

impl Simple {
    pub fn copy(direction: Direction, local: &Arc<Registered>, remote: &Arc<Remote>, rest: Segment) -> Self {
        Self::Copy { direction, local: InUse::new(local), remote: remote.clone(), rest, len: rest.len }
    }
}

impl Job for Simple {
    fn want(&self, _idle: bool) -> Want {
        match self {
            Self::Copy { rest: Segment { len: 0, .. }, .. } => Want::Nothing,
            Self::Copy { len, .. } if *len > MAX_INLINE => Want::Bulk,
            Self::Copy { .. } | Self::Atomic { atomic: Some(_), .. } => Want::Express,
            Self::Send { sent: false, .. } => Want::Message,
            Self::Atomic { .. } | Self::Send { .. } => Want::Nothing,
        }
    }

    fn fill(&mut self, lanes: Lanes<'_>) -> Result<()> {
        let mut group = lanes.first();
        match self {
            Self::Copy { direction, local, remote, rest, .. } => {
                let (keys, len) = (group.keys(local, remote)?, rest.len.min(group.caps().chunk));
                let (local, remote) = (keys.local_base + rest.local, keys.remote_base.wrapping_add(rest.remote));

                // SAFETY: the range was checked, this is at most a chunk of it, and `self` holds both regions.
                unsafe {
                    group.segments().push(Segment { local, remote, len });
                    group.transfer(*direction, keys, len, false);
                }
                *rest = Segment { local: rest.local + len, remote: rest.remote + len as u64, len: rest.len - len };
            }
            Self::Atomic { remote, offset, atomic } => {
                // SAFETY: it was checked, and `self` holds the region.
                atomic.take().map(|atomic| unsafe { group.atomic(remote, *offset, atomic) }).transpose()?;
            }
            Self::Send { tag, payload, sent } => {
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
        if let Self::Copy { local, .. } = self { local.check_open() } else { Ok(()) }
    }

    /// The context holds these unboxed, and reports their outcome itself.
    fn end(self: Box<Self>, _: Result<u64>) {}
}
