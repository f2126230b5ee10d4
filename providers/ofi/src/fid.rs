//! Owning libfabric's objects, calling through their tables, and naming their errors.

use crate::{endpoint::Handle, info::Info, library};
use farside_ofi_sys::*;
use farside_verbs_core::{Error, ErrorKind, MemoryKind, Result};
use std::{
    ffi::{CStr, c_int, c_void},
    ptr::{self, null_mut},
    sync::Arc,
};

/// Calls a function in one of an object's tables, as the inline functions of libfabric's headers do.
macro_rules! call {
    ($object:expr => $table:ident.$function:ident($($argument:expr),* $(,)?)) => {
        (*(*$object).$table).$function.expect("a provider fills its tables")($($argument),*)
    };
}
pub(crate) use call;

/// An open object. `T` starts with a `fid`. Its owner drops it after those that were made from it or bound to it.
pub struct Fid<T>(*mut T);

// SAFETY: we ask every provider for `FI_THREAD_SAFE`.
unsafe impl<T> Send for Fid<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Fid<T> {}

impl<T> Fid<T> {
    /// Takes the object that `open` stores, if it returns success.
    pub fn open(action: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        let mut object = null_mut();
        acquire(action, || open(&mut object)).map(|()| Self(object))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    pub fn bind<U>(&self, other: &Fid<U>, flags: u32) -> Result<()> {
        // SAFETY: both are open.
        check("bind an endpoint", unsafe { call!(self.fid() => ops.bind(self.fid(), other.fid(), flags.into())) })
    }

    pub fn enable(&self) -> Result<()> {
        // SAFETY: it is open, and the command takes no argument.
        acquire("enable an endpoint", || unsafe {
            call!(self.fid() => ops.control(self.fid(), FI_ENABLE as _, null_mut()))
        })
    }

    /// Closes it, unless that is done. Afterwards nothing else may be called.
    pub fn close(&mut self) -> Result<()> {
        if !self.0.is_null() {
            // SAFETY: it is open, and the exclusive borrow shows that no call is under way.
            let status = unsafe { call!(self.fid() => ops.close(self.fid())) };
            // Only this failure is known to leave it open.
            if status != -libc::EBUSY {
                self.0 = null_mut();
            }
            return check("close an object", status);
        }
        Ok(())
    }
}

impl<T> Drop for Fid<T> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, object = std::any::type_name::<T>(), "leaking an object of libfabric");
        }
    }
}

/// A domain and its fabric.
pub struct Realm {
    pub domain: Fid<fid_domain>,
    pub fabric: Fid<fid_fabric>,
    pub info: Info,
}

impl Realm {
    pub fn open(info: &Info) -> Result<Arc<Self>> {
        let attributes = info.get().fabric_attr;
        // SAFETY: the attributes are from `fi_getinfo`.
        let fabric =
            Fid::open("open a fabric", |out| unsafe { (library::get().fi_fabric)(attributes, out, null_mut()) })?;
        let parent = fabric.as_ptr();
        // SAFETY: the fabric is open, and was made for `info`.
        let domain = Fid::open("open a domain", |out| unsafe {
            call!(parent => ops.domain(parent, info.as_ptr(), out, null_mut()))
        })?;
        Ok(Arc::new(Self { domain, fabric, info: info.clone() }))
    }
}

/// A memory region of libfabric.
pub struct Mr {
    mr: Fid<fid_mr>,
    /// The remote address of the first byte.
    pub base: u64,
    _realm: Arc<Realm>,
}

