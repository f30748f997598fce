//! Telling a field's owned cells from its ghosts.

use std::iter::zip;
use std::ops::Range;

use allcomm_types::{Layout, Order};

/// The block of a field's cells that its rank owns. All others are ghosts, though a halo need not fill them all.
pub(crate) struct OwnedBlock {
    /// The field's axes, fastest first.
    axes: Vec<Axis>,
}

struct Axis {
    extent: usize,
    owned: Range<usize>,
}

impl OwnedBlock {
    /// The cells of a field with that `layout` that lie in a range along each axis.
    pub fn new(layout: &Layout, ranges: Vec<Range<usize>>) -> Self {
        let axes = zip(layout.shape(), ranges).map(|(&extent, owned)| Axis { extent, owned });
        let mut axes = Vec::from_iter(axes);
        if layout.order() == Order::C {
            axes.reverse();
        }
        Self { axes }
    }

    /// Whether it has the cell at that `index` of the field.
    pub fn contains(&self, mut index: usize) -> bool {
        for Axis { extent, owned } in &self.axes {
            if !owned.contains(&(index % extent)) {
                return false;
            }
            index /= extent;
        }
        true
    }
}
