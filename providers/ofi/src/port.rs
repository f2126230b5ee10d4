//! The calls that move data on one context of an endpoint.

mod context;

use crate::{
    endpoint::{MAX_NAME, Parts},
    fid::{Fid, Mr, call, check, failure},
    window::Window,
};
pub use context::Context;
use farside_ofi_sys::*;
use farside_verbs_core::{Error, ErrorKind, Result, Segment, sync::lock};
use std::{
    collections::hash_map::Entry,
    ffi::{CStr, c_int, c_void},
    mem::MaybeUninit,
    ptr::{self, null_mut},
};

/// The most reads and writes under way on one context.
pub const DEPTH: usize = 512;
pub const MAX_SEGMENTS: usize = 8;
/// The buffers for receiving, and as many again for sending.
pub const BUFFERS: usize = 16;
/// Small enough for every provider to send without a rendezvous. Only buffers for parcels are longer.
pub const BUFFER_BYTES: usize = 4096;
/// The most completions that one call reads.
pub const BATCH: usize = 128;

/// The scratch space that `FI_CONTEXT2` gives the provider with each operation.
const SCRATCH: usize = 64;
/// The most operations that the provider has at once.
pub const SLOTS: usize = 2 * BUFFERS + DEPTH;

/// What a completion says.
pub enum Done {
    /// That receive buffer holds this many bytes.
    Received(usize, usize),
    /// That send buffer is free.
    Sent(usize),
    /// The read or write with that number is over, as far as its flags asked. If its bytes were
    /// [expected](Port::expect), this many came.
    Transferred(usize, usize),
    /// That many bytes were [supplied](Port::supply).
    Supplied(usize),
    /// A peer's write with this completion data is in our memory.
    Landed(u32),
}

/// A read or a write.
pub struct Transfer<'a> {
    /// Below [`DEPTH`], and unique among those under way.
    pub number: usize,
    pub kind: Kind,
    pub segments: &'a [Segment],
    pub descriptor: *mut c_void,
    /// The provider's key, and what to add to the segments' remote addresses.
    pub remote: (u64, u64),
}

#[derive(Clone, Copy)]
pub enum Kind {
    Read,
    /// It completes once it is in the peer's memory.
    DeliveredWrite,
    /// It completes once its source is free, and the peer gets this value once it has landed.
    CountedWrite(u32),
}

/// An open context, in the hands of its link. The calls that post return false for "poll, then try again".
pub struct Port<'a> {
    parts: &'a Parts,
    context: &'a Context,
    tx: *mut fid_ep,
    rx: *mut fid_ep,
}

impl<'a> Port<'a> {
    #[inline]
    pub fn new(parts: &'a Parts, context: usize) -> Self {
        let context = &parts.contexts[context];
        let side = |index| context.sides.get(index).unwrap_or(&parts.handle).as_ptr();
        Self { parts, context, tx: side(0), rx: side(1) }
    }

    /// The address of one context of the endpoint called `name`.
    pub fn resolve(&self, name: &[u8], context: u8) -> Result<fi_addr_t> {
        // The provider takes the length from the format, or from a terminator.
        let mut padded = [0u64; MAX_NAME / 8 + 1];
        let (av, bits, mut address) = (self.parts.av.as_ptr(), self.parts.context_bits, 0);
        let inserted = name.len() <= MAX_NAME && u32::from(context) >> bits == 0 && {
            // SAFETY: the name fits, the vector is open, and it reads one address and writes one.
            unsafe {
                ptr::copy_nonoverlapping(name.as_ptr(), padded.as_mut_ptr().cast(), name.len());
                call!(av => ops.insert(av, padded.as_ptr().cast(), 1, &mut address, 0, null_mut())) == 1
            }
        };
        // As `fi_rx_addr`.
        let address = address | u64::from(context).unbounded_shl(64 - bits);
        inserted
            .then_some(address)
            .ok_or_else(|| Error::new(ErrorKind::Transport, "libfabric refuses the peer's address"))
    }

    fn scratch(&self, slot: usize) -> *mut c_void {
        assert!(slot < SLOTS);
        self.context.arena.as_ptr().wrapping_add(2 * BUFFERS * self.buffer_bytes() + slot * SCRATCH).cast()
    }

    fn buffer(&self, slot: usize) -> *mut u8 {
        assert!(slot < 2 * BUFFERS);
        self.context.arena.as_ptr().wrapping_add(slot * self.buffer_bytes())
    }

    pub fn buffer_bytes(&self) -> usize {
        self.context.buffer_bytes
    }

    fn buffer_descriptor(&self) -> *mut c_void {
        self.context.mr.as_ref().map_or(null_mut(), Mr::descriptor)
    }

