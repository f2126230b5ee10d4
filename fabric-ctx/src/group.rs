//! How a job writes work into the ledger.

use crate::{
    Direction, Peer, Rail, Tag,
    lane::Lane,
    message::{Header, Question},
    pace::Pace,
    rail::Rails,
    record::{Kind, Ledger, Record, Regions},
    staging,
};
use farside_verbs_core::{
    Addressing, Atomic, Caps, Error, ErrorKind, MAX_CHAINED, MemoryKind, Op, Registered, Remote, RemoteKey, Result,
    Segment, Work,
};
use slab::Slab;
use std::{ptr, time::Instant};

/// A group is full at this much work, so that the provider starts on it while the next is planned.
const GROUP_WORK: usize = 64;
const GROUP_SEGMENTS: usize = 1024;

/// The lanes that a job may choose from.
pub struct Lanes<'a> {
    pub(crate) peer: &'a Peer,
    pub(crate) choices: &'a [usize],
    /// The rails whose bulk lanes take work.
    pub(crate) striped: Rails,
    pub(crate) backlog: bool,
    pub(crate) paces: &'a [Pace],
    /// The time, if the rails are measured.
    pub(crate) now: Option<Instant>,
    pub(crate) lanes: &'a Slab<Lane>,
    pub(crate) limits: &'a [Caps],
    pub(crate) ledger: &'a mut Ledger,
    pub(crate) operation: usize,
    /// The record that the job took.
    pub(crate) taken: &'a mut Option<usize>,
}

impl<'a> Lanes<'a> {
    /// The peer that they lead to.
    pub fn peer(&self) -> &'a Peer {
        self.peer
    }

    /// The most bytes that a piece of work should have.
    pub fn chunk(&self) -> usize {
        self.limits[self.peer.rails()[0].local].chunk
    }

    /// Whether other operations wait for these lanes.
    pub fn has_backlog(&self) -> bool {
        self.backlog
    }

    /// How each of them stands. One has room.
    #[inline]
    pub fn loads(&self) -> impl Iterator<Item = Load> + Clone {
        self.choices.iter().filter_map(|key| {
            let lane = &self.lanes[*key];
            let has_room = lane.takes_work(self.striped).then(|| lane.has_room(&self.limits[lane.rail.local]))?;
            let speed = self
                .now
                .and_then(|now| Some(self.paces[lane.at].speed(now)? / self.limits[lane.rail.local].links as f32));
            Some(Load { lane: *key, rail: lane.at, bytes: lane.bytes, has_room, speed })
        })
    }

    /// Opens a group on the [`Load::lane`] of one that has room.
    #[inline]
    pub fn group(self, lane: usize) -> Group<'a> {
        let (record, rail) = (*self.taken.insert(self.ledger.take(Some(self.operation), lane)), self.lanes[lane].rail);
        Group::new(self.peer, rail, &self.limits[rail.local], record, self.ledger)
    }

    /// Opens a group on the first lane with room.
    #[inline]
    pub fn first(self) -> Group<'a> {
        let lane = self.loads().find(|load| load.has_room).expect("a job is only asked when there is room").lane;
        self.group(lane)
    }
}

/// How one lane stands.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// Its name, for [`Lanes::group`].
    pub lane: usize,
    /// The index of its rail.
    pub rail: usize,
    /// The bytes in flight.
    pub bytes: usize,
    /// Whether it takes another group.
    pub has_room: bool,
    /// Its share of the bytes a second that its rail has lately delivered. A lone rail is not measured.
    pub speed: Option<f32>,
}

/// Work that is posted together, on one lane.
pub struct Group<'a> {
    peer: &'a Peer,
    rail: Rail,
    provider: &'a Caps,
    /// The provider's, or those of staging. A group is staged as a whole, or not at all.
    caps: &'a Caps,
    /// A NIC's write to a GPU takes another way through the bus than a message behind it, which may then come first.
    has_gpu: bool,
    staged: bool,
    most_segments: usize,
    key: usize,
    record: &'a mut Record,
    /// The segments that belong to finished work.
    used: usize,
    /// Its message may complete a little late.
    pub(crate) unhurried: bool,
    /// Its work may come to be repeated with the keys of other devices.
    may_move: bool,
}

/// How one lane names a pair of regions.
#[derive(Clone, Copy)]
pub struct Keys<'r> {
    local: u64,
    remote: &'r RemoteKey,
    regions: Regions,
    /// What to add to a local offset to make an address.
    pub local_base: usize,
    /// What to add to a remote offset.
    pub remote_base: u64,
}

