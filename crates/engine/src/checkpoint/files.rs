//! What reading and writing both ask of a path.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use allcomm_types::Error;

/// The metadata of the regular file at `path`. Opening anything else could block, and replacing it would do harm.
pub(super) fn regular_file(path: &Path) -> io::Result<Metadata> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(metadata)
}

/// Words an error of the operating system's that came while `doing` something to the file at `path`.
pub(super) fn failed(doing: &str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::io(&format!("{doing} {}", path.display()), error)
}
