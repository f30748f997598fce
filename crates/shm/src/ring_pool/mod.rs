//! The [rings](crate::ring) that carry messages between the ranks of a node, all in one sparse segment.
//!
//! Each rank has an area with a *directory*, and room for the rings that it writes. It opens a ring when it first writes
//! to a rank in a *context*, which stands for a communicator. It lists the ring in its directory under a key made of the
//! two, and adds one to the reader's *doorbell*, which tells that rank to look through the directories. So memory grows
//! with the pairs that talk, and a new pair needs no handshake and no descriptor. Whichever end lets go of a ring last
//! gives its pages back.
//!
//! A long message need not pass through the ring. The sender [lends](crate::peer_memory) its buffer, and the receiver
//! copies it once. A sender that gives up first revokes all that it has lent through that ring.

pub(crate) mod directory;
pub(crate) mod ends;
pub(crate) mod ring_memory;
#[cfg(test)]
mod tests;
