//! Contexts that a runtime owns and drives.

use crate::{
    arguments::{FARSIDE_FOREVER, UserData, given, list, nothing_yet, seconds},
    engine::farside_engine,
    peer::{farside_peer, farside_remote_region},
    region::farside_region,
    request::farside_atomic,
    status::{failure, farside_status, guard, quietly},
};
use farside::{Context, Error, Result};
use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd},
    ptr,
};

/// For farside_contexts_open: the contexts only post, and peers' engines serve their operations.
pub const FARSIDE_NO_CHANNEL: i64 = -1;
/// As a token: no callback, and a failure is returned by the next farside_context_flush.
pub const FARSIDE_NO_TOKEN: u64 = 0xffff_ffff_ffff_ffff;

/// A queue with one owner and no thread behind it. Its operations move, and its callbacks run, only inside its own
/// calls. They are unordered, but for sends to one peer among themselves. A call that finds it full makes progress
/// until there is room. A callback may make any call on the context that it is given, but for freeing it.
pub struct farside_context(Context);

// `repr(transparent)` would have the header name `Context`. With equal sizes, the one field is at offset 0 anyway.
const _: () = assert!(size_of::<farside_context>() == size_of::<Context>());

/// Gets an operation's token, its outcome, and an atomic's old value.
pub type farside_completion = Option<
    unsafe extern "C" fn(
        context: *mut farside_context,
        token: u64,
        status: farside_status,
        old: u64,
        user: *mut c_void,
    ),
>;

/// Gets a message. `sender` and `payload` last until it returns, and `payload` may have any alignment.
pub type farside_handler = Option<
    unsafe extern "C" fn(
        context: *mut farside_context,
        sender: *const farside_peer,
        payload: *const c_void,
        len: usize,
        user: *mut c_void,
    ),
>;

#[inline]
fn handle(context: &mut Context) -> *mut farside_context {
    ptr::from_mut(context).cast()
}

#[inline]
fn on(context: Option<&mut farside_context>, call: impl FnOnce(&mut Context) -> Result<()>) -> farside_status {
    guard(|| call(&mut given(context, "context")?.0))
}

#[inline]
fn wanted(token: u64) -> Option<u64> {
    (token != FARSIDE_NO_TOKEN).then_some(token)
}

/// Opens `count` contexts into the array `out`, on one scalable endpoint where the provider has those.
///
/// They get `first_channel` and the channels after it. Each then exchanges operations and messages with every peer's
/// context of the same channel, and serves only while it is driven.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_contexts_open(
    engine: Option<&farside_engine>,
    count: usize,
    first_channel: i64,
    out: *mut *mut farside_context,
) -> farside_status {
    guard(|| {
        let (engine, out) = (&given(engine, "engine")?.engine, given(ptr::NonNull::new(out), "out")?);
        let channel = (first_channel != FARSIDE_NO_CHANNEL).then(|| u32::try_from(first_channel)).transpose();
        let refused = |_| Error::invalid(format!("channel {first_channel} must fit 32 bits, or be FARSIDE_NO_CHANNEL"));
        for (index, context) in engine.contexts(count, channel.map_err(refused)?)?.into_iter().enumerate() {
            // SAFETY: the array has room for `count`.
            unsafe { out.add(index).write(Box::into_raw(Box::new(farside_context(context)))) };
        }
        Ok(())
    })
}

/// Sets the callback of operations that have a token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_context_on_completion(
    context: Option<&mut farside_context>,
    callback: farside_completion,
    user: *mut c_void,
) -> farside_status {
    on(context, |context| {
        let (callback, user) = (given(callback, "callback")?, UserData::new(user));
        context.on_completion(move |context, token, result| {
            let (status, old) =
                result.map_or_else(|error| (failure(error), 0), |old| (farside_status::FARSIDE_OK, old));
            // SAFETY: the caller gave this function for these arguments.
            unsafe { callback(handle(context), token, status, old, user.get()) }
        });
        Ok(())
    })
}

/// Sets the handler of messages with `tag`. `engine` is the context's own. A peer that sends a tag with no handler is
/// dropped, so set them all before the first progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_context_on_message(
    context: Option<&mut farside_context>,
    engine: Option<&farside_engine>,
    tag: u8,
    handler: farside_handler,
    user: *mut c_void,
) -> farside_status {
    on(context, |context| {
        let (engine, handler) = (given(engine, "engine")?.engine.clone(), given(handler, "handler")?);
        let user = UserData::new(user);
        context.on_message(tag, move |context, message| {
            let (sender, payload) = (farside_peer(engine.sender(&message)), message.payload);
            // SAFETY: the caller gave this function for these arguments.
            unsafe { handler(handle(context), &sender, payload.as_ptr().cast(), payload.len(), user.get()) }
        });
        Ok(())
    })
}

