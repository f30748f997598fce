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

/// The versioned name comes first: only development packages have the other.
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];

/// Loads NCCL, once a process, and keeps it loaded.
///
/// # Errors
///
/// If no library with all the functions of [`Nccl`] is found. The text names each library that was
/// looked for, with the loader's reason.
pub fn load() -> Result<&'static Nccl, &'static str> {
    static NCCL: OnceLock<Result<Nccl, String>> = OnceLock::new();
    NCCL.get_or_init(|| open(&NAMES)).as_ref().map_err(String::as_str)
}

fn open(names: &[&str]) -> Result<Nccl, String> {
    let mut reasons = Vec::new();
    for &name in names {
        // SAFETY: NCCL's initialisers have no preconditions, and its functions keep their
        // signatures throughout version 2.
        match unsafe { Nccl::new(name) } {
            Ok(nccl) => return Ok(nccl),
            // libloading's own text says only which call failed; the loader's is its source.
            Err(error) => reasons.push(error.source().unwrap_or(&error).to_string()),
        }
    }
    Err(format!(
        "NCCL could not be loaded: looked for {} ({}); install it, or add its folder to \
         LD_LIBRARY_PATH",
        names.join(" and "),
        reasons.join("; ")
    ))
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
        let why = open(&["libnccl-absent.so", "libc.so.6"]).err().unwrap();
        assert!(why.contains("libnccl-absent.so: cannot open"), "{why}");
        assert!(why.contains("undefined symbol: nccl"), "{why}");
    }
}
