//! Redistribution: moving an array that is cut among the ranks in one way to where it is cut in another.
//!
//! # Words
//!
//! The ranks share one *global* array of up to four axes, whose elements are *cells*. A *block* is a box of its cells, and how
//! those lie in one rank's memory. Each rank *has* one block and *wants* one. A *piece* is the box that one rank's block of
//! either kind has in common with another rank's block of the other kind. A *field* is a source and a destination for those
//! two blocks, and one call may move several.
//!
//! # Making a plan
//!
//! The ranks gather each other's two blocks, which are a few words whatever their cells (`block`, `ways`). Each rank then checks its own
//! against all of them (`coverage`), and works out its pieces (`schedule`). Both ends of a piece compute the same
//! [`BoxCopy`](allcomm_types::boxes::BoxCopy), so a call has no lengths or types to match.
//!
//! # One call
//!
//! A call is a collective, whose header names the plan, the direction and the number of fields (`transfer`).
//!
//! | the piece goes | how | where |
//! |---|---|---|
//! | to a rank of the same node | in one copy from a shared array or a thread's, and else in tiles through shared memory | `host`, and `shm/src/collectives/pieces.rs` |
//! | to another node | as a message of its own, unless a rank has very many peers, or many for short pieces | `messages` |
//! | to another node otherwise | packed, in one varying all-to-all on the host route | `packed` |
//! | between threads on one GPU | in one kernel that reads the sender's array | `gpu` |
//! | between processes on one GPU, in a short blocking call | as on the host, between copies of the whole arrays | `through_host` |
//! | between any other GPU arrays | packed by a kernel, in one varying all-to-all on the device route | `packed` |
//!
//! The sender does any transposing of a piece that is packed, so the receiver only copies rows. The modules below are listed
//! from the lowest.

pub(crate) mod block;

mod coverage;

mod packed;

mod messages;

pub(crate) mod schedule;

pub(crate) mod ways;

pub(crate) mod host;

pub(crate) mod gpu;

mod through_host;

pub(crate) mod transfer;

pub(crate) mod handle;
