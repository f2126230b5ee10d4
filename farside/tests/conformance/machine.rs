//! What a process holds, and ways to withhold things from it. Tests use these only in a process of their own.

use crate::{Outcome, bed::*, far::Far};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde::{Deserialize, Serialize};
use std::{fs, process::Command};

/// What this process holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Census {
    pub descriptors: usize,
    pub sockets: usize,
    pub threads: usize,
    /// Shared memory, and the queues of devices.
    pub shared_mappings: usize,
    pub mappings: usize,
    pub resident_kib: usize,
}

impl Census {
    pub fn take() -> Self {
        let files: Vec<_> = listing("/proc/self/fd").iter().flat_map(fs::read_link).collect();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        Self {
            descriptors: files.len(),
            sockets: files.iter().filter(|file| file.to_string_lossy().starts_with("socket:")).count(),
            threads: status("Threads"),
            shared_mappings: maps.lines().filter(|line| line.contains(" rw-s ")).count(),
            mappings: maps.lines().count(),
            resident_kib: status("VmRSS"),
        }
    }

    /// Waits until the process holds no more than this, but for the stacks and arenas that the C library keeps.
    #[track_caller]
    pub fn await_return(&self) {
        let mut now = *self;
        let returned = within_patience(|| {
            now = Self::take();
            now.descriptors <= self.descriptors
                && now.threads <= self.threads
                && now.shared_mappings <= self.shared_mappings
                && now.mappings <= self.mappings + 64
        });
        assert!(returned, "the process held {self:?}, and now holds {now:?}");
    }
}

/// How many links fit in a fifth of the machine's memory. Some providers give each one large buffers.
pub fn affordable_links(bed: &Bed) -> usize {
    if bed.is_sim() {
        return usize::MAX;
    }
    let (pair, resident) = (bed.pair(), |far: &Far| far.call((), |_, ()| status("VmRSS") << 10));
    pair.peer.notify("the first link also starts the provider").unwrap();
    let (before, second) = (resident(&pair.far), bed.near());
    second.connect(&pair.far.address).unwrap().notify("the second does not").unwrap();
    let (link, machine) = (2 * resident(&pair.far).saturating_sub(before), rustix::system::sysinfo());
    machine.totalram as usize * machine.mem_unit as usize / 5 / link.max(1)
}

pub fn listing(folder: &str) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path()).collect()
}

/// A number from `/proc/self/status`. Sizes are in KiB.
pub fn status(name: &str) -> usize {
    let text = fs::read_to_string("/proc/self/status").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// Sets the soft limit; for `None`, as high as it may be.
pub fn limit(resource: Resource, value: Option<usize>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: value.map(|value| value as u64).or(maximum), maximum }).unwrap();
}

/// Lowers the limit on descriptors until only `spare` more can be opened.
pub fn spare_descriptors(spare: usize) {
    // SAFETY: `F_GETFD` only looks, and takes any number.
    let mut free = (0..).filter(|number| unsafe { libc::fcntl(*number, libc::F_GETFD) } < 0);
    limit(Resource::Nofile, free.nth(spare).map(|number| number as usize));
}

/// Makes these system calls fail with `errno` for good, in every thread and in children to come.
pub fn deny(calls: &[i64], errno: i32) -> Outcome {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
    let architecture = std::env::consts::ARCH.try_into().map_err(|_| "no seccomp filter for this architecture")?;
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32), architecture);
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    seccompiler::apply_filter_all_threads(&program).map_err(|_| "this machine takes no seccomp filters")
}

/// `bed`, with its processes started in the new namespaces that these options of `unshare` ask for.
pub fn unshared(bed: &Bed, options: &str) -> Result<Bed, &'static str> {
    let commands = ["", "--user --map-root-user"].map(|user| format!("unshare {user} {options}"));
    let works = |command: &&String| shell(&format!("{command} true")).is_ok();
    commands.iter().find(works).map(|command| bed.behind(command)).ok_or("`unshare` may not make namespaces here")
}

/// Runs a script that sets the scene. The error skips the test.
pub fn shell(script: &str) -> Outcome {
    let output = Command::new("sh").args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin\n{script}")]).output().unwrap();
    let why = || &*format!("cannot set the scene: {}", String::from_utf8_lossy(&output.stderr).trim()).leak();
    output.status.success().then_some(()).ok_or_else(why)
}
