//! A staging buffer between a socket and scattered memory.

use farside_wire::stream::Span;

/// Bytes that are filled in at the back and used from the front.
pub struct Buffer {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Buffer {
    /// The kernel backs only the pages that get used, so a link with small messages stays small.
    pub fn new(capacity: usize) -> Self {
        Self { bytes: vec![0; capacity].into(), start: 0, end: 0 }
    }

    pub fn len(&self) -> usize {
        self.end - self.start
    }

    pub fn filled(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    pub fn room(&mut self) -> &mut [u8] {
        &mut self.bytes[self.end..]
    }

    /// Moves the contents to the front.
    pub fn compact(&mut self) {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.len());
    }

    pub fn fill(&mut self, len: usize) {
        self.end += len;
    }

    pub fn drain(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}

pub fn span(bytes: &mut [u8]) -> Span {
    Span { start: bytes.as_mut_ptr(), len: bytes.len() }
}
