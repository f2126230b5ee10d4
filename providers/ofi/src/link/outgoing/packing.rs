//! The work that goes in [parcels](crate::link::parcel), at both ends.

use super::{Flight, Line, Outgoing, Waiting};
use crate::{
    link::{
        frame::{Body, PARCEL_HEADER, Token},
        loans::{Holds, Loan},
        parcel::{Label, Parcel, Reply, Way, total},
        violation,
    },
    port::{DEPTH, Port},
};
use farside_verbs_core::{Events, Op, Result, Work};

impl Outgoing {
    /// Acts on a parcel of the peer's.
    pub fn serve(&mut self, port: &Port<'_>, label: Label, payload: &[u8], holds: &Holds) -> Result<()> {
        // A peer waits for no more answers than it has work.
        if self.answers.len() > DEPTH || (label.way == Way::Stream && !self.tuning.streams) {
            return Err(violation("a request that cannot be answered"));
        }
        self.owes_acknowledgement |= label.way == Way::Put;
        self.answers.serve(label, payload, holds, port.buffer_bytes() - PARCEL_HEADER)
    }

    /// Acts on a [`Body::Got`].
    pub fn got(&mut self, data: &[u8], events: &mut Events) -> Result<()> {
        let parcel = self.unanswered.pop_front().ok_or_else(|| violation("an answer to nothing"))?;
        parcel.fill(data)?;
        parcel.flights().try_for_each(|flight| self.step(flight, events))
    }

    /// Tries the first answer, and returns whether the provider took it.
    pub(super) fn answer(&mut self, line: Line<'_>, holds: &Holds) -> Result<bool> {
        let mut answers = std::mem::take(&mut self.answers);
        let taken = answers.send(holds, |reply| match reply {
            Reply::Packed(write) => self.send(line, Some(Body::Got), write),
            Reply::Tagged(..) if self.is_sated() => Ok(false),
            Reply::Tagged(flight, places) => {
                // SAFETY: the memory lasts until the fence, and the provider streams.
                let taken = unsafe { line.port.supply(line.peer, tag(line.to, flight as usize), places) }?;
                self.declined |= !taken;
                self.count_given(if taken { total(places) } else { 0 });
                Ok(taken)
            }
        });
        self.answers = answers;
        taken
    }

    /// The provider has sent that many bytes of streams.
    pub fn supplied(&mut self, len: usize) {
        self.unsent = self.unsent.saturating_sub(len);
    }

    /// Tries to send `parcel`, and keeps it if that fails.
    pub(super) fn dispatch(&mut self, line: Line<'_>, parcel: Parcel) -> Result<bool> {
        let number = self.next;
        let taken = self.send(line, Some(Body::Parcel(parcel.label)), |buffer| parcel.write(buffer))?;
        match parcel.label.way {
            _ if !taken => self.parcel = Some(parcel),
            Way::Put => self.unacknowledged.extend(parcel.flights().map(|flight| (number, flight))),
            Way::Get => self.unanswered.push_back(parcel),
            Way::Stream => {}
        }
        Ok(taken)
    }

    /// How the work at `index` of the backlog would travel in a parcel on the window `key`, if it can.
    #[inline]
    fn way(&self, index: usize, key: u64) -> Option<Way> {
        let Waiting { work, .. } = self.backlog.get(index).filter(|waiting| waiting.window == Some(key))?;
        match (work.op, work.bytes <= self.tuning.packs) {
            (Op::Write, true) => Some(Way::Put),
            (Op::Read, true) => Some(Way::Get),
            (Op::Read, false) if self.tuning.streams => Some(Way::Stream),
            _ => None,
        }
    }

    /// The work at `index` of the backlog, if it is a send that may end the parcel of the write before it. A brief
    /// loan must be returned between the two.
    #[inline]
    fn rider(&self, index: usize, loan: Loan) -> Option<Work> {
        let work = self.backlog.get(index)?.work;
        (work.op == (Op::Send { chained: true }) && !loan.brief).then_some(work)
    }

    /// How the first work of the backlog is to travel, if in a parcel. A write that would be alone is spared the
    /// copies. A read is not: serving it yields no completion, so the target would go to sleep between two.
    #[inline]
    pub(super) fn best_way(&self, key: u64, loan: Loan) -> Option<Way> {
        self.way(0, key)
            .filter(|way| *way != Way::Put || self.way(1, key) == Some(*way) || self.rider(1, loan).is_some())
    }

