//! The receiver's side of a message.

use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_reduce::{Stores, copy};
use allcomm_shm::Borrowed;
use allcomm_types::{Error, ErrorKind, Result};

use super::message::Message;
use super::shape::Shape;
use super::stage::{DEPTH, PeerStage, Stage, Stages};
use super::wire::{
    self, Context, EAGER, EMPTIED, End, IN_PIECES, MAX_IN_RING, OFFERS_BUFFER, OFFERS_STAGE, Reply,
    Step, WINDOW,
};
use crate::sys::exit::or_abort;
use crate::transport::channel::Outbox;
use crate::transport::packet::{Envelope, Packet};

/// From this many bytes the receiver reads the sender's buffer. Below it, streaming through the ring copies
/// twice but needs no system call. Two ends that both block stream at any length: their copies overlap, and the
/// sender's buffer stays in its own cache, which is 1.2 to 1.5 times as fast at 256 KiB and 1 MiB.
const BORROWED_FROM: usize = 128 << 10;

/// From this many bytes a streamed message bypasses the cache. That gains up to a sixth there, and halves the speed at 256 KiB.
const UNCACHED_FROM: usize = 8 << 20;

/// Where the pieces are read from, or received into.
enum PieceSource {
    /// Transfers, into the buffer or the stage.
    Transfers,
    /// Transfers, one at a time into this scratch memory.
    Discarded(Vec<u8>),
    PeerStage(Arc<PeerStage>),
    /// Packets, which are copied as they come.
    Stream,
}

pub(super) struct Incoming {
    pub end: End,
    pub stage: Option<Box<Stage>>,
    /// The receiver waits for it, and does nothing else.
    blocks: bool,
    source: PieceSource,
    id: u16,
    /// The elements of the message.
    len: usize,
    /// The bytes that come in pieces, and the bytes in each.
    bytes: usize,
    piece: usize,
    /// Counts of pieces: asked for, here, on their way to the buffer, and finished with.
    posted: usize,
    arrived: usize,
    copied: usize,
    freed: usize,
    /// After a failure the pieces are still taken, because the sender is counting them.
    error: Option<Error>,
}

impl Incoming {
    #[inline]
    pub fn new(end: &End, stage: Option<Box<Stage>>, blocks: bool) -> Self {
        let [len, bytes, posted, arrived, copied, freed] = [0; 6];
        let end = end.clone();
        let source = PieceSource::Transfers;
        let id = 0;
        let piece = 1;
        let error = None;
        Self {
            end,
            stage,
            blocks,
            source,
            id,
            len,
            bytes,
            piece,
            posted,
            arrived,
            copied,
            freed,
            error,
        }
    }

    /// What takes the pieces of a message that has no receive, if any are coming.
    pub fn discarding(packet: Packet, piece: usize) -> Option<Self> {
        let message = Message::of(packet);
        let end = End {
            peer: message.source(),
            tag: message.tag(),
            takes_any_tag: false,
            element: message.element,
            order: None,
            shape: Shape::default(),
            must_fill: false,
            address: std::ptr::null_mut(),
            len: 0,
            device: None,
        };
        let mut incoming = Self::new(&end, None, false);
        incoming.discard(packet, piece);
        (incoming.bytes > 0).then_some(incoming)
    }

    fn discard(&mut self, packet: Packet, piece: usize) {
        if packet.envelope.kind == IN_PIECES {
            let message = Message::of(packet);
            self.bytes = message.len() * message.element.size();
            self.id = packet.envelope.id;
            self.piece = piece;
            self.source = PieceSource::Discarded(vec![0; piece.min(self.bytes)]);
        }
    }

    /// Matches this receive with the first packet of a message.
    #[inline]
    pub fn accept(
        &mut self,
        packet: Packet,
        piece: usize,
        stages: &mut Stages,
        outbox: &Outbox,
    ) -> Reply {
        let message = Message::of(packet);
        let (payload, shape) = wire::split(packet);
        self.end.peer = message.source();
        self.end.tag = message.tag();
        if let Err(error) = self.check(message, &shape) {
            self.error = Some(error);
            self.discard(packet, piece);
            return Reply::Refused;
        }
        self.id = packet.envelope.id;
        self.len = message.len();
        if packet.envelope.kind != EAGER {
            self.bytes = self.len * self.end.element.size();
            self.piece = piece;
            return self.choose_source(packet.envelope, payload, stages, outbox);
        }
        if !payload.is_empty() {
            let mut dst = self.end.address;
            if let Some(stage) = &self.stage {
                dst = stage.slot(0, 0);
                self.bytes = payload.len();
                self.piece = payload.len();
                self.posted = 1;
                self.arrived = 1;
            }
            // SAFETY: the message fits in the buffer, and so any payload fits in its stage.
            unsafe { payload.as_ptr().copy_to_nonoverlapping(dst, payload.len()) };
        }
        Reply::Taken
    }

