//! Wakers are users' code, which may block, panic or call back in. So none runs under a context's lock.

use smallvec::SmallVec;
use std::{
    cell::RefCell,
    mem::ManuallyDrop,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Waker,
};

thread_local! {
    /// `Some` while this thread holds a context's lock. It is `None` when the thread ends, so it needs no destructor,
    /// and stays usable from other destructors.
    static HELD_BACK: RefCell<Option<ManuallyDrop<SmallVec<[Waker; 2]>>>> = const { RefCell::new(None) };
}

/// Wakes `waker`, now or when this thread's [`HoldBack`] is dropped.
pub fn wake(waker: Waker) {
    let unheld = HELD_BACK.with_borrow_mut(|held| match held {
        Some(held) => {
            held.push(waker);
            None
        }
        None => Some(waker),
    });
    if unheld.is_some_and(|waker| catch_unwind(AssertUnwindSafe(|| waker.wake())).is_err()) {
        tracing::error!("a waker panicked");
    }
}

/// Holds this thread's wakers back while it lives.
pub struct HoldBack(());

impl HoldBack {
    pub fn new() -> Self {
        HELD_BACK.with_borrow_mut(|held| {
            held.get_or_insert_default();
        });
        Self(())
    }
}

impl Drop for HoldBack {
    fn drop(&mut self) {
        HELD_BACK.take().into_iter().flat_map(ManuallyDrop::into_inner).for_each(wake);
    }
}
