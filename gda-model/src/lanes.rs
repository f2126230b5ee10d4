//! Waves of lanes on the host: their requests are checked, grouped by ring, and cut into entries.

use crate::{
    Table,
    entry::{Entry, MAX_INLINE, MAX_MESSAGE, Status, Verb},
    format::{Format, with_format},
    queue::{Outcome, Queue, lanes_of, result_address},
    queues::Shared,
    table::{HEAP_ADDRESS, Row},
};
use farside_verbs_core::{
    Error, Result,
    sync::atomic::{Ordering, fence},
};
use smallvec::SmallVec;
use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

/// The most lanes in a wave.
const WIDTH: usize = 64;

/// What one lane asks for.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The target.
    pub rank: usize,
    /// An offset into its heap.
    pub remote: u64,
    /// What to do there.
    pub op: Op<'a>,
}

/// An operation on a rank's heap. Words are 64 bits, and aligned.
#[derive(Clone, Copy, Debug)]
pub enum Op<'a> {
    /// Copies bytes from our heap. They must not change until a quiet.
    Put {
        /// Where they are in our heap.
        local: u64,
        /// How many there are.
        len: u64,
    },
    /// Copies bytes to our heap.
    Get {
        /// Where they go in our heap.
        local: u64,
        /// How many there are.
        len: u64,
    },
    /// Puts bytes that travel in the entries, and so may change at once.
    Inline(&'a [u8]),
    /// As `Put`; once the bytes are there, it adds to a word of the same heap.
    PutSignal {
        /// Where the bytes are in our heap.
        local: u64,
        /// How many there are.
        len: u64,
        /// The word's offset.
        signal: u64,
        /// What to add.
        value: u64,
    },
    /// Adds to a word, wrapping.
    Add(u64),
    /// Changes a word, if it holds what is expected.
    CompareSwap {
        /// What it must hold.
        expected: u64,
        /// What to store.
        new: u64,
    },
}

/// Posts from the host, as a kernel does from a GPU. Each call is one wave, and any number of threads may call at once.
///
/// Operations are unordered, but for a signal and its data, and across a [`Lanes::quiet`].
#[derive(Clone)]
pub struct Lanes(pub(crate) Arc<Shared>);

