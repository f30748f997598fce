//! Host collectives and messages inside one node, over shared memory. Knows neither MPI nor CUDA.
//!
//! [`Segment`] is the memory, [`steps`] the protocol that orders access to it, and [`Node`] runs
//! any [`Plan`](allcomm_types::plan::Plan) on the two, or lets a sender run ahead in an eager call. Messages go through a [`ring`], and a [`Mesh`] holds
//! those of a node.

mod address_space;
mod algorithms;
mod arena;
mod direct;
pub mod duplex;
pub mod eager;
mod fastboxes;
mod fork;
mod handover;
mod liveness;
mod loans;
mod mesh;
mod node;
mod remote;
pub mod ring;
mod segment;
pub mod steps;
mod tuning;

pub use address_space::{AddressSpace, Visit};
pub use arena::{Share, process_token};
pub use eager::backlog::Backlog;
pub use eager::calls::Halt;
pub use handover::{Claim, Offer, SocketName};
pub use mesh::{Borrowed, Mesh, RemoteBuffer, RingReader, RingWriter};
pub use node::{Header, Node, NodeMemory, Verdict, Wait};
pub use segment::{Locator, Segment};
pub use tuning::Tuning;
