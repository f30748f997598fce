//! Moving boxes of arrays between the ranks of a node.
//!
//! A sender whose sources can be [read in place](crate::peer_memory) lends them, and each receiver copies its piece once, from
//! array to array. Any other sender packs a tile of each piece into its receiver's [fastbox](crate::fastboxes), and the
//! receiver unpacks that after a step. Both stay in the cache, so the arrays are still read once and written once.
//!
//! A fastbox is one rank's share of a chunk. So where each rank sends long pieces to only a few, it cuts its outbox into
//! *compartments* for those, which take far fewer steps.
//!
//! In the first step each rank says how many such *rounds* it needs, and all take as many as the most. As in the other
//! algorithms, no destination is written before that step has agreed, and a call with any loan ends with a step that comes
//! after all reading.

use allcomm_reduce::{Stores, copy_box};
use allcomm_types::Result;
use allcomm_types::boxes::{BoxCopy, Piece, Tiling};
use allcomm_types::units::CACHE_LINE;

use crate::node::{Header, Node, Verdict, Wait};
use crate::peer_memory::Loan;

/// Compartments must hold this many times as much as fastboxes, to make up for their lines crossing between cores twice. At five
/// times, on 16 Xeon cores, they lose a tenth.
const COMPARTMENT_GAIN: usize = 6;

/// How all ranks' pieces are spread. Every rank of a node has the same.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// No rank sends to more ranks of its node.
    pub most_receivers: usize,
    /// No piece within a node has more bytes.
    pub largest: usize,
}

/// How a payload is cut up. It has room for an [`Opening`], the rank that each compartment is for, and then the compartments.
#[derive(Clone, Copy, Debug)]
struct Compartments {
    count: usize,
    /// The offset of the first.
    start: usize,
    /// The bytes of each.
    capacity: usize,
}

impl Compartments {
    /// Cuts a `chunk` into so many, unless fastboxes of one `share` would serve as well.
    fn of(spread: Spread, chunk: usize, share: usize) -> Option<Self> {
        let count = spread.most_receivers;
        let start =
            (size_of::<Opening>() + count * size_of::<usize>()).next_multiple_of(CACHE_LINE);
        let capacity = chunk.saturating_sub(start).checked_div(count)? / CACHE_LINE * CACHE_LINE;
        let is_better = capacity >= COMPARTMENT_GAIN * share && spread.largest > share;
        is_better.then_some(Self { count, start, capacity })
    }

    fn payload_len(self) -> usize {
        self.offset_of(self.count)
    }

    fn offset_of(self, index: usize) -> usize {
        self.start + index * self.capacity
    }

    /// Where a `payload` says which rank the compartment with this `index` is for.
    fn label(payload: *const u8, index: usize) -> *const usize {
        payload.wrapping_add(size_of::<Opening>()).cast::<usize>().wrapping_add(index)
    }
}

/// A piece, cut to fit in a fastbox or a compartment.
#[derive(Debug)]
struct TiledPiece {
    peer: usize,
    tiling: Tiling,
    /// The tiles of one field.
    tiles: usize,
    /// The tiles that travel together, which may be of several fields.
    tiles_in_a_round: usize,
}

/// One tile of one field, and its offset among those of its round.
struct PlacedTile {
    field: usize,
    copy: BoxCopy,
    offset: usize,
}

impl TiledPiece {
    fn new(piece: Piece, capacity: usize) -> Self {
        let tiling = Tiling::new(piece.copy, capacity);
        let tiles_in_a_round = capacity / tiling.tile_bytes();
        Self { peer: piece.peer, tiling, tiles: tiling.count(), tiles_in_a_round }
    }

    fn rounds(&self, fields: usize) -> usize {
        (fields * self.tiles).div_ceil(self.tiles_in_a_round)
    }

    /// The tiles that travel in one `round` of a call on so many `fields`.
    #[inline]
    fn tiles_in(&self, round: usize, fields: usize) -> impl Iterator<Item = PlacedTile> {
        let first = round * self.tiles_in_a_round;
        let end = (first + self.tiles_in_a_round).min(fields * self.tiles);
        (first..end).map(move |number| PlacedTile {
            field: number / self.tiles,
            copy: self.tiling.tile(number % self.tiles),
            offset: (number - first) * self.tiling.tile_bytes(),
        })
    }
}

