//! UCX, which is loaded at run time: its declarations, and owners for its objects.
//!
//! The engine's transport between nodes and the endpoints of `allcomm-ucx` both use this. Neither uses UCX's own listener,
//! which parses a stranger's bytes. They swap their workers' addresses over a connection that has proved a secret.

#[allow(dead_code, missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod bindings;
mod context;
mod library;
mod ports;
pub mod rdma;
mod sockets;
mod status;
mod worker;

pub use context::{Config, Context, Waking};
pub use library::{load, set_fallback, ucp, version};
pub use sockets::Connections;
pub use status::{Request, Started, check};
pub use worker::{Callers, Endpoint, Health, Worker};
