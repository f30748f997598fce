//! Finds which files of a crate import which, so that tests can refuse cycles and upward imports.
//!
//! A file imports another if it has a path to an item there. A `use` of one name is followed to the
//! item's definition, and a glob counts as an import of its module. All features count at once, and
//! tests don't count. Only tokens are read, so a method call or a macro's bare name imports nothing.

mod graph;
mod modules;

pub use graph::Imports;
