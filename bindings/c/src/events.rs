//! What an engine hears from its peers.

use crate::{
    arguments::{given, lend, nothing_yet, offer, put, seconds},
    engine::farside_engine,
    peer::farside_peer,
    status::{c_text, farside_status, guard, quietly},
};
use farside::{Counter, Notification, Payload, PeerEvent};
use std::{
    ffi::{CString, c_char, c_void},
    mem::MaybeUninit,
    ptr,
};

/// Word from a peer. If it came with a write, all of that write is in our memory; if with a read, the source is free.
pub struct farside_notification {
    peer: farside_peer,
    payload: Payload,
    immediate: Option<u32>,
}

/// Fires once its arrivals have come.
pub struct farside_counter(pub(crate) Counter);

/// A peer joined or was lost, whichever side dialled.
pub struct farside_peer_event {
    peer: farside_peer,
    loss: Option<CString>,
}

impl From<Notification> for farside_notification {
    fn from(Notification { peer, payload, immediate }: Notification) -> Self {
        Self { peer: farside_peer(peer), payload, immediate }
    }
}

/// The next notification from any peer, or FARSIDE_TIMEOUT.
#[unsafe(no_mangle)]
pub extern "C" fn farside_next_notification(
    engine: Option<&farside_engine>,
    timeout: f64,
    out: Option<&mut MaybeUninit<*mut farside_notification>>,
) -> farside_status {
    guard(|| {
        put(out, || {
            let note = given(engine, "engine")?.engine.next_notification(seconds(timeout)?)?;
            note.map(Into::into).ok_or_else(|| nothing_yet("no notification has come"))
        })
    })
}

/// The sender, which can be answered and transferred with. It lasts as long as the notification.
#[unsafe(no_mangle)]
pub extern "C" fn farside_notification_peer(note: Option<&farside_notification>) -> *const farside_peer {
    quietly(note, |note| ptr::from_ref(&note.peer))
}

/// Its `*len` bytes, which last as long as the notification.
#[unsafe(no_mangle)]
pub extern "C" fn farside_notification_payload(
    note: Option<&farside_notification>,
    len: Option<&mut MaybeUninit<usize>>,
) -> *const c_void {
    lend(note.map(|note| &note.payload[..]), len)
}

/// Whether it is an immediate. If so `value` gets that, unless it is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn farside_notification_immediate(
    note: Option<&farside_notification>,
    value: Option<&mut MaybeUninit<u32>>,
) -> bool {
    note.and_then(|note| note.immediate).map(|immediate| offer(value, immediate)).is_some()
}

/// Frees it.
#[unsafe(no_mangle)]
pub extern "C" fn farside_notification_free(note: Option<Box<farside_notification>>) {
    quietly(note, drop);
}

/// A counter that fires after `expected` notices of FARSIDE_NOTICE_COUNT with `id`, from any peers and in any order.
/// Arrivals that came early count, and any beyond go to the id's next counter.
#[unsafe(no_mangle)]
pub extern "C" fn farside_engine_counter(
    engine: Option<&farside_engine>,
    id: u32,
    expected: u64,
    out: Option<&mut MaybeUninit<*mut farside_counter>>,
) -> farside_status {
    guard(|| put(out, || given(engine, "engine")?.engine.counter(id, expected).map(farside_counter)))
}

/// Waits until it fires, or gives FARSIDE_TIMEOUT.
#[unsafe(no_mangle)]
pub extern "C" fn farside_counter_wait(counter: Option<&farside_counter>, timeout: f64) -> farside_status {
    guard(|| given(counter, "counter")?.0.wait(seconds(timeout)?))
}

/// How many of its arrivals have come.
#[unsafe(no_mangle)]
pub extern "C" fn farside_counter_arrived(counter: Option<&farside_counter>) -> u64 {
    quietly(counter, |counter| counter.0.arrived())
}

/// Frees it. If it has not fired, its arrivals are discarded, late ones too; give the next counter another id.
#[unsafe(no_mangle)]
pub extern "C" fn farside_counter_free(counter: Option<Box<farside_counter>>) {
    quietly(counter, drop);
}

/// The next peer to join or be lost, or FARSIDE_TIMEOUT. The latest 4096 events are kept.
#[unsafe(no_mangle)]
pub extern "C" fn farside_next_peer_event(
    engine: Option<&farside_engine>,
    timeout: f64,
    out: Option<&mut MaybeUninit<*mut farside_peer_event>>,
) -> farside_status {
    guard(|| {
        put(out, || {
            let (peer, loss) = match given(engine, "engine")?.engine.next_peer_event(seconds(timeout)?)? {
                Some(PeerEvent::Joined(peer)) => (peer, None),
                Some(PeerEvent::Lost(peer, error)) => (peer, Some(c_text(&error.to_string()))),
                None => return Err(nothing_yet("no peer has joined or been lost")),
            };
            Ok(farside_peer_event { peer: farside_peer(peer), loss })
        })
    })
}

/// The peer. It lasts as long as the event.
#[unsafe(no_mangle)]
pub extern "C" fn farside_peer_event_peer(event: Option<&farside_peer_event>) -> *const farside_peer {
    quietly(event, |event| ptr::from_ref(&event.peer))
}

/// Why the peer was lost, as text that lasts as long as the event; or NULL, if it joined.
#[unsafe(no_mangle)]
pub extern "C" fn farside_peer_event_loss(event: Option<&farside_peer_event>) -> *const c_char {
    quietly(event.and_then(|event| event.loss.as_ref()), |loss| loss.as_ptr())
}

/// Frees it.
#[unsafe(no_mangle)]
pub extern "C" fn farside_peer_event_free(event: Option<Box<farside_peer_event>>) {
    quietly(event, drop);
}
