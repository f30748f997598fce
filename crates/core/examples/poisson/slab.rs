//! One rank's share of the grid, and where its points lie in a field.

use std::ops::Range;

use crate::Result;

/// Consecutive z-planes of a grid of `n`³ interior points.
///
/// A *field* holds a value for each of them, x fastest, inside a border one point thick. The border
/// is zero where it is the cube's boundary, so the stencil needs no branches. Elsewhere it is a
/// *ghost* plane: room for a copy of a neighbour's nearest plane.
#[derive(Clone, Copy)]
pub struct Slab {
    pub n: usize,
    /// The number of planes that this rank owns. They are planes `1..=planes` of a field.
    pub planes: usize,
    /// The number of planes that lower ranks own.
    below: usize,
}

impl Slab {
    pub fn new(n: usize, rank: usize, ranks: usize) -> Result<Self> {
        if ranks > n {
            let advice = "use fewer ranks or a larger --grid";
            return Err(format!("more ranks ({ranks}) than planes ({n}); {advice}").into());
        }
        let below = |rank| rank * n / ranks;
        Ok(Self { n, planes: below(rank + 1) - below(rank), below: below(rank) })
    }

    pub fn spacing(self) -> f64 {
        1.0 / (self.n + 1) as f64
    }

    pub fn row_len(self) -> usize {
        self.n + 2
    }

    pub fn plane_len(self) -> usize {
        self.row_len() * self.row_len()
    }

    pub fn field_len(self) -> usize {
        (self.planes + 2) * self.plane_len()
    }

    /// A field without its first and last planes. The border's zeros that remain do no harm to a
    /// sum, and keep the range contiguous.
    pub fn owned(self) -> Range<usize> {
        self.plane_len()..(self.planes + 1) * self.plane_len()
    }

    pub fn index(self, i: usize, j: usize, k: usize) -> usize {
        k * self.plane_len() + j * self.row_len() + i
    }

    /// The `(j, k)` of each row of interior points.
    pub fn rows(self) -> impl Iterator<Item = (usize, usize)> {
        (1..=self.planes).flat_map(move |k| (1..=self.n).map(move |j| (j, k)))
    }

    /// The index and position of each interior point. A position comes from the point's place in
    /// the whole grid, so it has the same bits however the grid is split.
    pub fn points(self) -> impl Iterator<Item = (usize, [f64; 3])> {
        let h = self.spacing();
        self.rows().flat_map(move |(j, k)| {
            let position = move |i| [i, j, self.below + k].map(|steps| steps as f64 * h);
            (1..=self.n).map(move |i| (self.index(i, j, k), position(i)))
        })
    }
}
