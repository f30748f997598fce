//! The domain decomposition. A rank owns the particles in its cells of the grid, and has copies,
//! called *ghosts*, of the particles that are one cell beyond.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use allcomm::{Communicator, Grid, HostArray, Plain, Result};

use crate::physics::{Cell, Particle, Space};

/// The values to send, by the rank that they go to.
type Outbox<T> = BTreeMap<usize, Vec<T>>;

/// One rank's part of the box.
pub struct Domain<'a> {
    world: &'a Communicator,
    grid: Grid<3>,
    space: Space,
}

impl<'a> Domain<'a> {
    pub fn new(world: &'a Communicator, space: Space) -> Result<Self> {
        let grid = Grid::builder([space.cells; 3]).periodic([true; 3]).build(world)?;
        Ok(Self { world, grid, space })
    }

    /// This rank's cells along each axis.
    pub fn cells(&self) -> [Range<usize>; 3] {
        self.grid.owned()
    }

    fn owner(&self, cell: Cell) -> usize {
        self.grid.owner(cell).expect("the box is periodic")
    }

    /// Hands the particles that have left this rank's cells to their new owners, and takes those
    /// that have entered. Returns how many entered.
    pub fn migrate(&self, particles: &mut Vec<Particle>) -> Result<usize> {
        let mut leaving = Outbox::new();
        for particle in std::mem::take(particles) {
            let owner = self.owner(self.space.cell_of(particle.position));
            if owner == self.world.rank() {
                particles.push(particle);
            } else {
                leaving.entry(owner).or_default().push(particle);
            }
        }
        let arrived = self.deliver(leaving)?;
        particles.extend_from_slice(&arrived);
        Ok(arrived.len())
    }

    /// Returns the positions of the other ranks' particles that may be within reach of this rank's.
    pub fn ghosts(&self, particles: &[Particle]) -> Result<HostArray<[f64; 3]>> {
        let owned = self.cells();
        let is_owned = |cell: Cell| (0..3).all(|axis| owned[axis].contains(&cell[axis]));
        let mut copies = Outbox::new();
        for particle in particles {
            let mut nearby_ranks = BTreeSet::new();
            for cell in self.space.cells_around(self.space.cell_of(particle.position)) {
                if !is_owned(cell) {
                    nearby_ranks.insert(self.owner(cell));
                }
            }
            for rank in nearby_ranks {
                copies.entry(rank).or_default().push(particle.position);
            }
        }
        self.deliver(copies)
    }

    /// Sends the values to their ranks, and returns the values that were sent here. A rank need not
    /// know that anything is coming.
    fn deliver<T: Plain>(&self, outbox: Outbox<T>) -> Result<HostArray<T>> {
        let mut values = Vec::new();
        let mut counts_by_rank = Vec::new();
        for (rank, part) in outbox {
            counts_by_rank.push((rank, part.len()));
            values.extend(part);
        }
        let (arrived, _senders) = self.world.all_to_all_sparse(&values, &counts_by_rank)?;
        Ok(arrived)
    }
}
