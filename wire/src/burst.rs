//! Letting a long burst of posts share system calls.
//!
//! An engine polls after each submit, so that work starts at once. A caller who submits in a tight loop would pay for a
//! send each time, so some of those polls are put off. Any poll that does not closely follow a post is made in full:
//! that of a caller who waits, or of the progress thread within its nap.

use std::time::{Duration, Instant};

/// So many posts of a burst start at once.
const EAGER: u32 = 8;
/// A longer pause ends a burst. No round trip is so short.
const PAUSE: Duration = Duration::from_micros(3);
/// The most polls in a row that are put off.
const SHARED: u32 = 63;

/// Which of a queue's polls to put off.
#[derive(Default)]
pub struct Burst {
    posted: bool,
    /// The polls in a row that closely followed a post, and when the last ended.
    length: u32,
    ended: Option<Instant>,
}

impl Burst {
    /// Notes that work was posted.
    pub fn post(&mut self) {
        self.posted = true;
    }

    /// Runs `poll` and returns its result, or puts it off and returns `None`.
    pub fn poll<T>(&mut self, now: impl Fn() -> Instant, poll: impl FnOnce() -> T) -> Option<T> {
        if !std::mem::take(&mut self.posted) {
            self.ended = None;
            return Some(poll());
        }
        let goes_on = self.ended.is_some_and(|ended| now() - ended < PAUSE);
        self.length = if goes_on { self.length.wrapping_add(1) } else { 0 };
        let result = (self.length < EAGER || (self.length - EAGER) % (SHARED + 1) == SHARED).then(poll);
        self.ended = Some(now());
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts and polls `count` times at `now`, and returns how many polls were made.
    fn submit(burst: &mut Burst, now: Instant, count: u32) -> u32 {
        let once = |_| {
            burst.post();
            burst.poll(|| now, || 1)
        };
        (0..count).filter_map(once).sum()
    }

    #[test]
    fn only_a_long_burst_is_put_off() {
        let (mut burst, now) = (Burst::default(), Instant::now());
        assert_eq!(submit(&mut burst, now, EAGER), EAGER);
        assert_eq!(submit(&mut burst, now, 3 * (SHARED + 1) + 1), 3);
        assert_eq!(submit(&mut burst, now + PAUSE, EAGER + 1), EAGER, "a pause ends it");
        assert!(burst.poll(|| now + PAUSE, || ()).is_some(), "a poll with no post is never put off");
        assert_eq!(submit(&mut burst, now + PAUSE, EAGER), EAGER);
    }
}
