//! Replacing a file in one step, by filling a partial file beside it and renaming that.
//!
//! A partial file's name has a hash of its target's name, and a random *token*. So two writes never share one, and a rank that finds
//! the file knows that it sees the same folder as the rank that made it.

use std::fs::{self, DirEntry, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use allcomm_types::{Error, Result, digest};
use rustix::fs::{Access, XattrFlags, access, fsetxattr, getxattr};

use super::files::{failed, regular_file};

const PREFIX: &str = ".allcomm-";
const SUFFIX: &str = ".partial";

/// The most symbolic links that are followed in a row, as in Linux.
const MAX_LINKS: usize = 40;

/// A partial file for another target is taken for a leftover once it has not been written for this long. Its lock alone can't tell,
/// since some file systems keep locks to one node.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// The file that a write replaces or creates, once symbolic links have been followed.
pub(super) struct Target {
    folder: PathBuf,
    path: PathBuf,
    /// What the names of its partial files start with.
    prefix: String,
}

impl Target {
    pub fn find(path: &Path) -> Result<Self> {
        // The kernel knows best which links may be followed, and which go round in a circle.
        if let Err(error) = fs::metadata(path)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(failed("writing", path)(error));
        }
        let mut target = path.to_owned();
        for _ in 0..MAX_LINKS {
            let Ok(link) = fs::read_link(&target) else { break };
            target.pop();
            target.push(link);
        }
        let bytes = target.as_os_str().as_bytes();
        // A path that ends in `/` or `/.` has a name too, but that of a folder.
        let Some(name) = target.file_name().filter(|name| bytes.ends_with(name.as_bytes())) else {
            return Err(Error::invalid(format!("the path {path:?} names no file")));
        };
        let prefix = format!("{PREFIX}{:016x}-", digest(name.as_bytes()));
        let folder = target.parent().filter(|folder| *folder != Path::new(""));
        Ok(Self { folder: folder.unwrap_or(Path::new(".")).into(), prefix, path: target })
    }

    /// The path of its partial file with that `token`.
    pub fn partial(&self, token: u64) -> PathBuf {
        self.folder.join(format!("{}{token:016x}{SUFFIX}", self.prefix))
    }

    /// The metadata of the old file, if there is one. A rename would replace even a file that is read-only, so this refuses that.
    fn old_file(&self) -> io::Result<Option<Metadata>> {
        match regular_file(&self.path) {
            Ok(old) => Ok(access(&self.path, Access::WRITE_OK).map(|()| Some(old))?),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Removes the partial files that killed writes have left in the folder. One that can't be removed does no harm to this write.
    fn remove_leftovers(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if self.is_leftover(&entry).unwrap_or(false) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn is_leftover(&self, entry: &DirEntry) -> io::Result<bool> {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if !name.starts_with(PREFIX) || !name.ends_with(SUFFIX) {
            return Ok(false);
        }
        let age = regular_file(&entry.path())?.modified()?.elapsed().unwrap_or_default();
        if !name.starts_with(&self.prefix) && age < ABANDONED_AFTER {
            return Ok(false);
        }
        let file = File::options().write(true).open(entry.path())?;
        Ok(!matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    }
}

/// A partial file, on the one rank that has made it. It is removed when it is dropped, unless it has replaced its target.
pub(super) struct Replacement {
    pub file: File,
    path: PathBuf,
    target: PathBuf,
    folder: File,
    old: Option<Metadata>,
}

impl Replacement {
    /// Makes an empty partial file for `target`.
    pub fn begin(target: &Target, token: u64) -> Result<Self> {
        let folder = File::open(target.folder.join("."))
            .map_err(failed("opening the folder", &target.folder))?;
        let old = target.old_file().map_err(failed("replacing", &target.path))?;
        target.remove_leftovers();
        // Until it gets the old file's permissions, it is private. A new file has those that the umask leaves.
        let mode = if old.is_some() { 0o600 } else { 0o666 };
        let path = target.partial(token);
        let file = File::options().write(true).create_new(true).mode(mode).open(&path);
        let file = file.map_err(failed("making a file in", &target.folder))?;
        // The lock shows other writes that this is no leftover. If there are no locks and one removes it, this write fails.
        let _ = file.try_lock();
        Ok(Self { file, path, target: target.path.clone(), folder, old })
    }

    /// Puts the file in its target's place, and waits until a crash could not undo that. Other ranks have flushed what they wrote.
    pub fn commit(self) -> Result<()> {
        let renamed = self.inherit_and_flush().and_then(|()| fs::rename(&self.path, &self.target));
        renamed.map_err(failed("replacing", &self.target))?;
        match self.folder.sync_all() {
            // Some file systems have no way to flush a folder.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            flushed => flushed.map_err(failed("flushing the folder of the new", &self.target)),
        }
    }

    fn inherit_and_flush(&self) -> io::Result<()> {
        if let Some(old) = &self.old {
            let mut mode = old.mode() & 0o777;
            // Only root can give a file away, and only a member can give it to a group. Another group gets what everyone had.
            let _ = fchown(&self.file, Some(old.uid()), Some(old.gid()))
                .or_else(|_| fchown(&self.file, None, Some(old.gid())));
            let new = self.file.metadata()?;
            if new.gid() != old.gid() {
                mode = mode & !0o070 | (mode & 0o007) << 3;
            } else if self.inherit_acl()? {
                return self.file.sync_all();
            }
            // A file system with fixed permissions may refuse to set even those.
            if new.mode() & 0o777 != mode {
                self.file.set_permissions(Permissions::from_mode(mode))?;
            }
        }
        self.file.sync_all()
    }

    /// Copies the old file's access control list, which sets the mode too, and returns whether it has one. The old mode alone would
    /// then give the whole group what the list gives to a few.
    fn inherit_acl(&self) -> io::Result<bool> {
        const NAME: &str = "system.posix_acl_access";
        /// No attribute is longer, on Linux.
        const MAX_BYTES: usize = 1 << 16;
        let mut list = vec![0; MAX_BYTES];
        let Ok(len) = getxattr(&self.target, NAME, &mut list[..]) else { return Ok(false) };
        fsetxattr(&self.file, NAME, &list[..len], XattrFlags::empty())?;
        Ok(true)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // After the rename nothing has this name.
        let _ = fs::remove_file(&self.path);
    }
}
