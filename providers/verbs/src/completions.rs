//! Completion queues, and sleeping until one of them has something.

use crate::{
    alarms::Alarm,
    device::Device,
    library::{Owned, zeroed},
    memlock,
};
use farside_verbs_core::{Error, Result};
use farside_wire::{Poller, Readiness};
use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_poll_cq, ibv_req_notify_cq, ibv_wc};
use std::{mem::MaybeUninit, os::fd::BorrowedFd, ptr, sync::Arc};

/// The most completions that one poll takes.
pub const BATCH: usize = 32;

/// Room for entries that stand for no request: bnxt_re writes one for each queue pair that fails.
const SPARE: usize = 64;

/// What one owner sleeps on: the events of its completion queues, and its alarm.
pub struct Channel {
    pub poller: Poller,
    pub alarm: Arc<Alarm>,
    raw: Owned<ibv_comp_channel>,
    device: Arc<Device>,
}

pub struct Cq {
    raw: Owned<ibv_cq>,
    /// A completion that arming came across.
    early: Option<ibv_wc>,
    _channel: Arc<Channel>,
}

impl Channel {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        device.check_process()?;
        let (library, poller, alarm) = (device.library, Poller::new()?, Alarm::new()?);
        let failed = |cause| Error::os(format_args!("create a completion channel on {}", device.name), cause);
        // SAFETY: the context is open, and the channel holds the device.
        let raw = unsafe {
            Owned::new((library.ibv_create_comp_channel)(device.context.as_ptr()), library.ibv_destroy_comp_channel)
        };
        let raw = raw.map_err(failed)?;
        // SAFETY: the descriptor is open as long as the channel.
        let fd = unsafe { BorrowedFd::borrow_raw((*raw.as_ptr()).fd) };
        rustix::io::ioctl_fionbio(fd, true).map_err(|cause| failed(cause.into()))?;
        poller.add(fd, 0, Readiness::Readable)?;
        poller.add(&alarm.bell, 0, Readiness::Readable)?;
        Ok(Arc::new(Self { poller, alarm, raw, device: device.clone() }))
    }

    /// Forgets past wake-ups, and returns whether the alarm lets the owner sleep. Arm the queues afterwards.
    pub fn reset(&self) -> bool {
        let (library, mut cq, mut context) = (self.device.library, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is open. Only its owner destroys its queues, so `cq` is alive until it is acknowledged.
        unsafe {
            while (library.ibv_get_cq_event)(self.raw.as_ptr(), &mut cq, &mut context) == 0 {
                (library.ibv_ack_cq_events)(cq, 1);
            }
        }
        self.alarm.bell.silence();
        !self.alarm.is_raised()
    }
}

impl Cq {
    /// A queue for `entries` completions. Its user must never have more work than that unretired.
    pub fn new(channel: &Arc<Channel>, entries: usize) -> Result<Self> {
        let (device, library) = (&channel.device, channel.device.library);
        let entries = (entries + SPARE).min(device.limits.max_cqe as usize);
        // SAFETY: the context and the channel are open, and the queue holds them.
        let raw = unsafe {
            let (context, events) = (device.context.as_ptr(), channel.raw.as_ptr());
            let cq = (library.ibv_create_cq)(context, entries as i32, ptr::null_mut(), events, 0);
            Owned::new(cq, library.ibv_destroy_cq)
        };
        let action = format_args!("create a completion queue on {}", device.name);
        let raw = raw.map_err(|cause| memlock::explain(action, 128 * entries, cause))?;
        Ok(Self { raw, early: None, _channel: channel.clone() })
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    /// Gives up to [`BATCH`] completions to `take`, and returns how many; `None` if the queue has failed.
    #[inline]
    pub fn poll(&mut self, mut take: impl FnMut(&ibv_wc)) -> Option<usize> {
        let early = self.early.take().map(|completion| take(&completion)).map_or(0, |()| 1);
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        // SAFETY: the queue is alive, and there is room for that many.
        let count = unsafe { ibv_poll_cq(self.as_ptr(), (BATCH - early) as i32, batch.as_mut_ptr().cast()) };
        let count = usize::try_from(count).ok()?;
        for completion in &batch[..count] {
            // SAFETY: the driver wrote it. Callers read only the fields that its status and opcode make valid.
            take(unsafe { &*completion.as_ptr() });
        }
        Some(early + count)
    }

    /// Asks for an event at the next completion, and returns whether the owner may sleep until then.
    pub fn arm(&mut self) -> bool {
        if self.early.is_some() {
            return false;
        }
        let mut completion = zeroed();
        // SAFETY: the queue is alive, and there is room for one. What came before the request raises no event.
        let (armed, found) =
            unsafe { (ibv_req_notify_cq(self.as_ptr(), 0) == 0, ibv_poll_cq(self.as_ptr(), 1, &mut completion)) };
        self.early = (found == 1).then_some(completion);
        armed && found == 0
    }
}
