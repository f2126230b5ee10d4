//! The send side of one queue pair: work into chains of requests, and completions back into work.
//!
//! Each has a completion queue of its own, as deep as its send queue. So none can overrun, even when a failure flushes
//! every request, and a stuck peer holds nothing that another needs.

use crate::{
    completions::{BATCH, Channel, Cq},
    key::{self, Key},
    library::{check, name_of, zeroed},
    port::Port,
    qp::Qp,
    receiver::{Incoming, MAX_SEND, Receiver},
    transport,
};
use farside_verbs_core::{AtomicOp, Completion, Error, Events, Fault, Op, Result, Work};
use rdma_sys::{
    atomic_t, ibv_post_send, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc, ibv_wc_status as Status, ibv_wr_opcode,
    rdma_t,
};
use std::{ptr, sync::Arc};

/// The most requests behind one doorbell.
const CHAIN: usize = 64;
/// The slots, of [`MAX_SEND`] bytes each, for sends too long to go inline and for the results of atomics.
const SLOTS: usize = 64;
const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;

pub struct Sender {
    // These are dropped in this order.
    pub qp: Qp,
    pub cq: Cq,
    ledger: Ledger,
}

/// What is in flight. A request's id is its place in the count of all that were posted.
struct Ledger {
    /// A ring, of a power of two.
    entries: Box<[Entry]>,
    depth: usize,
    posted: usize,
    retired: usize,
    /// Made when first needed, since most links never do.
    slots: Option<Key>,
    slots_taken: usize,
    slots_freed: usize,
    /// Why the link can carry no more.
    broken: Option<Error>,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    id: u64,
    /// `Ledger::slots_taken`, with this request's own.
    slots_taken: usize,
    is_atomic: bool,
    /// A write of several packets, some of which may land before one is refused.
    is_divisible: bool,
}

/// Room to build requests in, which the senders of one owner share.
pub struct Chain {
    requests: Box<[ibv_send_wr; CHAIN]>,
    pieces: Vec<ibv_sge>,
}

// SAFETY: its pointers mean something only during one post.
unsafe impl Send for Chain {}

impl Chain {
    pub fn new(port: &Port) -> Self {
        let requests = Box::new(std::array::from_fn(|_| zeroed()));
        Self { requests, pieces: Vec::with_capacity(CHAIN * port.segments()) }
    }
}

impl Sender {
    /// A queue pair for `depth` requests of `segments` pieces each.
    ///
    /// # Safety
    /// It is dropped before `receiver`.
    pub unsafe fn new(
        port: &Arc<Port>,
        channel: &Arc<Channel>,
        receiver: &Receiver,
        (depth, segments): (usize, usize),
    ) -> Result<Self> {
        let cq = Cq::new(channel, depth)?;
        // SAFETY: the order of the fields, and the caller's promise.
        let qp = unsafe { Qp::new(port, (&cq, receiver), (depth, segments), &channel.alarm)? };
        let entries = vec![Entry::default(); depth.next_power_of_two()].into();
        let ledger =
            Ledger { entries, depth, posted: 0, retired: 0, slots: None, slots_taken: 0, slots_freed: 0, broken: None };
        Ok(Self { qp, cq, ledger })
    }

