//! The far end of a test: an engine that runs the functions it is sent.
//!
//! Both ends are one executable, so a function travels as its distance from another.

use crate::bed::{self, Bed, Kind, PATIENCE};
use farside::{Engine, Grant, Notification, Region};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command},
    sync::Mutex,
    time::Duration,
};

const CHILD: &str = "FARSIDE_TEST_CHILD";

/// What the far end keeps between calls.
pub struct Side {
    pub engine: Engine,
    pub regions: Vec<Region>,
    pub grants: Vec<Grant>,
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
    pub address: String,
    socket: Mutex<UnixStream>,
    /// `None` for a thread.
    child: Option<Child>,
}

type Trampoline = fn(&mut Side, usize, &[u8]) -> Vec<u8>;

fn anchor() -> usize {
    serve_if_child as fn() as usize
}

fn trampoline<A: DeserializeOwned, R: Serialize>(side: &mut Side, function: usize, argument: &[u8]) -> Vec<u8> {
    // SAFETY: `Far::begin` sent the address of a function of this very type.
    let function = unsafe { std::mem::transmute::<usize, fn(&mut Side, A) -> R>(function) };
    postcard::to_stdvec(&function(side, postcard::from_bytes(argument).unwrap())).unwrap()
}

fn send(mut socket: &UnixStream, bytes: &[u8]) {
    socket.write_all(&bytes.len().to_le_bytes()).and_then(|()| socket.write_all(bytes)).unwrap();
}

fn receive(mut socket: &UnixStream) -> Option<Vec<u8>> {
    let mut len = [0; 8];
    socket.read_exact(&mut len).ok()?;
    let mut bytes = vec![0; usize::from_le_bytes(len)];
    socket.read_exact(&mut bytes).ok().map(|()| bytes)
}

fn serve(socket: UnixStream) {
    let (bed, name): (Bed, String) = postcard::from_bytes(&receive(&socket).unwrap()).unwrap();
    let mut side = Side { engine: bed.builder(&name).open().unwrap(), regions: Vec::new(), grants: Vec::new() };
    send(&socket, side.engine.address().as_bytes());
    while let Some(request) = receive(&socket) {
        let ((trampoline, function), argument): ((usize, usize), _) = postcard::take_from_bytes(&request).unwrap();
        // SAFETY: `Far::begin` sent the distance of a trampoline in this executable.
        let trampoline = unsafe { std::mem::transmute::<usize, Trampoline>(anchor().wrapping_add(trampoline)) };
        send(&socket, &trampoline(&mut side, anchor().wrapping_add(function), argument));
    }
}

pub fn serve_if_child() {
    if std::env::var_os(CHILD).is_some() {
        // SAFETY: it only asks for a signal, so that a frozen child does not outlive a killed test.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        serve(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        std::process::exit(0);
    }
}

impl Far {
    pub fn start(bed: &Bed, name: &str) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let child = if bed.is_sim() {
            std::thread::spawn(|| serve(theirs));
            None
        } else {
            let mut command = Command::new(std::env::current_exe().unwrap());
            Some(command.env(CHILD, "1").stdin(OwnedFd::from(theirs)).spawn().unwrap())
        };
        send(&socket, &postcard::to_stdvec(&(bed, name)).unwrap());
        let address = String::from_utf8(receive(&socket).expect("the far end did not start")).unwrap();
        Self { address, socket: Mutex::new(socket), child }
    }

    /// Starts `function` at the far end, and returns what waits for its result.
    pub fn begin<A: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        argument: A,
        function: fn(&mut Side, A) -> R,
    ) -> impl FnOnce() -> R {
        let socket = self.socket.lock().unwrap();
        let places = [trampoline::<A, R> as Trampoline as usize, function as usize].map(|at| at.wrapping_sub(anchor()));
        send(&socket, &postcard::to_stdvec(&(places, argument)).unwrap());
        move || postcard::from_bytes(&receive(&socket).expect("the far end failed or hung")).unwrap()
    }

    pub fn call<A: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        argument: A,
        function: fn(&mut Side, A) -> R,
    ) -> R {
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
        self.call((), |side, ()| {
            let next = || side.engine.next_notification(Some(Duration::ZERO)).unwrap();
            std::iter::from_fn(next).map(|note| note.payload.to_vec()).collect()
        })
    }

    /// Sends the process a signal. For `SIGSTOP` and `SIGKILL`, it returns once that has taken effect.
    pub fn signal(&self, signal: i32) -> crate::Outcome {
        let pid = self.child.as_ref().ok_or("the far end is a thread, which cannot be stopped or killed")?.id();
        // SAFETY: the process is our child, not yet reaped, and `info` is only written.
        unsafe {
            assert_eq!(libc::kill(pid as i32, signal), 0);
            if signal != libc::SIGCONT {
                let (mut info, flags) = (std::mem::zeroed(), libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT);
                assert_eq!(libc::waitid(libc::P_PID, pid, &mut info, flags), 0);
            }
        }
        Ok(())
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
}