impl<'a> Group<'a> {
    pub(crate) fn new(peer: &'a Peer, rail: Rail, caps: &'a Caps, key: usize, ledger: &'a mut Ledger) -> Self {
        let may_move = peer.rails().len() > 1 && caps.addressing == Addressing::Device;
        Self {
            peer,
            rail,
            provider: caps,
            caps,
            has_gpu: false,
            staged: false,
            most_segments: GROUP_SEGMENTS,
            key,
            record: &mut ledger[key],
            used: 0,
            unhurried: false,
            may_move,
        }
    }

    /// The limits on each piece of work.
    pub fn caps(&self) -> &'a Caps {
        self.caps
    }

    /// Whether it should take no more work.
    #[inline]
    pub fn is_full(&self) -> bool {
        let record = &self.record;
        record.bytes >= self.caps.chunk
            || record.work.len() >= GROUP_WORK.min(self.caps.depth.div_ceil(2))
            || record.segments.len() >= self.most_segments
    }

    /// Whether work between the two regions may join what it has.
    #[inline]
    pub fn suits(&self, local: &Registered, remote: &Remote) -> bool {
        self.record.work.is_empty() || ptr::eq(self.caps, self.caps_for(local, remote))
    }

    /// The provider's limits, unless there is GPU memory that it does not reach on every rail.
    #[inline]
    fn caps_for(&self, local: &Registered, remote: &Remote) -> &'a Caps {
        let (near, far) = (local.memory().gpu().is_some(), remote.software.on_gpu);
        let reaches = |rail: &Rail| {
            local.local_key(rail.local).is_ok() && remote.devices.get(rail.remote).is_some_and(Option::is_some)
        };
        let may_stage = near || (far && local.memory().kind() == MemoryKind::Host);
        if !may_stage || (self.provider.addressing == Addressing::Device && self.peer.rails().iter().all(reaches)) {
            return self.provider;
        }
        staging::caps(near && far && staging::may_share(self.provider))
    }

    /// The keys for moving bytes between two regions that [suit](Group::suits) it, unless ours is closed or this lane's
    /// devices could not take one. They may change its [limits](Group::caps).
    pub fn keys<'r>(&mut self, local: &Registered, remote: &'r Remote) -> Result<Keys<'r>> {
        local.check_open()?;
        self.caps = self.caps_for(local, remote);
        if !ptr::eq(self.caps, self.provider) {
            // Staged work has the same keys on every rail.
            (self.staged, self.most_segments, self.may_move) = (true, self.caps.max_remote_ranges, false);
        }
        self.has_gpu |= remote.software.on_gpu;
        let regions = Regions { local, remote };
        let memory = || std::sync::Arc::as_ptr(local.memory()).expose_provenance() as u64;
        let key = if self.staged { memory() } else { local.local_key(self.rail.local)? };
        let remote = self.remote_key(remote)?;
        Ok(Keys { local: key, remote, regions, local_base: local.memory().address(), remote_base: remote.base })
    }

    fn remote_key<'r>(&mut self, remote: &'r Remote) -> Result<&'r RemoteKey> {
        if self.record.keys.last() != Some(&remote.software.key) {
            self.record.keys.push(remote.software.key);
        }
        remote_key(self.peer, self.rail, self.caps, remote)
    }

    /// Notes the regions of the next piece of work, if another rail would name them otherwise.
    #[inline]
    fn bind(&mut self, regions: Regions) {
        if self.may_move && self.record.regions.last().is_none_or(|(_, last)| *last != regions) {
            self.record.regions.push((self.record.work.len(), regions));
        }
    }

    /// Where the segments of the next piece of work go.
    ///
    /// # Safety
    /// What is there already stays, and what is added goes to [`Group::transfer`] before any other call.
    #[inline]
    pub unsafe fn segments(&mut self) -> &mut Vec<Segment> {
        &mut self.record.segments
    }

    /// Makes a read or write of the segments added since the last one, which are `bytes` long together.
    ///
    /// # Safety
    /// The segments are within the regions of `keys` and the limits of [`Group::caps`], a read's local region is
    /// writable, and the job holds both regions until it ends.
    #[inline]
    pub unsafe fn transfer(&mut self, direction: Direction, keys: Keys<'_>, bytes: usize, bulk: bool) {
        let op = if direction == Direction::Write { Op::Write } else { Op::Read };
        self.bind(keys.regions);
        self.push(Work { bulk, local_key: keys.local, remote: keys.remote, ..self.work(op, bytes) });
    }

    #[inline]
    fn work(&self, op: Op, bytes: usize) -> Work {
        // `Record::seal` fills in the id and the pointer.
        let segments = ptr::slice_from_raw_parts(ptr::null(), self.record.segments.len() - self.used);
        let signalled = !self.caps.ordered_completions;
        Work {
            id: 0,
            op,
            signalled,
            bulk: false,
            staged: self.staged,
            local_key: 0,
            remote: ptr::null(),
            segments,
            bytes,
        }
    }

    #[inline]
    fn push(&mut self, work: Work) {
        self.used = self.record.segments.len();
        self.record.bytes += work.bytes;
        self.record.work.push(work);
    }

    /// Whether a message may be added: the group is empty, or is one write that the provider can chain it to.
    pub fn takes_message(&self) -> bool {
        match &self.record.work[..] {
            [] => true,
            [_] if self.has_gpu => false,
            [write] => {
                // A rail's pace is measured by data alone.
                let most = if self.peer.rails().len() == 1 { longest_chained(self.caps) } else { MAX_CHAINED };
                self.caps.chained_sends && write.op == Op::Write && write.bytes <= most
            }
            _ => false,
        }
    }

    /// Ends a group that [takes a message](Group::takes_message) with one of up to [`MAX_MESSAGE`](crate::MAX_MESSAGE).
    pub fn message(mut self, tag: Tag, payload: &[u8]) {
        assert!(self.takes_message() && payload.len() <= crate::MAX_MESSAGE);
        self.record.kind = match tag {
            Tag::QUESTION => Kind::Question,
            Tag::PROBE => Kind::Probe,
            _ => Kind::Message,
        };
        if let ([write], Ok(value)) = (&mut self.record.work[..], payload.try_into())
            && tag == Tag::IMMEDIATE
            && self.caps.immediates
        {
            write.op = Op::WriteImmediate(u32::from_le_bytes(value));
            return;
        }
        let mut rest = payload;
        loop {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(self.caps.max_send - size_of::<Header>()));
            let header = Header { tag, more: (!rest.is_empty()).into(), sequence: 0 };
            let chained = self.record.work.last().is_some_and(|work| work.op == Op::Write);
            let len = size_of::<Header>() + piece.len();
            self.record.payload.extend_from_slice(bytemuck::bytes_of(&header));
            self.record.payload.extend_from_slice(piece);
            self.record.segments.push(Segment { local: 0, remote: 0, len });
            self.push(Work { bulk: self.unhurried, ..self.work(Op::Send { chained }, len) });
            if rest.is_empty() {
                return;
            }
        }
    }

    /// Makes an empty group one atomic, which runs at the owner if the provider lacks it.
    ///
    /// # Safety
    /// [`Peer::check_atomic`] passed, and the job holds `remote` until it ends.
    pub unsafe fn atomic(mut self, remote: &Remote, offset: u64, atomic: Atomic) -> Result<()> {
        // A NIC's atomics are not coherent with a GPU's.
        if !self.caps.atomics.includes(&atomic)
            || (remote.software.on_gpu && self.caps.addressing == Addressing::Device)
        {
            let RemoteKey { key, part, .. } = remote.software;
            self.encoded(Tag::QUESTION, |record| Question { record, key, part, offset, atomic });
            return Ok(());
        }
        let (key, len) = (self.remote_key(remote)?, atomic.width.bytes());
        self.record.kind = Kind::Atomic;
        self.bind(Regions { local: ptr::null(), remote });
        self.record.segments.push(Segment { local: 0, remote: key.base.wrapping_add(offset), len });
        self.push(Work { remote: key, ..self.work(Op::Atomic(atomic), len) });
        Ok(())
    }

    /// Sends what `message` makes of this record's key.
    pub(crate) fn encoded<T: serde::Serialize>(self, tag: Tag, message: impl FnOnce(usize) -> T) {
        let mut buffer = [0; 80];
        let payload = postcard::to_slice(&message(self.key), &mut buffer).expect("questions and answers are short");
        self.message(tag, payload);
    }
}

/// How `rail` names `remote`.
pub(crate) fn remote_key<'r>(peer: &Peer, rail: Rail, caps: &Caps, remote: &'r Remote) -> Result<&'r RemoteKey> {
    if caps.addressing != Addressing::Device {
        return Ok(&remote.software);
    }
    remote.devices.get(rail.remote).and_then(Option::as_ref).ok_or_else(|| {
        let (peer, provider) = (peer.session().label(), &caps.provider);
        let text = format!("{peer} could not register that memory with {provider}; its log says why");
        Error::new(ErrorKind::Unavailable, text)
    })
}

/// The longest write that a send is chained to. Over a byte stream, the round trip that this saves is worth more than
/// sending without a copy up to a much greater length.
pub(crate) fn longest_chained(caps: &Caps) -> usize {
    if caps.addressing == Addressing::Software && !caps.immediates { 8 * MAX_CHAINED } else { MAX_CHAINED }
}
