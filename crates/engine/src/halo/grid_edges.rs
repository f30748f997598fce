//! Finding the edges of a regular grid, from its geometry alone.
//!
//! A rank's field is its block of owned cells inside a border of ghosts. A *direction* is a step of -1, 0 or 1 along each
//! axis. In each direction a rank sends the owned cells at that side of its block to the neighbour there, and fills the ghosts
//! at the opposite side from the neighbour behind. Ghosts past a closed edge of the grid are *walls*.

use std::iter::zip;
use std::ops::Range;

use allcomm_types::{Error, Order, Result};

use super::cells::Cells;
use super::decomposition::{Decomposition, Stencil};
use super::edge::{ByKind, CellKind, SharedCells};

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
    /// Fails if any rank's block is thinner than the halo, along an axis on which it has a neighbour.
    pub fn new(
        grid: &'a Decomposition,
        rank: usize,
        widths: &'a [usize],
        stencil: Stencil,
    ) -> Result<Self> {
        for (index, (axis, &width)) in zip(grid.axes(), widths).enumerate() {
            let thinnest = axis.cells / axis.ranks;
            let has_neighbours = axis.is_periodic || axis.ranks > 1;
            if has_neighbours && thinnest < width {
                // The longer blocks come first, so the last one is among the thinnest.
                let mut coordinates = vec![0; widths.len()];
                coordinates[index] = axis.ranks - 1;
                let thin = grid.rank_at(&coordinates);
                let message = format!(
                    "rank {thin} owns {thinnest} cells along axis {index}, but the halo is {width} wide; use fewer ranks along that axis"
                );
                return Err(Error::invalid(message).blaming([thin]));
            }
        }
        let shape = zip(grid.owned(rank), widths)
            .map(|(owned, width)| width.saturating_mul(2).saturating_add(owned.len()))
            .collect();
        Ok(Self { grid, rank, widths, stencil, shape })
    }

    /// The cells that the rank shares with each neighbour.
    ///
    /// Both ends go through the directions of travel in one order, so the sides can't swap where the neighbour on both is
    /// the same rank.
    pub fn shared_cells(&self, cell_size: usize) -> SharedCells {
        let order = self.grid.order();
        let fastest = if order == Order::C { self.shape.len() - 1 } else { 0 };
        let mut up_fastest = vec![0; self.shape.len()];
        up_fastest[fastest] = 1;
        let mut shared = SharedCells::new();
        for direction in directions(self.shape.len(), order) {
            if !self.travels_in(&direction) {
                continue;
            }
            let opposite = Vec::from_iter(direction.iter().map(|step| -step));
            for (kind, side) in [(CellKind::Owned, &direction), (CellKind::Ghosts, &opposite)] {
                let Some(peer) = self.grid.neighbour(self.rank, side) else { continue };
                let with_peer = shared.entry(peer).or_insert_with(|| ByKind {
                    owned: Cells::none(cell_size),
                    ghosts: Cells::none(cell_size),
                });
                let cells = &mut with_peer[kind];
                cells.add_block(&self.shape, order, &self.block_at(side, kind));
                // The last direction that travelled was the one down the same axis.
                if direction == up_fastest && self.can_interleave(fastest) {
                    // A face that is one cell wide has no stride along the fastest axis.
                    cells.interleave(if self.widths[fastest] > 1 { 2 } else { 1 });
                }
            }
        }
        shared
    }

    /// Whether the stencil and the widths have any cells travel in a `direction`.
    fn travels_in(&self, direction: &[isize]) -> bool {
        let mut crossed_axes = 0;
        for (&step, &width) in zip(direction, self.widths) {
            if step != 0 {
                if width == 0 {
                    return false;
                }
                crossed_axes += 1;
            }
        }
        match self.stencil {
            Stencil::Star => crossed_axes == 1,
            Stencil::Box => crossed_axes >= 1,
        }
    }

    /// Whether both faces of the `fastest` axis go to one rank, and have no cell in common.
    ///
    /// Those faces have their cache lines and pages in common, so they are interleaved, and one pass serves both.
    fn can_interleave(&self, fastest: usize) -> bool {
        let axis = self.grid.axes()[fastest];
        axis.is_periodic && axis.ranks <= 2 && axis.cells / axis.ranks >= 2 * self.widths[fastest]
    }

    /// The range along each axis of the cells of that `kind` at one `side` of the block.
    fn block_at(&self, side: &[isize], kind: CellKind) -> Vec<Range<usize>> {
        let range_along = |axis: usize| {
            let width = self.widths[axis];
            let inset = if kind == CellKind::Owned { width } else { 0 };
            let end = self.shape[axis] - inset;
            match side[axis] {
                0 => self.span_of_faces(axis),
                -1 => inset..inset + width,
                _ => end - width..end,
            }
        };
        (0..self.shape.len()).map(range_along).collect()
    }

    /// The range along `axis` that the faces of the other axes cover: the owned cells, and for a box the walls too.
    ///
    /// A neighbour across other axes has the same coordinate on this one, and so the same span.
    fn span_of_faces(&self, axis: usize) -> Range<usize> {
        let coordinate = self.grid.coordinates(self.rank)[axis];
        let left_out = |step: isize| {
            let is_wall = self.grid.axes()[axis].step(coordinate, step).is_none();
            if is_wall && self.stencil == Stencil::Box { 0 } else { self.widths[axis] }
        };
        left_out(-1)..self.shape[axis] - left_out(1)
    }
}

/// Every direction along so many `axes`. The step along the fastest axis of that `order` changes first.
fn directions(axes: usize, order: Order) -> Vec<Vec<isize>> {
    let mut all = vec![Vec::new()];
    for _ in 0..axes {
        let extend = |slower: &Vec<isize>| [-1, 0, 1].map(|step| [slower, &[step][..]].concat());
        all = all.iter().flat_map(extend).collect();
    }
    if order == Order::Fortran {
        for direction in &mut all {
            direction.reverse();
        }
    }
    all
}
