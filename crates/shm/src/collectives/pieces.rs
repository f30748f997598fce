//! Moving boxes of arrays between the ranks of a node.
//!
//! A sender whose sources can be [read in place](crate::peer_memory) lends them, and each receiver copies its piece once, from
//! array to array. Any other sender packs a tile of each piece into its receiver's [fastbox](crate::fastboxes), and the
//! receiver unpacks that after a step. Both stay in the cache, so the arrays are still read once and written once.
//!
//! In the first step each rank says how many such *rounds* it needs, and all take as many as the most. As in the other
//! algorithms, no destination is written before that step has agreed, and a call with any loan ends with a step that comes
//! after all reading.

use allcomm_reduce::{Stores, copy_box};
use allcomm_types::Result;
use allcomm_types::boxes::{BoxCopy, Piece, Tiling};

use crate::node::{Header, Node, Verdict, Wait};
use crate::peer_memory::Loan;

/// A piece, cut to fit in a fastbox.
#[derive(Debug)]
struct TiledPiece {
    peer: usize,
    tiling: Tiling,
    /// The tiles of one field.
    tiles: usize,
    /// The tiles that a fastbox holds, which may be of several fields.
    tiles_in_a_round: usize,
}

/// One tile of one field, in a fastbox.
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
    /// The bytes of one field that it sends to others.
    sent: usize,
    /// The bytes of one field that it writes.
    written: usize,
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
    /// Prepares this rank's pieces. Their peers are other ranks of the node, each at most once in either list.
    pub fn cut_pieces(
        &self,
        own: Option<BoxCopy>,
        outgoing: impl Iterator<Item = Piece>,
        incoming: impl Iterator<Item = Piece>,
    ) -> NodePieces {
        let bytes_of = |pieces: &[TiledPiece]| -> usize {
            pieces.iter().map(|piece| piece.tiling.whole().bytes()).sum()
        };
        let outgoing = self.tiled(outgoing);
        let incoming = self.tiled(incoming);
        let sent = bytes_of(&outgoing);
        let written = bytes_of(&incoming) + own.map_or(0, |own| own.bytes());
        NodePieces { own, outgoing, incoming, sent, written }
    }

    /// Cuts `pieces` to fit in the fastboxes, and orders them so that each rank starts with another peer.
    fn tiled(&self, pieces: impl Iterator<Item = Piece>) -> Vec<TiledPiece> {
        let size = self.size();
        let capacity = self.tuning.share(size);
        let mut tiled = Vec::from_iter(pieces.map(|piece| TiledPiece::new(piece, capacity)));
        assert!(tiled.iter().all(|piece| piece.peer < size && piece.peer != self.rank()));
        tiled.sort_by_key(|piece| (piece.peer + size - self.rank()) % size);
        tiled
    }

    /// Compares `header` with the other ranks', and moves the `pieces` of all `fields` if they are equal.
    ///
    /// # Safety
    /// This node has [cut](Self::cut_pieces) the pieces. Ranks that pass equal headers pass matching pieces, and the same
    /// number of fields, from 1 to [`Fields::MAX`]. The pieces can be read in the sources and written in the destinations, which
    /// overlap no other array.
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
            let opening = unsafe { self.opening_of(rank, fields).read() };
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
        let opening = self.outbox(Opening::payload_len(fields.count())).cast::<Opening>();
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
    fn opening_of(&self, rank: usize, fields: Fields) -> *const Opening {
        self.inbox(rank, Opening::payload_len(fields.count())).cast()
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
                let loan =
                    unsafe { Opening::loan(self.opening_of(piece.peer, fields), field).read() };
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
        for piece in &pieces.outgoing {
            for PlacedTile { field, copy, offset } in piece.tiles_in(round, fields.count()) {
                let packed = self.fastboxes.with(piece.peer).wrapping_add(offset);
                // SAFETY: the caller lets us read the tile, and a round's tiles fit in the fastbox, which this rank holds.
                unsafe { copy_box(&copy.packing(), fields.sources[field], packed, Stores::Cached) };
            }
        }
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
            for PlacedTile { field, copy, offset } in piece.tiles_in(round, fields.count()) {
                let packed = self.fastboxes.with(piece.peer).wrapping_add(offset);
                // SAFETY: the sender has packed the same tile there, and the caller lets us write it.
                unsafe { copy_box(&copy.unpacking(), packed, fields.destinations[field], stores) };
            }
        }
    }
}
