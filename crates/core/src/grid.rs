//! A regular grid, cut among the ranks.

use std::array::from_fn;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use allcomm_engine::raw::{self, Axis, Decomposition, GivenCuts, Relation, Stencil};
use allcomm_types::{Datatype, Order, Plain, Result};

use crate::block::Block;
use crate::communicator::Communicator;
use crate::halo::Halo;
use crate::width::Width;

/// A regular grid of `N` axes, from 1 to 4, of which each rank owns a block.
///
/// ```
/// use allcomm::{Grid, Stencil};
///
/// # let world = allcomm::init()?;
/// let grid = Grid::new(&world, [96, 64], [true, false])?;
/// let mut halo = grid.halo::<f64>(1, Stencil::Star)?;
/// // The owned cells, inside a border of ghosts.
/// let [rows, columns] = grid.owned().map(|cells| cells.len() + 2);
/// let mut field = vec![0.0; rows * columns];
/// field[columns..(rows - 1) * columns].fill(1.0);
/// halo.exchange(&mut field)?;
/// assert_eq!(field[1], 1.0);
/// # Ok::<(), allcomm::Error>(())
/// ```
///
/// Along an axis, blocks differ by at most one cell, and the longer ones come first, unless the [cuts](GridBuilder::cuts) are
/// given or follow from another grid's. Only then may a block be empty. A grid keeps its communicator open.
///
/// Threads may share a grid, to ask which cells are whose. The calls that make a halo, a grid or a communicator are
/// collective, and share the communicator's order of calls.
pub struct Grid<const N: usize> {
    world: Arc<raw::Communicator>,
    cut: Arc<Decomposition>,
}

/// The choices for a [`Grid`], from [`Grid::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GridBuilder<const N: usize> {
    cells: [usize; N],
    periodic: [bool; N],
    ranks: [usize; N],
    cuts: GivenCuts,
    order: Order,
}

impl<const N: usize> GridBuilder<N> {
    /// Sets the axes whose first cell follows their last. By default none does.
    pub fn periodic(self, periodic: [bool; N]) -> Self {
        Self { periodic, ..self }
    }

    /// Sets the number of ranks along each axis. A zero, the default, leaves that axis to the grid.
    pub fn ranks(self, ranks: [usize; N]) -> Self {
        Self { ranks, ..self }
    }

    /// Sets the number of cells of each rank along an `axis`, and so the number of those ranks. A count may be zero.
    ///
    /// ```
    /// # allcomm::run_threads(3, |world| {
    /// let grid = allcomm::Grid::builder([64, 64]).cuts(0, &[40, 0, 24]).build(&world)?;
    /// assert_eq!(grid.owned_by(2), [40..64, 0..64]);
    /// # Ok(()) })?;
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn cuts(mut self, axis: usize, counts: &[usize]) -> Self {
        self.cuts.insert(axis, counts.into());
        self
    }

    /// Sets the memory order of fields. In C order, the default, the last axis is the fastest.
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Cuts the grid among the ranks of `world`, which all call it with the same choices.
    ///
    /// It takes the cut with the least surface between nodes, and then between ranks, so that a node's ranks are
    /// neighbours. On one node, ranks count through the blocks in C order, as in `MPI_Cart_create`.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if given cuts don't add up to their axis, or if no cut gives
    /// every rank a cell along the other axes.
    pub fn build(self, world: &Communicator) -> Result<Grid<N>> {
        const { assert!(1 <= N && N <= 4, "a grid has 1 to 4 axes") };
        let axes: [Axis; N] = from_fn(|axis| Axis {
            cells: self.cells[axis],
            is_periodic: self.periodic[axis],
            ranks: self.ranks[axis],
        });
        let cut = world.raw.grid(&axes, &self.cuts, self.order)?;
        Ok(Grid { world: world.raw.share(), cut })
    }
}

impl<const N: usize> Grid<N> {
    /// Makes a grid of so many `cells` over all ranks, in C order. All ranks call it together.
    pub fn new(world: &Communicator, cells: [usize; N], periodic: [bool; N]) -> Result<Self> {
        Self::builder(cells).periodic(periodic).build(world)
    }

