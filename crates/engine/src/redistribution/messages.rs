//! The pieces of host arrays that cross the network as one message each.
//!
//! A pencil has few peers, and an all-to-all would have to look at all ranks. Here a piece also leaves as soon as it is packed, and
//! one that is contiguous at either end is not copied there.

use allcomm_reduce::{Stores, copy_box};
use allcomm_shm::Fields;
use allcomm_types::Result;
use allcomm_types::boxes::{BoxCopy, Piece};

use super::packed::{PackedPieces, packed_size, total_size};
use crate::backend::pairwise::{MAX_MESSAGE, Wire};
use crate::engine::calls::Engine;
use crate::model::call::Call;
use crate::model::describe::Work;
use crate::model::outcome::{Moved, Outcome};
use crate::model::route::Route;
use crate::model::stages::{FEW, WORTH_A_TRANSFER};
use crate::progress::team::Team;

/// A rank has all its messages under way at once, and so at most this many in each direction.
const MAX_PEERS: usize = 64;

/// Whether messages serve better than an all-to-all, which can collect a node's short pieces. All ranks decide alike.
pub(super) fn suit(pieces: &PackedPieces, fields: Fields) -> bool {
    let longest = pieces.largest.saturating_mul(fields.count());
    let most_peers = if longest < WORTH_A_TRANSFER { FEW } else { MAX_PEERS };
    pieces.most_peers <= most_peers && longest <= MAX_MESSAGE
}

/// Agrees on `call`, and moves the `pieces` of all `fields`.
///
/// # Safety
/// The host route has a network, which messages [`suit`]. Ranks with the same call have matching pieces and as many fields. The
/// pieces can be read in the sources and written in the destinations. No written byte is in a second piece.
pub(super) unsafe fn run(
    engine: &mut Engine,
    call: &Call,
    work: Work,
    pieces: &PackedPieces,
    fields: Fields,
) -> Outcome<()> {
    let sent = total_size(&pieces.outgoing, fields.count());
    let room = sent.saturating_add(total_size(&pieces.incoming, fields.count()));
    engine.with_scratch(call, &work, room, |engine, _, scratch| {
        engine.agree(call, Ok(()), &work.terms)?;
        let outgoing = messages(&pieces.outgoing, fields, scratch);
        let incoming = messages(&pieces.incoming, fields, scratch.wrapping_add(sent));
        let mut waiter = Team { member: &engine.member, history: &engine.history }.waiter();
        engine.host.with_wire(&mut waiter, |wire| {
            // SAFETY: the ranks have agreed, so their messages match. The caller lends the pieces, and the scratch has room for all.
            unsafe { exchange(wire, outgoing, incoming) }
        })?;
        let route = if engine.host.is_on(Route::Mpi) { Route::Mpi } else { Route::ShmMpi };
        engine.moved = Some(Moved { route, bytes: 0 });
        Ok(())
    })
}

/// All fields of one piece.
#[derive(Clone, Copy)]
struct Message<'a> {
    piece: &'a Piece,
    fields: Fields<'a>,
    /// The room for it, if it is packed.
    room: *mut u8,
}

/// The messages of some `pieces`, whose rooms follow each other from `start` on.
fn messages<'a>(
    pieces: &'a [Piece],
    fields: Fields<'a>,
    start: *mut u8,
) -> impl Iterator<Item = Message<'a>> + Clone {
    pieces.iter().scan(start, move |next, piece| {
        let room = *next;
        *next = room.wrapping_add(fields.count() * packed_size(piece));
        Some(Message { piece, fields, room })
    })
}

impl Message<'_> {
    fn len(self) -> usize {
        (self.fields.count() - 1) * packed_size(self.piece) + self.piece.copy.bytes()
    }

    fn room_of(self, field: usize) -> *mut u8 {
        self.room.wrapping_add(field * packed_size(self.piece))
    }

    /// Whether one `half` of its copy, the packing or the unpacking, would leave the message as it is.
    fn can_skip(self, half: &BoxCopy) -> bool {
        self.fields.count() == 1 && half.run == half.bytes()
    }

    /// Packs it if need be, and returns where it is.
    ///
    /// # Safety
    /// The piece can be read in the sources, and the room written.
    unsafe fn pack(self) -> *const u8 {
        let packing = self.piece.copy.packing();
        if self.can_skip(&packing) {
            return self.fields.sources[0].wrapping_add(packing.src_at);
        }
        for (field, &src) in self.fields.sources.iter().enumerate() {
            // SAFETY: the caller lets us read the piece, and write the room.
            unsafe { copy_box(&packing, src, self.room_of(field), Stores::Cached) };
        }
        self.room
    }

    /// Where to receive it.
    fn landing(self) -> *mut u8 {
        let unpacking = self.piece.copy.unpacking();
        if self.can_skip(&unpacking) {
            return self.fields.destinations[0].wrapping_add(unpacking.dst_at);
        }
        self.room
    }

    /// # Safety
    /// It has been received at its [landing](Self::landing), and the piece can be written in the destinations.
    unsafe fn unpack(self) {
        let unpacking = self.piece.copy.unpacking();
        if self.can_skip(&unpacking) {
            return;
        }
        for (field, &dst) in self.fields.destinations.iter().enumerate() {
            // SAFETY: the room holds the field, and the caller lets us write the piece.
            unsafe { copy_box(&unpacking, self.room_of(field), dst, Stores::Cached) };
        }
    }
}

/// # Safety
/// The peers have the matching messages. The pieces can be read in the sources, and they and the rooms can be written.
unsafe fn exchange<'a>(
    wire: &mut dyn Wire,
    outgoing: impl Iterator<Item = Message<'a>>,
    incoming: impl Iterator<Item = Message<'a>> + Clone,
) -> Result<()> {
    for message in incoming.clone() {
        // SAFETY: the caller lends the landing until the flush, and the peer's message is as long.
        unsafe { wire.receive(message.piece.peer, message.landing(), message.len()) }?;
    }
    for message in outgoing {
        // SAFETY: the caller lends the piece and its room until the flush.
        unsafe { wire.send(message.piece.peer, message.pack(), message.len()) }?;
    }
    wire.flush()?;
    for message in incoming {
        // SAFETY: it has arrived, and the caller lets us write the piece.
        unsafe { message.unpack() };
    }
    Ok(())
}
