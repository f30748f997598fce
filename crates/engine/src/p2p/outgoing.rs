//! The sender's side of a message.

use allcomm_device::driver::Direction;
use allcomm_types::{Error, ErrorKind, Result};

use super::stage::{DEPTH, Stage};
use super::wire::{
    self, Context, EAGER, End, FILLED, IN_PIECES, MAX_IN_RING, MAX_TRAILER, MAX_UNANSWERED, Manner,
    OFFERS_BUFFER, OFFERS_STAGE, Reply, STREAMED, Step, WINDOW,
};
use crate::sys::exit::or_abort;
use crate::transport::channel::Outbox;
use crate::transport::packet::Envelope;

/// A send that needs no reply waits only while this many bytes of packets have yet to leave.
pub(super) const MAX_HELD: usize = 64 << 20;

/// Sends the first packet of a message, and returns its kind.
///
/// # Safety
/// The buffer stays valid and unchanged until the operation is over.
#[inline]
pub(super) unsafe fn announce(
    outbox: &mut Outbox,
    end: &End,
    id: u16,
    manner: Manner,
    stage: Option<&Stage>,
) -> Result<u8> {
    let ring = outbox.ring(end.peer);
    let lent = &mut None;
    let most = if ring.is_some() { MAX_IN_RING } else { MAX_UNANSWERED };
    let (kind, payload) = match (stage, ring) {
        (Some(Stage { locator: Some(locator), .. }), _) => {
            (OFFERS_STAGE, bytemuck::bytes_of(locator))
        }
        (None, _) if end.len == 0 => (EAGER, &[][..]),
        (None, _) if end.bytes() <= most => {
            // SAFETY: the caller's promise, and a buffer with no stage is on the host.
            (EAGER, unsafe { std::slice::from_raw_parts(end.address, end.bytes()) })
        }
        (None, Some(ring)) => {
            (OFFERS_BUFFER, bytemuck::bytes_of(lent.insert(ring.lend(end.address))))
        }
        _ => (IN_PIECES, &[][..]),
    };
    let mut room = [0; MAX_TRAILER];
    let body = [payload, end.trailer(&mut room)];
    outbox.send(end.peer, end.envelope(kind, id, manner), body)?;
    outbox.ring(end.peer).filter(|_| manner.blocks).inspect(|ring| ring.prepare(payload.len()));
    Ok(kind)
}

pub(super) struct Outgoing {
    pub id: u16,
    pub stage: Option<Box<Stage>>,
    pub end: End,
    /// Of the first packet.
    pub kind: u8,
    reply: Option<Reply>,
    /// Counts of pieces: on their way down from the GPU, handed over, and finished with.
    fetched: usize,
    sent: usize,
    freed: usize,
    /// After a failure the pieces still go, empty, because the receiver is counting them.
    is_spoiled: bool,
    error: Option<Error>,
}

impl Outgoing {
    /// For a message that has been [announced](announce).
    #[inline]
    pub fn new(end: &End, id: u16, kind: u8, stage: Option<Box<Stage>>) -> Self {
        let end = end.clone();
        let reply = (id == 0).then_some(Reply::Taken);
        Self {
            id,
            stage,
            end,
            kind,
            reply,
            fetched: 0,
            sent: 0,
            freed: 0,
            is_spoiled: false,
            error: None,
        }
    }

    #[inline]
    pub fn hear(&mut self, reply: Reply) {
        if self.reply.is_none() && *self.reply.insert(reply) == Reply::Refused {
            let peer = self.end.peer;
            let len = self.end.len;
            let element = self.end.element;
            let message = format!(
                "rank {peer} refused {len} x {element}: its buffer is of another length, \
                 type, shape or memory order"
            );
            self.error.get_or_insert(Error::new(ErrorKind::PeerFailed, message).blaming([peer]));
        }
    }

    /// No reply will come, if none has.
    pub fn give_up(&mut self, cause: &Error) {
        if self.reply.is_none() {
            self.reply = Some(Reply::Refused);
            self.error.get_or_insert_with(|| cause.clone());
        }
    }

    /// Whether the receiver may have handed its buffer to MPI.
    pub fn is_in_transfers(&self) -> bool {
        self.kind == IN_PIECES || self.reply == Some(Reply::InPieces)
    }

