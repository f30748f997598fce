//! Checkpoints: a halo's fields as `.npy` files.

use std::path::Path;

use allcomm_types::{CellType, Result, Storable};

use crate::buffer::{Buffer, BufferMut};
use crate::halo::Halo;

/// A field is stored as one `.npy` file that has all ranks' owned cells in global order, as [`gather`](Self::gather) would put them
/// together. NumPy opens it, and any number of ranks reads it back. The ranks share the work, with 8 MiB of the file each at a time.
///
/// All ranks make each call together, with the same path, and must see the same file system there. A failure on one rank is an error
/// on all, after which the communicator still works. A field on a GPU is copied whole to the host. A halo [by ids](Self::by_ids)
/// has no global order, and is refused.
///
/// ```
/// # let world = allcomm::init()?;
/// # let path = std::env::temp_dir().join(format!("allcomm-velocity-{}.npy", std::process::id()));
/// let halo = allcomm::Grid::new(&world, [20, 30], [false; 2])?.halo(0, allcomm::Stencil::Star)?;
/// let velocity = vec![[1.0, 0.0, 0.5]; halo.layout().len()];
/// // NumPy sees the shape (20, 30, 3).
/// halo.write(&path, &velocity)?;
///
/// let mut restored = vec![[0.0; 3]; halo.layout().len()];
/// halo.read(&path, &mut restored)?;
/// assert_eq!(restored, velocity);
/// # std::fs::remove_file(path)?;
/// # Ok::<(), allcomm::Error>(())
/// ```
impl<T: Storable> Halo<T> {
    /// Stores the owned cells of `field` at `path`.
    ///
    /// The ranks write a new file beside any old one, and it takes that one's place only once it is whole and flushed. So a full
    /// disk, a killed rank or a crash leaves the old file as it was. The new file gets the old one's permissions, and a symbolic
    /// link is followed.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if the ranks' paths differ. [`Io`](crate::ErrorKind::Io) on a rank that can't write,
    /// and then [`PeerFailed`](crate::ErrorKind::PeerFailed) on the others.
    pub fn write(&self, path: impl AsRef<Path>, field: &(impl Buffer<T> + ?Sized)) -> Result<()> {
        // SAFETY: it is a buffer of `T` that describes itself, and is borrowed until this returns.
        unsafe { self.raw.write(path.as_ref(), &CellType::of::<T>(), field.raw()) }
    }

    /// Fills the owned cells of `field` from the file at `path`, and leaves the ghosts alone.
    ///
    /// The file may come from [`write`](Self::write) or from `numpy.save`, in any version of the format, in C or Fortran order,
    /// and in either byte order.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the file has another type or shape, and [`Io`](crate::ErrorKind::Io)
    /// if it is missing, short or no `.npy` file. The field is then as it was. A disk or a rank that fails midway leaves it partly filled.
    pub fn read(
        &self,
        path: impl AsRef<Path>,
        field: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        // SAFETY: it is a buffer of `T` that describes itself, and is borrowed mutably until this returns.
        unsafe { self.raw.read(path.as_ref(), &CellType::of::<T>(), field.raw_mut()) }
    }
}