    /// Whether polling it can find anything.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.ledger.posted != self.ledger.retired
    }

    /// Why it can carry no more, if so.
    #[inline]
    pub fn broken(&self) -> Option<&Error> {
        self.ledger.broken.as_ref()
    }

    /// As [`Queue::post`](farside_verbs_core::Queue::post), with one doorbell.
    ///
    /// # Safety
    /// The same, and no work has more segments than the queue pair was made for, or sends more than [`MAX_SEND`].
    pub unsafe fn post(&mut self, chain: &mut Chain, work: &[Work]) -> Result<usize> {
        let Self { qp, ledger, .. } = self;
        if let Some(error) = &ledger.broken {
            return Err(error.clone());
        }
        let work = &work[..work.len().min(CHAIN).min(ledger.depth - (ledger.posted - ledger.retired))];
        chain.pieces.clear();
        let (first, mut count) = (chain.requests.as_mut_ptr(), 0);
        for work in work {
            // SAFETY: `count` is below `CHAIN`, and the caller vouches for the work.
            unsafe {
                let request = &mut *first.add(count);
                if !ledger.build(qp, work, ledger.posted + count, request, &mut chain.pieces)? {
                    break;
                }
                request.next = first.add(count + 1);
            }
            count += 1;
        }
        if count == 0 {
            return Ok(0);
        }
        let mut refused = first;
        // SAFETY: the chain is whole, its pieces have not moved, and the caller keeps the memory that they name.
        let outcome = unsafe {
            // Even if it is not the last that was offered: unsignalled work holds its place until a completion follows.
            let last = &mut *first.add(count - 1);
            (last.next, last.send_flags) = (ptr::null_mut(), last.send_flags | SIGNALLED);
            check(ibv_post_send(qp.as_ptr(), first, &mut refused))
        };
        if let Err(cause) = outcome {
            // A failed doorbell names no request, and any may be live. Closing the link accounts for them all.
            let error = transport(format!("{} refused work: {cause}", qp.port.name));
            ledger.broken = Some(error);
        }
        ledger.posted += count;
        Ok(count)
    }

    /// Reports some of the work that has ended, and returns how many completions it took.
    #[inline]
    pub fn poll(&mut self, events: &mut Events) -> usize {
        let Self { qp, cq, ledger } = self;
        cq.poll(|completion| ledger.complete(&qp.port, completion, events)).unwrap_or_else(|| {
            ledger.broken.get_or_insert_with(|| transport(format!("a completion queue of {} failed", qp.port.name)));
            0
        })
    }

    /// Fences and destroys the queue pair. Gives `take` everything that the peer may have seen complete, and returns
    /// the work that had ended.
    pub fn close(mut self, receiver: &mut Receiver, mut take: impl FnMut(u32, Incoming<'_>)) -> Vec<Completion> {
        let mut events = Events::default();
        if self.qp.port.device.check_process().is_ok() {
            self.qp.stop();
            while self.poll(&mut events) == BATCH {}
            receiver.drain(&mut take);
            // Soft-RoCE may finish one more packet, up to the moment that the queue pair is destroyed.
            drop(self);
            receiver.drain(&mut take);
        }
        events.completions
    }
}

impl Ledger {
    /// Fills in `request`, the one with that `number`. Returns false if it must wait for a slot.
    ///
    /// # Safety
    /// As [`Sender::post`]. `pieces` has room for the work's segments.
    #[inline]
    unsafe fn build(
        &mut self,
        qp: &Qp,
        work: &Work,
        number: usize,
        request: &mut ibv_send_wr,
        pieces: &mut Vec<ibv_sge>,
    ) -> Result<bool> {
        // SAFETY: the caller's promise. The key is asked for only of work that is not a send.
        let (segments, rkey) = unsafe { (work.segments(), || work.remote().key as u32) };
        let (start, remote_addr) = (pieces.len(), segments[0].remote);
        assert!(segments.len() <= pieces.capacity() - start, "work has more segments than the device takes");
        let mut entry = Entry { id: work.id, ..Entry::default() };
        let mut flags = if work.signalled { SIGNALLED } else { 0 };
        request.opcode = match work.op {
            Op::Write | Op::WriteImmediate(_) | Op::Read => {
                let inline = work.op != Op::Read && work.bytes <= qp.inline && key::is_host(work.local_key);
                let local_key = if inline { 0 } else { work.local_key };
                flags |= if inline { INLINE } else { 0 };
                pieces.extend(segments.iter().map(|segment| key::piece(local_key, segment.local, segment.len)));
                request.wr.rdma = rdma_t { remote_addr, rkey: rkey() };
                entry.is_divisible = work.op != Op::Read && work.bytes > qp.mtu.map_or(0, usize::from);
                match work.op {
                    Op::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
                    Op::WriteImmediate(value) => {
                        request.imm_data_invalidated_rkey_union.imm_data = value.to_be();
                        ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM
                    }
                    _ => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                }
            }
            // A reliable connection keeps order and stops at a failure, so every send is chained.
            Op::Send { .. } if work.bytes <= qp.inline => {
                flags |= INLINE;
                pieces.push(key::piece(0, segments[0].local, work.bytes));
                ibv_wr_opcode::IBV_WR_SEND
            }
            Op::Send { .. } => {
                let Some((slots, offset)) = self.take_slot(&qp.port)? else { return Ok(false) };
                let source = ptr::with_exposed_provenance(segments[0].local);
                // SAFETY: a send's bytes are valid, and do not change.
                slots.memory.write(offset, unsafe { std::slice::from_raw_parts(source, work.bytes) })?;
                pieces.push(slots.piece(offset, work.bytes));
                ibv_wr_opcode::IBV_WR_SEND
            }
            Op::Atomic(atomic) => {
                let Some((slots, offset)) = self.take_slot(&qp.port)? else { return Ok(false) };
                pieces.push(slots.piece(offset, size_of::<u64>()));
                // Its value needs a completion of its own.
                (flags, entry.is_atomic) = (SIGNALLED, true);
                let (opcode, compare_add, swap) = match atomic.op {
                    AtomicOp::CompareSwap { expected } => {
                        (ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP, expected, atomic.operand)
                    }
                    _ => (ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, atomic.operand, 0),
                };
                request.wr.atomic = atomic_t { remote_addr, compare_add, swap, rkey: rkey() };
                opcode
            }
        };
        if work.bytes == 0 {
            // Some devices take a piece of length 0 for one of 2 GiB.
            pieces.truncate(start);
        }
        (request.wr_id, request.send_flags) = (number as u64, flags);
        (request.sg_list, request.num_sge) = (pieces.as_mut_ptr().wrapping_add(start), (pieces.len() - start) as i32);
        let mask = self.entries.len() - 1;
        self.entries[number & mask] = Entry { slots_taken: self.slots_taken, ..entry };
        Ok(true)
    }

