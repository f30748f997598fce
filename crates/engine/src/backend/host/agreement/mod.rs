//! Agreement over the network: finding out whether all ranks are in the same call.
//!
//! It is an all-reduce of the calls' headers, whose operator is "are they all equal?". Each message of a
//! [butterfly](super::butterfly) has its sender's header, or says that the sender already knows of a difference. After
//! the last round every rank has heard of every other, directly or not, and all reach the same verdict. The partners
//! don't depend on the call, so ranks in different calls still meet, and a message doesn't grow with the ranks.
//!
//! Say that rank 3 of four calls a broadcast, while the others call an all-reduce. In the first round 0 and 1 find their
//! headers equal, and 2 and 3 find theirs different. In the second, 2 tells 0 and 3 tells 1, so all four refuse the call.
//!
//! A short call's data, its [`payloads`], piggybacks on those messages, and the agreement is then the whole call. Partners
//! fold the same operands in the same order, so all ranks get the same bits.
//!
//! The schedule, the messages ([`envelopes`]) and the merging of payloads are the same on every route. What differs is who
//! sends the messages:
//!
//! | ranks | radix | who sends | where |
//! |---|---|---|---|
//! | on the `mpi` route | 2 | every rank | [`pairs`] |
//! | on nodes that each have at most 32 ranks, and at least 4 or as many as there are nodes | 4 | up to three ranks of each node at once, one to each partner | [`nodes`] |
//! | on other nodes | 2 | the first rank of each node, its *leader* | [`nodes`], which calls [`pairs`] |
//!
//! Neither radix serves for both. A radix of 4 halves the rounds, but a node sends three messages in each, which pays only
//! if three ranks send them side by side and then share what they heard. A lone rank would send them in turn: three
//! messages where two rounds of pairs send two.
//!
//! An agreement keeps a cursor, so a started call can leave it wherever it would wait, and resume it later. The
//! [pace](crate::progress::waits::waiter::Pace) of the waiter decides which it does.
//!
//! Ranks are named here by their *positions*: their places in the list of all ranks sorted by node. So the ranks of a
//! range of nodes are a range of positions. On the `mpi` route a rank's position is its number.

pub(super) mod envelopes;
pub(super) mod nodes;
pub(super) mod pairs;
pub(super) mod payloads;
