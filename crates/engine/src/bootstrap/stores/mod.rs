//! Swapping the ranks' addresses through a launcher's key-value store.

mod ancestors;
pub(crate) mod launched;
pub(crate) mod meeting;
mod ours;
mod reaching;
mod torch;