/// Copies `len` bytes from `local` to `remote`. The source must not change until the operation has ended.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_put(
    context: Option<&mut farside_context>,
    peer: Option<&farside_peer>,
    local: Option<&farside_region>,
    local_offset: usize,
    remote: Option<&farside_remote_region>,
    remote_offset: u64,
    len: usize,
    token: u64,
) -> farside_status {
    on(context, |context| {
        let (local, remote) = (&given(local, "local")?.region, &given(remote, "remote")?.0);
        context.put(&given(peer, "peer")?.0, (local, local_offset), (remote, remote_offset), len, wanted(token))
    })
}

/// Copies `len` bytes from `remote` to `local`.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_get(
    context: Option<&mut farside_context>,
    peer: Option<&farside_peer>,
    local: Option<&farside_region>,
    local_offset: usize,
    remote: Option<&farside_remote_region>,
    remote_offset: u64,
    len: usize,
    token: u64,
) -> farside_status {
    on(context, |context| {
        let (local, remote) = (&given(local, "local")?.region, &given(remote, "remote")?.0);
        context.get(&given(peer, "peer")?.0, (local, local_offset), (remote, remote_offset), len, wanted(token))
    })
}

/// Operates on the word at `offset` of `remote`.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_atomic(
    context: Option<&mut farside_context>,
    peer: Option<&farside_peer>,
    remote: Option<&farside_remote_region>,
    offset: u64,
    atomic: Option<&farside_atomic>,
    token: u64,
) -> farside_status {
    on(context, |context| {
        let (word, atomic) = ((&given(remote, "remote")?.0, offset), given(atomic, "atomic")?.checked()?);
        context.atomic(&given(peer, "peer")?.0, word, atomic, wanted(token))
    })
}

/// Sends a copy of `payload`, at most 1 MiB, to the handler of `tag` on the peer's context with our channel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_context_send(
    context: Option<&mut farside_context>,
    peer: Option<&farside_peer>,
    tag: u8,
    payload: *const c_void,
    len: usize,
    token: u64,
) -> farside_status {
    on(context, |context| {
        // SAFETY: the header's rule for pointers.
        let payload = unsafe { list(payload.cast(), len, "payload") }?;
        context.send(&given(peer, "peer")?.0, tag, payload, wanted(token))
    })
}

/// Waits for every operation that was posted before the call, and runs their callbacks. It returns the first failure
/// since the last flush of an operation with no token.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_flush(context: Option<&mut farside_context>) -> farside_status {
    on(context, Context::flush)
}

/// Does a bounded amount of work without blocking, serves peers, and runs callbacks and handlers. Returns whether
/// anything happened.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_progress(context: Option<&mut farside_context>) -> bool {
    quietly(context, |context| context.0.progress())
}

/// Makes progress until something happens or `timeout` passes, spinning briefly and then sleeping. It gives
/// FARSIDE_OK, FARSIDE_TIMEOUT, or FARSIDE_CLOSED once the engine is closed.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_wait(context: Option<&mut farside_context>, timeout: f64) -> farside_status {
    on(context, |context| {
        context.check_open()?;
        if context.wait(seconds(timeout)?) { context.check_open() } else { Err(nothing_yet("nothing has happened")) }
    })
}

/// The descriptor to sleep on until it is readable, which is the same for the context's whole life; -1 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_fd(context: Option<&farside_context>) -> c_int {
    context.map_or(-1, |context| context.0.as_fd().as_raw_fd())
}

/// Prepares to sleep on the descriptor, for at most `*limit`, which may be FARSIDE_FOREVER. Call it after a progress
/// in which nothing happened, and make progress again after the sleep. A closed engine gives FARSIDE_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_arm(
    context: Option<&mut farside_context>,
    limit: Option<&mut MaybeUninit<f64>>,
) -> farside_status {
    on(context, |context| {
        context.check_open()?;
        given(limit, "limit")?.write(context.arm().map_or(FARSIDE_FOREVER, |limit| limit.as_secs_f64()));
        Ok(())
    })
}

/// Whether it has no unfinished operation.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_is_idle(context: Option<&farside_context>) -> bool {
    quietly(context, |context| context.0.is_idle())
}

/// Frees it. Its unfinished operations end without a callback, and nothing touches their local memory afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn farside_context_free(context: Option<Box<farside_context>>) {
    quietly(context, drop);
}
