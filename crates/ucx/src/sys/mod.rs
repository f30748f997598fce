//! UCX's library, and the process that has loaded it.

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
pub mod descriptors;
mod library;
pub mod process;

pub use bindings::*;
pub use library::{check, load, parse_request, ucp, version, with_address};
