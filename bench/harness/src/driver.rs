//! The types of `bench/drivers/driver.h`, which says what each field means.
#![allow(missing_docs)]

use std::ffi::c_char;

pub const CARD: usize = 65536;
pub const SERVE: u64 = 0;
pub const WATCH: u64 = 1;
pub const MERGES: u64 = 1;
pub const CONFIRMS: u64 = 2;

#[repr(C)]
pub struct Setup {
    pub host: *const c_char,
    pub lanes: u64,
    pub peers: u64,
    pub rank: u64,
}

#[repr(C)]
pub struct Batch {
    pub peer: u64,
    pub write: u64,
    pub notify: u64,
    pub count: u64,
    pub local: *const u64,
    pub remote: *const u64,
    pub sizes: *const u64,
    pub size: u64,
    pub local_pages: *const u64,
    pub remote_pages: *const u64,
}

#[repr(C)]
pub struct Driver {
    pub flags: u64,
    pub open: extern "C" fn(&Setup) -> *const c_char,
    pub enroll: unsafe extern "C" fn(*mut u8, u64) -> *mut u8,
    pub card: extern "C" fn(&mut [u8; CARD]) -> u64,
    pub connect: unsafe extern "C" fn(u64, *const u8, u64),
    pub prepare: Option<extern "C" fn(u64)>,
    pub start: unsafe extern "C" fn(u64, &Batch),
    pub finish: extern "C" fn(u64),
    pub fetch_add: Option<extern "C" fn(u64, u64) -> u64>,
    pub progress: extern "C" fn(u64) -> u64,
}