/// What one rank of a node copies to itself, sends and receives. Ranks' pieces *match* if each that one sends is one that its
/// peer receives, and the reverse.
#[derive(Debug)]
pub struct NodePieces {
    own: Option<BoxCopy>,
    outgoing: Vec<TiledPiece>,
    incoming: Vec<TiledPiece>,
    /// Without any, the tiles go through fastboxes.
    compartments: Option<Compartments>,
    /// The bytes of one field that it sends to others.
    sent: usize,
    /// The bytes of one field that it writes.
    written: usize,
}

impl NodePieces {
    /// The bytes of every rank's payload in the first step of a call on these `fields`.
    fn opening_len(&self, fields: Fields) -> usize {
        let with_loans = Opening::payload_len(fields.count());
        with_loans.max(self.compartments.map_or(0, Compartments::payload_len))
    }
}

/// The arrays of one call. There are as many sources as destinations.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a> {
    /// The address of each source.
    pub sources: &'a [*const u8],
    /// The address of each destination.
    pub destinations: &'a [*mut u8],
}

impl Fields<'_> {
    /// The most fields in one call.
    pub const MAX: usize = 1024;

    /// Their number.
    #[inline]
    pub fn count(&self) -> usize {
        self.sources.len()
    }
}

/// The start of a rank's payload in the first step. A loan follows for each further field.
#[repr(C)]
struct Opening {
    /// The rounds in which the rank packs.
    rounds: usize,
    /// The loan of the first field, which is [`Loan::NONE`] if the rank lends none.
    first_loan: Loan,
}

impl Opening {
    fn payload_len(fields: usize) -> usize {
        size_of::<Self>() + (fields - 1) * size_of::<Loan>()
    }

    /// Where the payload that starts with an `opening` has the loan of a `field`.
    fn loan(opening: *const Self, field: usize) -> *const Loan {
        let first = opening.wrapping_byte_add(std::mem::offset_of!(Self, first_loan));
        first.cast::<Loan>().wrapping_add(field)
    }
}

impl Node {
    /// Prepares this rank's pieces. Their peers are other ranks of the node, each at most once in either list. The
    /// `spread` covers them.
    pub fn cut_pieces(
        &self,
        own: Option<BoxCopy>,
        outgoing: impl Iterator<Item = Piece>,
        incoming: impl Iterator<Item = Piece>,
        spread: Spread,
    ) -> NodePieces {
        let share = self.tuning.share(self.size());
        let compartments = Compartments::of(spread, self.tuning.chunk(self.size()), share);
        let capacity = compartments.map_or(share, |compartments| compartments.capacity);
        let bytes_of = |pieces: &[TiledPiece]| -> usize {
            pieces.iter().map(|piece| piece.tiling.whole().bytes()).sum()
        };
        let outgoing = self.tiled(outgoing, capacity);
        assert!(outgoing.len() <= spread.most_receivers);
        let incoming = self.tiled(incoming, capacity);
        let sent = bytes_of(&outgoing);
        let written = bytes_of(&incoming) + own.map_or(0, |own| own.bytes());
        NodePieces { own, outgoing, incoming, compartments, sent, written }
    }

    /// Cuts `pieces` into tiles that fit in `capacity` bytes, and orders them so that each rank starts with another peer.
    fn tiled(&self, pieces: impl Iterator<Item = Piece>, capacity: usize) -> Vec<TiledPiece> {
        let size = self.size();
        let mut tiled = Vec::from_iter(pieces.map(|piece| TiledPiece::new(piece, capacity)));
        assert!(tiled.iter().all(|piece| piece.peer < size && piece.peer != self.rank()));
        tiled.sort_by_key(|piece| (piece.peer + size - self.rank()) % size);
        tiled
    }

