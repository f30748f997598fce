//! What the packets of a message say, and what both ends share.

use std::collections::VecDeque;
use std::fmt;

use allcomm_device::Device;
use allcomm_device::driver::RawStream;
use allcomm_types::plan::Span;
use allcomm_types::{ElementType, Order};

use crate::link::post::{Envelope, MAX_PAYLOAD, Post};
use crate::mpi::{Comm, Pending, or_abort, tags};

/// The kinds of packet from here on are those of messages. In all of them `extra` is the id.
pub(crate) const FIRST_KIND: u8 = 16;
/// These two have the length in `number`, and the element type and memory order in `detail`.
pub(super) const SHORT: u8 = FIRST_KIND;
pub(super) const LONG: u8 = FIRST_KIND + 1;
pub(super) const REPLY: u8 = FIRST_KIND + 2;
/// `detail` is 1 if the sender failed to fill the slot. Over MPI, such a piece is empty.
pub(super) const FILLED: u8 = FIRST_KIND + 3;
pub(super) const EMPTIED: u8 = FIRST_KIND + 4;

/// Ids run from 1 to this, because MPI promises no tag above 32767.
pub(super) const IDS: u32 = 32_000;

/// The most pieces of a host buffer that MPI is given at a time.
pub(super) const WINDOW: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    OverMpi,
    /// The receiver has mapped the ring on offer.
    FromRing,
    Refused,
}

impl Reply {
    pub fn decode(detail: u8) -> Self {
        [Self::OverMpi, Self::FromRing, Self::Refused][usize::from(detail)]
    }
}

/// This rank's checked end of a message.
#[derive(Clone)]
pub(crate) struct End {
    pub sends: bool,
    pub peer: usize,
    pub tag: u32,
    pub element: ElementType,
    /// Of an array whose order matters.
    pub order: Option<Order>,
    pub address: *mut u8,
    /// In elements.
    pub len: usize,
    /// For an array on a GPU that is not empty.
    pub device: Option<(Device, RawStream)>,
}

// SAFETY: the address is that of a buffer that is `Send`, and lent for the whole operation.
unsafe impl Send for End {}

impl End {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * self.element.size()
    }

    #[inline]
    pub(super) fn is_short(&self) -> bool {
        self.device.is_none() && self.bytes() <= MAX_PAYLOAD
    }

    #[inline]
    pub(super) fn matches(&self, envelope: &Envelope) -> bool {
        envelope.from as usize == self.peer && envelope.tag == self.tag
    }

    #[inline]
    pub(super) fn envelope(&self, id: u32) -> Envelope {
        let order = self.order.map_or(0, |order| 1 + order as u8);
        Envelope {
            kind: if self.is_short() { SHORT } else { LONG },
            number: self.len as u64,
            tag: self.tag,
            detail: self.element as u8 | order << 6,
            extra: id,
            ..Envelope::default()
        }
    }
}

/// A message that is waiting to be received, as [`probe`](crate::Communicator::probe) finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    source: usize,
    tag: u32,
    len: usize,
    element: ElementType,
    pub(super) order: Option<Order>,
}

impl Message {
    #[inline]
    pub(super) fn of(envelope: &Envelope) -> Self {
        let detail = usize::from(envelope.detail);
        Self {
            source: envelope.from as usize,
            tag: envelope.tag,
            len: envelope.number as usize,
            element: ElementType::ALL[detail & 63],
            order: [None, Some(Order::C), Some(Order::Fortran)][detail >> 6],
        }
    }

    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Its tag.
    pub fn tag(&self) -> u32 {
        self.tag
    }

    /// The number of its elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The type of its elements.
    pub fn element(&self) -> ElementType {
        self.element
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, tag, len, element, .. } = self;
        write!(f, "{len} x {element} from rank {source} with tag {tag}")
    }
}

/// What a transfer needs in order to advance.
pub(super) struct Context<'a> {
    pub comm: &'a Comm,
    pub post: &'a mut Post,
    pub pending: &'a mut VecDeque<Pending>,
    /// The bytes in a piece.
    pub piece: usize,
    /// Counts the pieces that are finished with.
    pub moved: u64,
}

/// Piece `index` of `bytes`.
#[inline]
pub(super) fn piece_of(bytes: usize, piece: usize, index: usize) -> Span {
    Span { at: 0, len: bytes }.clip(Span { at: index * piece, len: piece })
}

#[inline]
pub(super) fn piece_tag(id: u32) -> i32 {
    tags::PIECES + id as i32
}

/// Sends a packet about message `id`.
#[inline]
pub(super) fn notify((comm, post): (&Comm, &mut Post), to: usize, kind: u8, id: u32, detail: u8) {
    or_abort(post.send(comm, to, Envelope { kind, extra: id, detail, ..Envelope::default() }, &[]));
    or_abort(post.is_flushed());
}
