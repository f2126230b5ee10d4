//! Child processes: this executable again, running a function of the test's choice.
//!
//! A child leaves `SIGPIPE` at its default action, as a C program would, and exits if any of its threads panics.

use crate::{Outcome, bed::*};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::Command,
};

const CHILD: &str = "FARSIDE_TEST_CHILD";

/// One end of the line between a test and its child.
pub struct Line(pub UnixStream);

impl Line {
    pub fn pair() -> (Self, Self) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(5 * PATIENCE)).unwrap();
        (Self(ours), Self(theirs))
    }

    pub fn send(&self, message: &impl Serialize) {
        let bytes = postcard::to_stdvec(message).unwrap();
        // If the other end has gone, the next `receive` says so.
        let _ = (&self.0).write_all(&bytes.len().to_le_bytes()).and_then(|()| (&self.0).write_all(&bytes));
    }

    /// `None` if the other end has gone, or hangs.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len).ok()?;
        let mut bytes = vec![0; usize::from_le_bytes(len)];
        (&self.0).read_exact(&mut bytes).ok()?;
        Some(postcard::from_bytes(&bytes).unwrap())
    }

    /// Both ends are one executable, so a function travels as its distance from another.
    pub fn send_function(&self, address: usize) {
        self.send(&address.wrapping_sub(run_if_child as fn() as usize));
    }

    /// # Safety
    /// The other end sent the address of a function whose pointer is an `F`.
    pub unsafe fn receive_function<F>(&self) -> Option<F> {
        let address = (run_if_child as fn() as usize).wrapping_add(self.receive()?);
        // SAFETY: the caller's promise.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// A process that is killed when this is dropped, or when the thread that started it ends.
pub struct Child(std::process::Child);

impl Child {
    /// Runs `main` in a new process, behind the command `launcher` if that is not empty.
    pub fn start(launcher: &[String], main: fn(Line)) -> (Self, Line) {
        let ((line, theirs), program) = (Line::pair(), std::env::current_exe().unwrap());
        let mut words = launcher.iter().map(AsRef::as_ref).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        let child = command.args(words).env(CHILD, "1").stdin(OwnedFd::from(theirs.0)).spawn().unwrap();
        line.send_function(main as usize);
        (Self(child), line)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// For `SIGSTOP` and `SIGKILL`, it returns once the signal has taken effect.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and not yet reaped.
        assert_eq!(unsafe { libc::kill(self.id() as i32, signal) }, 0);
        if signal != libc::SIGCONT {
            self.reports(libc::WEXITED | if signal == libc::SIGSTOP { libc::WSTOPPED } else { 0 });
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.reports(libc::WSTOPPED | libc::WEXITED | libc::WNOHANG)
    }

    /// Whether it is in one of the states in `flags`. It is not reaped.
    fn reports(&self, flags: i32) -> bool {
        // SAFETY: all zero is a valid `siginfo_t`, in which `waitid` leaves the process id 0 if it has no news.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            assert_eq!(libc::waitid(libc::P_PID, self.id(), &mut info, flags | libc::WNOWAIT), 0);
            info.si_pid() != 0
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let status = self.0.kill().and_then(|()| self.0.wait()).unwrap();
        if !status.success() && status.signal() != Some(libc::SIGKILL) {
            eprintln!("a child process ended with {status}");
            assert!(std::thread::panicking());
        }
    }
}

pub fn run_if_child() {
    if std::env::var_os(CHILD).is_none() {
        return;
    }
    // SAFETY: these only choose signals. The first keeps a frozen child from outliving a killed test.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        // SAFETY: it runs no code of ours, which other threads might be in the middle of.
        unsafe { libc::_exit(101) }
    }));
    let line = Line(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    // SAFETY: `Child::start` sent a function of this type.
    unsafe { line.receive_function::<fn(Line)>() }.unwrap()(line);
    std::process::exit(0);
}

/// Runs `test` in a process of its own, behind the bed's launcher, and expects a clean exit. It may then count what
/// the process holds, and take things away from it.
pub fn alone(bed: &Bed, test: fn(&Bed) -> Outcome) -> Outcome {
    let (child, line) = Child::start(&bed.launcher, |line| {
        // SAFETY: it is sent below.
        let test = unsafe { line.receive_function::<fn(&Bed) -> Outcome>() }.unwrap();
        line.send(&test(&line.receive().unwrap()));
    });
    line.send_function(test as usize);
    line.send(&Bed { launcher: Vec::new(), ..bed.clone() });
    let outcome: Result<(), String> = line.receive().expect("the test's process failed or hung");
    eventually("the test's process exits", || child.reports(libc::WEXITED | libc::WNOHANG));
    outcome.map_err(|why| &*why.leak())
}