    pub fn emptied(&mut self) {
        self.freed += 1;
    }

    #[inline]
    pub fn advance(&mut self, context: &mut Context) -> Step {
        let is_sent = match (self.kind, self.reply) {
            (EAGER, _) if self.id == 0 => {
                or_abort(context.outbox.flush(crate::transport::channel::Flush::All));
                context.outbox.held() <= MAX_HELD
            }
            (_, Some(Reply::Streamed)) => self.stream(context),
            (IN_PIECES, _)
            | (OFFERS_STAGE, None)
            | (_, Some(Reply::InPieces | Reply::FromStage)) => {
                let pieces = self.end.bytes().div_ceil(context.piece);
                if self.freed < pieces && context.outbox.comm.allows_this_thread() {
                    self.move_pieces(context, pieces);
                }
                self.freed == pieces
            }
            (OFFERS_STAGE, Some(Reply::Taken)) => {
                // The receiver has discarded it, while the first pieces may still be on their way down.
                if let Some(Err(error)) = self.stage.as_ref().map(|stage| stage.copies.drain()) {
                    self.spoil(error);
                }
                true
            }
            _ => true,
        };
        match (is_sent, self.reply) {
            (false, _) => Step::Moving,
            (true, None) => Step::Parked,
            (true, Some(_)) => Step::Over(self.error.take().map_or(Ok(self.end.len), Err)),
        }
    }

    /// Fills the ring, and returns whether all has gone.
    fn stream(&mut self, context: &mut Context) -> bool {
        let envelope = Envelope { kind: STREAMED, id: self.id, ..Envelope::default() };
        loop {
            let span = wire::piece_of(self.end.bytes(), MAX_IN_RING, self.sent);
            // SAFETY: the piece lies in the buffer, which is on the host, since it was offered.
            let piece =
                unsafe { std::slice::from_raw_parts(self.end.address.add(span.at), span.len) };
            if piece.is_empty() || !context.outbox.try_send(self.end.peer, envelope, [piece, &[]]) {
                return piece.is_empty();
            }
            self.sent += 1;
            *context.moved += 1;
        }
    }

    fn spoil(&mut self, error: Error) {
        self.is_spoiled = true;
        self.error.get_or_insert(error);
    }

    fn move_pieces(&mut self, context: &mut Context, pieces: usize) {
        while context.pending.front_mut().is_some_and(|piece| or_abort(piece.test())) {
            context.pending.pop_front();
            self.freed += 1;
        }
        let address = self.end.address;
        let bytes = self.end.bytes();
        let piece = context.piece;
        let room = pieces.min(self.freed + if self.stage.is_some() { DEPTH } else { WINDOW });
        for index in self.fetched..room {
            let span = wire::piece_of(bytes, piece, index);
            let Some(stage) = self.stage.as_ref().filter(|_| !self.is_spoiled) else { break };
            let src = address.wrapping_add(span.at);
            let dst = stage.slot(index, piece);
            // SAFETY: the piece lies in the buffer, and the slot's last piece is finished with.
            let fetched = unsafe { stage.copies.copy(index, Direction::Down, src, dst, span.len) };
            fetched.unwrap_or_else(|error| self.spoil(error));
        }
        self.fetched = room;
        while self.sent < room && (self.reply.is_some() || self.kind == IN_PIECES) {
            let span = wire::piece_of(bytes, piece, self.sent);
            let mut src = address.wrapping_add(span.at);
            if let Some(stage) = &self.stage {
                src = stage.slot(self.sent, piece);
                match stage.copies.is_done(self.sent) {
                    Ok(false) => break,
                    Ok(true) => {}
                    Err(error) => self.spoil(error),
                }
            }
            let peer = self.end.peer;
            if self.reply == Some(Reply::FromStage) {
                wire::notify(context.outbox, peer, FILLED, self.id, self.is_spoiled.into());
            } else {
                let tag = wire::piece_tag(self.id);
                let len = if self.is_spoiled { 0 } else { span.len };
                // SAFETY: the memory is not changed or given back until the piece is freed.
                let sending = unsafe { context.outbox.comm.send(peer, tag, src, len) };
                context.pending.push_back(or_abort(sending));
            }
            self.sent += 1;
            *context.moved += 1;
        }
    }
}
