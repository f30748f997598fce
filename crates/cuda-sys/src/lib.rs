//! Declarations for the CUDA driver. It is loaded at run time, so a program builds and starts without it.
//!
//! Result codes and enumerations are plain integers, because a newer driver may return values that
//! these declarations don't know.

use std::error::Error;
use std::ffi::CStr;
use std::ptr;
use std::sync::OnceLock;

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::too_many_lines, reason = "one generated function loads every symbol")]
#[allow(clippy::missing_safety_doc, clippy::too_many_arguments, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;

/// The driver's only name. A plain `libcuda.so` is often the toolkit's stub, which is just for linking.
pub const NAME: &CStr = c"libcuda.so.1";

/// Loads the driver, once a process, and keeps it loaded. It does not start it.
///
/// # Errors
///
/// If the library is not found, or lacks one of the functions of [`Cuda`]. The text has the loader's reason.
pub fn load() -> Result<&'static Cuda, &'static str> {
    static CUDA: OnceLock<Result<Cuda, String>> = OnceLock::new();
    let open = || {
        let name = NAME.to_string_lossy();
        // SAFETY: the driver's initialisers have no preconditions, and a function whose signature
        // changes gets a new name.
        unsafe { Cuda::new(&*name) }.map_err(|error| {
            // libloading's own text says only which call failed; the loader's is its source.
            let reason = error.source().unwrap_or(&error);
            match error {
                libloading::Error::DlSym { .. } => format!("{name} is too old a driver ({reason})"),
                _ => format!("{name} was not found on the library search path ({reason})"),
            }
        })
    };
    CUDA.get_or_init(open).as_ref().map_err(String::as_str)
}

impl Cuda {
    /// What a result code means, and its number.
    pub fn describe(&self, code: CUresult) -> String {
        let mut text = ptr::null();
        // SAFETY: the call needs no started driver, and leaves `text` null or a static string.
        unsafe { self.cuGetErrorString(code, &mut text) };
        let text = if !text.is_null() {
            // SAFETY: it is a static string that ends in a NUL.
            unsafe { CStr::from_ptr(text) }
        } else if code == CUDA_ERROR_STUB_LIBRARY {
            c"the library is the CUDA toolkit's stub"
        } else {
            c"unknown error"
        };
        format!("{} (CUDA error {code})", text.to_string_lossy())
    }
}
