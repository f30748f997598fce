//! Point-to-point messages: our own matching, over the eager channel and transfers of bytes.
//!
//! MPI never sees a user's tag, and is never given a receive that a longer message could match.
//! Every message begins as a packet that gives its tag, type and length:
//!
//! - An *eager* one carries its data. Up to 3968 bytes, sending it needs no receive.
//! - Any other has an *id*, and its send lasts until the receiver's [`Reply`](wire::Reply). Through a ring
//!   it still carries up to 32 KiB.
//! - A longer one through a ring *offers* the sender's buffer. The receiver reads that in place, or asks
//!   for it to be *streamed* through the ring.
//! - With no ring, or from a GPU, the data follows at once, in *pieces* under a tag made from the id. The
//!   receiver asks for them once it has checked the packet. Those of a message that it refuses, or will
//!   never receive, go to a scratch buffer.
//! - A long one from a GPU to a rank of the same node offers the sender's pinned *stage* instead. If the
//!   receiver can map that, each piece is only a `FILLED` and an `EMPTIED` packet.
//!
//! A rank's packets arrive in order, so its close notice means that no more messages or replies will come.
//!
//! The exchanges of halos need no matching, and have lanes of their own.

mod departures;
pub(crate) mod dropped;
mod entry;
mod incoming;
pub(crate) mod message;
pub(crate) mod messages;
mod outgoing;
mod posted;
mod queues;
pub(crate) mod shape;
mod stage;
mod tally;
mod unexpected;
pub(crate) mod wire;
