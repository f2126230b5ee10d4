//! The limit on locked memory, which registrations and queues count against.

use farside_verbs_core::{Error, ErrorKind};
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};
use std::{fmt::Display, fs, io};

pub const REMEDY: &str = "raise it with `ulimit -l unlimited`, `LimitMEMLOCK=infinity` in a systemd unit, \
                          or `--ulimit memlock=-1` for a container";

/// The bytes that this process may lock; `None` if nothing limits them.
fn limit() -> Option<u64> {
    // The kernel honours the capability only in the first user namespace, whose map covers every user.
    let first_namespace = || fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !(exempt && first_namespace()))
}

/// The limit, if there is one. None is sure to be enough: memory counts again for each device and each grant.
pub fn shortage() -> Option<String> {
    limit().map(|limit| format!("locked memory is limited to {}", kib(limit)))
}

/// The bytes that devices hold for this process.
fn pinned() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The error for a failure to do `action`, which locks about `bytes`.
pub fn explain(action: impl Display, bytes: usize, cause: io::Error) -> Error {
    // Either end may reach into one more page.
    let (pinned, slack) = (pinned().unwrap_or(0), 2 * rustix::param::page_size() as u64);
    let needed = pinned + bytes as u64;
    match limit() {
        Some(limit) if matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) && needed + slack > limit => {
            let (limit, needed, pinned) = (kib(limit), kib(needed), kib(pinned));
            let text = format!(
                "cannot {action}: locked memory is limited to {limit}, and this needs {needed} \
                 (with the {pinned} in use); {REMEDY}"
            );
            Error::new(ErrorKind::Resource, text)
        }
        _ => Error::os(action, cause),
    }
}

/// In the unit of `ulimit -l`.
fn kib(bytes: u64) -> String {
    format!("{} KiB", bytes.div_ceil(1024))
}