    /// Gives the provider a receive buffer.
    ///
    /// # Safety
    /// The provider does not have it, and nothing refers to its bytes.
    pub unsafe fn receive(&self, buffer: usize) -> Result<bool> {
        let (start, descriptor, anyone) = (self.buffer(buffer).cast(), self.buffer_descriptor(), u64::MAX);
        // SAFETY: the caller's promise, and the arena outlives the endpoint.
        taken("receive", unsafe {
            call!(self.rx => msg.recv(self.rx, start, self.buffer_bytes(), descriptor, anyone, self.scratch(buffer)))
        })
    }

    /// The bytes that [`Done::Received`] reported.
    ///
    /// # Safety
    /// The buffer has not been given to the provider since.
    pub unsafe fn received(&self, buffer: usize, len: usize) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.buffer(buffer), len.min(self.buffer_bytes())) }
    }

    /// Sends as many bytes of a send buffer as `fill` returns.
    ///
    /// # Safety
    /// The provider does not have that buffer.
    pub unsafe fn send(&self, peer: fi_addr_t, buffer: usize, fill: impl FnOnce(&mut [u8]) -> usize) -> Result<bool> {
        let (start, context) = (self.buffer(BUFFERS + buffer), self.scratch(BUFFERS + buffer));
        // SAFETY: the caller's promise.
        let len = fill(unsafe { std::slice::from_raw_parts_mut(start, self.buffer_bytes()) });
        let (iov, mut descriptor) = (iovec { iov_base: start.cast(), iov_len: len }, self.buffer_descriptor());
        let message = fi_msg { msg_iov: &iov, desc: &mut descriptor, iov_count: 1, addr: peer, context, data: 0 };
        // SAFETY: the arena outlives the endpoint, and without `FI_ASYNC_IOV` the rest is read during the call.
        taken("send", unsafe { call!(self.tx => msg.sendmsg(self.tx, &message, FI_COMPLETION.into())) })
    }

    /// # Safety
    /// The segments are within the provider's limits, and their local memory stays until the completion or the fence.
    #[inline]
    pub unsafe fn transfer(&self, peer: fi_addr_t, transfer: &Transfer<'_>) -> Result<bool> {
        let local = vectors(transfer.segments);
        let (mut remote, mut ranges) = ([fi_rma_iov { addr: 0, len: 0, key: transfer.remote.0 }; MAX_SEGMENTS], 0);
        for segment in transfer.segments {
            let address = segment.remote.wrapping_add(transfer.remote.1);
            if ranges == 0 || remote[ranges - 1].addr.wrapping_add(remote[ranges - 1].len as u64) != address {
                remote[ranges].addr = address;
                ranges += 1;
            }
            remote[ranges - 1].len += segment.len;
        }
        let (flags, data) = match transfer.kind {
            Kind::Read => (0, 0),
            Kind::DeliveredWrite => (FI_DELIVERY_COMPLETE, 0),
            Kind::CountedWrite(data) => (FI_REMOTE_CQ_DATA, data),
        };
        let (flags, mut descriptors) = ((flags | FI_COMPLETION).into(), [transfer.descriptor; MAX_SEGMENTS]);
        let message = fi_msg_rma {
            msg_iov: local.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: transfer.segments.len(),
            addr: peer,
            rma_iov: remote.as_ptr(),
            rma_iov_count: ranges,
            context: self.scratch(2 * BUFFERS + transfer.number),
            data: data.into(),
        };
        // SAFETY: the caller's promise, and the arrays are read during the call.
        unsafe {
            match transfer.kind {
                Kind::Read => taken("read", call!(self.tx => rma.readmsg(self.tx, &message, flags))),
                _ => taken("write", call!(self.tx => rma.writemsg(self.tx, &message, flags))),
            }
        }
    }

    /// Has the peer's message with `tag` land in `segments`. It completes as the read with that number.
    ///
    /// # Safety
    /// As [`Port::transfer`], on a provider that needs no descriptors.
    pub unsafe fn expect(&self, number: usize, tag: u64, segments: &[Segment]) -> Result<bool> {
        let (local, count, context) = (vectors(segments), segments.len(), self.scratch(2 * BUFFERS + number));
        // SAFETY: the caller's promise, and the array is read during the call.
        taken("receive", unsafe {
            call!(self.rx => tagged.recvv(self.rx, local.as_ptr(), null_mut(), count, u64::MAX, tag, 0, context))
        })
    }

    /// Sends `segments` to where the peer [expects](Port::expect) them.
    ///
    /// # Safety
    /// As [`Port::expect`], on a provider that needs no scratch space either.
    pub unsafe fn supply(&self, peer: fi_addr_t, tag: u64, segments: &[Segment]) -> Result<bool> {
        let (local, iov_count) = (vectors(segments), segments.len());
        // Without scratch space, a context is only handed back.
        let context = ptr::without_provenance_mut(segments.iter().map(|segment| segment.len).sum());
        let message =
            fi_msg_tagged { msg_iov: local.as_ptr(), iov_count, addr: peer, tag, context, ..Default::default() };
        // SAFETY: as in `expect`.
        taken("send", unsafe { call!(self.tx => tagged.sendmsg(self.tx, &message, FI_COMPLETION.into())) })
    }

    /// Lets the provider make progress, and gives `each` up to [`BATCH`] completions. Returns how many there were.
    ///
    /// Any failure is the link's: keys and ranges were checked before, and an entry does not say whose fault it was.
    #[inline]
    pub fn reap(&self, mut each: impl FnMut(Done) -> Result<()>) -> Result<usize> {
        let (cq, mut entries) = (self.context.cq.as_ptr(), [MaybeUninit::<fi_cq_data_entry>::uninit(); BATCH]);
        // SAFETY: the queue is open, and has this format.
        let count = unsafe { call!(cq => ops.read(cq, entries.as_mut_ptr().cast(), BATCH)) };
        if count == -(FI_EAVAIL as isize) {
            return self.read_error().map(|()| 0);
        }
        if count == -libc::EINTR as isize || !taken("read completions", count)? {
            return Ok(0);
        }
        for entry in &entries[..count as usize] {
            // SAFETY: the provider wrote that many.
            let entry = unsafe { entry.assume_init_ref() };
            let slot = entry.op_context.addr().wrapping_sub(self.scratch(0).addr()) / SCRATCH;
            let has = |flag: u32| entry.flags & u64::from(flag) != 0;
            each(match slot {
                _ if has(FI_REMOTE_WRITE) => Done::Landed(entry.data as u32),
                _ if has(FI_TAGGED) && has(FI_SEND) => Done::Supplied(entry.op_context.addr()),
                ..BUFFERS => Done::Received(slot, entry.len),
                _ if slot < 2 * BUFFERS => Done::Sent(slot - BUFFERS),
                _ if slot < SLOTS => Done::Transferred(slot - 2 * BUFFERS, entry.len),
                _ => continue,
            })?;
        }
        Ok(count as usize)
    }

    /// Takes the error entry that waits, if one still does.
    #[cold]
    fn read_error(&self) -> Result<()> {
        let (cq, mut entry, mut text) = (self.context.cq.as_ptr(), fi_cq_err_entry::default(), [0; 256]);
        // SAFETY: the queue is open, and writes the entry of the version that we asked for. It lends the entry's data
        // until the next read, and returns a string or null, which is in `text` or its own.
        let detail = unsafe {
            if !taken("read an error", call!(cq => ops.readerr(cq, &mut entry, 0)))? {
                return Ok(());
            }
            let detail =
                call!(cq => ops.strerror(cq, entry.prov_errno, entry.err_data, text.as_mut_ptr(), text.len() - 1));
            detail.as_ref().map(|detail| CStr::from_ptr(detail).to_string_lossy()).unwrap_or_default()
        };
        Err(failure(&format!("finish an operation ({detail})"), entry.err))
    }

    /// Whether the wait object may be slept on. It is `None` if the provider cannot say.
    pub fn may_sleep(&self) -> Option<bool> {
        if let Some(set) = self.context.set.as_ref().map(Fid::as_ptr) {
            // SAFETY: the set is open.
            return Some(unsafe { call!(set => ops.wait(set, 0)) } == -libc::ETIMEDOUT);
        }
        let (fabric, mut cq) = (self.parts.realm.fabric.as_ptr(), self.context.cq.fid());
        // SAFETY: both are open.
        let status = unsafe { call!(fabric => ops.trywait(fabric, &mut cq, 1)) };
        (status == 0 || status == -libc::EAGAIN).then_some(status == 0)
    }

    /// Runs `look` on the region by which this endpoint knows `window`, which it holds unless that is shared.
    pub fn region<T>(&self, window: &Window, look: impl FnOnce(&Mr) -> T) -> Result<T> {
        if let Some(shared) = window.shared() {
            return Ok(look(&shared));
        }
        Ok(look(match lock(&self.parts.regions).entry(window.key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(window.register(&self.parts.realm, Some(&self.parts.handle))?),
        }))
    }

    /// Closes this endpoint's own region for the window with that key, if it has one.
    pub fn forget(&self, key: u64) {
        lock(&self.parts.regions).remove(&key);
    }
}

/// The local side of `segments`.
#[inline]
fn vectors(segments: &[Segment]) -> [iovec; MAX_SEGMENTS] {
    let mut vectors = [iovec { iov_base: null_mut(), iov_len: 0 }; MAX_SEGMENTS];
    for (index, segment) in segments.iter().enumerate() {
        vectors[index] = iovec { iov_base: ptr::with_exposed_provenance_mut(segment.local), iov_len: segment.len };
    }
    vectors
}

#[inline]
fn taken(action: &str, status: isize) -> Result<bool> {
    if status == -libc::EAGAIN as isize { Ok(false) } else { check(action, status as c_int).map(|()| true) }
}
