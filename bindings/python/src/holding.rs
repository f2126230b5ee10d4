//! How Python objects hold an engine's handles, so that closing lets go of memory whatever objects remain.
//!
//! These locks are taken only with the GIL and never held past its release, so no fork finds one taken.

use crate::errors::{OrRaise, raise};
use farside::{Error, ErrorKind};
use farside_verbs_core::{WeakMap, sync::lock};
use farside_wire::Birth;
use pyo3::prelude::*;
use std::{
    mem::ManuallyDrop,
    ops::Deref,
    sync::{Arc, Mutex},
};

/// A value whose drop may take long, and so runs without the GIL.
pub struct Heavy<T: Send>(ManuallyDrop<T>);

impl<T: Send> Heavy<T> {
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> Deref for Heavy<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Heavy<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let value = unsafe { ManuallyDrop::take(&mut self.0) };
        Python::try_attach(|py| {
            py.detach(|| drop(value));
            crate::owner::collect(py);
        });
    }
}

/// Keeps an engine open. As the last field of an object with a handle, it moves the engine's end out of the GIL.
pub type Anchor = Arc<Heavy<farside::Engine>>;

/// A handle, until what it depends on is closed. Others may depend on it in turn.
pub struct Slot<T: Send> {
    /// The message for a use after that.
    gone: &'static str,
    birth: Birth,
    value: Mutex<Option<Heavy<T>>>,
    dependants: Mutex<WeakMap<dyn Release>>,
}

trait Release: Send + Sync {
    fn release(&self);
}

impl<T: Send + 'static> Slot<T> {
    pub fn new(value: T, gone: &'static str) -> Arc<Self> {
        Arc::new(Self {
            gone,
            birth: Birth::now(),
            value: Mutex::new(Some(Heavy::new(value))),
            dependants: Mutex::default(),
        })
    }

    /// A clone of the handle, to be used and dropped without the GIL.
    #[inline]
    pub fn peek(&self) -> Option<T>
    where
        T: Clone,
    {
        lock(&self.value).as_deref().cloned()
    }

    #[inline]
    pub fn get(&self) -> PyResult<T>
    where
        T: Clone,
    {
        self.check_ours()?;
        self.peek().ok_or_else(|| raise(Error::new(ErrorKind::Closed, self.gone)))
    }

    /// Fails in a forked child.
    #[inline]
    pub fn check_ours(&self) -> PyResult<()> {
        self.birth.check().or_raise()
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.value).is_none()
    }

    /// Has `dependant` emptied when this is.
    pub fn adopt<U: Send + 'static>(&self, dependant: &Arc<Slot<U>>) {
        lock(&self.dependants).push(&(dependant.clone() as _));
    }

    /// Drops the handle, and those that depend on it.
    pub fn empty(&self) {
        let dependants = std::mem::take(&mut *lock(&self.dependants));
        dependants.live().for_each(|dependant| dependant.release());
        let value = lock(&self.value).take();
        drop(value);
    }
}

impl<T: Send + 'static> Release for Slot<T> {
    fn release(&self) {
        self.empty();
    }
}
