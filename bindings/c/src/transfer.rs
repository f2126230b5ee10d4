//! Starting transfers on the engine's own contexts, and waiting for them.

use crate::{
    arguments::{given, list, offer, put, seconds},
    peer::{farside_peer, farside_remote_region},
    request::{farside_atomic, farside_batch, farside_notice, farside_page_batch, notify},
    status::{farside_status, guard, quietly},
};
use farside::{Error, Peer, Result, Transfer};
use std::mem::MaybeUninit;

/// A transfer that was started. Each call that starts one gives it through `out`; or, if `out` is NULL, waits for it
/// and returns its outcome.
pub struct farside_transfer(pub(crate) Transfer);

#[inline]
fn start(
    peer: Option<&farside_peer>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
    start: impl FnOnce(&Peer) -> Result<Transfer>,
) -> farside_status {
    let start = || start(&given(peer, "peer")?.0);
    guard(|| if out.is_some() { put(out, || start().map(farside_transfer)) } else { start()?.wait() })
}

/// # Safety
/// The header's rule for pointers.
#[inline]
unsafe fn ranges(
    peer: &Peer,
    batch: Option<&farside_batch<'_>>,
    notice: Option<&farside_notice>,
    writes: bool,
) -> Result<Transfer> {
    let batch = given(batch, "batch")?;
    let (local, remote) = (&given(batch.local, "local")?.region, &given(batch.remote, "remote")?.0);
    // SAFETY: the caller vouches for them.
    let (numbers, notify) = (|start, name| unsafe { list(start, batch.count, name) }, unsafe { notify(notice) }?);
    let (here, there) =
        (numbers(batch.local_offsets, "local_offsets")?, numbers(batch.remote_offsets, "remote_offsets")?);
    match (batch.sizes.is_null(), writes) {
        (true, true) => peer.write(local, here, remote, there, batch.size, notify),
        (true, false) => peer.read(local, here, remote, there, batch.size, notify),
        (false, _) if batch.size != 0 => Err(Error::invalid("the batch has both `sizes` and `size`; set only one")),
        (false, true) => peer.write(local, here, remote, there, numbers(batch.sizes, "sizes")?, notify),
        (false, false) => peer.read(local, here, remote, there, numbers(batch.sizes, "sizes")?, notify),
    }
}

/// # Safety
/// The header's rule for pointers.
unsafe fn pages(
    peer: &Peer,
    batch: Option<&farside_page_batch<'_>>,
    notice: Option<&farside_notice>,
    writes: bool,
) -> Result<Transfer> {
    let batch = given(batch, "batch")?;
    let (local, remote) = (&given(batch.local, "local")?.0, &given(batch.remote, "remote")?.0);
    // SAFETY: the caller vouches for them.
    let (numbers, notify) = (|start, name| unsafe { list(start, batch.count, name) }, unsafe { notify(notice) }?);
    let (here, there) =
        (numbers(batch.local_indices, "local_indices")?, numbers(batch.remote_indices, "remote_indices")?);
    if writes {
        peer.write_pages(local, here, remote, there, notify)
    } else {
        peer.read_pages(local, here, remote, there, notify)
    }
}

/// Copies the batch from local to remote, and then gives the peer `notice`, unless that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_write(
    peer: Option<&farside_peer>,
    batch: Option<&farside_batch<'_>>,
    notice: Option<&farside_notice>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
) -> farside_status {
    // SAFETY: the header's rule for pointers.
    start(peer, out, |peer| unsafe { ranges(peer, batch, notice, true) })
}

/// As farside_write, from remote to local. The notice tells the peer that its source is free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_read(
    peer: Option<&farside_peer>,
    batch: Option<&farside_batch<'_>>,
    notice: Option<&farside_notice>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
) -> farside_status {
    // SAFETY: the header's rule for pointers.
    start(peer, out, |peer| unsafe { ranges(peer, batch, notice, false) })
}

/// As farside_write, by page numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_write_pages(
    peer: Option<&farside_peer>,
    batch: Option<&farside_page_batch<'_>>,
    notice: Option<&farside_notice>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
) -> farside_status {
    // SAFETY: the header's rule for pointers.
    start(peer, out, |peer| unsafe { pages(peer, batch, notice, true) })
}