    /// Compares `header` with the other ranks', and moves the `pieces` of all `fields` if they are equal.
    ///
    /// # Safety
    /// This node has [cut](Self::cut_pieces) the pieces. Ranks that pass equal headers pass matching pieces of one spread, and the same
    /// number of fields, from 1 to [`Fields::MAX`]. The pieces can be read in the sources and written in the destinations.
    /// No byte that is written is part of another piece, or is read.
    pub unsafe fn move_pieces(
        &mut self,
        header: &Header,
        pieces: &NodePieces,
        fields: Fields,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        // SAFETY: the caller vouches for the pieces and the fields, and any threads' arrays are kept alive by the visit.
        self.in_visit(wait, |node, wait| unsafe { node.run_rounds(header, pieces, fields, wait) })
    }

    /// # Safety
    /// The needs of [`move_pieces`](Self::move_pieces) are met, and a thread is inside a visit.
    unsafe fn run_rounds(
        &mut self,
        header: &Header,
        pieces: &NodePieces,
        fields: Fields,
        wait: &mut impl Wait,
    ) -> Result<Verdict> {
        let is_long = pieces.written * fields.count() >= self.tuning.streaming_from;
        let stores = if is_long { Stores::Streaming } else { Stores::Cached };
        let has_lent = self.open(pieces, fields);
        if !has_lent {
            // SAFETY: the caller lets us read the sources.
            unsafe { self.pack_round(pieces, fields, 0) };
        }
        if self.step(header, wait)? == Verdict::Differed {
            return Ok(Verdict::Differed);
        }
        self.fastboxes.trade();

        let mut rounds = 0;
        self.is_lender.clear();
        for rank in 0..self.size() {
            // SAFETY: equal headers mean as many fields, so every rank has written an opening there.
            let opening = unsafe { self.opening_of(rank, pieces, fields).read() };
            rounds = rounds.max(opening.rounds);
            self.is_lender.push(opening.first_loan != Loan::NONE);
        }
        // SAFETY: equal headers mean matching pieces, that was the first step, and the caller vouches for the rest.
        unsafe { self.copy_in_place(pieces, fields, stores) }?;
        for round in 0..rounds {
            if round > 0 {
                if !has_lent {
                    // SAFETY: the caller lets us read the sources.
                    unsafe { self.pack_round(pieces, fields, round) };
                }
                let _same_headers = self.step(header, wait)?;
                self.fastboxes.trade();
            }
            // SAFETY: every sender that doesn't lend has packed this round before the last step.
            unsafe { self.unpack_round(pieces, fields, round, stores) };
        }
        if self.is_lender.contains(&true) {
            // This step tells the lenders that all reading is over.
            let _same_headers = self.step(header, wait)?;
            self.return_sources()?;
        }
        Ok(Verdict::Agreed)
    }

    /// Writes this rank's payload for the first step, and returns whether it lends its sources.
    fn open(&mut self, pieces: &NodePieces, fields: Fields) -> bool {
        let opening = self.outbox(pieces.opening_len(fields)).cast::<Opening>();
        let lend = |(field, &source): (usize, &*const u8)| {
            let Some(loan) = self.peers.lend_in_place(source, 0..self.size()) else { return false };
            // SAFETY: the outbox is aligned, and has room for a loan of each field.
            unsafe { Opening::loan(opening, field).cast_mut().write(loan) };
            true
        };
        let is_worth_a_step = pieces.sent * fields.count() >= self.tuning.loans_from.max(1);
        if is_worth_a_step && fields.sources.iter().enumerate().all(lend) {
            // SAFETY: the outbox is aligned, and has room for an opening.
            unsafe { (*opening).rounds = 0 };
            return true;
        }
        let rounds = pieces.outgoing.iter().map(|piece| piece.rounds(fields.count())).max();
        // SAFETY: the outbox is aligned, and has room for an opening.
        unsafe { opening.write(Opening { rounds: rounds.unwrap_or(0), first_loan: Loan::NONE }) };
        false
    }

    /// Where the payload of `rank` is, after the first step.
    fn opening_of(&self, rank: usize, pieces: &NodePieces, fields: Fields) -> *const Opening {
        self.inbox(rank, pieces.opening_len(fields)).cast()
    }

