//! The receiver's side of a message.

use std::sync::Arc;

use allcomm_device::driver::Direction;
use allcomm_reduce::{Stores, copy};
use allcomm_types::{Error, ErrorKind, Result};

use super::stage::{DEPTH, PeerRing, Stage, Stages};
use super::wire::{self, Context, EMPTIED, End, LONG, Message, Reply, WINDOW};
use crate::link::post::{Envelope, Packet};
use crate::mpi::{Pending, or_abort};

/// Where the pieces are read from, or received into.
enum Source {
    /// MPI, into the buffer or the stage.
    Mpi,
    /// MPI, one at a time into this scratch memory.
    Discarded(Vec<u8>),
    Ring(Arc<PeerRing>),
}

pub(super) struct Incoming {
    pub end: End,
    pub stage: Option<Box<Stage>>,
    source: Source,
    id: u32,
    /// The elements of the message.
    len: usize,
    /// The bytes that come in pieces, and the bytes in each.
    bytes: usize,
    piece: usize,
    /// Counts of pieces: asked of MPI, here, on their way to the buffer, and finished with.
    posted: usize,
    arrived: usize,
    copied: usize,
    freed: usize,
    /// After a failure the pieces are still taken, because the sender is counting them.
    error: Option<Error>,
}

impl Incoming {
    #[inline]
    pub fn new(end: &End, stage: Option<Box<Stage>>) -> Self {
        let [len, bytes, posted, arrived, copied, freed] = [0; 6];
        let (end, source, id, piece, error) = (end.clone(), Source::Mpi, 0, 1, None);
        Self { end, stage, source, id, len, bytes, piece, posted, arrived, copied, freed, error }
    }

    /// What takes the pieces of a message that has no receive, if any are coming.
    pub fn discarding(packet: &Packet, piece: usize) -> Option<Self> {
        let message = Message::of(&packet.envelope);
        let (peer, tag, element) = (message.source(), message.tag(), message.element());
        let (address, order, device) = (std::ptr::null_mut(), None, None);
        let end = End { sends: false, peer, tag, element, order, address, len: 0, device };
        let mut incoming = Self::new(&end, None);
        incoming.discard(packet, piece);
        (incoming.bytes > 0).then_some(incoming)
    }

    fn discard(&mut self, packet: &Packet, piece: usize) {
        if packet.envelope.kind == LONG && packet.payload().is_empty() {
            let message = Message::of(&packet.envelope);
            self.bytes = message.len() * message.element().size();
            (self.id, self.piece) = (packet.envelope.extra, piece);
            self.source = Source::Discarded(vec![0; piece.min(self.bytes)]);
        }
    }

    /// Matches this receive with the first packet of a message.
    #[inline]
    pub fn accept(&mut self, packet: &Packet, piece: usize, stages: &mut Stages) -> Reply {
        let (message, payload) = (Message::of(&packet.envelope), packet.payload());
        if let Err(error) = self.check(message) {
            self.error = Some(error);
            self.discard(packet, piece);
            return Reply::Refused;
        }
        (self.id, self.len) = (packet.envelope.extra, message.len());
        if packet.envelope.kind == LONG {
            (self.bytes, self.piece) = (self.len * self.end.element.size(), piece);
            let device = self.end.device.as_ref().map(|(device, _)| device);
            if let Some(ring) = stages.map(payload, device) {
                self.source = Source::Ring(ring);
                return Reply::FromRing;
            }
        } else if !payload.is_empty() {
            let mut dst = self.end.address;
            if let Some(stage) = &self.stage {
                (dst, self.bytes, self.piece) = (stage.slot(0, 0), payload.len(), payload.len());
                (self.posted, self.arrived) = (1, 1);
            }
            // SAFETY: the message fits in the buffer, and any payload fits in a stage.
            unsafe { payload.as_ptr().copy_to_nonoverlapping(dst, payload.len()) };
        }
        Reply::OverMpi
    }

    #[inline]
    fn check(&self, message: Message) -> Result<()> {
        let End { element, len, order, .. } = self.end;
        let (sent, kind) = (message.len(), message.element());
        let problem = match (message.order, order) {
            _ if kind != element || sent > len => {
                format!("the message is {sent} x {kind}, but the buffer holds {len} x {element}")
            }
            (Some(theirs), Some(ours)) if theirs != ours => {
                format!("the message is in {theirs} order, but the buffer in {ours} order")
            }
            _ => return Ok(()),
        };
        let error = Error::new(ErrorKind::Mismatch, format!("{problem}; it was discarded"));
        Err(error.blaming([message.source()]))
    }

