//! Cuts a batch's entries into pieces of work that a provider can take. It is pure, and can stop and go on anywhere.

use farside_fabric_ctx::Direction;
use farside_verbs_core::{Caps, Segment};

/// The most that one piece of work may have. None is 0.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub bytes: usize,
    pub segments: usize,
    pub remote_ranges: usize,
}

impl Limits {
    pub fn new(caps: &Caps, direction: Direction) -> Self {
        let segments = if direction == Direction::Read { caps.max_read_segments } else { caps.max_write_segments };
        Self { bytes: caps.chunk, segments, remote_ranges: caps.max_remote_ranges }
    }
}

/// A place in a list of entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    pub entry: usize,
    /// The bytes of that entry which are planned.
    within: usize,
}

impl Cursor {
    /// Appends the segments of the next piece of work to `out`, with `bases` added to their local and remote offsets,
    /// and returns their bytes. That is 0 only at the end of `entries`.
    #[inline]
    pub fn next(&mut self, entries: &[Segment], limits: Limits, bases: (usize, u64), out: &mut Vec<Segment>) -> usize {
        let place = |entry: &Segment| Segment {
            local: bases.0 + entry.local,
            remote: bases.1.wrapping_add(entry.remote),
            len: entry.len,
        };
        let rest = &entries[self.entry..];
        // An entry is cut only if no piece of work could take it whole.
        if let Some(long) = rest.first().filter(|entry| entry.len > limits.bytes) {
            let len = limits.bytes.min(long.len - self.within);
            out.push(place(&Segment {
                local: long.local + self.within,
                remote: long.remote + self.within as u64,
                len,
            }));
            self.within += len;
            if self.within == long.len {
                (self.entry, self.within) = (self.entry + 1, 0);
            }
            return len;
        }
        let (mut count, mut bytes, mut ranges, mut remote_end) = (0, 0, 0, None);
        for entry in &rest[..rest.len().min(limits.segments)] {
            ranges += usize::from(remote_end != Some(entry.remote));
            if ranges > limits.remote_ranges || entry.len > limits.bytes - bytes {
                break;
            }
            (count, bytes, remote_end) = (count + 1, bytes + entry.len, Some(entry.remote + entry.len as u64));
        }
        out.extend(rest[..count].iter().map(place));
        self.entry += count;
        bytes
    }
}

#[cfg(test)]
mod tests;
