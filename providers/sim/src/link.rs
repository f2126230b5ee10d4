//! One end of a simulated link: its send queue, and the carrying out of its work, a step at a time.

use crate::{
    Device, Profile,
    keys::{Keys, Window},
    queue::Owner,
};
use farside_verbs_core::{
    Arrival, Caps, Completion, Events, Fault, LinkId, MAX_CHAINED, Op, Revocation, Work, copy, sync::lock,
};
use std::{
    collections::VecDeque,
    ptr,
    sync::{Arc, Mutex},
};

/// What the two ends share. Work is carried out under its lock, so that closing either end is a fence.
#[derive(Default)]
pub struct Cable {
    pub cut: bool,
    /// By role.
    pub ends: [Option<Socket>; 2],
}

pub struct Socket {
    pub keys: Arc<Keys>,
    pub owner: Arc<Owner>,
    /// Sends, and immediates.
    pub inbox: VecDeque<Result<Vec<u8>, u32>>,
}

pub struct Link {
    pub owner: Arc<Owner>,
    pub cable: Arc<Mutex<Cable>>,
    pub side: usize,
    /// Its place in `Stats::bytes_by_link`.
    pub number: usize,
    pub pending: VecDeque<Pending>,
    /// Work that is done, and holds its slot until a signalled completion follows.
    pub unsignalled: usize,
    /// Completions that the next poll reports.
    pub completions: Vec<Completion>,
}

pub struct Pending {
    work: Work,
    /// The segments that are done.
    done: usize,
    /// What its key opened when it began.
    window: Option<Window>,
    /// Its outcome, on the way back.
    result: Option<Result<u64, Fault>>,
}

impl Link {
    /// Queues `work`, and returns what is wrong with it, if anything.
    ///
    /// # Safety
    /// As `Queue::post`.
    pub unsafe fn take(&mut self, work: Work, caps: &Caps, keys: &Keys) -> Option<&'static str> {
        // SAFETY: the caller's promise.
        let segments = unsafe { work.segments() };
        let ranges = segments.chunk_by(|a, b| a.remote.wrapping_add(a.len as u64) == b.remote).count();
        let fits = |most| {
            let registered = segments.iter().all(|segment| keys.covers(work.local_key, segment.local, segment.len));
            registered && segments.len() <= most && ranges <= caps.max_remote_ranges && work.bytes <= caps.max_message
        };
        let legal = match work.op {
            Op::Read => fits(caps.max_read_segments),
            Op::Write => fits(caps.max_write_segments),
            Op::WriteImmediate(_) => caps.immediates && fits(caps.max_write_segments) && work.bytes <= MAX_CHAINED,
            Op::Atomic(atomic) => caps.atomics.includes(&atomic),
            Op::Send { chained } => work.bytes <= caps.max_send && (caps.chained_sends || !chained),
        };
        let sum: usize = segments.iter().map(|segment| segment.len).sum();
        self.pending.push_back(Pending { work, done: 0, window: None, result: None });
        [
            (legal, "work beyond the capabilities"),
            (sum == work.bytes && sum > 0 && segments.iter().all(|s| s.len > 0), "empty or miscounted segments"),
            (work.signalled || caps.ordered_completions, "unsignalled work on an unordered link"),
            (self.pending.len() + self.unsignalled <= caps.depth, "a send queue overrun"),
        ]
        .into_iter()
        .find_map(|(holds, breach)| (!holds).then_some(breach))
    }

    /// Whether a step would move anything.
    pub fn has_work(&self) -> bool {
        !self.pending.is_empty() && !lock(&self.cable).cut
    }

    /// Whether a poll would report anything.
    pub fn has_news(&self) -> bool {
        let cable = lock(&self.cable);
        !self.completions.is_empty() || cable.cut || cable.ends[self.side].iter().any(|end| !end.inbox.is_empty())
    }

    /// Breaks the link, and flushes all its work, even what is done and not yet complete.
    pub fn sever(&mut self, device: &mut Device) {
        device.stats.breaks += 1;
        lock(&self.cable).cut = true;
        let flushed = |pending: Pending| Completion { id: pending.work.id, result: Err(Fault::Flushed) };
        self.completions.extend(self.pending.drain(..).map(flushed));
    }

    /// Takes one step of one piece of work.
    pub fn step(&mut self, profile: &Profile, device: &mut Device) {
        if !self.pending.is_empty() && device.rng.f32() < profile.breakage {
            return self.sever(device);
        }
        let (caps, mut cable) = (&profile.caps, lock(&self.cable));
        if cable.cut || self.pending.is_empty() {
            return;
        }
        // No send passes one that is undelivered, even one that has failed.
        let is_send = |pending: &Pending| {
            matches!(pending.work.op, Op::Send { .. }) && pending.result.is_none_or(|result| result.is_err())
        };
        let mut index = if caps.ordered_completions { 0 } else { device.rng.usize(..self.pending.len()) };
        if is_send(&self.pending[index]) {
            index = self.pending.iter().position(is_send).unwrap_or(index);
        }
        let pending = &mut self.pending[index];
        let Some(result) = pending.result else {
            let far = cable.ends[1 - self.side].as_mut().expect("both ends are open before any work");
            pending.result = if countdown(&mut device.faults.fail_work_after) {
                Some(Err(Fault::Failed("an injected fault")))
            } else {
                // SAFETY: pending work is unretired.
                unsafe { pending.advance(far, caps, device) }
            };
            return;
        };
        let work = pending.work;
        self.pending.remove(index);
        self.unsignalled += 1;
        if work.signalled || result.is_err() {
            self.unsignalled = 0;
            self.completions.push(Completion { id: work.id, result });
        }
        cable.cut |= result.is_err();
    }

    /// Reports what has ended and what has come, and returns whether the link is cut.
    pub fn report(&mut self, id: LinkId, events: &mut Events) -> bool {
        events.completions.append(&mut self.completions);
        let mut cable = lock(&self.cable);
        for arrival in cable.ends[self.side].iter_mut().flat_map(|socket| socket.inbox.drain(..)) {
            match arrival {
                Ok(bytes) => events.receive(id, &bytes),
                Err(value) => events.arrivals.push((id, Arrival::Immediate(value))),
            }
        }
        cable.cut
    }
}