    fn choose_source(
        &mut self,
        Envelope { kind, blocks, .. }: Envelope,
        offer: &[u8],
        stages: &mut Stages,
        outbox: &Outbox,
    ) -> Reply {
        let device = self.end.device.as_ref().map(|(device, _)| device);
        if kind == OFFERS_STAGE
            && let Some(theirs) = stages.map(offer, device)
        {
            self.source = PieceSource::PeerStage(theirs);
            return Reply::FromStage;
        }
        if kind != OFFERS_BUFFER || device.is_some() {
            return Reply::InPieces;
        }
        // SAFETY: the offer is unanswered, and the message fits in the buffer.
        let borrow = || unsafe {
            outbox.borrow(bytemuck::pod_read_unaligned(offer), self.end.address, self.bytes)
        };
        let borrowed = if self.bytes >= BORROWED_FROM && !(self.blocks && blocks != 0) {
            borrow()
        } else {
            Borrowed::Denied
        };
        if borrowed == Borrowed::Denied {
            self.source = PieceSource::Stream;
            self.piece = MAX_IN_RING;
            return Reply::Streamed;
        }
        if borrowed == Borrowed::Revoked {
            self.blame_sender("gave up on the send");
        }
        self.bytes = 0;
        Reply::Taken
    }

    fn blame_sender(&mut self, what: &str) {
        let error = Error::new(ErrorKind::PeerFailed, format!("rank {} {what}", self.end.peer));
        self.error.get_or_insert(error.blaming([self.end.peer]));
    }

    #[inline]
    fn check(&self, message: Message, shape: &Shape) -> Result<()> {
        let End { element, len, order, must_fill, shape: ref room, .. } = self.end;
        let sent = message.len();
        let kind = message.element;
        let problem = match (message.order, order) {
            _ if kind != element || sent > len || (must_fill && sent < len) => {
                let [kind, element] =
                    [kind, element].map(|it| it.name_among([kind, element].into_iter()));
                format!("the message is {sent} x {kind}, but the buffer holds {len} x {element}")
            }
            (Some(theirs), Some(ours)) if theirs != ours => {
                format!("the message is in {theirs} order, but the buffer in {ours} order")
            }
            // Between equal shapes, each element keeps its index whether or not the guess is right.
            _ if (shape.is_order_guessed || room.is_order_guessed)
                && shape.axes() != room.axes() =>
            {
                let (end, guessed) =
                    if room.is_order_guessed { ("buffer", room) } else { ("message", shape) };
                format!(
                    "the {end} has the shape {guessed}, and could be in C or in Fortran order, since an axis \
                     is broadcast or has under two elements; give both ends the same shape, leave out that \
                     axis, or pass its `as_standard_layout()`"
                )
            }
            // Where neither has an order, each has at most one long axis.
            (Some(order), _) | (_, Some(order))
                if sent > 0 && !shape.lines_up_with(room, order) =>
            {
                format!(
                    "the message has the shape {shape}, but the buffer {room}, so their rows don't line up"
                )
            }
            _ => return Ok(()),
        };
        let error = Error::new(ErrorKind::Mismatch, format!("{problem}; it was discarded"));
        Err(error.blaming([message.source()]))
    }

    /// The sender and the id, while there are pieces still to ask for.
    #[inline]
    pub fn unposted_id(&self) -> Option<(usize, u16)> {
        let asks = self.posted * self.piece < self.bytes
            && matches!(self.source, PieceSource::Transfers | PieceSource::Discarded(_));
        asks.then_some((self.end.peer, self.id))
    }

    pub fn needs_packets(&self) -> bool {
        matches!(self.source, PieceSource::PeerStage(_) | PieceSource::Stream)
    }

