//! Finding the edges of a regular grid, from its geometry alone.
//!
//! A rank's field is its block of owned cells inside a border of ghosts, even if that block is empty. Ghosts past a closed edge
//! of the grid are *walls*. Along each axis the field is cut into *spans*, each of which stands for consecutive cells of one
//! coordinate. Usually there are three: the ghosts above, the rank's own cells, and the ghosts below. A span of each axis makes
//! a *piece* of the field, which has one owner.
//!
//! A rank receives the pieces of its own field, and sends those of all ranks' fields that it owns. Both ends go through a
//! field's pieces in one order, so none can swap where several have the same owner.

use std::iter::zip;
use std::ops::Range;

use allcomm_types::{Error, Order, Result};

use super::axis_cut::AxisCut;
use super::cells::Cells;
use super::decomposition::{Decomposition, Stencil};
use super::edge::{ByKind, CellKind, SharedCells};

/// The most times that a halo may go round a periodic axis. The number of pieces grows with that, to the power of the axes.
const MAX_WRAPS: usize = 16;

/// Part of a field along one axis.
#[derive(Clone)]
struct Span {
    /// The coordinates of the ranks that own the cells, and of those whose field this is part of.
    coordinates: ByKind<usize>,
    /// Where it lies in the fields of each of those.
    ranges: ByKind<Range<usize>>,
    /// Whether it is the block's own cells, with any walls that go with those.
    is_own: bool,
    /// Whether it is the second of just two spans of ghosts, which are alike, and come from different cells of one owner.
    is_twin: bool,
}

/// The geometry of one rank's fields on a grid.
pub(super) struct GridField<'a> {
    grid: &'a Decomposition,
    rank: usize,
    /// The ghosts on each side of the block, for each axis.
    widths: &'a [usize],
    stencil: Stencil,
    /// The cells along each axis, ghosts included.
    pub shape: Vec<usize>,
}

impl<'a> GridField<'a> {
    /// Fails if the halo is too wide for the grid.
    pub fn new(
        grid: &'a Decomposition,
        rank: usize,
        widths: &'a [usize],
        stencil: Stencil,
    ) -> Result<Self> {
        for (index, &width) in widths.iter().enumerate() {
            check_width(grid, index, width)?;
        }
        let shape = zip(grid.owned(rank), widths)
            .map(|(owned, width)| width.saturating_mul(2).saturating_add(owned.len()))
            .collect();
        Ok(Self { grid, rank, widths, stencil, shape })
    }

    /// The cells that the rank shares with each neighbour.
    pub fn shared_cells(&self, cell_size: usize) -> SharedCells {
        let order = self.grid.order();
        let fastest = if order == Order::C { self.shape.len() - 1 } else { 0 };
        let mut shared = SharedCells::new();
        for (kind, peers_kind) in
            [(CellKind::Owned, CellKind::Ghosts), (CellKind::Ghosts, CellKind::Owned)]
        {
            let spans = Vec::from_iter((0..self.shape.len()).map(|axis| self.spans(axis, kind)));
            for piece in self.pieces(&spans) {
                let place = Vec::from_iter(piece.iter().map(|span| span.coordinates[peers_kind]));
                let with_peer = shared.entry(self.grid.rank_at(&place)).or_insert_with(|| ByKind {
                    owned: Cells::none(cell_size),
                    ghosts: Cells::none(cell_size),
                });
                let cells = &mut with_peer[kind];
                let ranges = Vec::from_iter(piece.iter().map(|span| span.ranges[kind].clone()));
                cells.add_block(&self.shape, order, &ranges);
                // Both faces of the fastest axis have their cache lines and pages in common, so one pass serves both.
                if piece[fastest].is_twin && crossed_axes(&piece) == 1 {
                    // A face that is one cell wide has no stride along the fastest axis.
                    cells.interleave(if self.widths[fastest] > 1 { 2 } else { 1 });
                }
            }
        }
        shared
    }

    /// The spans along an `axis` that this rank owns, in any field, or else those of its own field.
    fn spans(&self, axis: usize, kind: CellKind) -> Vec<Span> {
        let cut = &self.grid.axes()[axis];
        let own = self.grid.coordinates(self.rank)[axis];
        let spans_at =
            |coordinate| spans_of_field(cut, coordinate, self.widths[axis], self.stencil);
        match kind {
            CellKind::Owned => {
                let all = (0..cut.ranks).flat_map(spans_at);
                all.filter(|span| span.coordinates.owned == own).collect()
            }
            CellKind::Ghosts => spans_at(own),
        }
    }

