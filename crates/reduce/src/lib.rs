//! The CPU arithmetic of allcomm, and the copies that go with it.
//!
//! To *fold* is to reduce from the left, in the order given: `((a + b) + c) + d`. Every instruction set gives the same bits.

mod blocks;
mod boxes;
mod copy;
pub mod exact;
mod fold;
mod halves;
mod isa;
mod locate;
mod rules;
mod scan;
mod scattered;
mod short_copy;

pub use blocks::{AddressList, deliver, pack};
pub use boxes::copy_box;
pub use copy::{Stores, copy, repeat};
pub use fold::{fold, fold_and_echo};
pub use halves::{narrow, widen};
pub use isa::{Isa, prefetch, prefetch_to_write};
pub use locate::locate_extremes;
pub use scan::scan;
pub use scattered::{Listed, Strided, fold_listed, fold_strided};
pub use short_copy::{Fixed, Size, copy_short};
