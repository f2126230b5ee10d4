//! Checking what C passes in, and handing results out.

use crate::status::{c_text, quietly};
use farside::{Error, ErrorKind, Result};
use std::{
    ffi::{CStr, CString, c_char, c_void},
    mem::MaybeUninit,
    time::Duration,
};

/// As a timeout, no limit.
pub const FARSIDE_FOREVER: f64 = -1.0;

/// Frees text that a call gave through a `char **`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farside_text_free(text: *mut c_char) {
    // SAFETY: it came from `put_text`, and is freed once.
    quietly((!text.is_null()).then_some(text), |text| drop(unsafe { CString::from_raw(text) }));
}

#[cold]
fn null(name: &str) -> Error {
    Error::invalid(format!("`{name}` is NULL"))
}

#[inline]
pub(crate) fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| null(name))
}

/// Gives the handle that `make` makes, or NULL. It makes none if there is nowhere to put it.
#[inline]
pub(crate) fn put<T>(out: Option<&mut MaybeUninit<*mut T>>, make: impl FnOnce() -> Result<T>) -> Result<()> {
    let out = given(out, "out")?.write(std::ptr::null_mut());
    make().map(|value| *out = Box::into_raw(Box::new(value)))
}

pub(crate) fn put_text(
    out: Option<&mut MaybeUninit<*mut c_char>>,
    make: impl FnOnce() -> Result<String>,
) -> Result<()> {
    let out = given(out, "out")?.write(std::ptr::null_mut());
    make().map(|text| *out = c_text(&text).into_raw())
}

/// Gives `value` to a caller who wants it.
#[inline]
pub(crate) fn offer<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// Lends `bytes`, if there are any to lend.
pub(crate) fn lend(bytes: Option<&[u8]>, len: Option<&mut MaybeUninit<usize>>) -> *const c_void {
    offer(len, bytes.map_or(0, <[u8]>::len));
    bytes.map_or(std::ptr::null(), |bytes| bytes.as_ptr().cast())
}

pub(crate) fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|cause| Error::new(ErrorKind::Resource, format!("cannot write JSON: {cause}")))
}

/// # Safety
/// `start` is null, or has `count` items that stay unchanged for `'a`.
#[inline]
pub(crate) unsafe fn list<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        Ok(&[])
    } else if start.is_null() {
        Err(null(name))
    } else if count > isize::MAX as usize / size_of::<T>() || !start.is_aligned() {
        Err(Error::invalid(format!("`{name}` is misaligned, or its length of {count} is more than any memory")))
    } else {
        // SAFETY: the caller vouches for the memory, and the rest was checked.
        Ok(unsafe { std::slice::from_raw_parts(start, count) })
    }
}

/// # Safety
/// `start` is null, or a C string that stays unchanged for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for it.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|_| Error::invalid(format!("`{name}` is not UTF-8")))
}

/// `None` for a negative time.
#[inline]
pub(crate) fn seconds(seconds: f64) -> Result<Option<Duration>> {
    if seconds.is_nan() {
        return Err(Error::invalid("expected a number of seconds, not NaN"));
    }
    Ok((seconds >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
}

pub(crate) fn nothing_yet(what: &str) -> Error {
    Error::new(ErrorKind::Timeout, format!("{what} yet; wait again"))
}

/// What C gave to be passed to its callback.
#[derive(Clone, Copy)]
pub(crate) struct UserData(*mut c_void);

// SAFETY: it is only ever passed back, on the threads that the header names.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

impl UserData {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}
