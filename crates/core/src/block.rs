//! A box of a global array, and how it lies in one rank's array.

use std::array::from_fn;
use std::ops::Range;

use allcomm_engine::raw;
use allcomm_types::Order;

use crate::width::Width;

/// A box of the cells of a global array of `N` axes, from 1 to 4, and how those lie in one rank's array. It is one end of a
/// [`Redistribution`](crate::Redistribution).
///
/// By default the array holds just these cells, in C order. A block may be empty.
///
/// ```
/// // Rows 8 to 15 of a matrix with 64 columns, stored by columns, with a ghost on every side.
/// let block = allcomm::Block::new([8..16, 0..64]).order([1, 0]).ghosts(1);
/// assert_eq!(block.cells(), [8..16, 0..64]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Block<const N: usize> {
    pub(crate) raw: raw::Block,
}

impl<const N: usize> Block<N> {
    /// The block of the cells whose global indices are in these ranges.
    pub fn new(cells: [Range<usize>; N]) -> Self {
        const { assert!(1 <= N && N <= 4, "a block has 1 to 4 axes") };
        Self { raw: raw::Block::new(cells.into()) }
    }

    /// Lists the axes as they lie in memory, from the slowest. The array is in C order, and has its axes in this sequence: with
    /// `[1, 2, 0]`, the global cell `[i, j, k]` is its `[j, k, i]`.
    pub fn order(mut self, slowest_first: [usize; N]) -> Self {
        self.raw.order = slowest_first.into();
        self.raw.array_order = Order::C;
        self
    }

    /// Has the array keep the global axes, in Fortran order. It is an alternative to [`order`](Self::order).
    pub fn fortran(self) -> Self {
        Self { raw: self.raw.in_order(Order::Fortran) }
    }

    /// Gives the array so many more cells on both sides of each axis, as a [halo's](crate::Grid::halo) fields have. They
    /// keep their values.
    pub fn ghosts(mut self, width: impl Width<N>) -> Self {
        self.raw.ghosts = width.by_axis().into();
        self
    }

    /// Gives the array so many more cells at the end of each axis, after any ghosts, as a real FFT in place needs. They
    /// keep their values.
    pub fn padding(mut self, cells: impl Width<N>) -> Self {
        self.raw.padding = cells.by_axis().into();
        self
    }

    /// The global indices of its cells along each axis.
    pub fn cells(&self) -> [Range<usize>; N] {
        from_fn(|axis| self.raw.cells[axis].clone())
    }
}
