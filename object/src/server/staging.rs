//! The memory that the server's end of a transfer uses.

use super::{Load, mappings::Mappings};
use crate::{
    Draft, Error, ErrorKind, Result,
    data::{SLICE, each_piece},
    mapped::{Mapped, Stamp},
    messages::{Op, Prepare},
    store::Store,
};
use farside::Memory;
use std::{fs::File, io::Write, os::fd::AsRawFd, sync::Arc, time::Duration};

/// A GET of more than this is sent from the mapped file. Less is quicker to read.
const MAX_READ: u64 = 128 << 10;
/// A PUT of more than this lands in its mapped file, unless a device has to pin it.
const MAX_BUFFERED: u64 = 1 << 20;
/// How often the disk is given what has landed.
const WRITE_BEHIND: Duration = Duration::from_millis(2);

pub struct Staging {
    /// It holds the object's bytes or zeros, never anything older. It is never on the heap: a client can read pages that
    /// were lent to its socket after they are freed, and would find whatever came to be there.
    pub memory: Arc<Memory>,
    mapped: Option<Arc<Mapped>>,
    object: Object,
}

enum Object {
    Old(File, Stamp),
    New(Draft),
}

impl Staging {
    /// Stages what `prepare` asks for, once `admit` has accepted its load. A device `pins` the memory that it uses.
    pub fn new<T>(
        (store, mappings): (&Store, &Mappings),
        prepare: &Prepare,
        pins: bool,
        admit: impl FnOnce(Load) -> Result<T>,
    ) -> Result<(Self, T)> {
        let Prepare { op, key, offset, size, .. } = prepare;
        let (offset, size, len) = (*offset, *size, *size as usize);
        let old = (*op == Op::Get).then(|| store.read(key)).transpose()?;
        if let Some((_, Stamp { size: whole, .. })) =
            old.as_ref().filter(|(_, old)| offset.saturating_add(size) > old.size)
        {
            let text = format!("{size} bytes at offset {offset} are not all within {key}, which has {whole}");
            return Err(ErrorKind::Range.because(text));
        }
        let maps = if *op == Op::Get { size > MAX_READ } else { size > MAX_BUFFERED && !pins };
        let (memory, disk) = (if pins || !maps { size } else { 0 }, if *op == Op::Put { size } else { 0 });
        let admitted = admit(Load { sessions: 1, memory, disk })?;

        let object = match old {
            Some((file, stamp)) => Object::Old(file, stamp),
            None => Object::New(store.draft(key, size)?),
        };
        let map = || match &object {
            Object::Old(file, stamp) => mappings.get(key, file, (*stamp, offset, len)),
            Object::New(draft) => Mapped::new(draft.file(), 0, len, true),
        };
        let mapped = maps.then(map).transpose()?;
        let memory = match (&mapped, &object) {
            (Some(mapped), _) => mapped.memory(),
            (None, Object::New(_)) => Memory::private(len)?,
            (None, Object::Old(file, stamp)) => stamp.read(file, offset, len)?,
        };
        Ok((Self { memory: Arc::new(memory), mapped, object }, admitted))
    }

    /// Makes a link on its memory. A device cannot pin every mapped file: none that is read-only, on older kernels.
    pub fn link<T>(&mut self, prepare: &Prepare, make: impl Fn(&Arc<Memory>) -> Result<T>) -> Result<T> {
        match (make(&self.memory), &self.object) {
            (Err(error), Object::Old(file, stamp)) if error.kind() == ErrorKind::Unsupported => {
                (self.memory, self.mapped) = (stamp.read(file, prepare.offset, self.memory.len())?.into(), None);
                make(&self.memory)
            }
            (outcome, _) => outcome,
        }
    }

    /// Fails if the memory no longer stands for the file.
    pub fn check(&self) -> Result<()> {
        match (&self.mapped, &self.object) {
            (Some(mapped), Object::Old(file, stamp)) => stamp.check(file, Some(mapped)),
            (Some(mapped), Object::New(_)) if mapped.has_faulted() => {
                Err(ErrorKind::Full.because("the server's disk refused a part of the object; make room on it"))
            }
            _ => Ok(()),
        }
    }

    /// The file of a PUT that lands straight in it.
    fn landing_file(&self) -> Option<&File> {
        if let (Some(_), Object::New(draft)) = (&self.mapped, &self.object) { Some(draft.file()) } else { None }
    }

    /// How often it wants [`Staging::check`] and [`Staging::write_behind`] while the data moves.
    pub fn slice(&self) -> Duration {
        self.landing_file().map_or(SLICE, |_| WRITE_BEHIND)
    }

    /// Starts sending to the disk what a PUT has brought so far.
    pub fn write_behind(&self) {
        if let Some(file) = self.landing_file() {
            // SAFETY: it takes no memory. It waits for no write, so it leaves any failure for the sync to report.
            unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        }
    }

    /// Stores a PUT, whose link is stopped. Returns the state of the object that was sent or stored.
    pub fn finish<T>(&mut self, store: &Store, prepare: &Prepare, permit: impl FnOnce() -> Result<T>) -> Result<Stamp> {
        self.check()?;
        let draft = match &mut self.object {
            Object::Old(_, stamp) => return Ok(*stamp),
            Object::New(draft) => draft,
        };
        if self.mapped.is_none() {
            let failed = |cause| Error::os(format_args!("store {}", prepare.key), cause);
            each_piece(&self.memory, 0..self.memory.len(), |piece| draft.file().write_all(piece).map_err(failed))?;
        }
        store.commit(draft, &prepare.key, permit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::Key;

    #[test]
    fn file_that_a_device_cannot_pin_is_read() {
        let (folder, size) = (tempfile::tempdir().unwrap(), MAX_READ + 1);
        let bytes: Vec<u8> = (0..=size).map(|index| (index % 251) as u8).collect();
        std::fs::create_dir(folder.path().join("b")).and(std::fs::write(folder.path().join("b/k"), &bytes)).unwrap();
        let prepare = Prepare { op: Op::Get, key: Key::new("b/k").unwrap(), offset: 1, size, cookie: 1 };
        let files = (&Store::open(folder.path()).unwrap(), &Mappings::default());
        let (mut staging, _) = Staging::new(files, &prepare, true, Ok).unwrap();
        let pin = |memory: &Arc<Memory>| {
            let mut seen = vec![0; memory.len()];
            memory.read(0, &mut seen)?;
            memory.is_writable().then_some(seen).ok_or_else(|| ErrorKind::Unsupported.because("cannot pin it"))
        };
        assert!(staging.link(&prepare, pin).unwrap() == bytes[1..]);
    }
}
