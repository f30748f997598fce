//! How one axis of a grid is cut among the ranks along it.

use std::ops::Range;

/// One axis of a grid that has been cut. Each coordinate has the cells that follow those of the last, and may have none.
#[derive(Clone, Debug)]
pub struct AxisCut {
    /// The number of cells along it, over all ranks. It is not zero.
    pub cells: usize,
    /// Whether the first cell follows the last.
    pub is_periodic: bool,
    /// The number of ranks along it.
    pub ranks: usize,
    /// The first cell of each coordinate, and then the number of cells.
    starts: Vec<usize>,
}

impl AxisCut {
    fn of_starts(starts: Vec<usize>, is_periodic: bool) -> Self {
        let ranks = starts.len() - 1;
        Self { cells: starts[ranks], is_periodic, ranks, starts }
    }

    /// The cut in which the first `cells % ranks` coordinates have one cell more than the rest.
    pub(super) fn even(cells: usize, ranks: usize, is_periodic: bool) -> Self {
        let start = |at: usize| at * (cells / ranks) + at.min(cells % ranks);
        Self::of_starts((0..=ranks).map(start).collect(), is_periodic)
    }

    /// The cut in which the coordinates have these `counts` of cells, whose sum doesn't overflow.
    pub(super) fn given(counts: &[usize], is_periodic: bool) -> Self {
        let mut starts = vec![0];
        let mut end = 0;
        for count in counts {
            end += count;
            starts.push(end);
        }
        Self::of_starts(starts, is_periodic)
    }

    /// The cut of the faces between its cells. A cell's owner has the face below it, and the last cell's the one above too.
    pub(super) fn staggered(&self) -> Self {
        if self.is_periodic {
            return self.clone();
        }
        let moved = |&start: &usize| start + usize::from(start == self.cells);
        Self::of_starts(self.starts.iter().map(moved).collect(), false)
    }

    /// The cut of every `factor`-th cell, each of which stays with its owner.
    pub(super) fn coarsened(&self, factor: usize) -> Self {
        let starts = self.starts.iter().map(|start| start.div_ceil(factor)).collect();
        Self::of_starts(starts, self.is_periodic)
    }

    /// The number of cells of each coordinate.
    pub(super) fn counts(&self) -> Vec<usize> {
        (0..self.ranks).map(|coordinate| self.owned(coordinate).len()).collect()
    }

    /// The cells of the ranks at a `coordinate`.
    pub(super) fn owned(&self, coordinate: usize) -> Range<usize> {
        self.starts[coordinate]..self.starts[coordinate + 1]
    }

    /// The coordinate of the ranks that own a `cell`, which is on the axis.
    pub(super) fn owner(&self, cell: usize) -> usize {
        self.starts.partition_point(|&start| start <= cell) - 1
    }

    /// The coordinate so many `steps` from another, unless those pass a closed edge.
    pub(super) fn step(&self, coordinate: usize, steps: isize) -> Option<usize> {
        let to = coordinate as i128 + steps as i128;
        let wrapped = to.rem_euclid(self.ranks as i128);
        (self.is_periodic || wrapped == to).then_some(wrapped as usize)
    }
}
