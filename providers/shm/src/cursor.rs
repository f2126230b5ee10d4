//! The lock-free part of a ring: the counts of bytes written and read, and the flags that prevent a lost wake-up.

use crossbeam_utils::CachePadded;
use farside_verbs_core::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// A count of bytes that one side advances and the other side follows. All zero is the initial state.
#[derive(Default)]
#[repr(C)]
pub struct Cursor {
    count: CachePadded<AtomicU64>,
    /// Not 0 while the follower wants to be woken at the next advance.
    awaited: CachePadded<AtomicU32>,
}

impl Cursor {
    /// Advances the count, and returns whether the follower must be woken.
    pub fn publish(&self, count: u64) -> bool {
        // Release: pairs with `follow`. The bytes are written, or read, before the other side may use their place.
        self.count.store(count, Ordering::Release);
        // SeqCst: pairs with the fence in `may_sleep`. Either we see the flag, or the follower sees the count.
        fence(Ordering::SeqCst);
        // Relaxed: the flag guards no data. The load keeps its line shared while nobody sleeps.
        self.awaited.load(Ordering::Relaxed) != 0 && self.awaited.swap(0, Ordering::Relaxed) != 0
    }

    /// The count. It comes from the other process, so the caller checks it.
    #[inline]
    pub fn follow(&self) -> u64 {
        // Acquire: pairs with `publish`.
        self.count.load(Ordering::Acquire)
    }

    /// Asks to be woken, and returns whether the count is still `seen`.
    pub fn may_sleep(&self, seen: u64) -> bool {
        // Relaxed, then SeqCst: the fence pairs with the one in `publish`.
        self.awaited.swap(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.follow() == seen
    }

    /// Spares the other side a wake-up that is no longer needed.
    pub fn awake(&self) {
        // Relaxed: at worst the other side wakes us in vain.
        self.awaited.store(0, Ordering::Relaxed);
    }
}

#[cfg(all(test, loom))]
mod model {
    use super::Cursor;
    use loom::{cell::UnsafeCell, sync::Arc, thread};

    #[test]
    fn sleeper_is_woken_or_sees_the_count() {
        loom::model(|| {
            let cursor = Arc::new(Cursor::default());
            let writer = cursor.clone();
            let woke = thread::spawn(move || writer.publish(1));
            let slept = cursor.may_sleep(0);
            assert!(woke.join().unwrap() || !slept);
        });
    }

    /// A ring of one slot, used twice. Loom fails the test if two accesses to the slot are unordered.
    #[test]
    fn slot_is_never_shared() {
        loom::model(|| {
            let ring = Arc::new((Cursor::default(), Cursor::default(), UnsafeCell::new(0)));
            let far = ring.clone();
            let writer = thread::spawn(move || {
                for count in 1..=2 {
                    while far.1.follow() != count - 1 {
                        thread::yield_now();
                    }
                    // SAFETY: the reader has given the slot back.
                    far.2.with_mut(|slot| unsafe { *slot = count });
                    far.0.publish(count);
                }
            });
            for count in 1..=2 {
                while ring.0.follow() != count {
                    thread::yield_now();
                }
                // SAFETY: the writer has handed the slot over.
                assert_eq!(ring.2.with(|slot| unsafe { *slot }), count);
                ring.1.publish(count);
            }
            writer.join().unwrap();
        });
    }
}
