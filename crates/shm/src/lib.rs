//! Host collectives and messages inside one node, over shared memory. This crate knows neither MPI nor CUDA.
//!
//! - A [`Segment`] is a block of memory that the node's ranks all map. An [`Offer`] and a [`Claim`] pass it between them.
//! - A [`Node`] runs any [`Plan`](allcomm_types::plan::Plan) on a segment, in [`steps`] that all ranks take together. In
//!   an [`eager`] call it lets a sender run ahead instead.
//! - A [`RingPool`] holds the [`ring`]s that carry messages, and a [`duplex`] pairs two of them for a halo.
//! - A [`Share`] is the memory of a rank's shared array.
//!
//! Both collectives and messages read long data from its owner's buffer where they can, through `peer_memory`.

mod arena;
mod collectives;
pub mod duplex;
pub mod eager;
mod fastboxes;
mod fork;
mod handover;
mod node;
mod peer_memory;
pub mod ring;
mod ring_pool;
mod segment;
pub mod shelves;
mod slots;
pub mod steps;
mod tuning;

pub use arena::{Share, process_token};
pub use collectives::notes::Note;
pub use collectives::pieces::{Fields, NodePieces, Spread};
pub use eager::{EagerBacklog, Halt, StartedRing};
pub use handover::{Claim, Offer, SocketName};
pub use node::{Header, Node, NodeMemory, Verdict, Wait};
pub use peer_memory::gate::{AddressSpace, Visit};
pub use ring_pool::directory::RingPool;
pub use ring_pool::ends::{Borrowed, RemoteBuffer, RingReader, RingWriter};
pub use segment::{Locator, Segment};
pub use tuning::Tuning;
