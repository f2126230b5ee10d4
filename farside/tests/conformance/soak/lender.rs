//! Lends memory, takes it back at a time of its own choosing, and checks what it is told against what it finds.

use super::worker::{Loan, Quarantine, Tally, Word, Worker};
use crate::bed::*;
use farside::{Grant, Notification, Region, View};
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

pub struct Lender<'a> {
    worker: &'a Worker<'a>,
    rng: fastrand::Rng,
    tally: Tally,
    open: HashMap<u64, Lent>,
    closed: Quarantine<Record>,
}

struct Lent {
    loan: Loan,
    due: Instant,
    region: Region,
    view: View,
    /// `None` if the whole region is lent.
    grant: Option<Grant>,
    /// All of the region, before and after the transfer.
    before: Vec<u8>,
    after: Vec<u8>,
}

/// How a loan's memory was found when it was taken back.
struct Record {
    loan: Loan,
    untouched: bool,
    complete: bool,
    notified: bool,
}

impl<'a> Lender<'a> {
    pub fn new(worker: &'a Worker<'a>, rng: fastrand::Rng) -> Self {
        Self { worker, rng, tally: Tally::default(), open: HashMap::new(), closed: worker.quarantine() }
    }

    pub fn run(mut self) -> Tally {
        while let Some(left) = self.worker.until.checked_duration_since(Instant::now()) {
            match self.open.values().map(|lent| (lent.due, lent.loan.id)).min() {
                Some((due, id)) if due <= Instant::now() => self.take_back(id),
                next => {
                    let wait = next.map_or(left, |(due, _)| left.min(due.duration_since(Instant::now())));
                    self.worker.engine.next_notification(Some(wait)).unwrap().into_iter().for_each(|n| self.hear(&n));
                }
            }
        }
        self.open.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.take_back(id));
        self.closed.release(Duration::ZERO);
        self.tally
    }

    fn hear(&mut self, note: &Notification) {
        match postcard::from_bytes(&note.payload).expect("a notification was garbled") {
            Word::Moved(rank, address) => self.worker.addresses.lock().unwrap()[rank] = address,
            Word::Wanted(loan) => {
                // If the borrower has gone, the loan just falls due.
                let _ = note.peer.start_notify(&Word::Lent(loan.id, self.lend(loan)).bytes());
                self.worker.perhaps_freeze(&mut self.rng);
            }
            Word::Lent(id, descriptor) => {
                self.worker.waiting.lock().unwrap().remove(&id).map(|borrower| borrower.send(descriptor));
            }
            Word::Transferred(id) => {
                if let Some(lent) = self.open.get(&id) {
                    assert!(viewed(&lent.view) == lent.after, "notified ahead of the data: {:?}", lent.loan);
                    // The memory is ours again with no revocation; the borrower of a source would see this.
                    (!lent.loan.writing).then(|| Quarantine::<()>::poison(&lent.view));
                    self.take_back(id);
                }
                if let Some(Record { loan, complete, notified, .. }) = self.closed.find(id) {
                    assert!(*complete || !loan.writing, "notified of a write that was cut short: {loan:?}");
                    assert!(!std::mem::replace(notified, true), "notified twice: {loan:?}");
                    if loan.writing {
                        self.tally.count("writes verified");
                        self.tally.add("KiB verified", loan.len() as u64 >> 10);
                    }
                }
            }
            Word::Ended { id, done } => {
                self.take_back(id);
                if let Some(Record { loan, untouched, notified, .. }) = self.closed.find(id) {
                    assert_eq!(*notified, done, "the two ends disagree on the notification of {loan:?}");
                    assert!(done || *untouched, "a failure that left us untouched did not: {loan:?}");
                }
            }
        }
    }

    /// Returns the descriptor. A grant leaves some pages out, which must stay as they are.
    fn lend(&mut self, loan: Loan) -> Vec<u8> {
        let whole = !loan.paged && self.rng.bool();
        let mut places: Vec<usize> = (0..loan.pages + if whole { 0 } else { 2 }).collect();
        let mut after = pattern(places.len() * loan.page_bytes, !loan.id);
        let outside = after.clone();
        if loan.paged {
            self.rng.shuffle(&mut places);
        }
        let places = &places[usize::from(!whole)..][..loan.pages];
        for (page, place) in loan.data().chunks(loan.page_bytes).zip(places) {
            after[place * loan.page_bytes..][..loan.page_bytes].copy_from_slice(page);
        }
        let before = if loan.writing { outside } else { after.clone() };
        let region = region(self.worker.engine, KINDS[self.rng.usize(..2)], before.len(), 0);
        region.write(0, &before).unwrap();
        let grant = (!whole).then(|| match loan.paged {
            true => self.worker.engine.pages([&region], loan.page_bytes).unwrap().grant(places).unwrap(),
            false => region.grant(loan.page_bytes, loan.len()).unwrap(),
        });
        let descriptor = grant.as_ref().map_or_else(|| region.descriptor(), Grant::descriptor);
        // Some loans fall due just as their transfer runs.
        let longest = if self.rng.u8(..4) == 0 { Duration::from_micros(1500) } else { self.worker.bed.timeout() / 2 };
        let (due, view) = (Instant::now() + longest.mul_f32(self.rng.f32()), region.view().unwrap());
        self.open.insert(loan.id, Lent { loan, due, region, view, grant, before, after });
        descriptor
    }

    fn take_back(&mut self, id: u64) {
        let Some(Lent { loan, region, view, grant, before, after, .. }) = self.open.remove(&id) else { return };
        grant.as_ref().map_or_else(|| region.close(), Grant::revoke).unwrap();
        let found = viewed(&view);
        let (untouched, complete) = (found == before, found == after);
        if loan.writing && !untouched && !complete {
            let mut bytes = found.iter().zip(before.iter().zip(&after));
            // The source of a write that failed may be read after it is reused. Such a write is never notified.
            let reused = &Quarantine::<()>::POISON;
            assert!(bytes.all(|(found, (old, new))| [old, new, reused].contains(&found)), "stray bytes in {loan:?}");
            self.tally.count("writes cut short");
        }
        self.closed.admit(view, loan, Record { loan, untouched, complete, notified: false });
    }
}
