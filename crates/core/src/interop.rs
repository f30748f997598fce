//! Communicators from, and handles for, code that uses MPI itself.

use allcomm_engine::raw::{self, Config};
use allcomm_types::Result;

use crate::communicator::Communicator;

/// Working beside other users of MPI. All ranks call these together.
///
/// A communicator that is made from another is a duplicate: it takes no part in the original's
/// traffic, and the original may be freed. Whoever started MPI still finalizes it, and later calls are
/// then errors.
///
/// A *raw handle* is C's `MPI_Comm`, a pointer or an integer, cast to `usize`. Ranks that are
/// [threads](crate::run_threads), or were started without MPI, have none, and get [`Unavailable`](crate::ErrorKind::Unavailable).
impl Communicator {
    /// A communicator of the ranks of one of the `mpi` crate's. Needs the feature `mpi-08`.
    ///
    /// ```
    /// let universe = mpi::initialize().unwrap();
    /// let world = allcomm::Communicator::from_mpi(&universe.world(), allcomm::Config::new())?;
    /// world.barrier()?;
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    #[cfg(feature = "mpi-08")]
    pub fn from_mpi(parent: &impl mpi::traits::Communicator, config: Config) -> Result<Self> {
        // SAFETY: `parent` is borrowed, so its handle is live if MPI is running, and only then is it asked for.
        unsafe { raw::Communicator::from_raw(|| parent.as_raw().0 as usize, config) }.map(Self::new)
    }

    /// A communicator of the ranks of a raw handle.
    ///
    /// # Safety
    /// `raw` is a communicator of the MPI that allcomm was built with, and has not been freed.
    pub unsafe fn from_raw(raw: usize, config: Config) -> Result<Self> {
        // SAFETY: the caller has promised a live communicator of our MPI, which is what the engine needs.
        unsafe { raw::Communicator::from_raw(|| raw, config) }.map(Self::new)
    }

    /// A communicator of the ranks of a Fortran handle: an `INTEGER`, or the `MPI_VAL` of `mpi_f08`.
    ///
    /// # Safety
    /// `fortran` names a communicator of the MPI that allcomm was built with, which has not been freed.
    pub unsafe fn from_fortran(fortran: i32, config: Config) -> Result<Self> {
        // SAFETY: the caller has promised a live communicator of our MPI, which is what the engine needs.
        unsafe { raw::Communicator::from_fortran(fortran, config) }.map(Self::new)
    }

    /// The raw handle of an MPI communicator of the same ranks, for libraries such as ScaLAPACK. It is
    /// apart from allcomm's own traffic, and valid until this communicator is dropped. Don't free it.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.raw_handle()?, world.raw_handle()?);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn raw_handle(&self) -> Result<usize> {
        self.raw.raw_handle()
    }

    /// [`raw_handle`](Self::raw_handle), for Fortran.
    pub fn fortran_handle(&self) -> Result<i32> {
        self.raw.fortran_handle()
    }

    /// A new communicator of the `mpi` crate's, with the same ranks. Needs the feature `mpi-08`.
    #[cfg(feature = "mpi-08")]
    pub fn to_mpi(&self) -> Result<mpi::topology::SimpleCommunicator> {
        let raw = mpi::ffi::MPI_Comm(self.raw.new_handle()? as _);
        // SAFETY: it is a live intracommunicator, which nothing else will free.
        Ok(unsafe { mpi::raw::FromRaw::from_raw(raw) })
    }
}
