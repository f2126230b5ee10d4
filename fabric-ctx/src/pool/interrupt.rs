//! Ending a submit that waits for room, for a caller that has signals to hear.

use farside_verbs_core::Result;
use std::{
    cell::Cell,
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_millis(40);

/// Fails if the wait is to end.
type Check = fn() -> Result<()>;

thread_local! {
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
}

/// Runs `call`. While a submit of it waits for room, `check` is asked now and then, with no lock held, and an error of
/// its own ends that transfer.
#[inline]
pub fn interruptible<T>(check: Check, call: impl FnOnce() -> T) -> T {
    let outer = CHECK.replace(Some(check));
    let value = call();
    CHECK.set(outer);
    value
}

/// Asks this thread's check, if it has one and it is `due`.
#[cold]
pub(super) fn ask(due: &mut Option<Instant>) -> Result<()> {
    let Some(check) = CHECK.get() else { return Ok(()) };
    let now = Instant::now();
    if now < *due.get_or_insert(now + INTERVAL) {
        return Ok(());
    }
    *due = None;
    check()
}