impl Lanes {
    /// Posts `requests[lane]` for each lane in `mask`; a wave has up to 64. Results of atomics are dropped.
    ///
    /// A full ring makes it wait. If any request is wrong, none is posted.
    pub fn post(&self, mask: u64, requests: &[Request<'_>]) -> Result<()> {
        self.check(mask, requests)?;
        let table = &self.0.table;
        let post = |(ring, group)| with_format!(table.format, F => post::<F>(&self.0, ring, group, requests));
        self.first_failure(groups(table, mask, requests).map(post))
    }

    /// As [`Lanes::post`] for atomics, and waits for up to `timeout` to put each word's old value in `old[lane]`.
    ///
    /// Every lane posts, whatever becomes of the others. A lane that fails or times out leaves its `old` as it was, and
    /// a timed-out atomic still happens. The timeout does not end a wait for room in a full ring.
    pub fn fetch(&self, mask: u64, requests: &[Request<'_>], old: &mut [u64], timeout: Option<Duration>) -> Result<()> {
        self.check(mask, requests)?;
        if old.len() < requests.len() {
            return Err(Error::invalid(format!("{} results do not fit in {}", requests.len(), old.len())));
        }
        if let Some(lane) =
            lanes_of(mask).find(|lane| !matches!(requests[*lane].op, Op::Add(_) | Op::CompareSwap { .. }))
        {
            return Err(Error::invalid(format!("lane {lane}: only an atomic has a result to fetch; post the others")));
        }
        let (table, deadline) = (&self.0.table, deadline(timeout));
        let fetch =
            |(ring, group)| with_format!(table.format, F => fetch::<F>(&self.0, ring, group, requests, old, deadline));
        self.first_failure(groups(table, mask, requests).map(fetch))
    }

    /// Waits until every operation whose post returned before this call has ended, and returns the first failure.
    /// A rank that failed stays failed. A timeout ends only the wait.
    pub fn quiet(&self, timeout: Option<Duration>) -> Result<()> {
        self.quiet_rings(0..self.0.table.rings(), None, timeout)
    }

    /// As [`Lanes::quiet`], for one rank. It waits for the rank's whole ring, but reports no other rank's failure.
    pub fn quiet_rank(&self, rank: usize, timeout: Option<Duration>) -> Result<()> {
        let ring = self.0.table.targets.get(rank).ok_or_else(|| Error::invalid(no_rank(&self.0.table, rank)))?.ring;
        self.quiet_rings(ring..ring + 1, Some(rank), timeout)
    }

    /// As [`Lanes::quiet`], and orders this thread's own loads and stores too.
    pub fn fence(&self, timeout: Option<Duration>) -> Result<()> {
        // SeqCst: that is what the caller asks for.
        self.quiet(timeout).map(|()| fence(Ordering::SeqCst))
    }

    fn quiet_rings(&self, rings: std::ops::Range<usize>, rank: Option<usize>, timeout: Option<Duration>) -> Result<()> {
        self.0.check_host()?;
        let (Shared { table, alarm, .. }, deadline) = (&*self.0, deadline(timeout));
        let goals: SmallVec<[_; 8]> = rings.map(|ring| (ring, table.ring(ring).goal())).collect();
        let quiet = |&(ring, goal)| with_format!(table.format, F => Queue::<F>::new(table, alarm, ring).quiet(goal, rank, deadline));
        self.first_failure(goals.iter().map(quiet))
    }

    /// Takes every ring's outcome. A timeout comes before any failure, which would say that all has ended.
    #[inline]
    fn first_failure(&self, outcomes: impl Iterator<Item = Outcome>) -> Result<()> {
        let first = outcomes.filter_map(Outcome::err).min_by_key(|failure| failure.status != Status::Timeout);
        first.map_or(Ok(()), |failure| Err(self.0.explain(failure)))
    }

    #[inline]
    fn check(&self, mask: u64, requests: &[Request<'_>]) -> Result<()> {
        self.0.check_host()?;
        let (width, used) = (requests.len(), WIDTH - mask.leading_zeros() as usize);
        if width > WIDTH || used > width {
            let text =
                format!("the mask {mask:#x} and {width} requests make no wave: each of up to 64 lanes needs a request");
            return Err(Error::invalid(text));
        }
        lanes_of(mask).try_for_each(|lane| check(&self.0.table, lane, &requests[lane]))
    }
}

impl fmt::Debug for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lanes").field("ranks", &self.0.table.ranks()).finish_non_exhaustive()
    }
}

fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

#[cold]
fn no_rank(table: &Table, rank: usize) -> String {
    format!("there is no rank {rank} among the {}, numbered from 0", table.ranks())
}

#[inline(always)]
fn check(table: &Table, lane: usize, &Request { rank, remote, op }: &Request<'_>) -> Result<()> {
    #[cold]
    fn refuse(lane: usize, why: fmt::Arguments<'_>) -> Result<()> {
        Err(Error::invalid(format!("lane {lane}: {why}")))
    }
    let Some(target) = table.targets.get(rank) else { return refuse(lane, format_args!("{}", no_rank(table, rank))) };
    let theirs = |offset: u64, len: u64| match target.heap_bytes {
        size if fits(offset, len, size) => Ok(()),
        size => refuse(lane, format_args!("{len} bytes at offset {offset} overrun rank {rank}'s heap ({size} bytes)")),
    };
    let copy = |local: u64, len: u64| match table.heap_bytes {
        size if fits(local, len, size) => theirs(remote, len),
        size => refuse(lane, format_args!("{len} bytes at offset {local} overrun the local heap ({size} bytes)")),
    };
    let word = |offset: u64| match target.heap.wrapping_add(offset) % 8 {
        0 => theirs(offset, 8),
        past => {
            refuse(lane, format_args!("rank {rank}'s word at offset {offset} is {past} bytes past a multiple of 8"))
        }
    };
    match op {
        Op::Put { local, len } | Op::Get { local, len } => copy(local, len),
        Op::Inline(bytes) => theirs(remote, bytes.len() as u64),
        Op::PutSignal { local, len, signal, .. } => copy(local, len).and_then(|()| word(signal)),
        Op::Add(_) | Op::CompareSwap { .. } => word(remote),
    }
}

/// Whether `len` bytes at `offset` are within `size`.
#[inline(always)]
pub(crate) fn fits(offset: u64, len: u64, size: u64) -> bool {
    offset <= size && len <= size - offset
}

/// Each ring that the lanes of `mask` use, with those lanes.
#[inline]
fn groups(table: &Table, mut mask: u64, requests: &[Request<'_>]) -> impl Iterator<Item = (usize, u64)> {
    let ring_of = |lane: usize| table.targets[requests[lane].rank].ring;
    std::iter::from_fn(move || {
        let ring = ring_of(lanes_of(mask).next()?);
        let same = || lanes_of(mask).fold(0, |same, lane| same | u64::from(ring_of(lane) == ring) << lane);
        let group = if table.rings() == 1 { mask } else { same() };
        mask &= !group;
        Some((ring, group))
    })
}

impl Op<'_> {
    /// The bytes that it touches, but for a signal.
    #[inline(always)]
    fn len(&self) -> u64 {
        match *self {
            Self::Put { len, .. } | Self::Get { len, .. } | Self::PutSignal { len, .. } => len,
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Add(_) | Self::CompareSwap { .. } => 8,
        }
    }

    /// The verb and the length of its entry number `piece`.
    #[inline(always)]
    fn piece<F: Format>(&self, piece: u64) -> (Verb, u32) {
        let verb = match self {
            Self::Put { .. } | Self::PutSignal { .. } => Verb::Write,
            Self::Get { .. } => Verb::Read,
            Self::Inline(_) => Verb::Inline,
            Self::Add(_) => Verb::Add,
            Self::CompareSwap { .. } => Verb::CompareSwap,
        };
        (verb, (self.len() - piece * most::<F>(verb)).min(most::<F>(verb)) as u32)
    }
}

/// The most bytes that one entry moves.
#[inline(always)]
fn most<F: Format>(verb: Verb) -> u64 {
    if verb == Verb::Inline { F::INLINE as u64 } else { MAX_MESSAGE }
}

/// Entry number `piece` of a request. An atomic's result goes to the spare cell.
#[inline(always)]
fn entry<F: Format>(table: &Table, request: &Request<'_>, piece: u64) -> Entry {
    // Relaxed: these words of a row never change.
    let (row, (verb, len)) = (table.row(request.rank), request.op.piece::<F>(piece));
    let word = |word: Row| row[word as usize].load(Ordering::Relaxed);
    let (qp, key, port) = (request.rank as u32, word(Row::Key) as u32, word(Row::Port).into());
    let entry =
        Entry { verb, len, qp, key, port, remote: word(Row::Heap).wrapping_add(request.remote), ..Entry::default() };
    let atomic = Entry { local: result_address(table.geometry.depth), local_key: table.result_key(), ..entry };
    match request.op {
        Op::Put { local, .. } | Op::Get { local, .. } | Op::PutSignal { local, .. } => {
            let done = piece * MAX_MESSAGE;
            Entry {
                remote: entry.remote + done,
                local: HEAP_ADDRESS + local + done,
                local_key: table.heap_key,
                ..entry
            }
        }
        Op::Inline(bytes) => {
            let done = piece as usize * F::INLINE;
            Entry { remote: entry.remote + done as u64, data: pack(&bytes[done..][..len as usize]), ..entry }
        }
        Op::Add(operand) => Entry { operand, ..atomic },
        Op::CompareSwap { expected, new } => Entry { operand: new, expected, ..atomic },
    }
}

/// Up to [`MAX_INLINE`] bytes as little-endian words. It stays in registers, which a copy of that length would not.
#[inline(always)]
fn pack(bytes: &[u8]) -> [u64; MAX_INLINE / 8] {
    let (whole, rest) = bytes.as_chunks::<8>();
    let last = rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
    std::array::from_fn(|index| match whole.get(index) {
        Some(word) => u64::from_le_bytes(*word),
        None if index == whole.len() => last,
        None => 0,
    })
}

fn post<F: Format>(shared: &Shared, ring: usize, group: u64, requests: &[Request<'_>]) -> Outcome {
    let (table, queue) = (&shared.table, Queue::<F>::new(&shared.table, &shared.alarm, ring));
    let (mut left, mut signals, mut piece) = (0, 0, 0);
    for lane in lanes_of(group) {
        left |= u64::from(requests[lane].op.len() > 0) << lane;
        signals |= u64::from(matches!(requests[lane].op, Op::PutSignal { .. })) << lane;
    }
    // Each round posts one entry for every lane that has one left.
    while left != 0 {
        let slots = |lane: usize| {
            let (verb, len) = requests[lane].op.piece::<F>(piece);
            F::slots(verb, len)
        };
        let mut unfinished = 0;
        while left != 0 {
            let fill = |lane: usize, _| {
                let (request, entry) = (&requests[lane], entry::<F>(table, &requests[lane], piece));
                unfinished |= u64::from((piece + 1) * most::<F>(entry.verb) < request.op.len()) << lane;
                Ok(entry)
            };
            left &= !queue.post(left, slots, fill)?.0;
        }
        (left, piece) = (unfinished, piece + 1);
    }
    // Signals go after all the wave's data, so that the NIC waits once for all of them.
    while signals != 0 {
        let signal = |lane: usize, _| {
            let Request { rank, op: Op::PutSignal { signal, value, .. }, .. } = requests[lane] else { unreachable!() };
            Ok(Entry { fenced: true, ..entry::<F>(table, &Request { rank, remote: signal, op: Op::Add(value) }, 0) })
        };
        signals &= !queue.post(signals, |_| F::slots(Verb::Add, 8), signal)?.0;
    }
    Ok(())
}

fn fetch<F: Format>(
    shared: &Shared,
    ring: usize,
    mut left: u64,
    requests: &[Request<'_>],
    old: &mut [u64],
    deadline: Option<Instant>,
) -> Outcome {
    let (table, queue) = (&shared.table, Queue::<F>::new(&shared.table, &shared.alarm, ring));
    let (slots, mut outcome) = (F::slots(Verb::Add, 8), Ok(()));
    while left != 0 {
        let atomic = |lane: usize, position| {
            Ok(Entry { local: queue.claim_result(position)?, ..entry::<F>(table, &requests[lane], 0) })
        };
        let (lanes, posted) = queue.post(left, |_| slots, atomic)?;
        let ended = queue.await_retired(posted.end, deadline);
        for (lane, position) in lanes_of(lanes).zip(posted.step_by(slots as usize)) {
            let value = queue.take_result(position);
            outcome = outcome.and(ended.and(queue.check_rank(requests[lane].rank)).map(|()| old[lane] = value));
        }
        left &= !lanes;
    }
    outcome
}
