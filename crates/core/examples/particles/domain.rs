//! Which rank has which particles: those in its cells of the grid, and as ghosts those one cell beyond.

use std::ops::Range;

use allcomm::{Communicator, Grid, HostArray, Plain, Result};

use crate::physics::{Cell, Particle, Space};

pub struct Domain<'a> {
    world: &'a Communicator,
    grid: Grid<3>,
    space: Space,
}

impl<'a> Domain<'a> {
    pub fn new(world: &'a Communicator, space: Space) -> Result<Self> {
        Ok(Self { world, grid: Grid::new(world, [space.cells; 3], [true; 3])?, space })
    }

    /// This rank's cells along each axis.
    pub fn cells(&self) -> [Range<usize>; 3] {
        self.grid.owned()
    }

    fn owner(&self, cell: Cell) -> usize {
        self.grid.owner(cell).expect("the box is periodic")
    }

    /// Hands the particles that have left this rank's cells to their new owners, and returns how many came.
    pub fn migrate(&self, particles: &mut Vec<Particle>) -> Result<usize> {
        let owner = |particle: &Particle| self.owner(self.space.cell_of(particle.position));
        let leaving = particles.extract_if(.., |particle| owner(particle) != self.world.rank());
        let arrived =
            self.deliver(leaving.map(|particle| (owner(&particle), particle)).collect())?;
        particles.extend_from_slice(&arrived);
        Ok(arrived.len())
    }

    /// The positions of the other ranks' particles that may be within reach of this rank's.
    pub fn ghosts(&self, particles: &[Particle]) -> Result<HostArray<[f64; 3]>> {
        let mut copies = Vec::new();
        let owned = self.cells();
        for particle in particles {
            let around = self.space.around(self.space.cell_of(particle.position));
            let beyond =
                around.filter(|cell| (0..3).any(|axis| !owned[axis].contains(&cell[axis])));
            let mut ranks = Vec::from_iter(beyond.map(|cell| self.owner(cell)));
            ranks.sort_unstable();
            ranks.dedup();
            copies.extend(ranks.into_iter().map(|rank| (rank, particle.position)));
        }
        self.deliver(copies)
    }

    /// Sends each value to its rank, which need not know that anything is coming.
    fn deliver<T: Plain>(&self, mut addressed: Vec<(usize, T)>) -> Result<HostArray<T>> {
        addressed.sort_by_key(|&(rank, _)| rank);
        let to = Vec::from_iter(
            addressed.chunk_by(|a, b| a.0 == b.0).map(|part| (part[0].0, part.len())),
        );
        let values = Vec::from_iter(addressed.into_iter().map(|(_, value)| value));
        self.world.all_to_all_sparse(&values, &to).map(|(arrived, _from)| arrived)
    }
}
