//! Steps 2 and 4 of a call on host arrays: agree, and run.
//!
//! The two are one pass wherever the data is short enough to piggyback on the headers. Ranks whose
//! calls differ must still meet, so every call on a communicator agrees in the same way, whatever
//! then carries its data: in shared memory, over the network, or through both.

mod agreement;
mod butterfly;
mod envelopes;
mod flat;
mod hierarchical;
mod network;
mod node_agreement;
mod payloads;
pub(crate) mod routes;
mod transposed;
mod two_level;
