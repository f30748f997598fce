//! The check of imports, on this workspace and on small crates with known faults.

mod fixtures;
mod workspace;
