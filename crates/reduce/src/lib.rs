//! The CPU arithmetic of allcomm, and the copy that goes with it.

mod blocks;
mod copy;
pub mod exact;
mod fold;
mod isa;
mod rules;

pub use blocks::{AddressList, deliver, pack};
pub use copy::{Stores, copy};
pub use fold::{fold, fold_and_echo};
pub use isa::{Isa, prefetch, prefetch_to_write};
