//! Reads and writes that travel as messages, where the provider is software and each operation costs microseconds.
//!
//! A message starts with a list of pieces. Small blocks follow it, or come back in one answer, and Farside copies
//! them itself. It does so only within calls on the endpoint and only in lent windows, so the fence covers that too.

use super::{loans::Holds, violation};
use crate::{port::MAX_SEGMENTS, window::Window};
use bytemuck::{Pod, Zeroable};
use farside_verbs_core::{
    Result, Segment, Work,
    copy::{self, Block, Destination},
};
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, ptr};

/// How a parcel's bytes move.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// They follow the list.
    Put,
    /// They come back in one message.
    Get,
    /// Those of each flight come back in a message with its number for a tag, straight into place.
    Stream,
}

/// What the header of a parcel says.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Label {
    pub way: Way,
    /// The target's window.
    pub key: u64,
    pieces: u16,
    bulk: bool,
    /// The length of a send that is chained to its last write, and ends its message.
    rider: Option<u16>,
}

impl Label {
    /// The parcel in `payload`, and the send after it.
    pub fn split(self, payload: &[u8]) -> Result<(&[u8], Option<&[u8]>)> {
        let Some(len) = self.rider else { return Ok((payload, None)) };
        let start = payload.len().checked_sub(len.into()).ok_or_else(|| violation("a truncated send"))?;
        Ok((&payload[..start], Some(&payload[start..])))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Piece {
    offset: u64,
    len: u32,
    flight: u32,
}

/// Work of one kind on one window, at the initiator.
pub struct Parcel {
    pub label: Label,
    pieces: Vec<Piece>,
    /// The local side of each piece.
    places: Vec<Segment>,
    /// The flight of the send that ends it, whose bytes are the last of `places`.
    rider: Option<usize>,
    /// What is left of a message.
    room: usize,
}

impl Parcel {
    pub fn new(way: Way, key: u64, bulk: bool, room: usize) -> Self {
        let label = Label { way, key, pieces: 0, bulk, rider: None };
        Self { label, pieces: Vec::new(), places: Vec::new(), rider: None, room }
    }

    fn cost(&self, work: &Work) -> usize {
        work.segments.len() * size_of::<Piece>() + if self.label.way == Way::Stream { 0 } else { work.bytes }
    }

    pub fn has_room(&self, work: &Work) -> bool {
        self.cost(work) <= self.room
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// # Safety
    /// `work` stays unretired for as long as the parcel is used.
    pub unsafe fn add(&mut self, work: &Work, flight: usize) {
        // SAFETY: the caller's promise.
        let (segments, flight) = (unsafe { work.segments() }, flight as u32);
        self.pieces.extend(segments.iter().map(|one| Piece { offset: one.remote, len: one.len as u32, flight }));
        self.places.extend_from_slice(segments);
        self.label.pieces += segments.len() as u16;
        self.room -= self.cost(work);
    }

    /// Ends a [`Way::Put`] with `send`.
    ///
    /// # Safety
    /// As [`Parcel::add`].
    pub unsafe fn end_with(&mut self, send: &Work, flight: usize) {
        // SAFETY: the caller's promise.
        self.places.extend_from_slice(unsafe { send.segments() });
        (self.rider, self.label.rider) = (Some(flight), Some(send.bytes as u16));
    }

    pub fn flights(&self) -> impl Iterator<Item = usize> {
        self.pieces.chunk_by(|a, b| a.flight == b.flight).map(|pieces| pieces[0].flight as usize).chain(self.rider)
    }

    /// Writes the payload of its message, and returns the length.
    pub fn write(&self, buffer: &mut [u8]) -> usize {
        let (list, data) = buffer.split_at_mut(size_of_val(&self.pieces[..]));
        list.copy_from_slice(bytemuck::cast_slice(&self.pieces));
        // SAFETY: the work is unretired.
        list.len() + if self.label.way == Way::Put { unsafe { gather(&self.places, data) } } else { 0 }
    }

    /// Puts the answer to a [`Way::Get`] in place.
    pub fn fill(&self, data: &[u8]) -> Result<()> {
        // SAFETY: the work is unretired, and reads.
        unsafe { scatter(data, &self.places, self.label.bulk) }
    }
}

/// What a target has to send for its peer's parcels.
#[derive(Default)]
pub struct Answers(VecDeque<Answer>);

struct Answer {
    key: u64,
    /// That of a flight of a [`Way::Stream`].
    tag: Option<u32>,
    places: Vec<Segment>,
}

impl Answers {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Checks a parcel, and carries it out or queues its answers, which may fill `room`.
    pub fn serve(&mut self, label: Label, payload: &[u8], holds: &Holds, room: usize) -> Result<()> {
        let (Label { way, key, bulk, .. }, window) = (label, holds.window(label.key)?);
        let (pieces, places, data) = open(label, payload, &window)?;
        match way {
            // SAFETY: the places are within a writable window, whose revocation waits for the call that we are in.
            Way::Put => return unsafe { scatter(data, &places, bulk) },
            Way::Get if total(&places) <= room => self.0.push_back(Answer { key, tag: None, places }),
            Way::Get => return Err(violation("a request for more than a message holds")),
            Way::Stream => {
                let mut places = places.into_iter();
                for flight in pieces.chunk_by(|a, b| a.flight == b.flight) {
                    if flight.len() > MAX_SEGMENTS {
                        return Err(violation("a read of too many segments"));
                    }
                    let places = places.by_ref().take(flight.len()).collect();
                    self.0.push_back(Answer { key, tag: Some(flight[0].flight), places });
                }
            }
        }
        Ok(())
    }

    /// Offers the first answer to `post`, with memory that lasts until the fence. Returns whether it was taken.
    pub fn send(&mut self, holds: &Holds, post: impl FnOnce(Reply<'_>) -> Result<bool>) -> Result<bool> {
        let Some(Answer { key, tag, places }) = self.0.front() else { return Ok(false) };
        holds.window(*key)?;
        // SAFETY: the places are within a window that is still lent.
        let write = |buffer: &mut [u8]| unsafe { gather(places, buffer) };
        let taken = post(tag.map_or(Reply::Packed(&write), |tag| Reply::Tagged(tag, places)))?;
        Ok(taken && self.0.pop_front().is_some())
    }
}

pub enum Reply<'a> {
    /// What writes the payload of a message.
    Packed(&'a dyn Fn(&mut [u8]) -> usize),
    /// The bytes of the flight with that number.
    Tagged(u32, &'a [Segment]),
}

/// A parcel's pieces, where each is in `window`, and the bytes after the list.
fn open<'a>(label: Label, payload: &'a [u8], window: &Window) -> Result<(Vec<Piece>, Vec<Segment>, &'a [u8])> {
    let parts = payload.split_at_checked(usize::from(label.pieces) * size_of::<Piece>());
    let (list, data) = parts.ok_or_else(|| violation("a truncated list of blocks"))?;
    let pieces: Vec<Piece> = list.chunks_exact(size_of::<Piece>()).map(bytemuck::pod_read_unaligned).collect();
    let place = |piece: &Piece| window.locate(piece.offset, piece.len as usize, label.way == Way::Put);
    let places = pieces.iter().map(place).collect::<Option<_>>();
    Ok((pieces, places.ok_or_else(|| violation("a block that its key does not cover"))?, data))
}

pub fn total(places: &[Segment]) -> usize {
    places.iter().map(|place| place.len).sum()
}

/// Pairs each of `places` with its part of the bytes at `packed`.
fn lay_out(places: &[Segment], mut packed: *mut u8) -> Vec<(*mut u8, *mut u8, usize)> {
    let pair = |place: &Segment| {
        let start = packed;
        packed = packed.wrapping_add(place.len);
        (ptr::with_exposed_provenance_mut(place.local), start, place.len)
    };
    places.iter().map(pair).collect()
}

/// Copies the local bytes of `places` into `buffer`, and returns how many there are.
///
/// # Safety
/// They are valid for reads.
unsafe fn gather(places: &[Segment], buffer: &mut [u8]) -> usize {
    let buffer = &mut buffer[..total(places)];
    let pairs = lay_out(places, buffer.as_mut_ptr());
    let block = |index: usize| Block { from: pairs[index].0, to: pairs[index].1, len: pairs[index].2 };
    // SAFETY: the caller's promise, and the buffer has room.
    unsafe { copy::blocks(pairs.len(), block, Destination::Cached) };
    buffer.len()
}

/// Copies `data` into the local bytes of `places`.
///
/// # Safety
/// They are valid for writes.
unsafe fn scatter(data: &[u8], places: &[Segment], bulk: bool) -> Result<()> {
    if data.len() != total(places) {
        return Err(violation("blocks of the wrong length"));
    }
    let pairs = lay_out(places, data.as_ptr().cast_mut());
    let block = |index: usize| Block { from: pairs[index].1, to: pairs[index].0, len: pairs[index].2 };
    // SAFETY: the caller's promise, and `data` has as many bytes.
    unsafe { copy::blocks(pairs.len(), block, Destination::of(bulk)) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::window::Windows;
    use farside_verbs_core::Memory;
    use std::{ptr::NonNull, sync::Arc};

    fn list(way: Way, pieces: &[(u64, u32)]) -> (Label, Vec<u8>) {
        let pieces: Vec<_> = pieces.iter().map(|&(offset, len)| Piece { offset, len, flight: 0 }).collect();
        (
            Label { pieces: pieces.len() as u16, ..Parcel::new(way, 0, false, 0).label },
            bytemuck::cast_slice(&pieces).to_vec(),
        )
    }

    #[test]
    fn blocks_stay_within_their_grant_and_their_message() {
        let (windows, memory) = (Windows::new(None), Arc::new(Memory::private(100).unwrap()));
        let grant = windows.register(&memory).unwrap().grant(10..20).unwrap();
        let window = windows.get(grant.remote_key().key).unwrap();
        let put = |pieces: &[(u64, u32)], data: &[u8]| {
            let (label, list) = list(Way::Put, pieces);
            let payload = [&list, data].concat();
            // SAFETY: the places are within `memory`.
            open(label, &payload, &window)
                .and_then(|(_, places, data)| unsafe { scatter(data, &places, false) })
                .is_ok()
        };
        assert!(put(&[(8, 2), (0, 1)], &[1, 2, 3]));
        for (pieces, len) in [([(0, 1), (9, 2)], 3), ([(0, 1), (u64::MAX, 2)], 3), ([(0, 1), (1, 0)], 1)] {
            assert!(!put(&pieces, &vec![9; len]), "{pieces:?}");
        }
        assert!(!put(&[(0, 2)], &[9]) && !put(&[(0, 2)], &[9; 3]));
        let (label, list) = list(Way::Get, &[(0, 1)]);
        assert!((0..list.len()).all(|cut| open(label, &list[..cut], &window).is_err()));
        let mut seen = [0; 12];
        memory.read(9, &mut seen).unwrap();
        assert_eq!(seen, [0, 3, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0]);
    }

    #[test]
    fn send_is_cut_from_the_end_of_its_parcel() {
        let (label, _) = list(Way::Put, &[]);
        let split = |rider| Label { rider, ..label }.split(b"abc").ok();
        assert_eq!(split(None), Some((&b"abc"[..], None)));
        assert_eq!(split(Some(1)), Some((&b"ab"[..], Some(&b"c"[..]))));
        assert_eq!(split(Some(4)), None);
    }

    #[test]
    fn read_only_memory_takes_no_block() {
        static BYTES: [u8; 8] = [0; 8];
        let (start, host) = (NonNull::from(&BYTES).cast(), farside_verbs_core::MemoryKind::Host);
        // SAFETY: the bytes last for ever, and are not writable.
        let memory = Arc::new(unsafe { Memory::borrowed(start, 8, host, false, ()) });
        let windows = Windows::new(None);
        let registration = windows.register(&memory).unwrap();
        let window = windows.get(registration.remote_key().key).unwrap();
        let opens = |(label, list): (Label, Vec<u8>)| open(label, &list, &window).is_ok();
        assert_eq!([Way::Put, Way::Get, Way::Stream].map(|way| opens(list(way, &[(0, 8)]))), [false, true, true]);
    }
}
