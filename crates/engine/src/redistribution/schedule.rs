//! One rank's pieces in one direction, sorted by the way that they travel.

use allcomm_shm::{Fields, NodePieces, Spread};
use allcomm_types::boxes::{BoxCopy, Piece};

use super::block::PlacedBlock;
use super::packed::{PackedPieces, packed_size};
use crate::engine::calls::Engine;
use crate::engine::scratch::ArrayCopy;
use crate::model::outcome::Outcome;

/// What one rank copies to itself, sends and receives. The lists are in rank order, and have each other rank at most once.
///
/// Ranks' pieces *match* if each that one sends is one that its peer receives, and the reverse.
#[derive(Debug, Default)]
pub(crate) struct Pieces {
    pub own: Option<BoxCopy>,
    pub outgoing: Vec<Piece>,
    pub incoming: Vec<Piece>,
}

impl Pieces {
    /// The pieces of `rank`, if each rank copies from its one of the `sources` to its one of the `destinations`.
    pub(super) fn between(
        rank: usize,
        sources: &[PlacedBlock],
        destinations: &[PlacedBlock],
        cell_size: usize,
    ) -> Self {
        let copy = |from: usize, to: usize| sources[from].copy_to(&destinations[to], cell_size);
        let mut pieces = Self { own: copy(rank, rank), ..Self::default() };
        for peer in (0..sources.len()).filter(|&peer| peer != rank) {
            pieces.outgoing.extend(copy(rank, peer).map(|copy| Piece { peer, copy }));
            pieces.incoming.extend(copy(peer, rank).map(|copy| Piece { peer, copy }));
        }
        pieces
    }
}

/// Matching pieces, made ready for one communicator's routes.
#[derive(Debug)]
pub(crate) struct Schedule {
    pub(super) own: Option<BoxCopy>,
    /// The pieces for and from all other ranks, as they travel between GPU arrays.
    pub(super) with_all: PackedPieces,
    /// Those of host arrays that don't go through shared memory.
    pub(super) far: PackedPieces,
    /// The others and the rank's own, if the host route has shared memory.
    pub(super) near: Option<NodePieces>,
    /// The bytes of one field that the rank reads or those that it writes, whichever are more.
    pub bytes: usize,
    /// Those that it writes.
    pub(super) written: usize,
}

impl Schedule {
    /// Collective, inside a call on which the ranks have agreed. Their `pieces` match.
    pub fn new(engine: &mut Engine, pieces: Pieces) -> Outcome<Self> {
        engine.set_up_host()?;
        let Pieces { own, outgoing, incoming } = pieces;
        let member = engine.member.clone();
        let topology = &member.topology;
        let has_node = engine.host.own_node().is_some();
        let is_near = |piece: &Piece| has_node && topology.node_of(piece.peer) == topology.node();
        let (near_outgoing, far_outgoing): (Vec<_>, Vec<_>) =
            outgoing.iter().copied().partition(is_near);
        let (near_incoming, far_incoming): (Vec<_>, Vec<_>) =
            incoming.iter().copied().partition(is_near);

        let largest_of = |pieces: &[Piece]| pieces.iter().map(packed_size).max().unwrap_or(0);
        let [largest_near, largest_far, most_receivers, most_far, most_peers] = engine
            .greatest_of_all([
                largest_of(&near_outgoing),
                largest_of(&far_outgoing),
                near_outgoing.len(),
                far_outgoing.len().max(far_incoming.len()),
                outgoing.len().max(incoming.len()),
            ])?;
        let largest = largest_near.max(largest_far);
        let within_node =
            |piece: Piece| Piece { peer: topology.local_rank_of(piece.peer), ..piece };
        let near = engine.host.own_node().map(|node| {
            let outgoing = near_outgoing.into_iter().map(within_node);
            let incoming = near_incoming.into_iter().map(within_node);
            node.cut_pieces(
                own,
                outgoing,
                incoming,
                Spread { most_receivers, largest: largest_near },
            )
        });
        let bytes_of = |pieces: &[Piece]| {
            pieces.iter().map(|piece| piece.copy.bytes()).fold(0, usize::saturating_add)
        };
        let with_others = bytes_of(&outgoing).max(bytes_of(&incoming));
        Ok(Self {
            own,
            written: bytes_of(&incoming).saturating_add(own.map_or(0, |own| own.bytes())),
            bytes: with_others.saturating_add(own.map_or(0, |own| own.bytes())),
            with_all: PackedPieces { outgoing, incoming, largest, most_peers },
            far: PackedPieces {
                outgoing: far_outgoing,
                incoming: far_incoming,
                largest: largest_far,
                most_peers: most_far,
            },
            near,
        })
    }

    /// The copy of the rank's own piece, in each of the `fields`.
    pub(super) fn own_copies(&self, fields: Fields) -> impl Iterator<Item = ArrayCopy> {
        let arrays = fields.sources.iter().zip(fields.destinations);
        arrays.filter_map(|(&src, &dst)| Some(ArrayCopy { copy: self.own?, src, dst }))
    }
}
