//! Takes in what a queue reported: completions retire work, and arrivals become messages.

use super::{Context, Route, refuse};
use crate::{
    Group, MAX_MESSAGE, Tag,
    lane::Link,
    message::{Answer, Header, Question},
    record::{Kind, Ledger},
};
use farside_verbs_core::{Arrival, Atomics, Caps, Completion, Error, ErrorKind, Fault, Op, Role};
use std::{borrow::Cow, time::Instant};

/// An honest initiator has at most a lane's worth of questions unanswered.
const MAX_ANSWERS: usize = 1024;

/// Whether the provider lets a target send. The others carry out all atomics, and complete work, in software.
fn target_sends(caps: &Caps) -> bool {
    caps.atomics != Atomics::All
}

impl Context {
    /// Empties `self.events`, which came from the queue in `domain`.
    pub(super) fn absorb(&mut self, domain: usize) {
        if self.events.is_empty() {
            return;
        }
        let mut events = std::mem::take(&mut self.events);
        for (link, cause) in events.broken.drain(..) {
            if let Some(&lane) = self.lane_of.get(&(domain, link)) {
                self.broken.push((lane, self.lanes[lane].serial, cause));
            }
        }
        events.completions.drain(..).for_each(|completion| self.complete(completion));
        self.arrivals = self.arrivals.wrapping_add(events.arrivals.len());
        for (link, arrival) in events.arrivals.drain(..) {
            let Some(&lane) = self.lane_of.get(&(domain, link)) else { continue };
            let outcome = match arrival {
                Arrival::Send(range) => self.receive(lane, &events.bytes[range]),
                Arrival::Immediate(value) => self.deliver(lane, Tag::IMMEDIATE, value.to_le_bytes()[..].into()),
            };
            if let Err(why) = outcome {
                refuse(&self.routes[self.lanes[lane].route].peer, format_args!("it sent {why}"));
            }
        }
        events.bytes.clear();
        self.events = events;
    }

    fn complete(&mut self, Completion { id, result }: Completion) {
        let (key, index) = Ledger::split(id);
        let record = &mut self.ledger[key];
        let lane = &mut self.lanes[record.lane];
        if result == Err(Fault::Flushed) {
            if self.broken.last().is_none_or(|(last, ..)| *last != record.lane) {
                self.broken.push((record.lane, lane.serial, Error::new(ErrorKind::Transport, "its work was flushed")));
            }
            return;
        }
        let ordered = self.fabric.limits[lane.rail.local].ordered_completions;
        let retired = if ordered { index + 1 - record.flight.retired } else { 1 };
        record.flight.retired += retired;
        lane.slots -= retired;
        lane.watch.heard |= !target_sends(&self.fabric.limits[lane.rail.local]);
        if result.is_ok() && lane.role == Role::Initiator {
            let Route { peer, paces, .. } = &mut self.routes[lane.route];
            // Other work may have been under way before the rail failed, unless its lane came here as a last resort.
            if record.kind == Kind::Probe || lane.tried != 0 {
                peer.restore_rail(lane.at);
            }
            if lane.home.is_some() && record.kind != Kind::Probe && record.is_finished() {
                peer.gauges()[lane.at].count(record.bytes - record.payload.len());
                paces.get_mut(lane.at).into_iter().for_each(|pace| pace.count(record.bytes, Instant::now()));
            }
        }
        if record.kind != Kind::Probe {
            (lane.watch.completed, lane.breaks, lane.tried) = (true, 0, 0);
        }
        let (route, is_read) = (lane.route, record.work[index].op == Op::Read);
        if result.is_err() && record.has_message() {
            // Only a new link can tell which of the lane's messages were delivered.
            self.broken.push((record.lane, lane.serial, Error::new(ErrorKind::Transport, "a message failed")));
        }
        if let Some(operation) = record.operation {
            match result {
                Ok(value) if record.kind == Kind::Atomic => self.operations[operation].value = value,
                Ok(_) => {}
                Err(fault) => {
                    self.operations[operation].effects -= usize::from(fault == Fault::Refused && !is_read);
                    self.fault(operation, fault);
                }
            }
        }
        self.mark_ready(route);
        if self.ledger[key].is_finished() {
            self.release(key);
        }
    }

