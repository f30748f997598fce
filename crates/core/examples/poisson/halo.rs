//! Fills a field's ghost planes from the neighbouring ranks.

use allcomm::Communicator;

use crate::Result;
use crate::backend::Backend;
use crate::slab::Slab;

/// The buffers of an exchange, which live where the fields do.
pub struct Halo<B: Backend> {
    slab: Slab,
    /// This rank's lowest and highest planes.
    mine: B::Array,
    /// Those of all ranks, in rank order.
    all: B::Array,
}

impl<B: Backend> Halo<B> {
    pub fn new(world: &Communicator, slab: Slab, backend: &B) -> Result<Self> {
        let len = 2 * slab.plane_len();
        Ok(Self { slab, mine: backend.zeros(len)?, all: backend.zeros(len * world.size())? })
    }

    /// All ranks call it together. Each receives two planes from every rank and uses two in all, so
    /// the cost grows with the number of ranks.
    pub fn exchange(&mut self, world: &Communicator, backend: &B, field: &mut B::Array) -> Result {
        let (rank, top) = (world.rank(), self.slab.planes);
        backend.copy_plane(field, 1, &mut self.mine, 0)?;
        backend.copy_plane(field, top, &mut self.mine, 1)?;
        // On a GPU the call itself waits for those copies: a device array carries its stream.
        world.all_gather(&self.mine, &mut self.all)?;
        if rank > 0 {
            backend.copy_plane(&self.all, 2 * (rank - 1) + 1, field, 0)?;
        }
        if rank + 1 < world.size() {
            backend.copy_plane(&self.all, 2 * (rank + 1), field, top + 1)?;
        }
        Ok(())
    }
}
