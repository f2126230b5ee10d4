//! What one context of an endpoint owns: its completion queue, its wait object and its buffers.

use super::{BUFFERS, SCRATCH, SLOTS};
use crate::{
    endpoint::Handle,
    fid::{Fid, Mr, Realm, call, check},
};
use farside_ofi_sys::*;
use farside_verbs_core::{Memory, MemoryKind, Result};
use rustix::mm::{Advice, madvise};
use std::{
    os::fd::{BorrowedFd, RawFd},
    ptr::null_mut,
    sync::Arc,
};

pub struct Context {
    /// The transmit and receive sides, in a scalable endpoint.
    pub(super) sides: Vec<Handle>,
    pub(super) cq: Fid<fid_cq>,
    /// For `net`, whose `fi_trywait` leaves the wait object readable for ever. Waiting on a set of our own clears it.
    pub(super) set: Option<Fid<fid_wait>>,
    wait: Option<RawFd>,
    pub(super) mr: Option<Mr>,
    /// The buffers, and then the scratch space of each slot. Nothing in it moves.
    pub(super) arena: Memory,
    pub(super) buffer_bytes: usize,
}

impl Context {
    pub fn new(realm: &Realm) -> Result<Self> {
        let (domain, fabric) = (realm.domain.as_ptr(), realm.fabric.as_ptr());
        let mut attributes = fi_wait_attr { wait_obj: FI_WAIT_FD, flags: 0 };
        let open_set = || {
            // SAFETY: the fabric is open.
            Fid::open("open a wait set", |out| unsafe { call!(fabric => ops.wait_open(fabric, &mut attributes, out)) })
        };
        let set = (realm.info.provider() == "net").then(open_set).transpose()?;
        let wait_set = set.as_ref().map_or(null_mut(), Fid::as_ptr);
        let open = |wait_obj| {
            // Room for our own operations, and for the writes of a peer with as many.
            let mut attributes =
                fi_cq_attr { size: 2 * SLOTS, format: FI_CQ_FORMAT_DATA, wait_obj, wait_set, ..Default::default() };
            // SAFETY: the domain is open.
            Fid::open("open a completion queue", |out| unsafe {
                call!(domain => ops.cq_open(domain, &mut attributes, out, null_mut()))
            })
        };
        let waitable = || {
            open(if set.is_some() { FI_WAIT_SET } else { FI_WAIT_FD }).and_then(|cq| {
                let mut fd: RawFd = -1;
                // SAFETY: the queue is open, and its wait object is an `int`.
                let status = unsafe { call!(cq.fid() => ops.control(cq.fid(), FI_GETWAIT as _, (&raw mut fd).cast())) };
                check("get a wait object", status).map(|()| (cq, Some(fd)))
            })
        };
        // On the `efa` fabric, `fi_trywait` does not arm the device again.
        let waitable = (realm.info.fabric_name() != "efa").then(waitable).and_then(Result::ok);
        let (cq, wait) = waitable.map_or_else(|| open(FI_WAIT_NONE).map(|cq| (cq, None)), Ok)?;
        let buffer_bytes = realm.info.tuning().buffer_bytes;
        let arena = Memory::private(2 * BUFFERS * buffer_bytes + SLOTS * SCRATCH)?;
        // SAFETY: the range is ours, and the advice changes no contents. With it, buffers cost only what is used of them.
        let _ = unsafe { madvise(arena.as_ptr().cast(), arena.len(), Advice::LinuxNoHugepage) };
        Ok(Self { sides: Vec::new(), cq, set, wait, mr: None, arena, buffer_bytes })
    }

    /// Joins a normal endpoint, or becomes the context with that index of a scalable one.
    pub fn attach(&mut self, endpoint: &Handle, index: Option<usize>) -> Result<()> {
        let Some(index) = index else { return endpoint.bind(&self.cq, FI_TRANSMIT | FI_RECV) };
        let parent = endpoint.as_ptr();
        for direction in [FI_TRANSMIT, FI_RECV] {
            // SAFETY: the endpoint is scalable and has that index. Null attributes stand for its own.
            let side = Fid::open("open a context", |out| unsafe {
                if direction == FI_TRANSMIT {
                    call!(parent => ops.tx_ctx(parent, index as _, null_mut(), out, null_mut()))
                } else {
                    call!(parent => ops.rx_ctx(parent, index as _, null_mut(), out, null_mut()))
                }
            })?;
            side.bind(&self.cq, direction).and_then(|()| side.enable())?;
            self.sides.push(side);
        }
        Ok(())
    }

    pub fn detach(&mut self) -> Result<()> {
        self.sides.iter_mut().try_for_each(Fid::close)
    }

    /// Registers the buffers, if the provider needs that.
    pub fn register(&mut self, realm: &Arc<Realm>, endpoint: &Handle) -> Result<()> {
        if realm.info.needs(FI_MR_LOCAL) {
            let place = (self.arena.address(), 2 * BUFFERS * self.buffer_bytes);
            // SAFETY: the arena outlives the region.
            self.mr = Some(unsafe { Mr::new(realm, place, MemoryKind::Host, FI_SEND | FI_RECV, Some(endpoint)) }?);
        }
        Ok(())
    }

    pub fn deregister(&mut self) {
        self.mr = None;
    }

    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it stays open with the completion queue.
        self.wait.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }
}
