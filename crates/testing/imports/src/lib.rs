//! Finds which files of a crate import which, so that tests can refuse cycles and upward imports.
//!
//! A file imports another if it names an item that is defined there: in a `use`, in a path, or in a
//! macro's tokens. Re-exports are followed to the definition. All features count at once, and tests
//! don't count. Types are not inferred, so a method call imports nothing.

mod graph;
mod modules;
mod resolve;

pub use graph::Imports;
