//! Giving libfabric variables, while other threads may be reading the environment.

use std::{
    ffi::{CString, c_char},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// Runs `call` with those of `defaults` in the environment that the user has not set, and may `keep` them.
///
/// `setenv` may free the array that another thread is reading. This publishes a longer copy and frees nothing.
pub fn with_defaults<'a>(defaults: impl Iterator<Item = (&'a str, &'a str)>, keep: bool, call: impl FnOnce()) {
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    let unset = defaults.filter(|(name, _)| std::env::var_os(name).is_none());
    let mut entries: Vec<_> =
        unset.flat_map(|(name, value)| CString::new(format!("{name}={value}"))).map(CString::into_raw).collect();
    if entries.is_empty() {
        return call();
    }
    // SAFETY: `environ` is an aligned pointer that lasts for ever.
    let variable = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    // Acquire and Release: whoever reads an array through the variable sees its entries.
    let old = variable.load(Ordering::Acquire);
    if !old.is_null() {
        // SAFETY: the array ends with a null entry. Changing the environment while other threads run is unsound by
        // itself, so nobody frees it meanwhile.
        entries.extend((0..).map(|index| unsafe { *old.add(index) }).take_while(|entry| !entry.is_null()));
    }
    entries.push(ptr::null_mut());
    let new = entries.leak().as_mut_ptr();
    variable.store(new, Ordering::Release);
    call();
    if keep {
        return;
    }
    // If `call` set a variable itself, the C library has moved on to an array of its own, which must stay.
    let _ = variable.compare_exchange(new, old, Ordering::Release, Ordering::Relaxed);
}
