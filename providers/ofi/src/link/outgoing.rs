//! Work from the post to its completion: borrowing its key, handing it to the provider, and waiting for its proof.

mod packing;

use super::{
    frame::{Body, Header, Token, plain, write_data},
    loans::{Holds, Loan},
    parcel::{Answers, Parcel},
    violation,
};
use crate::{
    fid::Mr,
    info::Info,
    port::{BUFFERS, DEPTH, Kind, Port, Transfer},
    shm,
    tuning::Tuning,
};
use farside_ofi_sys::{FI_MR_LOCAL, fi_addr_t};
use farside_verbs_core::{Error, ErrorKind, Events, Fault, Op, Result, Work};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::{collections::VecDeque, ptr, sync::Arc};

/// While writes follow each other, an acknowledgement is asked for about this often in a window.
const ASKS: usize = 8;

pub struct Outgoing {
    counts_writes: bool,
    needs_descriptors: bool,
    tuning: Tuning,
    /// Our own messages, which go before any work.
    remarks: VecDeque<Body>,
    /// Work that the provider has not taken.
    backlog: VecDeque<Waiting>,
    /// Flights that left the backlog together, and go before the rest of it.
    parcel: Option<Parcel>,
    /// The parcels that wait for a [`Body::Got`], oldest first.
    unanswered: VecDeque<Parcel>,
    answers: Answers,
    flights: Slab<Flight>,
    /// The flights that wait for an acknowledgement, each after its number in the sequence.
    unacknowledged: VecDeque<(u64, usize)>,
    /// The number of the next item.
    next: u64,
    /// By the key of the peer's window.
    borrowed: FxHashMap<u64, Borrowed>,
    free_buffers: Vec<usize>,
    pub owes_acknowledgement: bool,
    /// The bytes of writes and streams that the provider has yet to send.
    unsent: usize,
    /// How many it has been given in this poll.
    given: usize,
    /// The bytes of counted writes since the peer was last asked for an acknowledgement.
    unasked: usize,
    /// The last read or write was refused.
    refused: bool,
    fresh: bool,
    declined: bool,
    /// The provider has taken something since this was cleared.
    pub posted: bool,
}

struct Waiting {
    work: Work,
    /// The peer's window; `None` for a send.
    window: Option<u64>,
    /// It ends a run of like work in one post, so its transfer may end with it.
    last: bool,
}

struct Flight {
    id: u64,
    /// The window whose loan it still needs.
    window: Option<u64>,
    /// What it waits for: its completion, its acknowledgement, or both.
    steps: u8,
    acknowledged: bool,
    /// The length of the message that brings its bytes, if it is a read that the target streams.
    expects: Option<usize>,
    /// Its part of [`Outgoing::unsent`].
    unsent: usize,
    /// The region whose descriptor the provider has, which a revocation must not close under it.
    _local: Option<Arc<Mr>>,
}

impl Flight {
    /// One that waits for one thing.
    fn new(work: &Work, window: Option<u64>) -> Self {
        Self { id: work.id, window, steps: 1, acknowledged: false, expects: None, unsent: 0, _local: None }
    }
}

struct Borrowed {
    /// The answer, once it has come.
    loan: Option<Option<Loan>>,
    /// The work that needs it.
    users: usize,
}

impl Outgoing {
    pub fn new(info: &Info) -> Self {
        // Each end of `shm` must try to send before it first polls, which makes it tell the other its name. Within one
        // process 2.6 learns where the peer's file is only from that, and follows a null pointer without it.
        let speaks_first = info.provider() == shm::PROVIDER;
        Self {
            counts_writes: info.counts_writes(),
            needs_descriptors: info.needs(FI_MR_LOCAL) || info.reaches_gpu(),
            tuning: info.tuning(),
            parcel: None,
            unanswered: VecDeque::new(),
            answers: Answers::default(),
            posted: false,
            remarks: VecDeque::new(),
            backlog: VecDeque::new(),
            flights: Slab::new(),
            unacknowledged: VecDeque::new(),
            next: 0,
            borrowed: FxHashMap::default(),
            free_buffers: (0..BUFFERS).collect(),
            owes_acknowledgement: speaks_first,
            unsent: 0,
            given: 0,
            unasked: 0,
            refused: false,
            fresh: speaks_first,
            declined: false,
        }
    }

    /// Whether there is work that has not been tried.
    pub fn is_fresh(&self) -> bool {
        self.fresh
    }

    /// Starts a poll, and returns whether there is something to try.
    pub fn begin(&mut self) -> bool {
        self.given = 0;
        self.fresh
    }

    /// Whether the provider has had its [stint](Tuning::stint).
    #[inline]
    fn is_sated(&mut self) -> bool {
        // No completion may come to say that it is time for more.
        self.fresh |= self.given >= self.tuning.stint && self.unsent < self.tuning.stint;
        self.given.max(self.unsent) >= self.tuning.stint
    }

    #[inline]
    fn count_given(&mut self, bytes: usize) {
        (self.given, self.unsent) = (self.given + bytes, self.unsent + bytes);
    }

