//! Fills a field's ghost planes from the neighbouring ranks.

use allcomm::Communicator;

use crate::Result;
use crate::backend::Backend;
use crate::slab::Slab;

/// All ranks call it together. The planes travel straight from field to field, and on a GPU after the
/// kernels that write them: a device array carries its stream.
pub fn exchange<B: Backend>(world: &Communicator, slab: Slab, field: &mut B::Array) -> Result {
    let (rank, top) = (world.rank(), slab.planes);
    // At the ends of the cube there is no neighbour.
    let (below, above) = (rank.checked_sub(1), Some(rank + 1).filter(|&rank| rank < world.size()));
    for (plane, to, ghost, from) in [(top, above, 0, below), (1, below, top + 1, above)] {
        let (plane, mut ghost) = B::two_planes(field, slab.plane_len(), plane, ghost);
        world.send_receive(&plane, to, &mut ghost, from, 0)?;
    }
    Ok(())
}
