//! A private temporary folder, removed on drop.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, io, process};

/// A temporary folder that only this user can enter. Dropping it removes it.
#[derive(Debug)]
pub struct TempFolder(PathBuf);

impl TempFolder {
    /// Makes an empty folder.
    pub fn new() -> io::Result<Self> {
        loop {
            let path = env::temp_dir().join(unique_name());
            match fs::DirBuilder::new().mode(0o700).create(&path) {
                // A killed process that had our id has left that folder.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => return result.map(|()| Self(path)),
            }
        }
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A name that no other call returns, in this process or any other that is running.
pub(crate) fn unique_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("launch-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}
