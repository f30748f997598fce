//! The vocabulary that the allcomm crates share. Programs use it through the `allcomm` crate.

mod accumulable;
pub mod boxes;
pub mod cache;
mod datatype;
mod digest;
mod element;
mod error;
mod host_array;
mod layout;
mod op;
mod plain;
pub mod plan;
pub mod process;
mod scratch;
mod storable;
mod sync;
pub mod trace;
pub mod units;

pub use accumulable::Accumulable;
pub use datatype::{Datatype, Signature};
pub use digest::digest;
pub use element::{Element, ElementType, Reducible};
pub use error::{Error, ErrorKind, Result};
pub use host_array::HostArray;
pub use layout::{Layout, Order};
pub use op::{Op, Reduction};
pub use plain::{Plain, vec_with_room, zero, zeroed_vec};
pub use scratch::HostScratch;
pub use storable::{CellType, Storable};
pub use sync::lock;