    /// Whether the provider declined the last thing that it was offered.
    pub fn was_declined(&self) -> bool {
        self.declined
    }

    /// Whether the provider has none of the owner's work.
    pub fn is_quiet(&self) -> bool {
        self.flights.is_empty()
    }

    /// Whether anything of ours depends on the peer's next step.
    pub fn is_waiting(&self) -> bool {
        !self.is_quiet() || !self.backlog.is_empty() || self.declined || self.free_buffers.len() < BUFFERS
    }

    /// Queues `work`, and asks for all the windows that it needs at once.
    ///
    /// # Safety
    /// As `Queue::post`.
    pub unsafe fn accept(&mut self, work: &[Work]) {
        // SAFETY: the caller's promise, and it is no send.
        let window_of = |work: &Work| matches!(work.op, Op::Read | Op::Write).then(|| unsafe { work.remote() }.key);
        for run in work.chunk_by(|a, b| (a.op, window_of(a)) == (b.op, window_of(b))) {
            let window = window_of(&run[0]);
            if let Some(key) = window {
                let ask = || (self.remarks.push_back(Body::Borrow(key)), Borrowed { loan: None, users: 0 }).1;
                self.borrowed.entry(key).or_insert_with(ask).users += run.len();
            }
            let waiting = |(index, work): (usize, &Work)| Waiting { work: *work, window, last: index + 1 == run.len() };
            self.backlog.extend(run.iter().enumerate().map(waiting));
        }
        self.fresh = true;
    }

    pub fn say(&mut self, body: Body) -> Result<()> {
        self.remarks.push_back(body);
        // A peer asks for no more windows than it has work.
        if self.remarks.len() > 4 * DEPTH { Err(violation("a flood of requests")) } else { Ok(()) }
    }

    pub fn answered(&mut self, key: u64, loan: Option<Loan>) {
        self.borrowed.entry(key).and_modify(|borrowed| borrowed.loan = Some(loan));
    }

    /// Gives the provider all that it will take, and returns whether there was any.
    pub fn transmit(&mut self, line: Line<'_>, holds: &mut Holds, events: &mut Events) -> Result<bool> {
        (self.fresh, self.declined) = (false, false);
        let mut moved = false;
        loop {
            let taken = if let Some(&body) = self.remarks.front() {
                self.send(line, Some(body), plain(&[]))? && self.remarks.pop_front().is_some()
            } else if self.answers.len() > 0 {
                self.answer(line, holds)?
            } else if let Some(parcel) = self.parcel.take() {
                self.dispatch(line, parcel)?
            } else {
                self.start(line, holds, events)?
            };
            if !taken {
                break;
            }
            moved = true;
        }
        moved |= self.owes_acknowledgement && self.send(line, None, plain(&[]))?;
        self.posted |= moved;
        Ok(moved)
    }

