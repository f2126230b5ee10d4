//! Waiting from an event loop.

use crate::{
    arguments::{given, nothing_yet, put},
    engine::farside_engine,
    events::{farside_counter, farside_notification},
    status::{farside_status, guard, quietly},
    transfer::farside_transfer,
};
use farside::Result;
use farside_wire::Bell;
use std::{
    ffi::c_int,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    task::{Poll, Wake, Waker},
};

/// A descriptor for an event loop. A _poll call that gives FARSIDE_TIMEOUT makes its bell readable once it is worth
/// repeating. Then silence the bell, and repeat every such call.
pub struct farside_bell {
    bell: Arc<Ringer>,
    waker: Waker,
}

struct Ringer(Bell);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}

fn poll<T>(bell: Option<&farside_bell>, nothing: &str, poll: impl FnOnce(&Waker) -> Poll<Result<T>>) -> Result<T> {
    match poll(&given(bell, "bell")?.waker) {
        Poll::Ready(result) => result,
        Poll::Pending => Err(nothing_yet(nothing)),
    }
}

/// A silent bell, for any engines.
#[unsafe(no_mangle)]
pub extern "C" fn farside_bell_open(out: Option<&mut MaybeUninit<*mut farside_bell>>) -> farside_status {
    let make = |bell: Arc<Ringer>| farside_bell { waker: bell.clone().into(), bell };
    guard(|| put(out, || Bell::new().map(Ringer).map(Arc::new).map(make)))
}

/// Its descriptor, to be watched but not read or closed; -1 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farside_bell_fd(bell: Option<&farside_bell>) -> c_int {
    bell.map_or(-1, |bell| bell.bell.0.as_fd().as_raw_fd())
}

/// Makes it unreadable.
#[unsafe(no_mangle)]
pub extern "C" fn farside_bell_silence(bell: Option<&farside_bell>) {
    quietly(bell, |bell| bell.bell.0.silence());
}

/// Frees the handle. Stop watching its descriptor first.
#[unsafe(no_mangle)]
pub extern "C" fn farside_bell_free(bell: Option<Box<farside_bell>>) {
    quietly(bell, drop);
}

/// As farside_transfer_wait, with a bell in place of the wait.
#[unsafe(no_mangle)]
pub extern "C" fn farside_transfer_poll(
    transfer: Option<&farside_transfer>,
    bell: Option<&farside_bell>,
) -> farside_status {
    guard(|| {
        let transfer = &given(transfer, "transfer")?.0;
        let running = |error: farside::Error| error.with_remote(farside::RemoteState::Unknown);
        let outcome = poll(bell, "the transfer has not ended", |waker| transfer.poll_value(waker).map(Ok));
        outcome.map_err(running)?.map(drop)
    })
}

/// As farside_counter_wait, with a bell in place of the wait.
#[unsafe(no_mangle)]
pub extern "C" fn farside_counter_poll(
    counter: Option<&farside_counter>,
    bell: Option<&farside_bell>,
) -> farside_status {
    guard(|| {
        let counter = &given(counter, "counter")?.0;
        poll(bell, "the counter has not fired", |waker| counter.poll_fired(waker))
    })
}

/// As farside_next_notification, with a bell in place of the wait.
#[unsafe(no_mangle)]
pub extern "C" fn farside_notification_poll(
    engine: Option<&farside_engine>,
    bell: Option<&farside_bell>,
    out: Option<&mut MaybeUninit<*mut farside_notification>>,
) -> farside_status {
    guard(|| {
        put(out, || {
            let engine = &given(engine, "engine")?.engine;
            poll(bell, "no notification has come", |waker| engine.poll_notification(waker)).map(Into::into)
        })
    })
}
