//! A box of the global array, and where its cells lie in a rank's memory.

use std::array::from_fn;
use std::iter::zip;
use std::ops::Range;

use allcomm_types::boxes::{BoxCopy, CopyAxis, MAX_AXES};
use allcomm_types::{Datatype, Error, Layout, Order, Result};
use bytemuck::{Pod, Zeroable};

/// The index of a cell along each axis. An array with fewer axes has one cell along the others.
pub(super) type Cell = [usize; MAX_AXES];

/// A block as the program gives it. Each list has an entry for each axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// The global indices of its cells.
    pub cells: Vec<Range<usize>>,
    /// The axes as they lie in memory, from the slowest.
    pub order: Vec<usize>,
    /// The order of the rank's array, which is indexed by those axes: in C order as they are listed, and else in reverse.
    pub array_order: Order,
    /// The cells that the rank's array has before and after the block's.
    pub ghosts: Vec<usize>,
    /// The cells that it has at the end, after any ghosts.
    pub padding: Vec<usize>,
}

impl Block {
    /// These `cells`, in C order with no gaps.
    pub fn new(cells: Vec<Range<usize>>) -> Self {
        let axes = cells.len();
        Self {
            cells,
            order: (0..axes).collect(),
            array_order: Order::C,
            ghosts: vec![0; axes],
            padding: vec![0; axes],
        }
    }

    /// The same block, for an array with the global axes in C or Fortran `order`.
    pub fn in_order(mut self, order: Order) -> Self {
        self.array_order = order;
        self.order.sort_unstable();
        if order == Order::Fortran {
            self.order.reverse();
        }
        self
    }

    /// Fails unless it describes an array. Errors call it by `name`.
    fn check(&self, name: &str) -> Result<()> {
        let Self { cells, order, ghosts, padding, .. } = self;
        let axes = cells.len();
        let refuse = |problem: String| Err(Error::invalid(format!("the block `{name}` {problem}")));
        if !(1..=MAX_AXES).contains(&axes) {
            return refuse(format!("has {axes} axes, and may have 1 to {MAX_AXES}"));
        }
        if order.len() != axes || !(0..axes).all(|axis| order.contains(&axis)) {
            let last = axes - 1;
            return refuse(format!(
                "has the order {order:?}, which must list each axis from 0 to {last} once"
            ));
        }
        if ghosts.len() != axes || padding.len() != axes {
            return refuse(format!(
                "has {axes} axes, but ghosts of {ghosts:?} and padding of {padding:?}"
            ));
        }
        if let Some(axis) = cells.iter().position(|range| range.start > range.end) {
            return refuse(format!(
                "has the cells {:?} along axis {axis}, which end before they start",
                cells[axis]
            ));
        }
        Ok(())
    }

    /// Checks the block, and works out where its cells are in an array of that `element`. Errors call it by `name`.
    pub(crate) fn place(&self, name: &str, element: Datatype) -> Result<(PlacedBlock, Layout)> {
        self.check(name)?;
        let extent = |axis: usize| {
            let border = self.ghosts[axis].saturating_mul(2).saturating_add(self.padding[axis]);
            border.saturating_add(self.cells[axis].len())
        };
        let mut shape = Vec::from_iter(self.order.iter().map(|&axis| extent(axis)));
        if self.array_order == Order::Fortran {
            shape.reverse();
        }
        let layout = Layout::new(shape, self.array_order);
        layout.bytes(element)?;

        let mut placed = PlacedBlock { cells: Cells::ONE, strides: [0; MAX_AXES], first: 0 };
        let mut stride = element.size();
        for &axis in self.order.iter().rev() {
            placed.cells.starts[axis] = self.cells[axis].start;
            placed.cells.ends[axis] = self.cells[axis].end;
            placed.strides[axis] = stride;
            // Only an array with no elements can overflow here, and no piece lies in that.
            placed.first = placed.first.wrapping_add(self.ghosts[axis].wrapping_mul(stride));
            stride = stride.wrapping_mul(extent(axis));
        }
        Ok((placed, layout))
    }
}

/// A box of the global array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Cells {
    pub starts: Cell,
    pub ends: Cell,
}

impl Cells {
    const ONE: Self = Self { starts: [0; MAX_AXES], ends: [1; MAX_AXES] };

    pub fn lens(&self) -> Cell {
        from_fn(|axis| self.ends[axis] - self.starts[axis])
    }

    pub fn is_empty(&self) -> bool {
        zip(self.starts, self.ends).any(|(start, end)| start >= end)
    }

    /// The number of its cells. It is not empty, and lies in some rank's array.
    pub fn count(&self) -> usize {
        self.lens().iter().product()
    }

    /// The cells that both have, unless there are none.
    pub fn common(&self, other: &Self) -> Option<Self> {
        let common = Self {
            starts: from_fn(|axis| self.starts[axis].max(other.starts[axis])),
            ends: from_fn(|axis| self.ends[axis].min(other.ends[axis])),
        };
        (!common.is_empty()).then_some(common)
    }
}

/// A checked block, as ranks tell each other of it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PlacedBlock {
    pub cells: Cells,
    /// The bytes from one cell to the next along each axis.
    strides: Cell,
    /// The offset of the first cell in the array.
    first: usize,
}

impl PlacedBlock {
    fn offset_of(&self, cell: Cell) -> usize {
        let along = |axis: usize| (cell[axis] - self.cells.starts[axis]) * self.strides[axis];
        self.first + (0..MAX_AXES).map(along).sum::<usize>()
    }

    /// The copy of the cells that this block has in common with `dst`, unless there are none.
    pub fn copy_to(&self, dst: &Self, cell_size: usize) -> Option<BoxCopy> {
        let common = self.cells.common(&dst.cells).filter(|_| cell_size > 0)?;
        let lens = common.lens();
        let axes = from_fn(|axis| CopyAxis {
            len: lens[axis],
            src_stride: self.strides[axis],
            dst_stride: dst.strides[axis],
        });
        Some(BoxCopy::new(
            self.offset_of(common.starts),
            dst.offset_of(common.starts),
            axes,
            cell_size,
        ))
    }
}
