//! One rank's share of the grid, and where its points lie in a field.

use std::array::from_fn;
use std::ops::Range;

/// A box of points in a grid of `n`³ interior ones.
///
/// A *field* holds a value for each of them, in C order, inside a border one point thick. The border
/// is zero where it is the cube's boundary, so the stencil needs no branches. Elsewhere it holds
/// *ghosts*: room for copies of a neighbour's nearest points.
#[derive(Clone, Copy)]
pub struct Block {
    pub n: usize,
    /// The first point along each axis, in the whole grid.
    first: [usize; 3],
    /// That of a field.
    pub shape: [usize; 3],
}

impl Block {
    pub fn new(n: usize, owned: [Range<usize>; 3]) -> Self {
        Self {
            n,
            first: from_fn(|axis| owned[axis].start),
            shape: owned.map(|points| points.len() + 2),
        }
    }

    pub fn spacing(self) -> f64 {
        1.0 / (self.n + 1) as f64
    }

    pub fn plane_len(self) -> usize {
        self.shape[1] * self.shape[2]
    }

    pub fn field_len(self) -> usize {
        self.shape[0] * self.plane_len()
    }

    /// From the first point to the last. The pieces of the border that lie between keep it one long loop.
    pub fn span(self) -> Range<usize> {
        let first = self.plane_len() + self.shape[2] + 1;
        first..self.field_len() - first
    }

    /// The index and position of each point. A position comes from the point's place in
    /// the whole grid, so it has the same bits however the grid is split.
    pub fn points(self) -> impl Iterator<Item = (usize, [f64; 3])> {
        self.span().filter_map(move |index| {
            let at = [
                index / self.plane_len(),
                index / self.shape[2] % self.shape[1],
                index % self.shape[2],
            ];
            let is_point = (0..3).all(|axis| (1..self.shape[axis] - 1).contains(&at[axis]));
            is_point.then(|| {
                (index, from_fn(|axis| (self.first[axis] + at[axis]) as f64 * self.spacing()))
            })
        })
    }
}
