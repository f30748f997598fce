//! Grids that are made from another's cut, and keep its ranks in their places.

use std::iter::zip;

use allcomm_types::{Error, Result};

use super::axis_cut::AxisCut;
use super::decomposition::{Decomposition, check_axis, check_extent};

/// How a grid follows from its parent. A list has an entry for each axis.
#[derive(Clone, Copy, Debug)]
pub enum Relation<'a> {
    /// It has the faces between the parent's cells along these axes.
    Staggered(&'a [bool]),
    /// It has one cell for so many of the parent's.
    Coarsened(&'a [usize]),
    /// It has the parent's cells, and this axis is not cut.
    Pencils(usize),
}

impl Decomposition {
    /// The grid that has that `relation` to this one.
    pub(super) fn related(&self, relation: Relation) -> Result<Self> {
        let mut related = self.clone();
        related.has_parent = true;
        match relation {
            Relation::Staggered(along) => {
                for (axis, &is_staggered) in zip(&mut related.axes, along) {
                    if is_staggered {
                        *axis = axis.staggered();
                    }
                }
                check_extent(&Vec::from_iter(related.axes.iter().map(|axis| axis.cells)))?;
            }
            Relation::Coarsened(factors) => {
                if factors.contains(&0) {
                    let message =
                        format!("a grid is coarsened by factors of at least 1, not {factors:?}");
                    return Err(Error::invalid(message));
                }
                for (axis, &factor) in zip(&mut related.axes, factors) {
                    *axis = axis.coarsened(factor);
                }
            }
            Relation::Pencils(axis) => related.make_whole(axis)?,
        }
        Ok(related)
    }

    /// Moves the ranks along an `axis` to the nearest one that is whole, or of two to the later.
    fn make_whole(&mut self, axis: usize) -> Result<()> {
        check_axis(axis, self.axes.len())?;
        let whole_axes = (0..self.axes.len()).filter(|&other| self.axes[other].ranks == 1);
        let Some(whole) = whole_axes.rev().min_by_key(|other| other.abs_diff(axis)) else {
            let ranks = Vec::from_iter(self.axes.iter().map(|axis| axis.ranks));
            return Err(Error::invalid(format!(
                "pencils are made from a grid that has an axis with one rank, but this one has {ranks:?}; \
                 ask for that with `ranks`"
            )));
        };
        for (index, ranks) in [(whole, self.axes[axis].ranks), (axis, 1)] {
            let AxisCut { cells, is_periodic, .. } = self.axes[index];
            self.axes[index] = AxisCut::even(cells, ranks, is_periodic);
        }
        self.swap_coordinates(axis, whole);
        Ok(())
    }
}
