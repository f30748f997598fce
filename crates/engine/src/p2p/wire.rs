//! What the packets of a message say, and what both ends share.

use std::collections::VecDeque;

use allcomm_device::Device;
use allcomm_device::driver::RawStream;
use allcomm_types::plan::Span;
use allcomm_types::{Datatype, Order, Signature};

use super::shape::{MAX_AXES, Shape};
use crate::sys::exit::or_abort;
use crate::transport::channel::{MAX_RING_BODY, Outbox};
use crate::transport::comm::tags;
use crate::transport::interface::Transfer;
use crate::transport::packet::{Envelope, MAX_BODY, Packet};

/// The kinds of packet from here on are those of messages.
pub(crate) const FIRST_KIND: u8 = 16;
/// These four begin a message. They have its length in `number`, its element type and memory order in
/// `detail`, and a *trailer* at the end of the body: its [`Shape`], and then its type's signature unless that is
/// a number. With `blocks`, the sender can't receive meanwhile.
pub(super) const EAGER: u8 = FIRST_KIND;
pub(super) const IN_PIECES: u8 = FIRST_KIND + 1;
pub(super) const OFFERS_BUFFER: u8 = FIRST_KIND + 2;
pub(super) const OFFERS_STAGE: u8 = FIRST_KIND + 3;
pub(super) const REPLY: u8 = FIRST_KIND + 4;
pub(super) const STREAMED: u8 = FIRST_KIND + 5;
/// `detail` is 1 if the sender failed to fill the slot. As a transfer, such a piece is empty.
pub(super) const FILLED: u8 = FIRST_KIND + 6;
pub(super) const EMPTIED: u8 = FIRST_KIND + 7;

/// The most bytes in a trailer.
pub(super) const MAX_TRAILER: usize = size_of::<[u32; MAX_AXES]>() + size_of::<Signature>();

/// The most bytes that can be sent with no receive.
pub(crate) const MAX_UNANSWERED: usize = MAX_BODY - MAX_TRAILER;

/// The most bytes in a packet through a ring.
pub(super) const MAX_IN_RING: usize = 32 << 10;
const _: () = assert!(MAX_IN_RING + MAX_TRAILER <= MAX_RING_BODY);

/// Ids run from 1 to this, because MPI promises no tag above 32767.
pub(super) const IDS: u16 = 32_000;

/// The most pieces of a host buffer that are under way at a time.
pub(super) const WINDOW: usize = 64;

/// In `detail`, for a type that is not a number.
pub(super) const OTHER: u8 = 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    /// The receiver has the data, or has discarded it on purpose.
    Taken,
    InPieces,
    Streamed,
    /// The receiver has mapped the stage on offer.
    FromStage,
    Refused,
}

impl Reply {
    pub fn decode(detail: u8) -> Self {
        [Self::Taken, Self::InPieces, Self::Streamed, Self::FromStage, Self::Refused]
            [usize::from(detail)]
    }
}

/// The first packet of a message, taken apart: what it carries, and the message's shape.
#[inline]
pub(super) fn split(packet: Packet<'_>) -> (&[u8], Shape) {
    let is_number = packet.envelope.detail & OTHER != OTHER;
    let end = packet.body.len() - if is_number { 0 } else { size_of::<Signature>() };
    Shape::split_off(&packet.body[..end], packet.envelope.axes)
}

pub(crate) const ANY: usize = usize::MAX;

/// This rank's checked end of a message.
#[derive(Clone)]
pub(crate) struct End {
    /// [`ANY`] in a receive from any rank, until a message has matched it.
    pub peer: usize,
    pub tag: u32,
    pub takes_any_tag: bool,
    pub element: Datatype,
    /// Of an array whose order matters.
    pub order: Option<Order>,
    pub shape: Shape,
    /// A receive takes only a message that fills its buffer.
    pub must_fill: bool,
    pub address: *mut u8,
    /// In elements.
    pub len: usize,
    /// For an array on a GPU that is not empty.
    pub device: Option<(Device, RawStream)>,
}

// SAFETY: the address is that of a buffer that is `Send`, and lent for the whole operation.
unsafe impl Send for End {}

/// How a message is sent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Manner {
    /// It lasts until it is matched, however short.
    pub synchronous: bool,
    /// The sender will wait for it before it starts any receive.
    pub blocks: bool,
}

impl End {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * self.element.size()
    }

    #[inline]
    pub(super) fn key(&self) -> (u32, u32) {
        (self.peer as u32, self.tag)
    }

    /// The peer and the tag of the messages that a receive takes, where `None` is any.
    #[inline]
    pub fn wanted(&self) -> (Option<usize>, Option<u32>) {
        ((self.peer != ANY).then_some(self.peer), (!self.takes_any_tag).then_some(self.tag))
    }

    /// Whether its send must wait for a reply.
    #[inline]
    pub fn needs_reply(&self, manner: Manner) -> bool {
        manner.synchronous || self.device.is_some() || self.bytes() > MAX_UNANSWERED
    }

    /// The end of its message's first packet. It may be put together in the `room`.
    #[inline]
    pub(super) fn trailer<'a>(&'a self, room: &'a mut [u8; MAX_TRAILER]) -> &'a [u8] {
        let shape = self.shape.bytes();
        let Datatype::Other(signature, _) = &self.element else { return shape };
        let trailer = &mut room[..shape.len() + size_of::<Signature>()];
        trailer[..shape.len()].copy_from_slice(shape);
        trailer[shape.len()..].copy_from_slice(bytemuck::bytes_of(signature));
        trailer
    }

    #[inline]
    pub(super) fn envelope(&self, kind: u8, id: u16, manner: Manner) -> Envelope {
        let element =
            if let Datatype::Number(number) = self.element { number as u8 } else { OTHER };
        let detail = element | self.order.map_or(0, |order| 1 + order as u8) << 6;
        let number = self.len as u64;
        let tag = self.tag;
        let axes = self.shape.summary();
        let blocks = (manner.blocks && id != 0).into();
        Envelope { kind, number, tag, detail, id, axes, blocks, ..Envelope::default() }
    }
}

/// What an operation needs in order to advance.
pub(super) struct Context<'a> {
    pub outbox: &'a mut Outbox,
    /// The pieces under way, oldest first.
    pub pending: &'a mut VecDeque<Transfer>,
    /// The bytes in a piece.
    pub piece: usize,
    /// Counts the pieces that are finished with.
    pub moved: &'a mut u64,
}

/// How far an operation has got.
pub(super) enum Step {
    /// With its length in elements.
    Over(allcomm_types::Result<usize>),
    /// It must be polled.
    Moving,
    /// Only a reply can move it on.
    Parked,
}

/// Piece `index` of `bytes`.
#[inline]
pub(super) fn piece_of(bytes: usize, piece: usize, index: usize) -> Span {
    Span { at: 0, len: bytes }.clip(Span { at: index * piece, len: piece })
}

#[inline]
pub(super) fn piece_tag(id: u16) -> i32 {
    tags::PIECES + i32::from(id)
}

/// Sends a packet about message `id`.
#[inline]
pub(super) fn notify(outbox: &mut Outbox, to: usize, kind: u8, id: u16, detail: u8) {
    outbox.ring(to);
    or_abort(outbox.send(to, Envelope { kind, id, detail, ..Envelope::default() }, [&[], &[]]));
}
