//! How a regular grid is cut among the ranks, and which cells neighbours share.
//!
//! The ranks form a grid of their own, cut into equal *tiles* that each lie on one node. A rank's *position* counts
//! through the tiles, and within each, in C order. On one node that is `MPI_Cart_create`'s numbering.

use std::collections::BTreeMap;
use std::iter::zip;
use std::ops::Range;

use allcomm_types::{Error, Order, Result};

use super::cells::{Cells, GHOSTS, OWNED};
use crate::model::topology::Topology;

pub(crate) const MAX_AXES: usize = 4;

/// Which ghosts of a grid a halo fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stencil {
    /// Those across a face, as for the 7-point stencil.
    Star,
    /// Those across edges and corners too, as for the 27-point stencil. Ghosts past a closed edge belong to the rank
    /// whose block they touch, so those that lie beside a neighbour's block get that neighbour's values.
    Box,
}

/// One axis of a grid.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// Over all ranks.
    pub cells: usize,
    /// Whether the first cell follows the last.
    pub is_periodic: bool,
    /// The ranks along it, or zero to have that chosen.
    pub ranks: usize,
}

impl Axis {
    /// The first `cells % ranks` ranks have one more.
    fn owned(&self, coordinate: usize) -> Range<usize> {
        let start = |at: usize| at * (self.cells / self.ranks) + at.min(self.cells % self.ranks);
        start(coordinate)..start(coordinate + 1)
    }

    fn owner(&self, cell: usize) -> usize {
        let thin = self.cells / self.ranks;
        let thick_ranks = self.cells % self.ranks;
        if cell < thick_ranks * (thin + 1) {
            cell / (thin + 1)
        } else {
            (cell - thick_ranks) / thin
        }
    }

    fn step(&self, coordinate: usize, by: isize) -> Option<usize> {
        let to = coordinate as i128 + by as i128;
        let wrapped = to.rem_euclid(self.ranks as i128);
        (self.is_periodic || wrapped == to).then_some(wrapped as usize)
    }
}

/// A grid's cut among the ranks.
#[derive(Debug)]
pub struct Decomposition {
    axes: Vec<Axis>,
    order: Order,
    /// The ranks along each axis of a tile.
    tile: Vec<usize>,
    position_of: Vec<u32>,
    rank_at: Vec<u32>,
}

/// All the ways to write `product` as so many factors.
fn factorings(product: usize, factors: usize) -> Vec<Vec<usize>> {
    if factors == 1 {
        return vec![vec![product]];
    }
    let small = (1..=product.isqrt()).filter(|&factor| product.is_multiple_of(factor));
    let divisors = small
        .flat_map(|factor| [Some(factor), Some(product / factor).filter(|&other| other != factor)])
        .flatten();
    let extend = |factor| {
        factorings(product / factor, factors - 1)
            .into_iter()
            .map(move |rest| [vec![factor], rest].concat())
    };
    divisors.flat_map(extend).collect()
}

/// Every list of one index below each of the `lens`, in C order.
fn indices(lens: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..lens.iter().product()).map(|number| digits(number, lens))
}

fn digits(mut number: usize, bases: &[usize]) -> Vec<usize> {
    let mut digits = Vec::from_iter(bases.iter().rev().map(|base| {
        let digit = number % base;
        number /= base;
        digit
    }));
    digits.reverse();
    digits
}

