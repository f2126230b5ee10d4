//! Borrows memory, transfers to or from it, sometimes cancels, and reuses its own memory the moment that it may.

use super::{
    STEADY,
    worker::{Loan, Quarantine, Tally, Word, Worker},
};
use crate::bed::*;
use farside::{ErrorKind, Peer, Region, RemoteState, Result, Transfer};
use std::{
    collections::HashMap,
    sync::mpsc,
    time::{Duration, Instant},
};

pub struct Borrower<'a> {
    worker: &'a Worker<'a>,
    rng: fastrand::Rng,
    tally: Tally,
    /// By rank, with the address that was dialled. A handle is kept through losses, and so connects again.
    peers: HashMap<usize, (String, Peer)>,
    used: Quarantine<()>,
}

impl<'a> Borrower<'a> {
    pub fn new(worker: &'a Worker<'a>, rng: fastrand::Rng) -> Self {
        Self { worker, rng, tally: Tally::default(), peers: HashMap::new(), used: worker.quarantine() }
    }

    pub fn run(mut self) -> Tally {
        let (us, count) = (self.worker.rank, self.worker.addresses.lock().unwrap().len());
        while Instant::now() < self.worker.until {
            std::thread::sleep(Duration::from_millis(self.rng.u64(..40)));
            let them = (us + self.rng.usize(1..count)) % count;
            if let Err(error) = self.borrow_from(them) {
                let excused = match error.kind() {
                    ErrorKind::Stale | ErrorKind::Cancelled | ErrorKind::Closed => true,
                    ErrorKind::PeerLost => us.max(them) >= STEADY,
                    _ => false,
                };
                assert!(excused, "worker {us} with worker {them}: {error:?}");
                self.tally.count(&format!("failed as {:?}", error.kind()));
            }
            // Steady workers stay connected, so that whatever a session gathers has time to show.
            if us.max(them) >= STEADY && self.rng.u8(..100) == 0 {
                self.peers.remove(&them).into_iter().for_each(|(_, peer)| peer.close());
            }
        }
        self.used.release(Duration::ZERO);
        self.tally
    }

    fn peer(&mut self, rank: usize) -> Result<Peer> {
        let (engine, address) = (self.worker.engine, self.worker.addresses.lock().unwrap()[rank].clone());
        if self.peers.get(&rank).is_none_or(|(known, _)| *known != address) {
            let peer = engine.connect(&address)?;
            peer.notify(&Word::Moved(self.worker.rank, engine.address()).bytes())?;
            self.peers.insert(rank, (address, peer));
        }
        Ok(self.peers[&rank].1.clone())
    }

    fn borrow_from(&mut self, rank: usize) -> Result<()> {
        let (peer, rng) = (self.peer(rank)?, &mut self.rng);
        let most = if rng.u8(..12) == 0 { self.worker.bed.scale(100_000) } else { [16, 300, 5000][rng.usize(..3)] };
        let (pages, page_bytes) = (rng.usize(1..=48), rng.usize(1..=most));
        let loan = Loan { id: rng.u64(1..u64::MAX), pages, page_bytes, writing: rng.bool(), paged: rng.bool() };
        let (sender, answer) = mpsc::channel();
        self.worker.waiting.lock().unwrap().insert(loan.id, sender);
        let asked = peer.start_notify(&Word::Wanted(loan).bytes());
        let descriptor =
            answer.recv_timeout(self.worker.bed.timeout() / if self.worker.bed.is_slow() { 2 } else { 10 });
        self.worker.waiting.lock().unwrap().remove(&loan.id);
        let (asked, Ok(descriptor)) = (asked?, descriptor) else { return Ok(()) };
        finish(Ok(asked))?;

        let seed = if loan.writing { loan.id } else { 0 };
        let local = region(self.worker.engine, KINDS[self.rng.usize(..2)], loan.len(), seed);
        let (view, transfer) = (local.view()?, self.start(&peer, &local, loan, &descriptor)?);
        self.worker.perhaps_freeze(&mut self.rng);
        if self.rng.u8(..5) == 0 && transfer.wait_timeout(Duration::from_micros(self.rng.u64(..200))).is_err() {
            if self.rng.bool() { transfer.cancel() } else { local.close().unwrap() }
        }
        let result = finish(Ok(transfer));
        let found = viewed(&view);
        self.used.admit(view, loan, ());
        if result.is_ok() && !loan.writing {
            assert!(found == loan.data(), "a read was done with the wrong bytes: {loan:?}");
            self.tally.count("reads verified");
            self.tally.add("KiB verified", loan.len() as u64 >> 10);
        }
        if result.as_ref().err().is_none_or(|error| error.remote() == RemoteState::Untouched) {
            drop(peer.start_notify(&Word::Ended { id: loan.id, done: result.is_ok() }.bytes())?);
        }
        result
    }

    /// Starts moving the loan's pages, in any order.
    fn start(&mut self, peer: &Peer, local: &Region, loan: Loan, descriptor: &[u8]) -> Result<Transfer> {
        let (mut order, word) = ((0..loan.pages).collect::<Vec<_>>(), Word::Transferred(loan.id).bytes());
        if self.rng.bool() {
            self.rng.shuffle(&mut order);
        }
        if loan.paged {
            let (mine, theirs) = (self.worker.engine.pages([local], loan.page_bytes)?, peer.granted_pages(descriptor)?);
            let start = if loan.writing { Peer::write_pages } else { Peer::read_pages };
            start(peer, &mine, &order, &theirs, &order, &word)
        } else {
            let offsets: Vec<usize> = order.iter().map(|page| page * loan.page_bytes).collect();
            let start = if loan.writing { Peer::write } else { Peer::read };
            start(peer, local, &offsets, &peer.region(descriptor)?, &offsets, loan.page_bytes, &word)
        }
    }
}
