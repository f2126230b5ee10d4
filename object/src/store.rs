//! Objects as plain files under one folder. Every path is resolved beneath it, symbolic links included.

use crate::{Draft, Error, ErrorKind, Result, key::Key, mapped::Stamp};
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use farside_wire::spawn;
use rustix::{
    fs::{self, FallocateFlags},
    io::Errno,
    process::{Resource, getrlimit},
};
use std::{
    fs::File,
    io,
    path::Path,
    sync::mpsc::{self, SyncSender},
};

pub struct Store {
    root: Dir,
    /// To the thread that closes replaced files, since freeing one takes as long as a sync. It holds one at a time.
    sweeper: SyncSender<Option<File>>,
}

impl Store {
    /// Makes the folder if there is none.
    pub fn open(path: &Path) -> Result<Self> {
        let authority = cap_std::ambient_authority();
        let root = std::fs::create_dir_all(path).and_then(|()| Dir::open_ambient_dir(path, authority));
        let root =
            root.map_err(|cause| ErrorKind::Invalid.because(format!("cannot serve folder {path:?}: {cause}")))?;
        // A folder that was just made is not durable until those above it are. Some may be closed to us.
        let path = path.canonicalize().unwrap_or_default();
        path.ancestors().skip(1).for_each(|above| drop(File::open(above).and_then(|above| above.sync_all())));
        let (sweeper, replaced) = mpsc::sync_channel(0);
        spawn("farside-sweep", move || replaced.into_iter().for_each(drop))?;
        Ok(Self { root, sweeper })
    }

    pub fn read(&self, key: &Key) -> Result<(File, Stamp)> {
        let missing = || ErrorKind::NotFound.because(format!("there is no object {key}"));
        // Opening a pipe would wait for its writer.
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = self.root.open_with(key.path(), OpenOptions::new().read(true).custom_flags(flags));
        let found = file.map(cap_std::fs::File::into_std).and_then(|file| Ok((file.metadata()?, file)));
        match found {
            Ok((metadata, file)) if metadata.is_file() => Ok((file, Stamp::new(&metadata))),
            Ok(_) => Err(missing()),
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Err(missing())
            }
            Err(cause) => Err(explain("read", key, cause)),
        }
    }

    /// A draft with room for `size` bytes set aside, in the deepest of the key's folders that exists.
    pub fn draft(&self, key: &Key, size: u64) -> Result<Draft> {
        // Growing a file past this limit would raise SIGXFSZ.
        if let Some(most) = getrlimit(Resource::Fsize).current.filter(|most| size > *most) {
            return Err(ErrorKind::TooLarge.because(format!("the server's `ulimit -f` allows files of {most} bytes")));
        }
        let draft = match self.try_draft(key.path(), size) {
            // Once the sweeper takes this, the room of the last file that was replaced is free.
            Err(_) if self.sweeper.send(None).is_ok() => self.try_draft(key.path(), size),
            draft => draft,
        };
        draft.map_err(|cause| explain("store", key, cause))
    }

    fn try_draft(&self, path: &Path, size: u64) -> io::Result<Draft> {
        let is_absent = |folder: &io::Result<Dir>| matches!(folder, Err(it) if it.kind() == io::ErrorKind::NotFound);
        let mut folders = folders(path).map(|folder| self.root.open_dir(folder));
        let folder = folders.find(|folder| !is_absent(folder)).unwrap_or(Err(io::ErrorKind::NotFound.into()))?;
        let old = self.root.symlink_metadata(path).ok();
        if old.as_ref().is_some_and(|old| old.is_dir()) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let draft = Draft::within(folder, old)?;
        if size > 0 {
            // A refused allocation would first fill the disk, for as long as it took.
            let disk = fs::fstatvfs(draft.file())?;
            if disk.f_blocks > 0 && size > disk.f_bfree.saturating_mul(disk.f_frsize) {
                return Err(Errno::NOSPC.into());
            }
            match fs::fallocate(draft.file(), FallocateFlags::empty(), 0, size) {
                Err(Errno::OPNOTSUPP) => draft.file().set_len(size)?,
                outcome => outcome?,
            }
        }
        Ok(draft)
    }

    /// Replaces the object in one step, and returns once that would survive a power cut.
    ///
    /// Syncing can take long, so it asks for a `permit` after that, and holds it while it replaces the object.
    pub fn commit<T>(&self, draft: &mut Draft, key: &Key, permit: impl FnOnce() -> Result<T>) -> Result<Stamp> {
        let (path, failed) = (key.path(), |cause| explain("store", key, cause));
        draft.file().sync_all().map_err(failed)?;
        let old = self.root.open_with(path, OpenOptions::new().read(true).custom_flags(libc::O_PATH)).ok();
        permit().and_then(|_held| self.replace(draft, path).map_err(failed))?;
        // Its count of links is the file's own metadata.
        draft.file().sync_all().map_err(failed)?;
        // Even a folder that existed may have been made a moment ago, by another PUT.
        folders(path).try_for_each(|folder| self.root.open(folder)?.sync_all()).map_err(failed)?;
        // If the sweeper is busy, the file is closed here.
        drop(old.map(|old| self.sweeper.try_send(Some(old.into_std()))));
        Stamp::of(draft.file())
    }

    fn replace(&self, draft: &mut Draft, path: &Path) -> io::Result<()> {
        let parent = path.parent().expect("a key has a bucket");
        if !self.root.try_exists(parent)? {
            self.root.create_dir_all(parent)?;
        }
        draft.move_to(&self.root, path)
    }
}

/// The folders above `path`, from the deepest to the root.
fn folders(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).map(|folder| if folder == Path::new("") { Path::new(".") } else { folder })
}

fn explain(verb: &str, key: &Key, cause: io::Error) -> Error {
    let (kind, why) = match cause.kind() {
        // The library's own refusal has no error number.
        io::ErrorKind::PermissionDenied if cause.raw_os_error().is_none() => {
            (ErrorKind::Denied, "a symbolic link on its path is absolute, or leads out of the server's folder".into())
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => (ErrorKind::Denied, cause.to_string()),
        io::ErrorKind::IsADirectory => (ErrorKind::Invalid, "it is a folder; choose another key".into()),
        io::ErrorKind::NotADirectory | io::ErrorKind::AlreadyExists => {
            (ErrorKind::Invalid, "a part of its path is an object, not a folder; choose another key".into())
        }
        _ => return Error::os(format_args!("{verb} {key}"), cause),
    };
    kind.because(format!("cannot {verb} {key}: {why}"))
}
