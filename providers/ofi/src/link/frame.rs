//! The messages of a link, and putting what arrives back in order.

use super::{loans::Loan, parcel::Label, violation};
use crate::port::BUFFER_BYTES;
use farside_verbs_core::Result;
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, collections::BTreeMap};

/// What the smallest buffer holds after the longest header of a send.
pub const MAX_SEND: usize = BUFFER_BYTES - 32;
/// No header of a parcel is longer.
pub const PARCEL_HEADER: usize = 64;
/// How far an item may come before its turn. An honest peer's work, with a loan for each piece, stays well within it.
const MAX_EARLY: u64 = 4096;

/// Names one end of one link.
pub type Token = [u8; 8];

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The receiving end. A new endpoint may get the address of a closed one, and hear from its peer.
    pub to: Token,
    /// How many of the other end's items have been acted on.
    pub acknowledged: u64,
    /// The message and its number, unless this is only an acknowledgement.
    pub body: Option<(u64, Body)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Body {
    /// The rest of the buffer is for the queue's owner.
    Send,
    /// Asks for the window with this key.
    Borrow(u64),
    /// Answers that; with nothing if the key is stale.
    Lend(u64, Option<Loan>),
    /// The borrower has nothing under way on that window, and has forgotten the loan.
    Return(u64),
    /// The rest of the buffer is a parcel.
    Parcel(Label),
    /// The rest is the bytes that the oldest unanswered parcel asked for.
    Got,
}

impl Header {
    /// Returns the length of what it and `payload` wrote.
    pub fn write(&self, payload: impl FnOnce(&mut [u8]) -> usize, buffer: &mut [u8]) -> usize {
        let len = postcard::to_slice(self, buffer).expect("a header is short").len();
        len + payload(&mut buffer[len..])
    }

    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        postcard::take_from_bytes(bytes).ok()
    }
}

/// A payload for [`Header::write`].
pub fn plain(bytes: &[u8]) -> impl FnOnce(&mut [u8]) -> usize {
    move |buffer| {
        buffer[..bytes.len()].copy_from_slice(bytes);
        bytes.len()
    }
}

/// The completion data of a counted write: the low 31 bits of its number, and whether to acknowledge it at once.
pub fn write_data(number: u64, urgent: bool) -> u32 {
    (number as u32) << 1 | u32::from(urgent)
}

/// Something that has a number.
pub enum Item<'a> {
    Write { urgent: bool },
    Message(Body, Cow<'a, [u8]>),
}

#[derive(Default)]
pub struct Sequencer {
    /// The number of the next item to hand on.
    next: u64,
    early: BTreeMap<u64, Item<'static>>,
}

impl Sequencer {
    /// How many items it has handed on.
    pub fn count(&self) -> u64 {
        self.next
    }

    /// The number and the item that [`write_data`] stands for.
    pub fn write(&self, data: u32) -> (u64, Item<'static>) {
        let ahead = (data & !1).wrapping_sub(write_data(self.next, false)) >> 1;
        (self.next + u64::from(ahead), Item::Write { urgent: data & 1 == 1 })
    }

    /// Hands `item` on if it is its turn, and otherwise keeps it.
    #[inline]
    pub fn arrive<'a>(&mut self, number: u64, item: Item<'a>) -> Result<Option<Item<'a>>> {
        if number == self.next {
            self.next += 1;
            return Ok(Some(item));
        }
        let item = match item {
            Item::Write { urgent } => Item::Write { urgent },
            Item::Message(body, payload) => Item::Message(body, payload.into_owned().into()),
        };
        if number.wrapping_sub(self.next) > MAX_EARLY || self.early.insert(number, item).is_some() {
            return Err(violation("a message out of sequence"));
        }
        Ok(None)
    }

    /// An item that was kept, if its turn has come.
    #[inline]
    pub fn next_early(&mut self) -> Option<Item<'static>> {
        self.early.remove(&self.next).inspect(|_| self.next += 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_handed_on_in_order_however_they_come() {
        // The numbers cross the point where a write's 31 bits wrap.
        let first = (1 << 31) - 100;
        for seed in 0..50 {
            let (mut sequencer, mut numbers) =
                (Sequencer { next: first, ..Default::default() }, Vec::from_iter(0..200));
            fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
            let mut seen = Vec::new();
            for index in numbers {
                let (number, item) = match index % 3 {
                    0 => (first + index, Item::Message(Body::Send, vec![index as u8].into())),
                    kind => sequencer.write(write_data(first + index, kind == 1)),
                };
                let next = sequencer.arrive(number, item).unwrap();
                seen.extend(std::iter::successors(next, |_| sequencer.next_early()).map(|item| match item {
                    Item::Message(_, payload) => Ok(payload[0]),
                    Item::Write { urgent } => Err(urgent),
                }));
            }
            assert!(seen.into_iter().eq((0..200).map(|index| if index % 3 == 0 {
                Ok(index)
            } else {
                Err(index % 3 == 1)
            })));
        }
    }

    #[test]
    fn repeated_and_distant_numbers_are_refused() {
        let mut sequencer = Sequencer::default();
        let accepted =
            [0, 0, 5, 5, MAX_EARLY + 2, u64::MAX].map(|n| sequencer.arrive(n, Item::Write { urgent: false }).is_ok());
        assert_eq!(accepted, [true, false, true, false, false, false]);
    }

    #[test]
    fn longest_send_fits_and_no_truncated_header_parses() {
        let (mut buffer, payload) = ([0; BUFFER_BYTES], [7; MAX_SEND]);
        let len = Header { to: [255; 8], acknowledged: u64::MAX, body: Some((u64::MAX, Body::Send)) }
            .write(plain(&payload), &mut buffer);
        assert_eq!(Header::parse(&buffer[..len]).unwrap().1, payload);
        assert!((0..len - MAX_SEND).all(|cut| Header::parse(&buffer[..cut]).is_none()));
    }
}