    /// The pieces that the stencil needs, of those that the `spans` of each axis make. The fastest axis changes first.
    fn pieces<'s>(&self, spans: &'s [Vec<Span>]) -> Vec<Vec<&'s Span>> {
        let most_crossed = match self.stencil {
            Stencil::Star => 1,
            Stencil::Box => spans.len(),
        };
        let is_fortran = self.grid.order() == Order::Fortran;
        let mut slowest_first = Vec::from_iter(spans);
        if is_fortran {
            slowest_first.reverse();
        }
        let mut pieces = vec![Vec::new()];
        for along_axis in slowest_first {
            let mut longer = Vec::new();
            for slower in &pieces {
                longer.extend(along_axis.iter().map(|span| [slower, &[span][..]].concat()));
            }
            longer.retain(|piece| crossed_axes(piece) <= most_crossed);
            pieces = longer;
        }
        pieces.retain(|piece| crossed_axes(piece) > 0);
        if is_fortran {
            for piece in &mut pieces {
                piece.reverse();
            }
        }
        pieces
    }
}

/// The number of axes along which a `piece` lies outside its field's own block.
fn crossed_axes(piece: &[&Span]) -> usize {
    piece.iter().filter(|span| !span.is_own).count()
}

/// Fails if a halo of that `width` goes too often round the axis at `index`, or past a block that the program could have made
/// thicker.
fn check_width(grid: &Decomposition, index: usize, width: usize) -> Result<()> {
    let axis = &grid.axes()[index];
    let counts = axis.counts();
    let with_cells = (0..axis.ranks).filter(|&coordinate| counts[coordinate] > 0);
    let thinnest = with_cells.rev().min_by_key(|&coordinate| counts[coordinate]);
    let thinnest = thinnest.expect("an axis has a cell");
    let count = counts[thinnest];
    if !grid.has_parent && count < width && count < axis.cells {
        let mut coordinates = vec![0; grid.axes().len()];
        coordinates[index] = thinnest;
        let thin = grid.rank_at(&coordinates);
        let message = format!(
            "rank {thin} owns {count} cells along axis {index}, but the halo is {width} wide; use fewer ranks along that axis"
        );
        return Err(Error::invalid(message).blaming([thin]));
    }
    if axis.is_periodic && width.div_ceil(axis.cells) > MAX_WRAPS {
        return Err(Error::invalid(format!(
            "the halo is {width} wide along axis {index}, which has {} cells, but may go round a periodic axis at most \
             {MAX_WRAPS} times",
            axis.cells
        )));
    }
    Ok(())
}

/// The spans of the fields at a `coordinate` of an `axis`, from the last to the first.
///
/// For a box, the walls go with the cell that they touch. For a star they are in no span.
fn spans_of_field(axis: &AxisCut, coordinate: usize, width: usize, stencil: Stencil) -> Vec<Span> {
    // Places count cells from the start of the axis, and go on past both its ends.
    let cells = axis.cells as i128;
    let border = width as i128;
    let walls = if stencil == Stencil::Box && !axis.is_periodic { border } else { 0 };
    let start_of_field = |coordinate: usize| axis.owned(coordinate).start as i128 - border;
    let mut left = start_of_field(coordinate)..axis.owned(coordinate).end as i128 + border;
    if !axis.is_periodic {
        left = left.start.max(-walls)..left.end.min(cells + walls);
    }
    let mut spans = Vec::new();
    while !left.is_empty() {
        let at_owner = if axis.is_periodic { left.start.rem_euclid(cells) } else { left.start };
        let owner = axis.owner(at_owner.clamp(0, cells - 1) as usize);
        let owners_end = axis.owned(owner).end as i128;
        let owners_end = if owners_end == cells { cells + walls } else { owners_end };
        let len = (owners_end - at_owner).min(left.end - left.start);
        let range_from = |first: i128| first as usize..(first + len) as usize;
        spans.push(Span {
            coordinates: ByKind { owned: owner, ghosts: coordinate },
            ranges: ByKind {
                owned: range_from(at_owner - start_of_field(owner)),
                ghosts: range_from(left.start - start_of_field(coordinate)),
            },
            is_own: owner == coordinate && at_owner == left.start,
            is_twin: false,
        });
        left.start += len;
    }
    spans.reverse();
    if let [above, own, below] = &mut spans[..] {
        below.is_twin = axis.is_periodic
            && own.is_own
            && above.coordinates.owned == below.coordinates.owned
            && above.ranges.owned.end <= below.ranges.owned.start;
    }
    spans
}
