//! One process of the soak. One thread lends memory to the other processes, and two borrow from them.

use super::{STEADY, borrower::Borrower, lender::Lender};
use crate::{bed::*, far::Side, machine::Census};
use farside::{Engine, View};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    fmt,
    sync::{Mutex, mpsc},
    time::{Duration, Instant},
};

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub bed: Bed,
    pub rank: usize,
    pub addresses: Vec<String>,
    pub length: Duration,
    pub seed: u64,
}

/// A loan of memory, for one transfer of `pattern(id)`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Loan {
    pub id: u64,
    pub pages: usize,
    pub page_bytes: usize,
    pub writing: bool,
    /// As a grant of pages, rather than of a range or as a whole region.
    pub paged: bool,
}

impl Loan {
    pub fn len(&self) -> usize {
        self.pages * self.page_bytes
    }

    pub fn data(&self) -> Vec<u8> {
        pattern(self.len(), self.id)
    }
}

/// What workers say in their notifications.
#[derive(Serialize, Deserialize)]
pub enum Word {
    /// The worker of that rank is now at this address.
    Moved(usize, String),
    Wanted(Loan),
    Lent(u64, Vec<u8>),
    /// The transfer's own notification.
    Transferred(u64),
    /// How the transfer ended, as its initiator was told: done, or with the lender untouched.
    Ended {
        id: u64,
        done: bool,
    },
}

impl Word {
    pub fn bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap()
    }
}

/// What a worker's threads share.
pub struct Worker<'a> {
    pub engine: &'a Engine,
    pub bed: Bed,
    pub rank: usize,
    pub until: Instant,
    pub addresses: Mutex<Vec<String>>,
    /// Who waits for the descriptor of each loan.
    pub waiting: Mutex<HashMap<u64, mpsc::Sender<Vec<u8>>>>,
}

impl Worker<'_> {
    /// Now and then stops this process, unless it is a steady one. The test then thaws or kills it.
    pub fn perhaps_freeze(&self, rng: &mut fastrand::Rng) {
        if self.rank >= STEADY && rng.u8(..150) == 0 && Instant::now() < self.until {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP).unwrap();
        }
    }

    pub fn quarantine<T>(&self) -> Quarantine<T> {
        Quarantine { length: 2 * self.bed.timeout(), inmates: VecDeque::new() }
    }
}

pub fn work(side: &mut Side, Orders { bed, rank, addresses, length, seed }: Orders) -> (Tally, Census) {
    let (engine, until) = (&side.engine, Instant::now() + length);
    let worker = Worker { engine, bed, rank, until, addresses: Mutex::new(addresses), waiting: Mutex::default() };
    let tallies = in_threads(3, |thread| {
        let rng = fastrand::Rng::with_seed(seed.wrapping_add(thread as u64));
        if thread == 0 { Lender::new(&worker, rng).run() } else { Borrower::new(&worker, rng).run() }
    });
    let mut sum = Tally::default();
    tallies.iter().for_each(|tally| sum.merge(tally));
    while engine.next_peer_event(Some(Duration::ZERO)).unwrap().is_some() {}
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives free memory back, so that what is left is in use.
    unsafe {
        libc::malloc_trim(0)
    };
    (sum, Census::take())
}

/// Memory that was taken back and overwritten. It is watched for longer than any peer stays frozen.
pub struct Quarantine<T> {
    length: Duration,
    inmates: VecDeque<(Instant, View, Loan, T)>,
}

impl<T> Quarantine<T> {
    pub const POISON: u8 = 0xa5;

    pub fn poison(view: &View) {
        view.write(0, &vec![Self::POISON; view.len()]).unwrap();
    }

    /// Overwrites `view`, and keeps it along with `record`.
    pub fn admit(&mut self, view: View, loan: Loan, record: T) {
        Self::poison(&view);
        self.inmates.push_back((Instant::now(), view, loan, record));
        self.release(self.length);
    }

    pub fn find(&mut self, id: u64) -> Option<&mut T> {
        self.inmates.iter_mut().rfind(|inmate| inmate.2.id == id).map(|inmate| &mut inmate.3)
    }

    /// Checks and frees what has been in for `age`.
    pub fn release(&mut self, age: Duration) {
        while let Some((_, view, loan, _)) = self.inmates.pop_front_if(|inmate| inmate.0.elapsed() >= age) {
            assert!(viewed(&view) == vec![Self::POISON; view.len()], "memory changed after the end of {loan:?}");
        }
    }
}

/// How often each thing happened.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn count(&mut self, what: &str) {
        self.add(what, 1);
    }

    pub fn add(&mut self, what: &str, count: u64) {
        *self.0.entry(what.into()).or_default() += count;
    }

    pub fn get(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(what, count)| self.add(what, *count));
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|(what, count)| format!("{count} {what}")).collect::<Vec<_>>().join(", "))
    }
}
