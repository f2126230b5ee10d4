//! Local memory that transfers use and peers may reach.

use crate::{
    Error, Grant, Memory, Result,
    core::Core,
    grant::{DeviceGrants, describe},
};
use farside_mesh::RegionDescriptor;
use farside_transfer::Regions;
use farside_verbs_core::{Registered, WeakMap, sync::lock};
use farside_wire::{Shape, engine_closed};
use std::{
    fmt,
    ops::Deref,
    sync::{Arc, Mutex},
};

/// Memory of ours. A peer that has its [descriptor](Region::descriptor) may read and write it at any time, so it is
/// reached by copies and pointers, never by references.
///
/// It closes when [`Region::close`] is called, or once no clone, page table, grant or transfer holds it.
#[derive(Clone)]
pub struct Region(pub(crate) Arc<Owned>);

pub(crate) struct Owned {
    pub registered: [Arc<Registered>; 1],
    pub core: Arc<Core>,
    key: u64,
    /// Its place in the core's list.
    slot: usize,
    state: Mutex<State>,
    /// Each view holds a clone.
    views: Arc<()>,
}

#[derive(Default)]
struct State {
    /// Closing has succeeded.
    closed: bool,
    /// Its descriptor was taken.
    described: bool,
    /// The grants that devices hold, which closing must end too.
    grants: WeakMap<DeviceGrants>,
}

/// Keeps a region's memory valid and readable at its address, even after the region is closed.
pub struct View {
    memory: Arc<Memory>,
    _counted: Arc<()>,
}

impl Region {
    pub(crate) fn new(core: &Arc<Core>, memory: Memory) -> Result<Self> {
        core.birth.check()?;
        let memory = crate::gpu::prepare(memory, core.hub.fabric.limits())?;
        let registered = Arc::new(Registered::new(Arc::new(memory), core.id, core.hub.fabric.domains()));
        let refusals: Vec<&Error> = registered.registrations().filter_map(Result::err).collect();
        if registered.memory().gpu().is_some() {
            refusals.iter().for_each(|reason| tracing::debug!(%reason, "staging GPU memory"));
        } else if let Some(&refusal) = refusals.first() {
            if core.strict || refusals.len() == core.hub.fabric.domains().len() {
                return Err(refusal.clone());
            }
            tracing::warn!(error = %refusal, "peers that need this provider cannot use the region");
        }
        let mut regions = lock(&core.regions);
        let entry = regions.as_mut().ok_or_else(engine_closed)?.vacant_entry();
        let (key, slot) = (core.exports.insert(Shape::Region(registered.clone()))?, entry.key());
        let (state, views) = Default::default();
        let owned = Arc::new(Owned { registered: [registered], core: core.clone(), key, slot, state, views });
        entry.insert(Arc::downgrade(&owned));
        Ok(Self(owned))
    }

    #[inline]
    pub(crate) fn registered(&self) -> &Arc<Registered> {
        &self.0.registered[0]
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.registered().memory().len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first byte, valid while the region is open. A [`View`] keeps it valid for longer.
    pub fn as_ptr(&self) -> *mut u8 {
        self.registered().memory().as_ptr()
    }

    /// Copies the bytes at `offset` into `buffer`.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.registered().memory().read(offset, buffer)?;
        self.registered().check_open()
    }

    /// A copy of `len` bytes at `offset`.
    pub fn to_vec(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.registered().memory().check_range("read", offset, len)?;
        let mut bytes = vec![0; len];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.registered().check_open()?;
        self.registered().memory().write(offset, bytes)
    }

    /// A hold on the memory that outlasts [`Region::close`]. No peer changes the memory after that.
    pub fn view(&self) -> Result<View> {
        self.0.core.birth.check()?;
        let _not_closing = lock(&self.0.state);
        self.registered().check_open()?;
        Ok(View { memory: self.registered().memory().clone(), _counted: self.0.views.clone() })
    }

    /// What a peer gives to [`Peer::region`](crate::Peer::region). It holds the key to the whole region.
    pub fn descriptor(&self) -> Vec<u8> {
        let (registered, memory) = (self.registered(), self.registered().memory());
        if !self.0.core.birth.is_inherited() {
            lock(&self.0.state).described = true;
        }
        RegionDescriptor {
            engine: self.0.core.id,
            key: self.0.key,
            len: memory.len() as u64,
            misalignment: (memory.address() % 8) as u8,
            mappable: memory.file().is_some(),
            memory: describe(registered, registered.registrations().map(|registration| registration.ok()?)),
        }
        .to_bytes()
    }

    /// Opens `len` bytes at `offset` under a key of their own, which can be revoked alone.
    pub fn grant(&self, offset: usize, len: usize) -> Result<Grant> {
        Grant::range(self, offset, len)
    }

    /// Takes the memory back. After this returns, no peer changes a byte of it, even one that is frozen in mid-write.
    /// Its grants end, and transfers that use it fail, ours and peers'. It never waits for a peer.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }
}

impl Owned {
    /// Notes device grants on this region, unless it is closed.
    pub fn adopt(&self, grants: &Arc<DeviceGrants>) -> Result<()> {
        let mut state = lock(&self.state);
        self.registered[0].check_open()?;
        state.grants.push(grants);
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        self.core.birth.check()?;
        // Ending transfers may close other regions, so that comes before the lock.
        self.registered[0].close();
        self.core.transfers.pool().abandon_closed();
        self.core.hub.fabric.region_closed(&self.registered[0]);
        self.withdraw()
    }

    /// Ends every peer's access.
    fn withdraw(&self) -> Result<()> {
        let (mut state, [registered], core) = (lock(&self.state), &self.registered, &self.core);
        if state.closed {
            return Ok(());
        }
        core.exports.revoke(self.key);
        let mut result = Ok(());
        for grants in state.grants.live() {
            result = result.and(grants.revoke_on(registered));
        }
        let devices = || registered.registrations().enumerate().filter_map(|(domain, r)| Some((domain, r.ok()??)));
        result = devices().map(|(_, registration)| registration.revoke()).fold(result, Result::and);
        // No peer can be using keys that were never given out.
        core.fence(devices().map(|(domain, _)| domain).filter(|_| state.described || !state.grants.is_unused()));
        // Devices first: one still pins the old pages, so a write that it took after the move would be done, yet lost.
        result = result.and(registered.memory().withdraw(Arc::strong_count(&self.views) > 1));
        state.closed = result.is_ok();
        result
    }
}

// SAFETY: the field never changes.
unsafe impl Regions for Owned {
    #[inline]
    fn regions(&self) -> &[Arc<Registered>] {
        &self.registered
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.core.birth.is_inherited() {
            return std::mem::forget(self.registered[0].clone());
        }
        // No transfer of the pool holds the region, and those of a runtime's own contexts may go on.
        if let Err(error) = self.withdraw() {
            tracing::error!(%error, "leaking a region that peers may still reach");
            std::mem::forget(self.registered[0].clone());
        }
        lock(&self.core.regions).as_mut().map(|regions| regions.remove(self.slot));
    }
}

impl AsRef<Arc<Registered>> for Region {
    #[inline]
    fn as_ref(&self) -> &Arc<Registered> {
        self.registered()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Deref for View {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}