impl Mr {
    /// Registers `len` bytes at `address`, and binds them to `endpoint` if the provider needs that.
    ///
    /// # Safety
    /// The bytes stay mapped, and allow `access`, for as long as an endpoint may use the region.
    pub unsafe fn new(
        realm: &Arc<Realm>,
        (address, len): (usize, usize),
        kind: MemoryKind,
        access: u32,
        endpoint: Option<&Handle>,
    ) -> Result<Self> {
        let (info, domain) = (&realm.info, realm.domain.as_ptr());
        let unused_bits = 64 - 8 * info.domain().mr_key_size.clamp(1, 8);
        // The top bit keeps clear of small keys, which cxi treats specially.
        let keys =
            (0..64).map(|_| farside_wire::random().map(|bytes| (u64::from_ne_bytes(bytes) | 1 << 63) >> unused_bits));
        let (mut object, mut status) = (null_mut(), 0);
        for key in keys {
            let (start, access, key) = (ptr::with_exposed_provenance_mut(address), access.into(), key?);
            // SAFETY: the caller's promise. With `FI_MR_PROV_KEY` our key is ignored.
            status = unsafe {
                if let MemoryKind::Gpu(index) = kind {
                    let mr_iov = &iovec { iov_base: start, iov_len: len as _ };
                    let mut attributes =
                        fi_mr_attr { mr_iov, iov_count: 1, access, requested_key: key, ..Default::default() };
                    (attributes.iface, attributes.device.cuda) = (FI_HMEM_CUDA, index as c_int);
                    call!(domain => mr.regattr(domain.cast(), &attributes, 0, &mut object))
                } else {
                    call!(domain => mr.reg(domain.cast(), start, len, access, 0, key, 0, &mut object, null_mut()))
                }
            };
            if status != -(FI_ENOKEY as c_int) {
                break;
            }
        }
        check(&format!("register {len} bytes"), status)?;
        let mr = Fid(object);
        if let Some(endpoint) = endpoint.filter(|_| info.needs(FI_MR_ENDPOINT)) {
            mr.bind(endpoint, 0).and_then(|()| mr.enable())?;
        }
        Ok(Self { mr, base: if info.needs(FI_MR_VIRT_ADDR) { address as u64 } else { 0 }, _realm: realm.clone() })
    }

    pub fn key(&self) -> u64 {
        // SAFETY: the region is open and enabled.
        unsafe { (*self.mr.0).key }
    }

    #[inline]
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: as above.
        unsafe { (*self.mr.0).mem_desc }
    }
}

/// Fails unless `count` more descriptors can be opened. Providers that run out half way leak those that they got.
pub fn check_descriptors(count: usize) -> Result<()> {
    farside_wire::check_descriptors("open an endpoint of libfabric", count)
}

/// As [`check`], for a call that takes descriptors or threads. Providers report a lack of those as any error at all,
/// but the failed system call leaves its own.
pub fn acquire(action: &str, call: impl FnOnce() -> c_int) -> Result<()> {
    // SAFETY: it is this thread's own variable.
    unsafe { *libc::__errno_location() = 0 };
    let status = call();
    match std::io::Error::last_os_error().raw_os_error() {
        Some(lack @ (libc::EMFILE | libc::ENFILE | libc::EAGAIN)) if status < 0 => Err(failure(action, lack)),
        _ => check(action, status),
    }
}

/// Turns the status of a call into a result.
pub fn check(action: &str, status: c_int) -> Result<()> {
    if status < 0 { Err(failure(action, status)) } else { Ok(()) }
}

/// The error for one of libfabric's numbers, of either sign.
#[cold]
pub fn failure(action: &str, number: c_int) -> Error {
    // SAFETY: it takes any number, and returns a string that lasts.
    let cause = unsafe { CStr::from_ptr((library::get().fi_strerror)(number.abs())) }.to_string_lossy();
    let (kind, remedy) = match number.abs() {
        libc::EMFILE | libc::ENFILE => (ErrorKind::Resource, "; close some files or peers, or raise `ulimit -n`"),
        libc::ENOMEM => (ErrorKind::Resource, "; free some memory, or raise `ulimit -l`"),
        libc::EAGAIN => (ErrorKind::Resource, "; raise `ulimit -u` or the container's process limit"),
        libc::ENOSPC => (ErrorKind::Resource, "; make room in /dev/shm"),
        _ => (ErrorKind::Transport, "; FI_LOG_LEVEL=warn makes it say more"),
    };
    Error::new(kind, format!("libfabric cannot {action}: {cause}{remedy}"))
}