impl Decomposition {
    /// Of the cuts that are allowed, takes that with the fewest cells on faces between nodes, then between ranks, and
    /// then that which cuts the slow axes most.
    pub(crate) fn new(axes: &[Axis], order: Order, topology: &Topology) -> Result<Self> {
        let ranks = topology.node_sizes().sum::<usize>();
        let cells = Vec::from_iter(axes.iter().map(|axis| axis.cells));
        if !(1..=MAX_AXES).contains(&axes.len()) {
            return Err(Error::invalid(format!(
                "a grid has 1 to {MAX_AXES} axes, not {}",
                axes.len()
            )));
        }
        let total = cells
            .iter()
            .try_fold(1isize, |total, &cells| total.checked_mul(cells.try_into().ok()?));
        let Some(total @ 1..) = total else {
            return Err(Error::invalid(format!("a grid has 1 to 2^63 - 1 cells, not {cells:?}")));
        };
        let gcd = |a, b| {
            std::iter::successors(Some((a, b)), |&(a, b): &(usize, usize)| {
                (b > 0).then(|| (b, a % b))
            })
            .last()
            .map_or(1, |pair| pair.0)
        };
        let tile_size = topology.node_sizes().fold(0, gcd);
        let faces = |counts: &[usize], wraps_from: usize| -> u128 {
            let cuts = |axis: &Axis, count: usize| {
                count - usize::from(!axis.is_periodic || count < wraps_from)
            };
            zip(axes, counts)
                .map(|(axis, &count)| {
                    cuts(axis, count) as u128 * (total as usize / axis.cells) as u128
                })
                .sum()
        };
        let mut best = None;
        let shapes = factorings(tile_size, axes.len());
        for tiles in factorings(ranks / tile_size, axes.len()) {
            for tile in &shapes {
                let counts = Vec::from_iter(zip(&tiles, tile).map(|(tiles, tile)| tiles * tile));
                if zip(axes, &counts)
                    .all(|(axis, &count)| count <= axis.cells && [0, count].contains(&axis.ranks))
                {
                    let mut fastest_first = counts.clone();
                    if order == Order::C {
                        fastest_first.reverse();
                    }
                    let choice = (faces(&tiles, 2), faces(&counts, 1), fastest_first, tile, counts);
                    best = best.into_iter().chain([choice]).min();
                }
            }
        }
        let Some((.., tile, counts)) = best else {
            let given = Vec::from_iter(axes.iter().map(|axis| axis.ranks));
            let how = if given.iter().any(|&ranks| ranks > 0) {
                format!(" as {given:?}")
            } else {
                String::new()
            };
            return Err(Error::invalid(format!(
                "{ranks} ranks can't be laid out{how} over {cells:?} cells; the ranks along the axes must multiply to {ranks}, and each rank needs a cell"
            )));
        };
        let position_of = Vec::from_iter((0..ranks).map(|rank| topology.position(rank) as u32));
        let mut rank_at = vec![0; ranks];
        zip(0.., &position_of).for_each(|(rank, &position)| rank_at[position as usize] = rank);
        let axes = zip(axes, counts).map(|(&axis, ranks)| Axis { ranks, ..axis }).collect();
        Ok(Self { axes, order, tile: tile.clone(), position_of, rank_at })
    }

    /// With the ranks along each.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// That of a field.
    pub fn order(&self) -> Order {
        self.order
    }

