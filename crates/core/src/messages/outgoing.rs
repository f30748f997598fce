//! The sender's side of a message.

use allcomm_device::driver::Direction;
use allcomm_types::{Error, ErrorKind, Result};

use super::stage::{DEPTH, Stage};
use super::wire::{self, Context, End, FILLED, Reply, WINDOW};
use crate::link::post::Post;
use crate::mpi::{Comm, Pending, or_abort};

pub(super) struct Outgoing {
    pub id: u32,
    pub stage: Option<Box<Stage>>,
    end: End,
    /// The post's number for the first packet.
    packet: u64,
    offers_ring: bool,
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
    /// Posts the first packet.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until `advance` returns an outcome.
    #[inline]
    pub unsafe fn start(
        (comm, post): (&Comm, &mut Post),
        end: &End,
        id: u32,
        stage: Option<Box<Stage>>,
    ) -> Result<Self> {
        let offer = stage.as_ref().and_then(|stage| stage.locator);
        let payload = match &offer {
            Some(locator) => bytemuck::bytes_of(locator),
            None if !end.is_short() || end.len == 0 => &[],
            // SAFETY: the caller's promise, and a short message is on the host.
            None => unsafe { std::slice::from_raw_parts(end.address, end.bytes()) },
        };
        Ok(Self {
            packet: post.send(comm, end.peer, end.envelope(id), payload)?,
            id,
            stage,
            end: end.clone(),
            offers_ring: offer.is_some(),
            reply: (id == 0).then_some(Reply::OverMpi),
            fetched: 0,
            sent: 0,
            freed: 0,
            is_spoiled: false,
            error: None,
        })
    }

    pub fn hear(&mut self, reply: Reply) {
        if self.reply.is_none() && *self.reply.insert(reply) == Reply::Refused {
            let (peer, len, element) = (self.end.peer, self.end.len, self.end.element);
            let message = format!(
                "rank {peer} refused {len} x {element}: its buffer is too short, or of another \
                 type or memory order"
            );
            self.error.get_or_insert(Error::new(ErrorKind::PeerFailed, message).blaming([peer]));
        }
    }

    pub fn peer_left(&mut self, peer: usize, news: &Error) {
        if peer == self.end.peer && self.reply.is_none() {
            self.reply = Some(Reply::Refused);
            self.error.get_or_insert_with(|| news.clone());
        }
    }

    pub fn emptied(&mut self) {
        self.freed += 1;
    }

    #[inline]
    pub fn advance(&mut self, context: &mut Context) -> Option<Result<usize>> {
        let pieces = match self.end.is_short() {
            true => 0,
            false if self.offers_ring && self.reply == Some(Reply::Refused) => 0,
            false => self.end.bytes().div_ceil(context.piece),
        };
        if self.freed < pieces {
            self.move_pieces(context, pieces);
        }
        let is_over = self.freed == pieces && self.reply.is_some();
        (is_over && context.post.is_sent(self.packet))
            .then(|| self.error.take().map_or(Ok(self.end.len), Err))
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
        let (address, bytes, piece) = (self.end.address, self.end.bytes(), context.piece);
        let room = pieces.min(self.freed + if self.stage.is_some() { DEPTH } else { WINDOW });
        for index in self.fetched..room {
            let span = wire::piece_of(bytes, piece, index);
            let Some(stage) = self.stage.as_ref().filter(|_| !self.is_spoiled) else { break };
            let (src, dst) = (address.wrapping_add(span.at), stage.slot(index, piece));
            // SAFETY: the piece lies in the buffer, and the slot's last piece is finished with.
            let fetched = unsafe { stage.copy(index, Direction::Down, src, dst, span.len) };
            fetched.unwrap_or_else(|error| self.spoil(error));
        }
        self.fetched = room;
        while self.sent < room && (self.reply.is_some() || !self.offers_ring) {
            let span = wire::piece_of(bytes, piece, self.sent);
            let mut src = address.wrapping_add(span.at);
            if let Some(stage) = &self.stage {
                src = stage.slot(self.sent, piece);
                match stage.is_done(self.sent) {
                    Ok(false) => break,
                    Ok(true) => {}
                    Err(error) => self.spoil(error),
                }
            }
            let (comm, peer) = (context.comm, self.end.peer);
            if self.reply == Some(Reply::FromRing) {
                wire::notify((comm, context.post), peer, FILLED, self.id, self.is_spoiled.into());
            } else {
                let (tag, len) =
                    (wire::piece_tag(self.id), if self.is_spoiled { 0 } else { span.len });
                // SAFETY: the memory is not changed or given back until the piece is freed.
                let sending = unsafe { Pending::send(comm, peer, tag, src, len) };
                context.pending.push_back(or_abort(sending));
            }
            self.sent += 1;
            context.moved += 1;
        }
    }
}