/// Counts one event off, and returns whether it is the one that was waited for.
pub fn countdown(left: &mut Option<usize>) -> bool {
    let now = *left == Some(0);
    *left = left.and_then(|left| left.checked_sub(1));
    now
}

impl Pending {
    /// Moves one segment, and returns the outcome if that was the last.
    ///
    /// # Safety
    /// The work is unretired.
    unsafe fn advance(&mut self, far: &mut Socket, caps: &Caps, device: &mut Device) -> Option<Result<u64, Fault>> {
        // SAFETY: the caller's promise.
        let (op, segments) = (self.work.op, unsafe { self.work.segments() });
        let segment = segments[self.done];
        let local = ptr::with_exposed_provenance_mut::<u8>(segment.local);
        if let Op::Send { .. } = op {
            // SAFETY: an unretired send's bytes are valid and do not change.
            let bytes = unsafe { std::slice::from_raw_parts(local, segment.len) };
            far.inbox.push_back(Ok(device.faults.forged_send.take().unwrap_or_else(|| bytes.into())));
            far.owner.wake();
            return Some(Ok(0));
        }
        // SAFETY: the caller's promise, and it is not a send.
        let outcome = far.keys.with(unsafe { self.work.remote() }.key, |window| {
            if self.done == 0 || caps.revocation == Revocation::Fences {
                self.window = window.cloned();
            }
            let remote =
                self.window.as_ref().and_then(|window| window.locate(segment.remote, segment.len, op != Op::Read));
            let remote = remote.ok_or(if self.done == 0 { Fault::Refused } else { Fault::Revoked })?;
            // SAFETY: the window holds the remote bytes, and the caller vouches for the local ones.
            unsafe {
                match op {
                    Op::Atomic(atomic) => return atomic.apply(remote).ok_or(Fault::Refused),
                    Op::Read => copy::bytes(remote, local, segment.len),
                    _ => copy::bytes(local, remote, segment.len),
                }
            }
            Ok(0)
        });
        self.done += 1;
        if outcome.is_ok() && self.done < segments.len() {
            return None;
        }
        if let (Ok(_), Op::WriteImmediate(value)) = (outcome, op) {
            far.inbox.push_back(Err(value));
            far.owner.wake();
        }
        Some(outcome)
    }
}
