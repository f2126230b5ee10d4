//! Finding and opening devices.

use crate::{
    alarms::Alarms,
    library::{GidEntry, Library, Owned, check, zeroed},
    options::Options,
    unavailable,
};
use farside_verbs_core::{Error, Result, Site};
use rdma_sys::{ibv_context, ibv_device, ibv_device_attr, ibv_pd, ibv_port_attr, ibv_transport_type};
use std::{
    ffi::{CStr, c_char},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

/// More than loading the library and listing the devices have open at once.
const SPARE_DESCRIPTORS: usize = 6;

/// An open device with a protection domain of its own, so that one engine's keys mean nothing to another's peers.
pub struct Device {
    pub library: &'static Library,
    pub name: String,
    pub limits: ibv_device_attr,
    /// Its folder in sysfs.
    folder: PathBuf,
    // These are dropped in this order.
    pub alarms: Alarms,
    pub pd: Owned<ibv_pd>,
    pub context: Arc<Owned<ibv_context>>,
}

/// Opens each wanted device, or says why that one cannot be.
pub fn open(options: &Options) -> Result<Vec<Result<Arc<Device>>>> {
    // A library that runs out of descriptors reports no device, and never looks for its drivers again.
    farside_wire::check_descriptors("list the RDMA devices", SPARE_DESCRIPTORS)?;
    let (library, mut count) = (Library::get()?, 0);
    // SAFETY: `count` is valid for the write.
    let list = unsafe { (library.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        return Err(match io::Error::last_os_error() {
            cause if cause.raw_os_error() == Some(libc::ENOSYS) => {
                unavailable("there is no RDMA device: the kernel has no RDMA support loaded (modprobe ib_uverbs)")
            }
            cause => Error::os("list the RDMA devices", cause),
        });
    }
    // SAFETY: the list has `count` valid devices until it is freed, and those that are opened outlive it.
    unsafe {
        let opened = open_listed(library, std::slice::from_raw_parts(list, count as usize), options);
        (library.ibv_free_device_list)(list);
        opened
    }
}

/// # Safety
/// The devices are valid.
unsafe fn open_listed(
    library: &'static Library,
    devices: &[*mut ibv_device],
    options: &Options,
) -> Result<Vec<Result<Arc<Device>>>> {
    if devices.is_empty() {
        return Err(unavailable(
            "there is no RDMA device; if the host has one, install its driver for libibverbs \
             (on Debian, ibverbs-providers), and give a container /dev/infiniband",
        ));
    }
    // SAFETY: the caller's promise.
    let names: Vec<String> = devices.iter().map(|device| text(unsafe { &(**device).name })).collect();
    let is_found = |wanted: &str| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
    if let Some((missing, _)) = options.devices.iter().find(|(wanted, _)| !is_found(wanted)) {
        return Err(unavailable(format!("there is no RDMA device {missing:?}; found {}", names.join(", "))));
    }
    let wanted = devices.iter().zip(names).filter(|(_, name)| options.wants_device(name));
    // SAFETY: the caller's promise.
    Ok(wanted.map(|(device, name)| unsafe { Device::open(library, *device, name) }.map(Arc::new)).collect())
}

/// The string in one of the library's character arrays.
pub fn text(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|c| c.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}

impl Device {
    /// # Safety
    /// `device` is valid.
    unsafe fn open(library: &'static Library, device: *mut ibv_device, name: String) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (transport, folder) = unsafe { ((*device).transport_type, text(&(*device).ibdev_path).into()) };
        if transport != ibv_transport_type::IBV_TRANSPORT_IB {
            return Err(unavailable(format!("{name} is neither InfiniBand nor RoCE; use the provider ofi for it")));
        }
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound => {
                unavailable(format!("cannot open {name}: {cause}; this user needs access to /dev/infiniband"))
            }
            _ => Error::os(format_args!("open {name}"), cause),
        };
        let mut limits: ibv_device_attr = zeroed();
        // SAFETY: each call gets the live object before it, and each object its own destructor.
        let (context, pd) = unsafe {
            let context = Owned::new((library.ibv_open_device)(device), library.ibv_close_device).map_err(failed)?;
            check((library.ibv_query_device)(context.as_ptr(), &mut limits)).map_err(failed)?;
            let pd = Owned::new((library.ibv_alloc_pd)(context.as_ptr()), library.ibv_dealloc_pd).map_err(failed)?;
            (Arc::new(context), pd)
        };
        Ok(Self { library, name, limits, folder, alarms: Alarms::default(), pd, context })
    }

    /// Whether it is Soft-RoCE, the one driver that names a parent interface.
    pub fn is_software(&self) -> bool {
        self.folder.join("parent").exists()
    }

    /// Where it is.
    pub fn site(&self) -> Site {
        Site::of_device(&self.folder)
    }

    /// What the kernel says of it in `file`.
    pub fn fact(&self, file: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.folder.join(file)).ok().map(|text| text.trim().into())
    }

    /// Fails in a forked child.
    pub fn check_process(&self) -> Result<()> {
        if self.context.is_inherited() {
            return Err(Error::invalid(format!("{} was opened before a fork; open it again in the child", self.name)));
        }
        Ok(())
    }

    /// The state of a port, as it is now.
    pub fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut port = zeroed();
        // SAFETY: the context is open, and the function fills a prefix of the structure.
        check(unsafe { (self.library.ibv_query_port)(self.context.as_ptr(), number, &mut port) })
            .map_err(|cause| Error::os(format_args!("query port {number} of {}", self.name), cause))?;
        Ok(port)
    }

    /// The valid GIDs of a port, as they are now.
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        // The call returns those of every port, and fails if they do not fit.
        let room = (1..=self.limits.phys_port_cnt).map(|port| Ok(self.port(port)?.gid_tbl_len as usize));
        let mut entries = vec![GidEntry::default(); room.sum::<Result<usize>>()?.max(1)];
        let (query, size) = (self.library._ibv_query_gid_table, size_of::<GidEntry>());
        // SAFETY: the context is open, and there is room for that many entries of that size.
        let count = unsafe { query(self.context.as_ptr(), entries.as_mut_ptr(), entries.len(), 0, size) };
        check(count.min(0) as i32).map_err(|cause| Error::os(format_args!("read the GIDs of {}", self.name), cause))?;
        entries.truncate(count as usize);
        entries.retain(|entry| entry.port == u32::from(port));
        Ok(entries)
    }
}