    /// Begins a grid that needs more choices, such as the ranks along its axes, or Fortran order.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let slabs = allcomm::Grid::builder([64; 3]).ranks([1, 1, 0]).order(allcomm::Order::Fortran).build(&world)?;
    /// assert_eq!(slabs.ranks(), [1, 1, world.size()]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn builder(cells: [usize; N]) -> GridBuilder<N> {
        GridBuilder {
            cells,
            periodic: [false; N],
            ranks: [0; N],
            cuts: GivenCuts::new(),
            order: Order::C,
        }
    }

    /// The grid of the faces between this one's cells, `along` some axes. All ranks call it together.
    ///
    /// Face `i` lies below cell `i`, and has that cell's owner. An axis that is not periodic has one more face, which goes to
    /// the owner of its last cell. Staggering along all axes gives the cells' corners.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let centres = allcomm::Grid::new(&world, [64, 64], [false; 2])?;
    /// let y_faces = centres.staggered([false, true])?;
    /// assert_eq!(y_faces.cells(), [64, 65]);
    /// assert_eq!(y_faces.owned()[1].start, centres.owned()[1].start);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn staggered(&self, along: [bool; N]) -> Result<Self> {
        self.related(Relation::Staggered(&along))
    }

    /// The grid that has one cell for every `factor` of this one's, rounded up. All ranks call it together.
    ///
    /// Coarse cell `i` has the owner of fine cell `i * factor`, so some ranks may be left with none. A [`Box`](Stencil::Box) halo on the fine grid of
    /// width `factor - 1` reaches the rest of a coarse cell, and one of width 1 on the coarse grid the parent of each fine cell.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let fine = allcomm::Grid::new(&world, [64, 33], [false; 2])?;
    /// assert_eq!(fine.coarsened(2)?.cells(), [32, 17]);
    /// assert_eq!(fine.coarsened([4, 1])?.owner([5, 7]), fine.owner([20, 7]));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a factor of zero.
    pub fn coarsened(&self, factor: impl Width<N>) -> Result<Self> {
        self.related(Relation::Coarsened(&factor.by_axis()))
    }

    /// The same cells, cut so that each rank has all of an `axis`. All ranks call it together.
    ///
    /// The ranks along that axis move to the nearest one that has a single rank, or of two to the later, and cut it evenly. The
    /// other axes keep their cuts, so a [redistribution](crate::Redistribution) between the two grids moves cells only among the
    /// ranks that [`split_along`](Self::split_along) groups for that `axis` of this grid.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let along_z = allcomm::Grid::builder([32; 3]).ranks([0, 0, 1]).build(&world)?;
    /// let along_y = along_z.pencils(1)?;
    /// let along_x = along_y.pencils(0)?;
    /// let [rows, columns, _] = along_z.ranks();
    /// assert_eq!([along_y.ranks(), along_x.ranks()], [[rows, 1, columns], [1, rows, columns]]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such axis, or if all axes have several ranks.
    pub fn pencils(&self, axis: usize) -> Result<Self> {
        self.related(Relation::Pencils(axis))
    }

    fn related(&self, relation: Relation) -> Result<Self> {
        let cut = self.world.related_grid(&self.cut, relation)?;
        Ok(Self { world: self.world.clone(), cut })
    }

    /// The communicator of this rank's row or column: the ranks whose coordinates differ from its own only along an `axis`,
    /// numbered by that coordinate. All ranks call it together.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let grid = allcomm::Grid::new(&world, [64, 64], [false; 2])?;
    /// let row = grid.split_along(1)?;
    /// assert_eq!(row.all_reduce_scalar(grid.owned()[1].len(), allcomm::Op::Sum)?, 64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no such axis, or if another thread has asked this grid
    /// for the same one.
    pub fn split_along(&self, axis: usize) -> Result<Communicator> {
        self.world.split_along(&self.cut, axis).map(Communicator::new)
    }

    /// The number of cells along each axis, over all ranks.
    pub fn cells(&self) -> [usize; N] {
        from_fn(|axis| self.cut.axes()[axis].cells)
    }

    /// The number of ranks along each axis.
    pub fn ranks(&self) -> [usize; N] {
        from_fn(|axis| self.cut.axes()[axis].ranks)
    }

    /// This rank's place among those along each axis.
    pub fn coordinates(&self) -> [usize; N] {
        let coordinates = self.cut.coordinates(self.world.rank());
        from_fn(|axis| coordinates[axis])
    }

    /// This rank's cells along each axis.
    pub fn owned(&self) -> [Range<usize>; N] {
        self.owned_by(self.world.rank())
    }

    /// Any rank's cells along each axis.
    ///
    /// # Panics
    /// If there is no such rank.
    pub fn owned_by(&self, rank: usize) -> [Range<usize>; N] {
        let mut owned = self.cut.owned(rank);
        from_fn(|_| owned.next().expect("there are N axes"))
    }

    /// This rank's cells in the grid's order, as one end of a [`Redistribution`](crate::Redistribution). For a halo's field, add
    /// its [`ghosts`](Block::ghosts).
    pub fn block(&self) -> Block<N> {
        Block { raw: Block::new(self.owned()).raw.in_order(self.cut.order()) }
    }

    /// The rank that owns a `cell`, if that is in the grid.
    pub fn owner(&self, cell: [usize; N]) -> Option<usize> {
        self.cut.owner(&cell)
    }

    /// The rank so many `steps` from this one along each axis. Past a closed edge it is `None`, which a send or a
    /// receive takes for nobody. Ranks that have no cells count like any others.
    pub fn neighbour(&self, steps: [isize; N]) -> Option<usize> {
        self.cut.neighbour(self.world.rank(), &steps)
    }

    /// Makes the halo for fields that have `width` ghosts on both sides of each axis. All ranks call it together.
    ///
    /// Ghosts come from whichever rank owns their cells. A rank with no cells has ghosts too, on both sides of its empty range.
    /// A halo may go up to 16 times round a periodic axis.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument), naming the rank, if a block that has part of an axis is
    /// thinner than the halo, unless this grid was made from another. The same if another thread has asked this grid for an
    /// equal halo: the ranks compare their calls, but could not tell those two apart, and might pair one
    /// thread's halo with the other's.
    pub fn halo<T: Plain>(&self, width: impl Width<N>, stencil: Stencil) -> Result<Halo<T>> {
        let widths = width.by_axis();
        self.world.grid_halo(&self.cut, Datatype::of::<T>(), &widths, stencil).map(Halo::new)
    }
}

impl<const N: usize> fmt::Debug for Grid<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grid({:?} of {:?})", self.owned(), self.cells())
    }
}
