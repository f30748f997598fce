//! The halo of a mesh whose cells have any distinct ids.

use allcomm_types::{Datatype, Plain, Result};

use crate::communicator::Communicator;
use crate::halo::Halo;

impl<T: Plain> Halo<T> {
    /// Makes the halo of a mesh as a partitioner leaves it. All ranks call it together.
    ///
    /// A field holds a cell for each of `owned_ids`, and then a ghost for each of `ghost_ids`, in the orders given. An id is any
    /// number that no other owned cell has. Ghosts may repeat, or be the rank's own cells.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// // The cells of a ring are dealt out in turn, and their ids are multiples of 1000.
    /// let total = 10 * world.size() as u64;
    /// let cells = (world.rank() as u64..total).step_by(world.size());
    /// let owned_ids = Vec::from_iter(cells.clone().map(|cell| 1000 * cell));
    /// let ghost_ids = Vec::from_iter(cells.map(|cell| 1000 * ((cell + 1) % total)));
    /// let mut halo = allcomm::Halo::<u64>::by_ids(&world, &owned_ids, &ghost_ids)?;
    ///
    /// let mut field = owned_ids.clone();
    /// field.resize(halo.layout().len(), 0);
    /// halo.exchange(&mut field)?;
    /// assert_eq!(field[owned_ids.len()..], ghost_ids);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    ///
    /// Setting up sends each id to a rank that a hash picks, so every rank looks after about as many, whatever the ids. Exchanges
    /// are then those of an [`indexed`](Self::indexed) halo. But the cells have no global order, so the calls that need one, such as
    /// [`gather`](Self::gather), are refused. A [`Migration`](crate::Migration) moves the cells to any order that you choose.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) on all ranks if a ghost's id has no owner, or if two owned cells
    /// have one id, even on one rank. It names the least such id, and the ranks.
    pub fn by_ids(world: &Communicator, owned_ids: &[u64], ghost_ids: &[u64]) -> Result<Self> {
        world.raw.halo_by_ids(Datatype::of::<T>(), owned_ids, ghost_ids).map(Self::new)
    }
}
