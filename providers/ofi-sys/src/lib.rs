//! Bindings to libfabric's 1.17 ABI, loaded at run time.
//!
//! libfabric exports only a few functions, which [`Library`] holds. Everything else is called through the tables of
//! the objects that they return. `generate.sh` makes the types and constants.

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks, reason = "bindgen wrote it")]
mod generated;

pub use generated::*;
use std::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::transmute_copy,
};

/// The version of the interface that these bindings describe, as `FI_VERSION` encodes it.
pub const API_VERSION: u32 = FI_MAJOR_VERSION << 16 | FI_MINOR_VERSION;

/// libfabric's exported functions, each as its manual page describes it.
pub struct Library {
    /// The version of the library, encoded as [`API_VERSION`] is.
    pub fi_version: unsafe extern "C" fn() -> u32,
    /// The text for an error's number.
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    /// Lists the ways to open an endpoint that match some hints.
    pub fi_getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    /// Copies one of those, or for null makes empty hints.
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// Frees a list of them.
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// Opens a fabric.
    pub fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
}

impl Library {
    /// Loads `libfabric.so.1` for the rest of the process's life, or returns the loader's complaint.
    ///
    /// Each symbol is asked for in the version that a program linked against 1.17 would get, because later versions
    /// take larger structures.
    ///
    /// # Safety
    /// It runs the initialisers of libfabric and of every library that it needs.
    pub unsafe fn load() -> Result<Self, String> {
        // SAFETY: the caller's promise, and each field has the type that 1.17's headers give its symbol.
        unsafe {
            let handle = found(libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL))?;
            Ok(Self {
                fi_version: function(handle, c"fi_version", c"FABRIC_1.0")?,
                fi_strerror: function(handle, c"fi_strerror", c"FABRIC_1.0")?,
                fi_getinfo: function(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                fi_dupinfo: function(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                fi_freeinfo: function(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fi_fabric: function(handle, c"fi_fabric", c"FABRIC_1.1")?,
            })
        }
    }
}

/// # Safety
/// `handle` is from `dlopen`, and `F` is the symbol's function pointer type.
unsafe fn function<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the caller's promise.
    unsafe { Ok(transmute_copy(&found(libc::dlvsym(handle, name.as_ptr(), version.as_ptr()))?)) }
}

/// Checks the result of the loader's last call on this thread.
fn found(address: *mut c_void) -> Result<*mut c_void, String> {
    if !address.is_null() {
        return Ok(address);
    }
    // SAFETY: the message, if there is one, is a string that lasts until this thread's next call to the loader.
    let message = unsafe { libc::dlerror().as_ref().map(|message| CStr::from_ptr(message)) };
    Err(message.unwrap_or(c"a symbol is null").to_string_lossy().into_owned())
}
