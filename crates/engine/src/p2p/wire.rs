//! What the packets of a message say, and what both ends share.

use std::collections::VecDeque;

use allcomm_device::Device;
use allcomm_device::driver::RawStream;
use allcomm_types::plan::Span;
use allcomm_types::{Datatype, Order};

use crate::model::buffer::Raw;
use crate::sys::exit::or_abort;
use crate::transport::channel::{MAX_RING_BODY, Outbox};
use crate::transport::comm::{Transfer, tags};
use crate::transport::packet::{Envelope, MAX_BODY, Packet};

/// The kinds of packet from here on are those of messages.
pub(crate) const FIRST_KIND: u8 = 16;
/// These four begin a message. They have its length in `number`, its element type and memory order in
/// `detail`, and its [`Axes`] at the end of the body. For a type that is not a number, its signature takes
/// their place. With `blocks`, the sender can't receive meanwhile.
pub(super) const EAGER: u8 = FIRST_KIND;
pub(super) const IN_PIECES: u8 = FIRST_KIND + 1;
pub(super) const OFFERS_BUFFER: u8 = FIRST_KIND + 2;
pub(super) const OFFERS_STAGE: u8 = FIRST_KIND + 3;
pub(super) const REPLY: u8 = FIRST_KIND + 4;
pub(super) const STREAMED: u8 = FIRST_KIND + 5;
/// `detail` is 1 if the sender failed to fill the slot. As a transfer, such a piece is empty.
pub(super) const FILLED: u8 = FIRST_KIND + 6;
pub(super) const EMPTIED: u8 = FIRST_KIND + 7;

/// The most bytes that can be sent with no receive.
pub(crate) const MAX_UNANSWERED: usize = MAX_BODY - size_of::<[u32; MAX_AXES]>();

/// The most bytes in a packet through a ring.
pub(super) const MAX_IN_RING: usize = 32 << 10;
const _: () = assert!(MAX_IN_RING + size_of::<[u32; MAX_AXES]>() <= MAX_RING_BODY);

/// Ids run from 1 to this, because MPI promises no tag above 32767.
pub(super) const IDS: u16 = 32_000;

/// The most pieces of a host buffer that are under way at a time.
pub(super) const WINDOW: usize = 64;

const MAX_AXES: usize = 8;

/// In `detail`, for a type that is not a number.
pub(super) const OTHER: u8 = 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    /// The receiver has the data.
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

/// The fastest axes of an array whose order matters, the fastest first, or the signature of its type.
#[derive(Clone, Copy, Default)]
pub(crate) struct Axes([u32; MAX_AXES], u8);

impl Axes {
    #[inline]
    pub fn of(raw: &Raw, element: &Datatype) -> Self {
        if let Datatype::Other(signature, _) = element {
            return Self(bytemuck::cast(*signature), MAX_AXES as u8);
        }
        let (mut axes, count) = (Self::default(), raw.shape.len());
        if raw.order_matters() {
            axes.1 = count.min(MAX_AXES) as u8;
            for (index, axis) in axes.0.iter_mut().enumerate().take(count) {
                *axis =
                    raw.shape[if raw.order == Order::C { count - 1 - index } else { index }] as u32;
            }
        }
        axes
    }

    #[inline]
    pub(super) fn as_slice(&self) -> &[u32] {
        &self.0[..self.1.into()]
    }

    /// What a message's first packet holds besides its axes, and those.
    #[inline]
    pub(super) fn split(packet: Packet<'_>) -> (&[u8], Self) {
        let mut axes = Self([0; _], packet.envelope.axes);
        let (payload, bytes) = packet.body.split_at(packet.body.len() - 4 * usize::from(axes.1));
        if !bytes.is_empty() {
            bytemuck::cast_slice_mut(&mut axes.0)[..bytes.len()].copy_from_slice(bytes);
        }
        (payload, axes)
    }

    /// Whether each row of one array lands in one row of the other. The slowest axes may differ.
    #[inline]
    pub(super) fn line_up(&self, other: &Self) -> bool {
        let inner = usize::from(self.1.min(other.1).saturating_sub(1));
        inner == 0 || self.0[..inner] == other.0[..inner]
    }

    pub(super) fn shape(&self, order: Option<Order>) -> Vec<u32> {
        let axes = self.as_slice().iter().copied();
        if order == Some(Order::C) { axes.rev().collect() } else { axes.collect() }
    }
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
    pub axes: Axes,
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

    #[inline]
    pub(super) fn envelope(&self, kind: u8, id: u16, manner: Manner) -> Envelope {
        let element =
            if let Datatype::Number(number) = self.element { number as u8 } else { OTHER };
        let detail = element | self.order.map_or(0, |order| 1 + order as u8) << 6;
        let (number, tag, axes, blocks) =
            (self.len as u64, self.tag, self.axes.1, (manner.blocks && id != 0).into());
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