    /// Moves work from the front of the backlog into the next parcel, and returns whether there was any.
    pub(super) fn pack(
        &mut self,
        Line { port, from, .. }: Line<'_>,
        way: Way,
        (key, loan): (u64, Loan),
    ) -> Result<bool> {
        let mut parcel = Parcel::new(way, key, self.backlog[0].work.bulk, port.buffer_bytes() - PARCEL_HEADER);
        while self.way(0, key) == Some(way) && parcel.has_room(&self.backlog[0].work) {
            let (work, number) = (self.backlog[0].work, self.flights.vacant_key());
            // SAFETY: the work is unretired until its flight ends, and only a provider that streams is asked to.
            unsafe {
                if way == Way::Stream && !port.expect(number, tag(from, number), work.segments())? {
                    self.declined = true;
                    break;
                }
                parcel.add(&work, number);
            }
            self.backlog.pop_front();
            let expects = (way == Way::Stream).then_some(work.bytes);
            self.flights.insert(Flight { expects, ..Flight::new(&work, Some(key)) });
        }
        if let Some(send) = self.rider(0, loan).filter(|send| way == Way::Put && parcel.has_room(send)) {
            // SAFETY: the send is unretired until its flight ends.
            unsafe { parcel.end_with(&send, self.flights.insert(Flight::new(&send, None))) };
            self.backlog.pop_front();
        }
        self.parcel = Some(parcel).filter(|parcel| !parcel.is_empty());
        Ok(self.parcel.is_some())
    }
}

/// The tag of a flight's bytes. The initiator's token keeps out those that were meant for an earlier endpoint.
fn tag(initiator: Token, flight: usize) -> u64 {
    u64::from_le_bytes(initiator) ^ flight as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{device::Ofi, endpoint::Endpoint, info::Query, library, port::Done};
    use farside_verbs_core::{Memory, RemoteKey, Segment};
    use std::time::{Duration, Instant};

    const LEN: usize = 100_000;

    /// Starts a read on an endpoint that is its own target, and answers it with `len` bytes.
    fn read_supplied_with(len: usize) -> Result<Events> {
        library::load(&["sockets"]).unwrap();
        let Ofi(device) = Ofi::open("ofi:sockets", Query::new("sockets").run().unwrap().remove(0), None).unwrap();
        let (memory, mut events) = (Memory::private(2 * LEN).unwrap(), Events::default());
        let [from, to] =
            [(0, len), (LEN, LEN)].map(|(at, len)| [Segment { local: memory.address() + at, remote: 0, len }]);
        let (endpoint, key) = (Endpoint::open(&device, None, 1, None).unwrap(), RemoteKey::default());
        let (mut outgoing, mut holds) = (Outgoing::new(&device.info), Holds::new(&endpoint));
        let (signalled, bulk, staged, local_key, id) = Default::default();
        let read =
            Work { id, op: Op::Read, signalled, bulk, staged, local_key, remote: &key, segments: &to, bytes: LEN };
        // SAFETY: the work's parts outlast its use, and the memory outlasts the endpoint.
        unsafe { outgoing.accept(&[read]) };
        outgoing.answered(key.key, Some(Loan { key: 0, base: 0, brief: false }));
        endpoint.enter(0, |port| {
            let line = Line { port, peer: port.resolve(&endpoint.name, 0)?, from: [1; 8], to: [1; 8], acknowledged: 0 };
            let (start, mut supplied) = (Instant::now(), false);
            while events.completions.is_empty() {
                assert!(start.elapsed() < Duration::from_secs(60));
                outgoing.transmit(line, &mut holds, &mut events)?;
                // SAFETY: as above, and `sockets` streams.
                supplied = supplied || unsafe { port.supply(line.peer, tag(line.from, 0), &from) }?;
                port.reap(|done| match done {
                    Done::Transferred(number, len) => outgoing.transferred(number, len, &mut events),
                    _ => Ok(()),
                })?;
            }
            Ok(())
        })?;
        Ok(events)
    }

    #[test]
    fn streamed_read_is_done_only_with_all_its_bytes() {
        assert!(read_supplied_with(LEN).unwrap().completions[0].result.is_ok());
        assert!(read_supplied_with(LEN - 1).unwrap_err().to_string().contains("fewer bytes"));
    }
}
