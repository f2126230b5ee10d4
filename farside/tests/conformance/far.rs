//! The far end of a test: an engine that runs the functions it is sent.

use crate::{
    bed::{self, Bed, Kind, PATIENCE},
    child::{Child, Line},
};
use farside::{Engine, Grant, Notification, Peer, Region, Transfer};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Serialize, de::DeserializeOwned};
use std::sync::Mutex;

/// What the far end keeps between calls.
pub struct Side {
    pub engine: Engine,
    pub regions: Vec<Region>,
    pub grants: Vec<Grant>,
    pub peers: Vec<Peer>,
    pub transfers: Vec<Transfer>,
}

impl Side {
    pub fn note(&self) -> Notification {
        self.engine.next_notification(Some(PATIENCE)).unwrap().expect("no notification came")
    }

    /// Keeps `grant`, and returns its descriptor.
    pub fn keep(&mut self, grant: Grant) -> Vec<u8> {
        self.grants.push(grant);
        self.grants[self.grants.len() - 1].descriptor()
    }
}

pub struct Far {
    /// `None` for a thread. It is dropped first, so that the process is killed rather than told to leave.
    child: Option<Child>,
    pub address: String,
    line: Line,
    /// Held from a call to its result.
    turn: Mutex<()>,
}

/// What can be sent to the far end and back.
pub trait Message: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Message for T {}

type Trampoline = fn(&mut Side, &Line);

fn trampoline<A: Message, R: Message>(side: &mut Side, line: &Line) {
    // SAFETY: `Far::order` sent a function of this very type.
    let function = unsafe { line.receive_function::<fn(&mut Side, A) -> R>() }.unwrap();
    line.send(&function(side, line.receive().unwrap()));
}

fn serve(line: Line) {
    let (bed, name): (Bed, String) = line.receive().unwrap();
    let (regions, grants, peers, transfers) = Default::default();
    let mut side = Side { engine: bed.builder(&name).open().unwrap(), regions, grants, peers, transfers };
    line.send(&side.engine.address());
    // SAFETY: `Far::order` sent a trampoline.
    while let Some(trampoline) = unsafe { line.receive_function::<Trampoline>() } {
        trampoline(&mut side, &line);
    }
}

impl Far {
    pub fn start(bed: &Bed, name: &str) -> Self {
        let (child, line) = if bed.is_sim() {
            let (line, theirs) = Line::pair();
            std::thread::spawn(|| serve(theirs));
            (None, line)
        } else {
            let (child, line) = Child::start(&bed.launcher, serve);
            (Some(child), line)
        };
        line.send(&(bed, name));
        Self { child, address: line.receive().expect("the far end did not start"), line, turn: Mutex::default() }
    }

    /// Starts `function` at the far end. [`Far::result`] must follow before any other call.
    pub fn order<A: Message, R: Message>(&self, argument: A, function: fn(&mut Side, A) -> R) {
        self.line.send_function(trampoline::<A, R> as Trampoline as usize);
        self.line.send_function(function as usize);
        self.line.send(&argument);
    }

    pub fn has_result(&self) -> bool {
        poll(&mut [PollFd::new(&self.line.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn result<R: Message>(&self) -> R {
        self.line.receive().expect("the far end failed or hung")
    }

    /// Starts `function` at the far end, and returns what waits for its result.
    pub fn begin<A: Message, R: Message>(&self, argument: A, function: fn(&mut Side, A) -> R) -> impl FnOnce() -> R {
        let turn = self.turn.lock().unwrap();
        self.order(argument, function);
        move || (self.result(), turn).0
    }

    pub fn call<A: Message, R: Message>(&self, argument: A, function: fn(&mut Side, A) -> R) -> R {
        self.begin(argument, function)()
    }

    /// Makes a region filled with `pattern(seed)`, and returns its number and descriptor.
    pub fn region(&self, kind: Kind, len: usize, seed: u64) -> (usize, Vec<u8>) {
        self.call((kind, len, seed), |side, (kind, len, seed)| {
            side.regions.push(bed::region(&side.engine, kind, len, seed));
            (side.regions.len() - 1, side.regions[side.regions.len() - 1].descriptor())
        })
    }

    pub fn contents(&self, region: usize) -> Vec<u8> {
        self.call(region, |side, region| bed::contents(&side.regions[region]))
    }

    /// The payloads of the notifications that have arrived.
    pub fn notes(&self) -> Vec<Vec<u8>> {
        self.call((), |side, ()| bed::notes(&side.engine))
    }

    /// Has it connect to `engine`, and keep the peer.
    pub fn connect(&self, engine: &Engine) {
        self.call(engine.address(), |side, address| side.peers.push(side.engine.connect(address).unwrap()));
    }

    /// Has it write ones without end over all that `descriptor` names at its last peer, and keep the transfer.
    pub fn write_endlessly(&self, descriptor: Vec<u8>) {
        self.call(descriptor, |side, descriptor| {
            let peer = side.peers.last().unwrap();
            let remote = peer.region(descriptor).unwrap();
            let ones = side.engine.register(vec![1; remote.len() as usize]).unwrap();
            side.transfers.push(peer.write(&ones, bed::endless(), &remote, 0, ones.len(), "never").unwrap());
        });
    }

    /// Its process; the error skips a test that needs one.
    pub fn process(&self) -> Result<&Child, &'static str> {
        self.child.as_ref().ok_or("the far end is a thread, which cannot be stopped or killed")
    }

    /// As [`Child::signal`].
    pub fn signal(&self, signal: i32) -> crate::Outcome {
        self.process().map(|child| child.signal(signal))
    }
}