    /// Takes a `FILLED` or `STREAMED` packet, and returns whether it is for this message.
    pub fn take_piece(&mut self, packet: Packet) -> bool {
        let is_ours = (packet.from(), packet.envelope.id) == (self.end.peer, self.id)
            && self.arrived * self.piece < self.bytes;
        match self.source {
            PieceSource::PeerStage(_) if is_ours => self.arrive(packet.envelope.detail == 0),
            PieceSource::Stream if is_ours => {
                let span = wire::piece_of(self.bytes, self.piece, self.arrived);
                assert_eq!(span.len, packet.body.len(), "both ends cut alike");
                let stores =
                    if self.bytes < UNCACHED_FROM { Stores::Cached } else { Stores::Streaming };
                // SAFETY: the piece lies in the buffer, which is on the host.
                unsafe {
                    copy(packet.body.as_ptr(), self.end.address.add(span.at), span.len, stores);
                };
                self.arrive(true);
            }
            _ => return false,
        }
        true
    }

    fn arrive(&mut self, is_whole: bool) {
        self.arrived += 1;
        if !is_whole {
            self.blame_sender("failed to copy it from its GPU");
        }
    }

    #[inline]
    pub fn advance(&mut self, context: &mut Context) -> Step {
        while self.freed * self.piece < self.bytes {
            let before = self.freed;
            self.receive(context, self.bytes.div_ceil(self.piece));
            self.deliver(context);
            if self.freed == before {
                return Step::Moving;
            }
        }
        Step::Over(self.outcome())
    }

    /// Once no piece is left to come.
    #[inline]
    pub fn outcome(&mut self) -> Result<usize> {
        self.error.take().map_or(Ok(self.len), Err)
    }

    fn receive(&mut self, context: &mut Context, pieces: usize) {
        let depth = match (&self.source, &self.stage) {
            (PieceSource::PeerStage(_) | PieceSource::Stream, _) => return,
            _ if !context.outbox.comm.allows_this_thread() => return,
            (PieceSource::Discarded(_), _) => 1,
            (PieceSource::Transfers, Some(_)) => DEPTH,
            (PieceSource::Transfers, None) => WINDOW,
        };
        while self.posted < pieces.min(self.freed + depth) {
            let span = wire::piece_of(self.bytes, self.piece, self.posted);
            let dst = match (&mut self.source, &self.stage) {
                (PieceSource::Discarded(scratch), _) => scratch.as_mut_ptr(),
                (_, Some(stage)) => stage.slot(self.posted, self.piece),
                (_, None) => self.end.address.wrapping_add(span.at),
            };
            let from = Some(self.end.peer);
            let tag = wire::piece_tag(self.id);
            // SAFETY: the memory is unused until the piece is freed, and both ends cut alike.
            let receiving = unsafe { context.outbox.comm.receive(from, tag, dst, span.len) };
            context.pending.push_back(or_abort(receiving));
            self.posted += 1;
        }
        while let Some(len) = context.pending.front_mut().and_then(|p| or_abort(p.received())) {
            context.pending.pop_front();
            self.arrive(len > 0);
        }
    }

    fn deliver(&mut self, context: &mut Context) {
        let stage = self.stage.as_deref();
        let piece = self.piece;
        for index in self.copied..self.arrived {
            let span = wire::piece_of(self.bytes, piece, index);
            let dst = self.end.address.wrapping_add(span.at);
            let src = match (&self.source, stage) {
                _ if self.error.is_some() => break,
                (PieceSource::PeerStage(theirs), _) => theirs.slot(index, piece),
                (PieceSource::Transfers, Some(stage)) => stage.slot(index, piece),
                _ => break,
            };
            // SAFETY: the slot holds the piece until it is freed, and the piece lies in the buffer.
            unsafe {
                match stage {
                    Some(stage) => {
                        self.error =
                            stage.copies.copy(index, Direction::Up, src, dst, span.len).err();
                    }
                    None => copy(src, dst, span.len, Stores::Cached),
                }
            }
        }
        self.copied = self.arrived;
        while self.freed < self.copied {
            match stage.map_or(Ok(true), |stage| stage.copies.is_done(self.freed)) {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) => drop(self.error.get_or_insert(error)),
            }
            if matches!(self.source, PieceSource::PeerStage(_)) {
                wire::notify(context.outbox, self.end.peer, EMPTIED, self.id, 0);
            }
            self.freed += 1;
            *context.moved += 1;
        }
    }
}
