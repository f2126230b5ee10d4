//! The scattered memory of one payload, and how far through it we are.

use farside_verbs_core::copy::{self, Block, Destination};

const WORD: usize = 8;

/// Contiguous bytes, laid out as a `struct iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span {
    /// The first byte.
    pub start: *mut u8,
    /// The length.
    pub len: usize,
}

/// A list of spans that is used up from the front.
#[derive(Default)]
pub struct Spans {
    spans: Vec<Span>,
    /// The first span that is not used up.
    next: usize,
    left: usize,
    /// Scratch space for copies.
    blocks: Vec<Block>,
}

// SAFETY: the pointers are only followed by `unsafe` methods, whose callers vouch for them on any thread.
unsafe impl Send for Spans {}

impl Spans {
    pub(crate) fn clear(&mut self) {
        self.spans.clear();
        (self.next, self.left) = (0, 0);
    }

    /// Appends bytes, joining them to the last span if they follow it. A word stays apart: a longer copy may store it
    /// twice, which would undo what its reader did in between.
    #[inline]
    pub(crate) fn push(&mut self, start: *mut u8, len: usize) {
        self.left += len;
        match self.spans.last_mut() {
            Some(last) if last.start.wrapping_add(last.len) == start && last.len.min(len) > WORD => last.len += len,
            _ => self.spans.push(Span { start, len }),
        }
    }

    /// The spans that are left.
    pub fn rest(&self) -> &[Span] {
        &self.spans[self.next..]
    }

    /// The bytes that are left.
    pub fn left(&self) -> usize {
        self.left
    }

    /// Whether the spans that are left are at least `len` long on average.
    pub fn average_at_least(&self, len: usize) -> bool {
        self.left >= len * self.rest().len()
    }

    /// Uses up `len` bytes.
    pub fn advance(&mut self, len: usize) {
        self.take(len, |_, _| ());
    }

    #[inline]
    fn take(&mut self, most: usize, mut piece: impl FnMut(Span, usize)) -> usize {
        let mut done = 0;
        while done < most
            && let Some(span) = self.spans.get_mut(self.next)
        {
            let len = span.len.min(most - done);
            piece(Span { start: span.start, len }, done);
            *span = Span { start: span.start.wrapping_add(len), len: span.len - len };
            self.next += usize::from(span.len == 0);
            done += len;
        }
        self.left -= done;
        done
    }

    /// Copies bytes from the spans into `buffer` until either ends, and returns how many.
    ///
    /// # Safety
    /// The spans are valid for reads, and `buffer` for writes.
    pub unsafe fn gather(&mut self, buffer: Span, destination: Destination) -> usize {
        let block = |span: Span, at| Block { from: span.start, to: buffer.start.wrapping_add(at), len: span.len };
        // SAFETY: the caller's promise.
        unsafe { self.copy(buffer.len, block, destination) }
    }

    /// How many bytes [`Spans::scatter`] needs to be sure of taking any; at most 8.
    pub fn least(&self) -> usize {
        self.left.min(WORD)
    }

    /// The most bytes, up to `most`, that do not end inside an aligned word.
    fn whole_words(&self, most: usize) -> usize {
        let mut before = 0;
        for span in self.rest().iter().take_while(|_| most < self.left) {
            if before + span.len > most {
                return most - ((span.start.addr() + most - before) % WORD).min(most - before);
            }
            before += span.len;
        }
        most
    }

    /// Copies bytes from `buffer` into the spans until either ends, and returns how many. It stops short of a word
    /// that has come only in part, so that whoever polls the word never sees half of it.
    ///
    /// # Safety
    /// The spans are valid for writes, and `buffer` for reads.
    pub unsafe fn scatter(&mut self, buffer: Span, destination: Destination) -> usize {
        let block = |span: Span, at| Block { from: buffer.start.wrapping_add(at), to: span.start, len: span.len };
        // SAFETY: the caller's promise.
        unsafe { self.copy(self.whole_words(buffer.len), block, destination) }
    }

    /// # Safety
    /// `block` makes a valid copy of each piece of the first `most` bytes, given with its offset in them.
    #[inline]
    unsafe fn copy(&mut self, most: usize, block: impl Fn(Span, usize) -> Block, destination: Destination) -> usize {
        let mut blocks = std::mem::take(&mut self.blocks);
        blocks.clear();
        let done = self.take(most, |span, at| blocks.push(block(span, at)));
        // SAFETY: the caller's promise.
        unsafe { copy::blocks(blocks.len(), |index| blocks[index], destination) };
        self.blocks = blocks;
        done
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_not_joined_to_their_neighbours() {
        let (mut spans, mut start) = (Spans::default(), std::ptr::null_mut::<u8>());
        for len in [8, 8, 16, 16, 4, 4, 9] {
            spans.push(start, len);
            start = start.wrapping_add(len);
        }
        assert_eq!(Vec::from_iter(spans.rest().iter().map(|span| span.len)), [8, 8, 32, 4, 4, 9]);
    }

    #[test]
    fn scatter_never_writes_part_of_a_word() {
        for came in 0..=24 {
            let (mut words, mut bytes, mut spans) = ([0u64; 4], [0xff; 24], Spans::default());
            let start = words.as_mut_ptr().cast::<u8>();
            spans.push(start, 16);
            spans.push(start.wrapping_add(24), 8);
            // SAFETY: the spans are within `words`, and the buffer within `bytes`.
            let taken = unsafe { spans.scatter(Span { start: bytes.as_mut_ptr(), len: came }, Destination::Cached) };
            assert_eq!(taken, came / 8 * 8);
            assert_eq!(words, [came >= 8, came >= 16, false, came >= 24].map(|whole| if whole { !0 } else { 0 }));
        }
    }
}
