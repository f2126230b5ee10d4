//! When a spinning thread offers its core to others.
//!
//! An offer that nobody takes costs as much as several polls, and delays whatever arrives meanwhile. So each thread
//! learns from how long its offers take whether anybody wants its core.

use std::{
    cell::Cell,
    hint, thread,
    time::{Duration, Instant},
};

/// Offers begin after this long while others want the core. One that takes longer than this was taken.
const SHARED: Duration = Duration::from_micros(3);
/// They begin after this long while nobody does, which is more than a round trip over TCP.
const ALONE: Duration = Duration::from_micros(48);

thread_local! {
    static PATIENCE: Cell<Duration> = const { Cell::new(SHARED) };
}

/// One step of a spin that has lasted `spun`.
pub fn relax(spun: Duration) {
    if spun < PATIENCE.get() {
        return hint::spin_loop();
    }
    let since = Instant::now();
    thread::yield_now();
    PATIENCE.set(patience(PATIENCE.get(), since.elapsed()));
}

/// What becomes of the patience `before` after an offer that `took` so long.
fn patience(before: Duration, took: Duration) -> Duration {
    if took < SHARED { ALONE.min(2 * before) } else { SHARED }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_grows_slowly_and_ends_at_once() {
        let refused = |before| patience(before, Duration::ZERO);
        assert!(refused(SHARED) > SHARED && refused(SHARED) < ALONE);
        assert_eq!((0..20).fold(SHARED, |before, _| refused(before)), ALONE);
        assert_eq!(patience(ALONE, SHARED), SHARED);
    }
}