    fn send(
        &mut self,
        Line { port, peer, to, acknowledged, .. }: Line<'_>,
        body: Option<Body>,
        payload: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<bool> {
        let Some(&buffer) = self.free_buffers.last() else { return Ok(false) };
        let header = Header { to, acknowledged, body: body.map(|body| (self.next, body)) };
        // SAFETY: the buffer is free.
        let taken = unsafe { port.send(peer, buffer, |buffer| header.write(payload, buffer)) }?;
        if taken {
            self.free_buffers.pop();
            self.next += u64::from(body.is_some());
            self.owes_acknowledgement = false;
        }
        self.declined |= !taken;
        Ok(taken)
    }

    /// Tries the first work of the backlog, and returns whether that changed anything.
    #[inline]
    fn start(&mut self, line: Line<'_>, holds: &mut Holds, events: &mut Events) -> Result<bool> {
        let Some(&Waiting { work, window, .. }) = self.backlog.front() else { return Ok(false) };
        // SAFETY: work in the backlog is unretired.
        let (segments, number) = (unsafe { work.segments() }, self.next);
        let (mut local, mut unsent) = (None, 0);
        let (completes, acknowledges) = if let Some(key) = window {
            let Some(loan) = self.borrowed[&key].loan else { return Ok(false) };
            self.refused = loan.is_none();
            let Some(loan) = loan else {
                self.backlog.pop_front();
                self.give_back(key);
                events.complete(work.id, Err(Fault::Refused));
                return Ok(true);
            };
            if let Some(way) = self.best_way(key, loan) {
                return self.pack(line, way, (key, loan));
            }
            if self.is_sated() {
                return Ok(false);
            }
            let urgent = self.is_urgent();
            let kind = match work.op {
                Op::Read => Kind::Read,
                _ if self.counts_writes => Kind::CountedWrite(write_data(number, urgent)),
                _ => Kind::DeliveredWrite,
            };
            // SAFETY: unretired work's memory is registered, and its segments are within the capabilities.
            self.declined = !unsafe {
                let descriptor = if self.needs_descriptors {
                    holds.descriptor(line.port, work.local_key, &mut local)?
                } else {
                    ptr::null_mut()
                };
                let (number, remote) = (self.flights.vacant_key(), (loan.key, loan.base));
                line.port.transfer(line.peer, &Transfer { number, kind, segments, descriptor, remote })?
            };
            if self.declined {
                return Ok(false);
            }
            let counted = matches!(kind, Kind::CountedWrite(_));
            self.next += u64::from(counted);
            if counted {
                (unsent, self.unasked) = (work.bytes, if urgent { 0 } else { self.unasked + work.bytes });
            }
            (true, counted)
        } else {
            if work.op == (Op::Send { chained: true }) && self.before_chained_send()? {
                return Ok(true);
            }
            // SAFETY: an unretired send's bytes are valid and do not change.
            let payload =
                unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(segments[0].local), work.bytes) };
            if !self.send(line, Some(Body::Send), plain(payload))? {
                return Ok(false);
            }
            (false, true)
        };
        self.backlog.pop_front();
        self.count_given(unsent);
        let steps = u8::from(completes) + u8::from(acknowledges);
        let flight = self.flights.insert(Flight { steps, unsent, _local: local, ..Flight::new(&work, window) });
        self.unacknowledged.extend(acknowledges.then_some((number, flight)));
        Ok(true)
    }

    /// Whether the first work of the backlog, a write, is to be acknowledged by itself.
    #[inline]
    fn is_urgent(&self) -> bool {
        let Waiting { work, window, last } = &self.backlog[0];
        match self.backlog.get(1) {
            // A send that follows at once is acknowledged for both.
            Some(next) if next.window.is_none() => false,
            Some(next) if (next.work.op, next.window) == (Op::Write, *window) => {
                *last && self.unasked + work.bytes >= self.tuning.window / ASKS
            }
            _ => true,
        }
    }

    /// Lets the write before a chained send give up its loan early, and returns whether it did. The peer acts on that
    /// after the write and before the send, so that revoking the grant on hearing of the write breaks nothing.
    fn before_chained_send(&mut self) -> Result<bool> {
        if self.refused {
            return Err(Error::new(ErrorKind::Transport, "the write before a message was refused"));
        }
        let window = self.unacknowledged.back().and_then(|(_, flight)| self.flights[*flight].window.take());
        Ok(window.map(|key| self.give_back(key)).is_some())
    }

    /// Notes that one piece of work is done with a window.
    #[inline]
    fn give_back(&mut self, key: u64) {
        let borrowed = self.borrowed.get_mut(&key).expect("a window is kept while it has users");
        borrowed.users -= 1;
        if borrowed.users == 0 && borrowed.loan.flatten().is_none_or(|loan| loan.brief) {
            self.remarks.extend(borrowed.loan.flatten().map(|_| Body::Return(key)));
            self.borrowed.remove(&key);
        }
    }

    pub fn sent(&mut self, buffer: usize) -> Result<()> {
        if self.free_buffers.contains(&buffer) {
            return Err(violation("a completion of no send"));
        }
        self.free_buffers.push(buffer);
        Ok(())
    }

    /// The peer has acted on that many items.
    pub fn acknowledged(&mut self, count: u64, events: &mut Events) -> Result<()> {
        if count > self.next {
            return Err(violation("an acknowledgement of more than was sent"));
        }
        while let Some((_, flight)) = self.unacknowledged.pop_front_if(|(number, _)| *number < count) {
            self.flights[flight].acknowledged = true;
            self.step(flight, events)?;
        }
        Ok(())
    }

    /// Completes the writes that are acknowledged and wait only for the provider, which is about to be fenced.
    pub fn settle(&self, events: &mut Events) {
        let landed = self.flights.iter().filter(|(_, flight)| flight.acknowledged);
        landed.for_each(|(_, flight)| events.complete(flight.id, Ok(0)));
    }

    /// The provider is done with a flight, and has received `len` bytes for it if it expected any.
    #[inline]
    pub fn transferred(&mut self, number: usize, len: usize, events: &mut Events) -> Result<()> {
        if let Some(flight) = self.flights.get_mut(number) {
            if flight.expects.is_some_and(|expected| expected != len) {
                return Err(violation("fewer bytes than a read asked for"));
            }
            self.unsent -= std::mem::take(&mut flight.unsent);
        }
        self.step(number, events)
    }

    /// One of the things that a flight waits for has come.
    #[inline]
    fn step(&mut self, number: usize, events: &mut Events) -> Result<()> {
        let flight = self.flights.get_mut(number).ok_or_else(|| violation("a completion of no work"))?;
        flight.steps -= 1;
        if flight.steps == 0 {
            let Flight { id, window, .. } = self.flights.remove(number);
            window.into_iter().for_each(|key| self.give_back(key));
            events.complete(id, Ok(0));
        }
        Ok(())
    }
}

/// What it takes to reach the peer.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub port: &'a Port<'a>,
    pub peer: fi_addr_t,
    pub from: Token,
    pub to: Token,
    /// How many of its items we have acted on.
    pub acknowledged: u64,
}
