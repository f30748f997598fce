//! The pieces that travel packed, as the parts of a varying all-to-all.

use allcomm_shm::Fields;
use allcomm_types::boxes::Piece;
use allcomm_types::plan::{Pattern, Plan, Span};

use crate::engine::calls::Engine;
use crate::engine::scratch::{ArrayCopy, Site};
use crate::model::call::Call;
use crate::model::describe::Work;
use crate::model::outcome::Outcome;

/// Packed pieces start at multiples of this many bytes, so that a kernel moves them in its widest words.
const ALIGNMENT: usize = 16;

/// One rank's pieces for and from some of the others, in rank order.
#[derive(Debug)]
pub(super) struct PackedPieces {
    pub outgoing: Vec<Piece>,
    pub incoming: Vec<Piece>,
    /// The [`packed_size`] of the largest such piece of any rank.
    pub largest: usize,
    /// No rank has more such pieces in either list.
    pub most_peers: usize,
}

/// The room that one field of a `piece` takes.
pub(super) fn packed_size(piece: &Piece) -> usize {
    piece.copy.bytes().next_multiple_of(ALIGNMENT)
}

/// The room that so many `fields` of all the `pieces` take.
pub(super) fn total_size(pieces: &[Piece], fields: usize) -> usize {
    pieces.iter().map(packed_size).fold(0, usize::saturating_add).saturating_mul(fields)
}

/// Each field of each of the `pieces`, with its packed address. They follow each other from `start` on.
fn places(
    pieces: &[Piece],
    fields: usize,
    start: *mut u8,
) -> impl Iterator<Item = (&Piece, usize, *mut u8)> {
    let mut next = start;
    let all = pieces.iter().flat_map(move |piece| (0..fields).map(move |field| (piece, field)));
    all.map(move |(piece, field)| {
        let packed = next;
        next = next.wrapping_add(packed_size(piece));
        (piece, field, packed)
    })
}

/// Makes `spans` the part of each of so many `ranks` among those places.
fn list_parts(pieces: &[Piece], fields: usize, ranks: usize, spans: &mut Vec<Span>) {
    spans.clear();
    spans.resize(ranks, Span::default());
    let mut at = 0;
    for piece in pieces {
        let len = fields * packed_size(piece);
        spans[piece.peer] = Span { at, len };
        at += len;
    }
}

impl PackedPieces {
    /// Agrees on `call`, and moves the pieces of all `fields` by the route of its `work`. `last` are copies that are made with
    /// the unpacking.
    ///
    /// # Safety
    /// Ranks with the same call have matching pieces and as many fields. Until the work is over, the pieces can be read in the
    /// sources and written in the destinations, which are where `work` says. No written byte is in a second piece. So can the `last` copies.
    pub unsafe fn run(
        &self,
        engine: &mut Engine,
        call: &Call,
        work: Work,
        fields: Fields,
        last: impl Iterator<Item = ArrayCopy>,
    ) -> Outcome<()> {
        let count = fields.count();
        let sent = total_size(&self.outgoing, count);
        let room = sent.saturating_add(total_size(&self.incoming, count));
        engine.with_scratch(call, &work, room, |engine, site, outgoing| {
            keep_for_graph(site, fields);
            let incoming = outgoing.wrapping_add(sent);
            let packings = places(&self.outgoing, count, outgoing).map(|(piece, field, packed)| {
                ArrayCopy { copy: piece.copy.packing(), src: fields.sources[field], dst: packed }
            });
            // SAFETY: the caller lets us read the pieces, and the scratch has room for them.
            let packed = unsafe { site.copy_boxes(packings) };
            engine.with_tables(|engine, tables| {
                list_parts(&self.outgoing, count, work.plan.size, &mut tables.outgoing);
                list_parts(&self.incoming, count, work.plan.size, &mut tables.incoming);
                let plan = tables.cut_into(Plan {
                    pattern: Pattern::ALL_TO_ALL,
                    block: self.largest.saturating_mul(count),
                    src: outgoing,
                    dst: incoming,
                    ..work.plan
                });
                engine.run(call, packed.map(|()| Work { plan, ..work }))
            })?;
            let unpackings =
                places(&self.incoming, count, incoming).map(|(piece, field, packed)| {
                    let dst = fields.destinations[field];
                    ArrayCopy { copy: piece.copy.unpacking(), src: packed, dst }
                });
            // SAFETY: the run has brought the packed pieces, which the caller lets us write, and it vouches for the `last`.
            Ok(unsafe { site.copy_boxes(unpackings.chain(last)) }?)
        })
    }
}

/// Has a graph that is capturing the call keep the arrays of all `fields`.
pub(super) fn keep_for_graph(site: &Site, fields: Fields) {
    for (&src, &dst) in fields.sources.iter().zip(fields.destinations) {
        site.keep_for_graph(src);
        site.keep_for_graph(dst);
    }
}
