//! A device's asynchronous events. One thread reads them, and tells the queue pairs that they concern.

use crate::{
    device::Device,
    library::{Library, Owned, name_of},
};
use farside_verbs_core::{Error, Result, sync::lock};
use farside_wire::{Bell, Poller, Readiness, spawn};
use rdma_sys::{ibv_async_event, ibv_context, ibv_event_type as Event};
use rustc_hash::FxHashMap;
use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Condvar, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

/// By queue pair number.
type Watches = Mutex<FxHashMap<u32, Arc<Watch>>>;

#[derive(Default)]
pub struct Alarms {
    watches: Arc<Watches>,
    /// Started with the first queue pair.
    reader: Mutex<Option<Reader>>,
}

struct Reader {
    context: Arc<Owned<ibv_context>>,
    stop: Bell,
    thread: JoinHandle<()>,
}

/// Tells the owner of some queue pairs that one has a fault.
pub struct Alarm {
    raised: AtomicBool,
    /// A completion queue, a shared receive queue or the whole device has failed.
    pub wrecked: AtomicBool,
    pub bell: Bell,
}

/// What the device has said of one queue pair.
pub struct Watch {
    alarm: Arc<Alarm>,
    pub fault: OnceLock<&'static str>,
    /// It has failed, and every receive that it took has its completion.
    drained: (Mutex<bool>, Condvar),
}

impl Alarm {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { raised: false.into(), wrecked: false.into(), bell: Bell::new()? }))
    }

    /// Whether a watch may have a new fault.
    #[inline]
    pub fn is_raised(&self) -> bool {
        // Relaxed: a hint, which `take` or the bell makes good.
        self.raised.load(Ordering::Relaxed)
    }

    /// Lowers the alarm, and returns whether it was raised.
    #[inline]
    pub fn take(&self) -> bool {
        // Acquire: pairs with `Watch::fail`, so that the fault is seen.
        self.is_raised() && self.raised.swap(false, Ordering::Acquire)
    }
}

impl Watch {
    fn fail(&self, why: &'static str) {
        self.fault.get_or_init(|| why);
        // Release: pairs with `Alarm::take`.
        self.alarm.raised.store(true, Ordering::Release);
        self.alarm.bell.ring();
    }

    /// Waits for up to `patience` until the queue pair is drained, and returns whether it is.
    pub fn await_drained(&self, patience: Duration) -> bool {
        let (drained, changed) = &self.drained;
        *changed.wait_timeout_while(lock(drained), patience, |done| !*done).unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Alarms {
    /// Starts listening for events of the queue pair with that number on `device`.
    pub fn watch(device: &Device, number: u32, alarm: &Arc<Alarm>) -> Result<Arc<Watch>> {
        let mut reader = lock(&device.alarms.reader);
        if reader.is_none() {
            *reader = Some(Reader::start(device)?);
        }
        let watch = Arc::new(Watch { alarm: alarm.clone(), fault: OnceLock::new(), drained: Default::default() });
        lock(&device.alarms.watches).insert(number, watch.clone());
        Ok(watch)
    }

    /// Call it before the queue pair is destroyed, after which its number may be another's.
    pub fn forget(&self, number: u32) {
        lock(&self.watches).remove(&number);
    }
}

impl Drop for Alarms {
    fn drop(&mut self) {
        match self.reader.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            // A child has no such thread, and the bell is its parent's too.
            Some(reader) if reader.context.is_inherited() => std::mem::forget(reader.thread),
            Some(reader) => {
                reader.stop.ring();
                let _ = reader.thread.join();
            }
            None => {}
        }
    }
}

impl Reader {
    fn start(device: &Device) -> Result<Self> {
        const EVENTS: usize = 0;
        let (library, context, name) = (device.library, device.context.clone(), device.name.clone());
        let (poller, stop, watches) = (Poller::new()?, Bell::new()?, device.alarms.watches.clone());
        // SAFETY: the descriptor is open as long as the context.
        let events = unsafe { BorrowedFd::borrow_raw((*context.as_ptr()).async_fd) };
        rustix::io::ioctl_fionbio(events, true).map_err(|cause| Error::os("watch the device's events", cause))?;
        // Edges: the descriptor of a device that was removed is ready for ever.
        poller.add(events, EVENTS, Readiness::Edges)?;
        poller.add(stop.as_fd(), EVENTS + 1, Readiness::Readable)?;
        let thread = spawn("farside-verbs", move || {
            let mut stopped = false;
            while !stopped {
                while dispatch(library, &context, &name, &watches) {}
                poller.wait(None, |token| stopped |= token != EVENTS);
            }
        })?;
        Ok(Self { context: device.context.clone(), stop, thread })
    }
}

/// Handles one event, and returns whether there was one.
fn dispatch(library: &Library, context: &Owned<ibv_context>, device: &str, watches: &Watches) -> bool {
    let mut event = MaybeUninit::<ibv_async_event>::zeroed();
    let event = event.as_mut_ptr();
    // SAFETY: the context is open, and `event` is valid for the write.
    if unsafe { (library.ibv_get_async_event)(context.as_ptr(), event) } != 0 {
        return false;
    }
    // SAFETY: it is read as a number, because a newer library has kinds that the enumeration lacks.
    let kind = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
    let (what, is) = (name_of(library.ibv_event_type_str, kind), |event: Event| kind == event as u32);
    // SAFETY: it is called only for events of a queue pair, which cannot be destroyed before the acknowledgement.
    let watch = || lock(watches).get(&unsafe { (*(*event).element.qp).qp_num }).cloned();
    if is(Event::IBV_EVENT_QP_LAST_WQE_REACHED) {
        if let Some(watch) = watch() {
            *lock(&watch.drained.0) = true;
            watch.drained.1.notify_all();
        }
    } else if [Event::IBV_EVENT_QP_FATAL, Event::IBV_EVENT_QP_REQ_ERR, Event::IBV_EVENT_QP_ACCESS_ERR]
        .map(is)
        .contains(&true)
    {
        watch().inspect(|watch| watch.fail(what));
    } else if [Event::IBV_EVENT_DEVICE_FATAL, Event::IBV_EVENT_CQ_ERR, Event::IBV_EVENT_SRQ_ERR].map(is).contains(&true)
    {
        tracing::error!(device, event = what, "the device failed");
        for watch in lock(watches).values() {
            // Relaxed: `fail` publishes it.
            watch.alarm.wrecked.store(true, Ordering::Relaxed);
            watch.fail(what);
        }
    } else if is(Event::IBV_EVENT_PORT_ERR) {
        // Links outlive a short outage, and a long one exhausts their retries.
        tracing::warn!(device, "a port went down");
    } else if !is(Event::IBV_EVENT_COMM_EST) {
        tracing::debug!(device, event = what, "the device changed");
    }
    // SAFETY: the event came from the call above, and is acknowledged once.
    unsafe { (library.ibv_ack_async_event)(event) };
    true
}