    /// Copies this rank's own piece, and those of the ranks that have lent their sources.
    ///
    /// # Safety
    /// The last step was the call's first, and has agreed. The needs of [`run_rounds`](Self::run_rounds) are met.
    unsafe fn copy_in_place(
        &self,
        pieces: &NodePieces,
        fields: Fields,
        stores: Stores,
    ) -> Result<()> {
        for (field, &dst) in fields.destinations.iter().enumerate() {
            if let Some(own) = &pieces.own {
                // SAFETY: the caller lets us read the piece in the source, and write it in the destination.
                unsafe { copy_box(own, fields.sources[field], dst, stores) };
            }
            for piece in pieces.incoming.iter().filter(|piece| self.is_lender[piece.peer]) {
                // SAFETY: a lender has written a loan for each field, which stays until this rank's next step.
                let loan = unsafe {
                    Opening::loan(self.opening_of(piece.peer, pieces, fields), field).read()
                };
                let source = self.peers.access(piece.peer, loan)?;
                let src = source.in_place().expect("it was lent in place");
                // SAFETY: the lender's matching piece lies in that source, which the access or the visit keeps mapped.
                unsafe { copy_box(piece.tiling.whole(), src, dst, stores) };
            }
        }
        Ok(())
    }

    /// # Safety
    /// The outgoing pieces can be read in the sources, and were cut by this node.
    unsafe fn pack_round(&self, pieces: &NodePieces, fields: Fields, round: usize) {
        for (index, piece) in pieces.outgoing.iter().enumerate() {
            let room = match pieces.compartments {
                None => self.fastboxes.with(piece.peer),
                Some(compartments) => {
                    let payload = self.outbox(compartments.payload_len());
                    // SAFETY: the outbox is aligned, and has a label and a compartment for each outgoing piece.
                    unsafe { Compartments::label(payload, index).cast_mut().write(piece.peer) };
                    payload.wrapping_add(compartments.offset_of(index))
                }
            };
            for PlacedTile { field, copy, offset } in piece.tiles_in(round, fields.count()) {
                let packed = room.wrapping_add(offset);
                // SAFETY: the caller lets us read the tile, and a round's tiles fit in the room, which only this rank is using.
                unsafe { copy_box(&copy.packing(), fields.sources[field], packed, Stores::Cached) };
            }
        }
    }

    /// Where a `sender` has packed its tiles for this rank.
    ///
    /// # Safety
    /// It packed a round of a piece for this rank before the last step.
    unsafe fn tiles_from(&self, sender: usize, pieces: &NodePieces) -> *const u8 {
        let Some(compartments) = pieces.compartments else { return self.fastboxes.with(sender) };
        let payload = self.inbox(sender, compartments.payload_len());
        // SAFETY: the labels lie in the payload, and the sender has written all up to this rank's.
        let is_ours =
            |&index: &usize| unsafe { Compartments::label(payload, index).read() } == self.rank();
        let index = (0..compartments.count).find(is_ours).expect("the pieces match");
        payload.wrapping_add(compartments.offset_of(index))
    }

    /// # Safety
    /// The incoming pieces can be written in the destinations. Their senders, unless they lend, packed this `round` before the
    /// last step.
    unsafe fn unpack_round(
        &self,
        pieces: &NodePieces,
        fields: Fields,
        round: usize,
        stores: Stores,
    ) {
        for piece in pieces.incoming.iter().filter(|piece| !self.is_lender[piece.peer]) {
            // SAFETY: the caller has promised that the sender has packed this round.
            let tiles = unsafe { self.tiles_from(piece.peer, pieces) };
            for PlacedTile { field, copy, offset } in piece.tiles_in(round, fields.count()) {
                let packed = tiles.wrapping_add(offset);
                // SAFETY: the sender has packed the same tile there, and the caller lets us write it.
                unsafe { copy_box(&copy.unpacking(), packed, fields.destinations[field], stores) };
            }
        }
    }
}