/// As farside_read, by page numbers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_read_pages(
    peer: Option<&farside_peer>,
    batch: Option<&farside_page_batch<'_>>,
    notice: Option<&farside_notice>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
) -> farside_status {
    // SAFETY: the header's rule for pointers.
    start(peer, out, |peer| unsafe { pages(peer, batch, notice, false) })
}

/// Gives the peer a notice that follows no data. Those of one thread arrive in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_notify(
    peer: Option<&farside_peer>,
    notice: Option<&farside_notice>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
) -> farside_status {
    // SAFETY: the header's rule for pointers.
    start(peer, out, |peer| peer.start_notify(unsafe { notify(Some(given(notice, "notice")?)) }?))
}

/// Starts an atomic on the word at `offset`. farside_transfer_value gives its old value.
#[unsafe(no_mangle)]
pub extern "C" fn farside_start_atomic(
    peer: Option<&farside_peer>,
    remote: Option<&farside_remote_region>,
    offset: u64,
    atomic: Option<&farside_atomic>,
    out: Option<&mut MaybeUninit<*mut farside_transfer>>,
) -> farside_status {
    start(peer, out, |peer| peer.start_atomic(&given(remote, "remote")?.0, offset, given(atomic, "atomic")?.checked()?))
}

/// Adds `value` to the aligned 64-bit word at `offset`, and waits. `old` gets what it held, unless that is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farside_fetch_add(
    peer: Option<&farside_peer>,
    remote: Option<&farside_remote_region>,
    offset: u64,
    value: u64,
    old: Option<&mut MaybeUninit<u64>>,
) -> farside_status {
    guard(|| given(peer, "peer")?.0.fetch_add(&given(remote, "remote")?.0, offset, value).map(|was| offer(old, was)))
}

/// As farside_fetch_add, but stores `desired` if the word holds `expected`.
#[unsafe(no_mangle)]
pub extern "C" fn farside_compare_swap(
    peer: Option<&farside_peer>,
    remote: Option<&farside_remote_region>,
    offset: u64,
    expected: u64,
    desired: u64,
    old: Option<&mut MaybeUninit<u64>>,
) -> farside_status {
    guard(|| {
        let (peer, remote) = (&given(peer, "peer")?.0, &given(remote, "remote")?.0);
        peer.compare_swap(remote, offset, expected, desired).map(|was| offer(old, was))
    })
}

/// Waits for the end. FARSIDE_OK means that it is all delivered; after FARSIDE_TIMEOUT it goes on; after any other
/// outcome, nothing touches its local memory any more.
#[unsafe(no_mangle)]
pub extern "C" fn farside_transfer_wait(transfer: Option<&farside_transfer>, timeout: f64) -> farside_status {
    farside_transfer_value(transfer, timeout, None)
}

/// As farside_transfer_wait. `old` gets an atomic's old value, unless that is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farside_transfer_value(
    transfer: Option<&farside_transfer>,
    timeout: f64,
    old: Option<&mut MaybeUninit<u64>>,
) -> farside_status {
    guard(|| given(transfer, "transfer")?.0.value(seconds(timeout)?).map(|was| offer(old, was)))
}

/// Whether it has ended: done, failed or cancelled. farside_transfer_wait then says which, at once.
#[unsafe(no_mangle)]
pub extern "C" fn farside_transfer_done(transfer: Option<&farside_transfer>) -> bool {
    quietly(transfer, |transfer| transfer.0.done())
}

/// Stops it, and returns once nothing touches its local memory, even if the peer is frozen.
#[unsafe(no_mangle)]
pub extern "C" fn farside_transfer_cancel(transfer: Option<&farside_transfer>) {
    quietly(transfer, |transfer| transfer.0.cancel());
}

/// Frees the handle. A transfer that has not ended goes on.
#[unsafe(no_mangle)]
pub extern "C" fn farside_transfer_free(transfer: Option<Box<farside_transfer>>) {
    quietly(transfer, drop);
}