    /// A rank's place along each axis, and then zeros.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn coordinates(&self, rank: usize) -> [usize; MAX_AXES] {
        assert!(
            rank < self.rank_at.len(),
            "{rank} is not one of the grid's {} ranks",
            self.rank_at.len()
        );
        let position = self.position_of[rank] as usize;
        let tile_size = self.tile.iter().product::<usize>();
        let mut outer = position / tile_size;
        let mut inner = position % tile_size;
        let mut coordinates = [0; _];
        for (index, (axis, tile)) in zip(&self.axes, &self.tile).enumerate().rev() {
            let tiles = axis.ranks / tile;
            coordinates[index] = outer % tiles * tile + inner % tile;
            outer /= tiles;
            inner /= tile;
        }
        coordinates
    }

    fn rank_of(&self, coordinates: impl Iterator<Item = Option<usize>>) -> Option<usize> {
        let mut outer = 0;
        let mut inner = 0;
        let mut tile_size = 1;
        for ((axis, tile), at) in zip(zip(&self.axes, &self.tile), coordinates) {
            outer = outer * (axis.ranks / tile) + at? / tile;
            inner = inner * tile + at? % tile;
            tile_size *= tile;
        }
        Some(self.rank_at[outer * tile_size + inner] as usize)
    }

    /// A rank's cells along each axis.
    pub fn owned(&self, rank: usize) -> impl Iterator<Item = Range<usize>> {
        zip(&self.axes, self.coordinates(rank)).map(|(axis, at)| axis.owned(at))
    }

    /// The rank that owns a cell, if that is in the grid.
    pub fn owner(&self, cell: &[usize]) -> Option<usize> {
        self.rank_of(
            zip(&self.axes, cell).map(|(axis, &at)| (at < axis.cells).then(|| axis.owner(at))),
        )
    }

    /// The rank so many `steps` from `rank`, unless those pass a closed edge.
    pub fn neighbour(&self, rank: usize, steps: &[isize]) -> Option<usize> {
        self.rank_of(
            zip(zip(&self.axes, self.coordinates(rank)), steps)
                .map(|((axis, at), &by)| axis.step(at, by)),
        )
    }

    /// The shape of `rank`'s fields, if no rank that has a neighbour is thinner than the halo.
    pub(crate) fn field_shape(&self, rank: usize, widths: &[usize]) -> Result<Vec<usize>> {
        for (index, (axis, &width)) in zip(&self.axes, widths).enumerate() {
            let thinnest = axis.cells / axis.ranks;
            if thinnest < width && (axis.is_periodic || axis.ranks > 1) {
                let at = (0..self.axes.len())
                    .map(|other| Some(if other == index { axis.ranks - 1 } else { 0 }));
                let thin = self.rank_of(at).expect("it is in the grid");
                let message = format!(
                    "rank {thin} owns {thinnest} cells along axis {index}, but the halo is {width} wide; use fewer ranks along that axis"
                );
                return Err(Error::invalid(message).blaming([thin]));
            }
        }
        Ok(zip(self.owned(rank), widths)
            .map(|(owned, width)| width.saturating_mul(2).saturating_add(owned.len()))
            .collect())
    }

    /// For each axis, the cells of `rank`'s fields that an exchange across other axes covers: the owned ones, and for a
    /// box the walls past a closed edge. A neighbour across other axes has the same coordinate on this one, so the same span.
    fn spans_along_faces(
        &self,
        rank: usize,
        shape: &[usize],
        widths: &[usize],
        stencil: Stencil,
    ) -> Vec<Range<usize>> {
        let coordinates = self.coordinates(rank);
        let span = |(index, axis): (usize, &Axis)| {
            let left_out = |side: isize| {
                let is_wall = axis.step(coordinates[index], side).is_none();
                if is_wall && stencil == Stencil::Box { 0 } else { widths[index] }
            };
            left_out(-1)..shape[index] - left_out(1)
        };
        self.axes.iter().enumerate().map(span).collect()
    }

    /// What `rank` shares with each neighbour, in fields of that `shape` whose elements have that `size`.
    ///
    /// Both ends go through the directions of travel in one order, so the sides can't swap where the neighbour on
    /// both is the same rank.
    pub(crate) fn shared_cells(
        &self,
        rank: usize,
        (shape, widths, stencil): (&[usize], &[usize], Stencil),
        size: usize,
    ) -> BTreeMap<usize, [Cells; 2]> {
        // The two faces of the fastest axis have their cache lines and pages in common. If they go to one rank, they are
        // interleaved, so that one pass serves both.
        let fastest = if self.order == Order::C { shape.len() - 1 } else { 0 };
        let axis = self.axes[fastest];
        let width = widths[fastest];
        let interleaves =
            axis.is_periodic && axis.ranks <= 2 && axis.cells / axis.ranks >= 2 * width;
        let along = self.spans_along_faces(rank, shape, widths, stencil);
        let mut shared = BTreeMap::new();
        for direction in indices(&vec![3; shape.len()]) {
            let mut steps = Vec::from_iter(direction.iter().map(|&index| index as isize - 1));
            let follows_opposite = steps
                .split_last()
                .is_some_and(|(&last, rest)| last == 1 && rest.iter().all(|&step| step == 0));
            if self.order == Order::Fortran {
                steps.reverse();
            }
            let crossed = Vec::from_iter(
                zip(&steps, widths).filter(|(step, _)| **step != 0).map(|(_, &width)| width),
            );
            if crossed.is_empty()
                || crossed.contains(&0)
                || (stencil == Stencil::Star && crossed.len() > 1)
            {
                continue;
            }
            for (kind, sign) in [(OWNED, 1), (GHOSTS, -1)] {
                let towards = Vec::from_iter(steps.iter().map(|step| step * sign));
                let Some(peer) = self.neighbour(rank, &towards) else { continue };
                let inset = |axis: usize| if kind == OWNED { widths[axis] } else { 0 };
                let range = |axis: usize| match towards[axis] {
                    0 => along[axis].clone(),
                    -1 => inset(axis)..inset(axis) + widths[axis],
                    _ => shape[axis] - inset(axis) - widths[axis]..shape[axis] - inset(axis),
                };
                let cells =
                    shared.entry(peer).or_insert_with(|| [Cells::none(size), Cells::none(size)]);
                cells[kind]
                    .add_block((shape, self.order), &Vec::from_iter((0..shape.len()).map(range)));
                if follows_opposite && interleaves {
                    cells[kind].interleave(1 + usize::from(width > 1));
                }
            }
        }
        shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(cells: [usize; 3], order: Order, nodes: impl Iterator<Item = u32>) -> Decomposition {
        let axes = cells.map(|cells| Axis { cells, is_periodic: false, ranks: 0 });
        Decomposition::new(&axes, order, &Topology::new(0, nodes)).unwrap()
    }

    #[test]
    fn the_cut_has_the_least_surface_and_spares_the_fastest_axis() {
        for (cells, order, ranks, expected) in [
            ([96; 3], Order::C, 16, [4, 2, 2]),
            ([96; 3], Order::Fortran, 16, [2, 2, 4]),
            ([96; 3], Order::C, 2, [2, 1, 1]),
            ([8, 8, 1000], Order::C, 12, [1, 1, 12]),
            ([2, 7, 2], Order::C, 7, [1, 7, 1]),
        ] {
            let found = cut(cells, order, (0..ranks).map(|_| 0));
            assert!(found.axes.iter().map(|axis| axis.ranks).eq(expected), "{found:?}");
        }
    }

    #[test]
    fn a_nodes_ranks_form_a_cube_however_the_launcher_dealt_them() {
        let found = cut([96; 3], Order::C, (0..64).map(|rank| rank % 8));
        for rank in 0..64 {
            assert_eq!(
                found.coordinates(rank).map(|at| at / 2),
                found.coordinates(rank % 8).map(|at| at / 2)
            );
            assert_eq!(
                found.owner(&Vec::from_iter(found.owned(rank).map(|owned| owned.end - 1))),
                Some(rank)
            );
        }
    }
}
