//! Any value that serde can encode, sent so that it arrives as it was or gives an error.
//!
//! The common formats can't do that. Those that describe themselves merge types, such as `Some(None)` with `None`, and
//! those that don't can neither notice another type nor serve untagged enums and flattened structs. So [`format`] keeps all
//! of serde's data model, and [`checked`] catches what a type's own `Deserialize` may still change.

mod budget;
mod calls;
mod checked;
mod decoder;
mod doubts;
mod encoder;
mod fingerprint;
mod format;
mod numbers;
mod reused;
mod vectors;

pub(crate) use checked::{Encoded, decode_each, encode};
pub(crate) use reused::Reused;
