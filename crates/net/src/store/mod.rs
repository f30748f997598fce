//! A small key-value store, in which the ranks and the launchers of a job meet.
//!
//! The first node's launcher runs the [`Server`]. It gives each rank an [`Invitation`], with which that opens a [`Client`].

mod client;
mod invitation;
mod request;
mod server;

pub use client::Client;
pub use invitation::{Invitation, STORE_VARIABLE};
pub use server::Server;

/// The key that a launcher sets once the process of a `rank` has ended, so that nobody waits for it any longer.
pub fn exited_key(rank: usize) -> String {
    format!("allcomm/exited/{rank}")
}
