//! Declarations for NCCL. The library is loaded at run time, so a program builds and starts without it.
//!
//! Result codes and enumerations are plain integers, because a newer NCCL may return values that
//! these declarations don't know.

use std::error::Error;
use std::sync::OnceLock;

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::missing_safety_doc, clippy::too_many_arguments, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;

/// The library's names. The versioned one comes first: only development packages have the other.
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];

/// Loads NCCL, once a process, and keeps it loaded.
///
/// # Errors
///
/// If no library with all the functions of [`Nccl`] is found. The text names each library that was
/// looked for, with the loader's reason.
pub fn load() -> Result<&'static Nccl, &'static str> {
    loaded().as_ref().map_err(|failure| failure.why.as_str())
}

/// Whether the loader finds a library of NCCL's, even one that is too old or damaged to [`load`].
pub fn is_installed() -> bool {
    loaded().as_ref().err().is_none_or(|failure| failure.was_found)
}

struct LoadFailure {
    why: String,
    was_found: bool,
}

fn loaded() -> &'static Result<Nccl, LoadFailure> {
    static NCCL: OnceLock<Result<Nccl, LoadFailure>> = OnceLock::new();
    NCCL.get_or_init(|| open(&NAMES))
}

fn open(names: &[&str]) -> Result<Nccl, LoadFailure> {
    let mut reasons = Vec::new();
    let mut was_found = false;
    for &name in names {
        // SAFETY: NCCL's initialisers have no preconditions, and its functions keep their
        // signatures throughout version 2.
        let error = match unsafe { Nccl::new(name) } {
            Ok(nccl) => return Ok(nccl),
            Err(error) => error,
        };
        // libloading's own text says only which call failed; the loader's is its source.
        let reason = error.source().unwrap_or(&error).to_string();
        // In any language, the reason starts with the file at fault, which is a whole path once it has been found.
        was_found |= !reason.starts_with(&format!("{name}: "));
        reasons.push(reason);
    }
    let why = format!(
        "NCCL could not be loaded: looked for {} ({}); install 2.14 or later, or add its folder to \
         LD_LIBRARY_PATH (pip's is site-packages/nvidia/nccl/lib)",
        names.join(" and "),
        reasons.join("; ")
    );
    Err(LoadFailure { why, was_found })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nccl_answers_or_the_error_names_it() {
        match load() {
            Ok(nccl) => {
                let mut version = 0;
                // SAFETY: the pointer is to a live integer, and the call needs no GPU.
                assert_eq!(unsafe { nccl.ncclGetVersion(&mut version) }, ncclSuccess);
                assert!(version >= 20_000, "{version}");
                assert!(std::ptr::eq(nccl, load().unwrap()));
            }
            Err(why) => assert!(why.contains("libnccl.so.2 and libnccl.so"), "{why}"),
        }
    }

    #[test]
    fn the_error_gives_the_reason_for_each_name() {
        assert!(!open(&["libnccl-absent.so"]).err().unwrap().was_found);
        let LoadFailure { why, was_found } =
            open(&["libnccl-absent.so", "libc.so.6"]).err().unwrap();
        assert!(was_found);
        assert!(why.contains("libnccl-absent.so: cannot open"), "{why}");
        assert!(why.contains("undefined symbol: nccl"), "{why}");
    }
}