    /// The sender and the id, while there are pieces still to ask MPI for.
    #[inline]
    pub fn unposted_id(&self) -> Option<(usize, u32)> {
        let asks = self.posted * self.piece < self.bytes && !matches!(self.source, Source::Ring(_));
        asks.then_some((self.end.peer, self.id))
    }

    /// Notes a `FILLED` packet, if it is for this message.
    pub fn filled(&mut self, envelope: &Envelope) {
        let is_ours = (envelope.from as usize, envelope.extra) == (self.end.peer, self.id);
        if is_ours && matches!(self.source, Source::Ring(_)) {
            self.arrive(envelope.detail == 0);
        }
    }

    fn arrive(&mut self, is_whole: bool) {
        self.arrived += 1;
        if !is_whole && self.error.is_none() {
            let message = format!("rank {} failed to copy it from its GPU", self.end.peer);
            self.error = Some(Error::new(ErrorKind::PeerFailed, message).blaming([self.end.peer]));
        }
    }

    #[inline]
    pub fn advance(&mut self, context: &mut Context) -> Option<Result<usize>> {
        while self.freed * self.piece < self.bytes {
            let before = self.freed;
            self.receive(context, self.bytes.div_ceil(self.piece));
            self.deliver(context);
            if self.freed == before {
                return None;
            }
        }
        Some(self.error.take().map_or(Ok(self.len), Err))
    }

    fn receive(&mut self, context: &mut Context, pieces: usize) {
        let depth = match (&self.source, &self.stage) {
            (Source::Ring(_), _) => return,
            (Source::Discarded(_), _) => 1,
            (Source::Mpi, Some(_)) => DEPTH,
            (Source::Mpi, None) => WINDOW,
        };
        while self.posted < pieces.min(self.freed + depth) {
            let span = wire::piece_of(self.bytes, self.piece, self.posted);
            let dst = match (&mut self.source, &self.stage) {
                (Source::Discarded(scratch), _) => scratch.as_mut_ptr(),
                (_, Some(stage)) => stage.slot(self.posted, self.piece),
                (_, None) => self.end.address.wrapping_add(span.at),
            };
            let (from, tag) = (Some(self.end.peer), wire::piece_tag(self.id));
            // SAFETY: the memory is unused until the piece is freed, and both ends cut alike.
            let receiving = unsafe { Pending::receive(context.comm, from, tag, dst, span.len) };
            context.pending.push_back(or_abort(receiving));
            self.posted += 1;
        }
        while let Some(len) = context.pending.front_mut().and_then(|p| or_abort(p.received())) {
            context.pending.pop_front();
            self.arrive(len > 0);
        }
    }

    fn deliver(&mut self, context: &mut Context) {
        let (stage, piece) = (self.stage.as_deref(), self.piece);
        for index in self.copied..self.arrived {
            let span = wire::piece_of(self.bytes, piece, index);
            let dst = self.end.address.wrapping_add(span.at);
            let src = match (&self.source, stage) {
                _ if self.error.is_some() => break,
                (Source::Ring(ring), _) => ring.slot(index, piece),
                (Source::Mpi, Some(stage)) => stage.slot(index, piece),
                _ => break,
            };
            // SAFETY: the slot holds the piece until it is freed, and the piece lies in the buffer.
            unsafe {
                match stage {
                    Some(stage) => {
                        self.error = stage.copy(index, Direction::Up, src, dst, span.len).err()
                    }
                    None => copy(src, dst, span.len, Stores::Cached),
                }
            }
        }
        self.copied = self.arrived;
        while self.freed < self.copied {
            match stage.map_or(Ok(true), |stage| stage.is_done(self.freed)) {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) => drop(self.error.get_or_insert(error)),
            }
            if matches!(self.source, Source::Ring(_)) {
                wire::notify((context.comm, context.post), self.end.peer, EMPTIED, self.id, 0);
            }
            self.freed += 1;
            context.moved += 1;
        }
    }
}