    /// The slots, and the offset of the next, unless all are in use.
    fn take_slot(&mut self, port: &Arc<Port>) -> Result<Option<(&Key, usize)>> {
        if self.slots_taken - self.slots_freed == SLOTS {
            return Ok(None);
        }
        let slots = match &mut self.slots {
            Some(slots) => slots,
            none => none.insert(Key::private(port, SLOTS * MAX_SEND)?),
        };
        self.slots_taken += 1;
        Ok(Some((slots, (self.slots_taken - 1) % SLOTS * MAX_SEND)))
    }

    #[inline]
    fn complete(&mut self, port: &Port, completion: &ibv_wc, events: &mut Events) {
        // All that follows a failure is flushed, and closing the link accounts for it.
        if self.broken.is_some() {
            return;
        }
        let number = completion.wr_id as usize;
        let entry = self.entries[number & (self.entries.len() - 1)];
        if completion.status != Status::IBV_WC_SUCCESS {
            return self.fail(port, entry, completion, events);
        }
        let mut old = [0; 8];
        if let Some(slots) = self.slots.as_ref().filter(|_| entry.is_atomic) {
            let offset = (entry.slots_taken - 1) % SLOTS * MAX_SEND;
            slots.memory.read(offset, &mut old).expect("a slot is within its memory");
        }
        (self.retired, self.slots_freed) = (number + 1, entry.slots_taken);
        events.complete(entry.id, Ok(u64::from_ne_bytes(old)));
    }

    #[cold]
    fn fail(&mut self, port: &Port, entry: Entry, completion: &ibv_wc, events: &mut Events) {
        let why = name_of(port.device.library.ibv_wc_status_str, completion.status);
        let fault = match completion.status {
            Status::IBV_WC_REM_ACCESS_ERR if entry.is_divisible => Fault::Revoked,
            Status::IBV_WC_REM_ACCESS_ERR => Fault::Refused,
            Status::IBV_WC_LOC_LEN_ERR
            | Status::IBV_WC_LOC_PROT_ERR
            | Status::IBV_WC_REM_INV_REQ_ERR
            | Status::IBV_WC_REM_OP_ERR => Fault::Failed(why),
            _ => Fault::Flushed,
        };
        // The owner names a flush's cause from `broken`.
        if fault != Fault::Flushed {
            events.complete(entry.id, Err(fault));
        }
        let remedy = match completion.status {
            Status::IBV_WC_RETRY_EXC_ERR => "; the peer's port does not answer, so check the network between them",
            _ => "",
        };
        let (name, vendor) = (&port.name, completion.vendor_err);
        self.broken = Some(transport(format!("{name} reports {why} (vendor code {vendor:#x}){remedy}")));
    }
}
