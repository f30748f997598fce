//! One send or receive, from its start until its outcome is collected.

use std::collections::VecDeque;

use allcomm_types::Result;

use super::incoming::Incoming;
use super::message::Message;
use super::outgoing::Outgoing;
use super::stage::Stage;
use super::wire::End;
use crate::sys::cleanup::Orphan;
use crate::transport::interface::Transfer;
use crate::transport::packet::Packet;

#[derive(Default)]
pub(super) enum Stand {
    #[default]
    Free,
    Out(Outgoing),
    In(Incoming),
    Over(Result<usize>),
}

/// The fields are dropped in this order, so that transfers let go of memory before it is freed.
#[derive(Default)]
pub(super) struct Entry {
    pub pending: VecDeque<Transfer>,
    pub stand: Stand,
    /// Set if nobody will collect the outcome.
    pub orphan: Option<Orphan>,
    pub sends: bool,
    pub is_moving: bool,
    /// Whether it was behind another when it began.
    pub is_behind: bool,
    /// What a receive has matched. It stays until the slot is used again.
    pub message: Option<Message>,
}

/// An operation's end, its stage, and for a send its id.
type Unfinished<'a> = (&'a End, &'a mut Option<Box<Stage>>, Option<u16>);

impl Stand {
    #[inline]
    pub fn parts(&mut self) -> Option<Unfinished<'_>> {
        match self {
            Self::Out(outgoing) => Some((&outgoing.end, &mut outgoing.stage, Some(outgoing.id))),
            Self::In(incoming) => Some((&incoming.end, &mut incoming.stage, None)),
            _ => None,
        }
    }

    pub fn take_piece(&mut self, packet: Packet) -> bool {
        if let Self::In(incoming) = self { incoming.take_piece(packet) } else { false }
    }
}
