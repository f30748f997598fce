//! The vocabulary that the allcomm crates share. Programs use it through the `allcomm` crate.

mod element;
mod error;
mod host_array;
mod layout;
mod op;
pub mod plan;
pub mod process;
pub mod trace;
pub mod units;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use element::{Element, ElementType, zeroed_vec};
pub use error::{Error, ErrorKind, Result};
pub use host_array::HostArray;
pub use layout::{Layout, Order};
pub use op::{Op, Reduction};

/// Locks `mutex` even after a panic, for data whose invariants no panic can break halfway.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