    fn fault(&mut self, operation: usize, fault: Fault) {
        let session = self.routes[self.operations[operation].route].peer.session();
        let error = match fault {
            Fault::Failed(why) => {
                Error::new(ErrorKind::Transport, format!("work for {} failed: {why}", session.label()))
            }
            Fault::Refused | Fault::Revoked | Fault::Flushed => session.stale(),
        };
        self.fail(operation, error);
    }

    fn receive(&mut self, key: usize, send: &[u8]) -> Result<(), &'static str> {
        let (header, piece) = send.split_at_checked(size_of::<Header>()).ok_or("a truncated message")?;
        let (header, lane) = (bytemuck::pod_read_unaligned::<Header>(header), &mut self.lanes[key]);
        if header.sequence != (lane.delivered + 1) as u32 {
            return Err("a message out of sequence");
        }
        if lane.partial.len() + piece.len() > MAX_MESSAGE {
            return Err("an oversized message");
        }
        if header.more == 0 && lane.partial.is_empty() {
            return self.deliver(key, header.tag, piece.into());
        }
        lane.partial.extend_from_slice(piece);
        if header.more != 0 {
            return Ok(());
        }
        let spare = self.buffer_of(&[]);
        let whole = std::mem::replace(&mut self.lanes[key].partial, spare);
        self.deliver(key, header.tag, whole.into())
    }

    fn deliver(&mut self, key: usize, tag: Tag, payload: Cow<'_, [u8]>) -> Result<(), &'static str> {
        let lane = &mut self.lanes[key];
        lane.delivered += 1;
        lane.watch.heard = true;
        match (lane.role, tag) {
            (Role::Initiator, Tag::ANSWER) => {
                self.answered(key, postcard::from_bytes(&payload).or(Err("a bad answer"))?)
            }
            (Role::Initiator, Tag::PROBE) => Ok(()),
            (Role::Initiator, _) => Err("a message against the link's direction"),
            (Role::Target, Tag::QUESTION) => self.answer(key, postcard::from_bytes(&payload).or(Err("a bad atomic"))?),
            (Role::Target, Tag::PROBE) => {
                let can_echo = matches!(lane.link, Link::Up(..)) && target_sends(&self.fabric.limits[lane.rail.local]);
                if can_echo && lane.probes == 0 {
                    self.probe(key);
                }
                Ok(())
            }
            (Role::Target, _) => {
                let peer = self.routes[lane.route].peer.clone();
                let buffer = match payload {
                    Cow::Owned(buffer) => buffer,
                    Cow::Borrowed(bytes) => self.buffer_of(&[bytes]),
                };
                self.received.push_back((peer, tag, buffer));
                Ok(())
            }
        }
    }

    /// Carries out an atomic that the provider lacks.
    fn answer(&mut self, key: usize, question: Question) -> Result<(), &'static str> {
        let lane = &self.lanes[key];
        if lane.records.len() >= MAX_ANSWERS {
            return Err("atomics without reading their answers");
        }
        // The asker of a link that is closing hears that the outcome is unknown, which holds if nothing is done.
        if let Link::Up(..) = lane.link {
            let old = self.fabric.exports.atomic(question.key, question.part, question.offset, &question.atomic);
            let (old, failed) = (old.ok(), old == Err(Fault::GPU_FAILED));
            let (peer, caps) = (&self.routes[lane.route].peer, &self.fabric.limits[lane.rail.local]);
            let record = self.ledger.take(None, key);
            let group = Group::new(peer, lane.rail, caps, record, &mut self.ledger);
            group.encoded(Tag::ANSWER, |_| Answer { record: question.record, old, failed });
            self.commit(record);
        }
        Ok(())
    }

    fn answered(&mut self, lane: usize, Answer { record: key, old, failed }: Answer) -> Result<(), &'static str> {
        let asked = |r: &&crate::record::Record| r.kind == Kind::Question && r.lane == lane && r.flight.started;
        let record = self.ledger.get(key).filter(asked).filter(|record| !record.flight.answered);
        let operation = record.and_then(|record| record.operation).ok_or("an answer to no question")?;
        self.ledger[key].flight.answered = true;
        match old {
            Some(old) => self.operations[operation].value = old,
            None if failed => self.fault(operation, Fault::GPU_FAILED),
            None => {
                self.operations[operation].effects = 0;
                self.fault(operation, Fault::Refused);
            }
        }
        if self.ledger[key].is_finished() {
            self.release(key);
        }
        Ok(())
    }
}
