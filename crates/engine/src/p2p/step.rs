//! What a send or a receive is given in order to take a step, and what it answers.

use std::collections::VecDeque;

use allcomm_types::Result;

use super::wire::PieceChannel;
use crate::transport::channel::Outbox;
use crate::transport::interface::Transfer;

/// What an operation needs in order to advance.
pub(super) struct Context<'a> {
    pub outbox: &'a mut Outbox,
    /// The operation's pieces that are under way, oldest first.
    pub transfers: &'a mut VecDeque<Transfer>,
    /// The bytes in a piece.
    pub piece_size: usize,
    /// The link's count of things that have moved, to which each piece adds one.
    pub activity: &'a mut u64,
}

/// How far an operation has got.
pub(super) enum Step {
    /// It is over, with the number of its elements or an error.
    Over(Result<usize>),
    /// It must be polled again.
    Moving,
    /// Only a reply can move it on.
    AwaitsReply,
    /// It is streamed, and waits for the same thing after each step until it is over.
    Stalled(Stall),
}

/// What a streamed message waits for.
#[derive(Clone, Copy)]
pub(super) enum Stall {
    /// A send waits for room in the ring to its peer.
    ForRoom { peer: usize },
    /// A receive waits for the packet with its next piece.
    ForPiece(PieceChannel),
}
